"""Says that the job needs something for which there is no stand-in, so that its end is not taken for its own fault."""

from __future__ import annotations

from typing import NoReturn

from . import recording

PLAIN = "choose the plain PyTorch implementation for the rehearsal"
COLLECTIVES = "choose the path that uses ordinary collectives for the rehearsal"
TOO_BIG = "a model that does not fit in this machine's memory"
SHRINK = "make the model narrower and the batches smaller, and keep its depth and the number of ranks"


class UnsupportedFeature(NotImplementedError):
    pass


def report(feature: str, help: str, error: BaseException | None = None) -> None:
    """`feature` completes "rehearse cannot stand in for ...", and `help` is the way round.

    The place is where `error` was raised, or else the caller's.
    """
    stack = recording.here() if error is None else recording.raised_at(error)
    stack = [frame for frame in stack if not frame[0].startswith("<frozen ")]
    recording.fact("unsupported", feature=feature, help=help, stack=stack)


def refuse(feature: str, help: str) -> NoReturn:
    report(feature, help)
    raise UnsupportedFeature(f"hangdoctor rehearse cannot stand in for {feature}: {help}")
