"""Says that the job needs something for which there is no stand-in, so that its end is not taken for its own fault."""

from __future__ import annotations

from typing import NoReturn

from . import recording


class UnsupportedFeature(NotImplementedError):
    pass


def report(feature: str, help: str) -> None:
    """`feature` completes "rehearse cannot stand in for ...", and `help` is the way round."""
    recording.fact("unsupported", feature=feature, help=help, stack=recording.here())


def refuse(feature: str, help: str) -> NoReturn:
    report(feature, help)
    raise UnsupportedFeature(f"hangdoctor rehearse cannot stand in for {feature}: {help}")
