"""The checks on text, causes before symptoms. The first that finds something explains the attempt."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from hangdoctor.analysis.testimony.checks import (
    absent,
    agreement,
    crashes,
    ddp,
    departure,
    desync,
    devices,
    dumps,
    fingerprints,
    links,
    messages,
    ras,
    rendezvous,
    silence,
    sizes,
    splits,
    stacks,
    threads,
    timeouts,
    traces,
)
from hangdoctor.analysis.testimony.hearing import Hearing
from hangdoctor.model.diagnosis import Finding

Check = Callable[[Hearing], Iterator[Finding]]

# These rest on a message that names the fault, so they also add to what records of calls show.
STATED: list[Check] = [devices.find, threads.find, crashes.find, ddp.find, fingerprints.find, sizes.find, links.find]
# These infer it, which records of calls do better.
INFERRED: list[Check] = [
    dumps.find,
    traces.find,
    messages.find,
    timeouts.find,
    ras.find,
    absent.find,
    desync.find,
    splits.find,
    stacks.find,
    rendezvous.find,
    silence.find,
    agreement.find,
    departure.find,
]
