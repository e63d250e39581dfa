"""Whether the source shows that a failed call would be survived."""

import pytest

from hangdoctor.analysis.user_code import handlers
from hangdoctor.model.stacks import Frame, Stack

SURVIVES = [
    "try:\n    CALL\nexcept RuntimeError:\n    pass",
    "try:\n    CALL\nexcept:\n    log()",
    "try:\n    CALL\nexcept (KeyError, dist.DistBackendError):\n    log()",
    "try:\n    CALL\nexcept OUR_ERRORS:\n    sys.exit(0)",
    "for _ in tries:\n    try:\n        CALL\n    except Exception:\n        if early: continue\n        raise",
    "with contextlib.suppress(RuntimeError):\n    CALL",
    "with self.assertRaisesRegex(RuntimeError, 'Timed out'):\n    CALL",
]
DOES_NOT = [
    "CALL",
    "try:\n    CALL\nfinally:\n    clean_up()",
    "try:\n    CALL\nexcept Exception:\n    log()\n    raise",
    "try:\n    CALL\nexcept Exception:\n    sys.exit(1)",
    "try:\n    CALL\nexcept (KeyboardInterrupt, torch.OutOfMemoryError):\n    pass",
    "try:\n    other()\nexcept Exception:\n    CALL",
    "try:\n    def later():\n        CALL\nexcept Exception:\n    pass",
    "with torch.no_grad(), suppress(KeyError):\n    CALL",
    "try:\n    CALL\nexcept syntax error",
]


def at_call(source, package=None):
    line = next(number for number, text in enumerate(source.splitlines(), 1) if "CALL" in text)
    return {"job.py": source}, Stack((Frame("job.py", line, "main", package),))


@pytest.mark.parametrize("source", SURVIVES + DOES_NOT)
def test_a_failed_call(source):
    assert handlers.catches_failed_call(*at_call(source)) == (source in SURVIVES)


def test_a_frameworks_catch_all_does_not_count():
    assert not handlers.catches_failed_call(*at_call(SURVIVES[1], "lightning"))
