"""The file in which a supervisor keeps its job's status. It is replaced whole, so a reader needs no lock."""

from __future__ import annotations

import json

import msgspec

from hangdoctor.model.status import SavedStatus
from hangdoctor.rundir import Run
from hangdoctor.sources.recording.facts import MALFORMED

NAME = "status.json"


def save(run: Run, status: SavedStatus) -> None:
    run.save_json(NAME, msgspec.to_builtins(status, enc_hook=lambda numpy_number: numpy_number.item()))


def load(run: Run) -> SavedStatus | None:
    """None if there is none, or it is damaged."""
    try:
        status = msgspec.convert(json.loads((run.path / NAME).read_bytes()), SavedStatus)
    except (OSError, *MALFORMED):
        return None
    return status if status.nodes else None
