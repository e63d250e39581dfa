"""Other tools' names for operations and dtypes in ours, and what the names of files say."""

from __future__ import annotations

import re
from functools import lru_cache

from hangdoctor.model.ops import COLLECTIVES, RECV, SEND
from hangdoctor.sources.limits import RANKS

_FAMILIES = sorted(COLLECTIVES | {SEND, RECV}, key=len, reverse=True)
_SIGNALS = dict(enumerate("HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM".split(), 1))
DTYPES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_RANK = re.compile(
    r"(?<!local)(?<!local[_-])(?<!node)(?<!node[_-])(?<![a-z]{2})rank[_.=-]?(\d{1,7})(?!\d)", re.IGNORECASE
)
_JOB = re.compile(r"slurm[_-](\d{1,12}(?:_\d{1,6})?)\.(?:out|err|log)")
_ATTEMPT = re.compile(r"[/\\]attempt_(\d{1,6})[/\\]")


@lru_cache(maxsize=1024)
def op_family(name: str) -> str:
    """`all_gather` for `_ALLGATHER_BASE`, `AllGather` and `all_gather_into_tensor_coalesced`."""
    letters = name.lower().replace("_", "")
    if letters.endswith("barrier"):
        return "monitored_barrier" if "monitored" in letters else "barrier"
    return next((op for op in _FAMILIES if letters.startswith(op.replace("_", ""))), name.lower())


def dtype_name(name: str) -> str:
    return DTYPES.get(name, name.lower())


def base_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def rank_in(path: str) -> int | None:
    """The rank in `rank3.log` or `rank_3/stderr`."""
    for part in reversed(re.split(r"[/\\]", path)[-2:]):
        if len(found := _RANK.findall(part)) == 1 and int(found[0]) < RANKS:
            return int(found[0])
    return None


def job_in(path: str) -> str | None:
    return found[1] if (found := _JOB.search(base_name(path))) else None


def attempt_in(path: str) -> int | None:
    return int(found[1]) if (found := _ATTEMPT.search(path)) else None


# As shells and srun print them.
SIGNALS_IN_WORDS = {
    "Illegal instruction": 4,
    "Aborted": 6,
    "Bus error": 7,
    "Floating point exception": 8,
    "Killed": 9,
    "Segmentation fault": 11,
    "Terminated": 15,
}


def signal_name(number: int) -> str:
    """By Linux's numbers, whichever system reads the log."""
    return f"SIG{_SIGNALS.get(number, number)}"
