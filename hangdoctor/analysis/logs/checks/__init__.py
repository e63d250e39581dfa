"""The checks on text, causes before symptoms. The first that finds something explains the attempt."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from hangdoctor.analysis.logs.checks import (
    absent,
    all_timed_out,
    crashes,
    ddp,
    desync,
    devices,
    exits,
    fingerprints,
    flight_recorder,
    nccl_collectives,
    nccl_p2p,
    network,
    ras,
    rendezvous,
    silence,
    sizes,
    splits,
    stacks,
    threads,
    watchdog,
)
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.model.diagnosis import Finding

Check = Callable[[LogContext], Iterator[Finding]]

# These rest on a message that names the fault, so they also add to what records of calls show.
STATED: list[Check] = [devices.find, threads.find, crashes.find, ddp.find, fingerprints.find, sizes.find, network.find]
# These infer it, which records of calls do better.
INFERRED: list[Check] = [
    flight_recorder.find,
    nccl_collectives.find,
    nccl_p2p.find,
    watchdog.find,
    ras.find,
    absent.find,
    desync.find,
    splits.find,
    stacks.find,
    rendezvous.find,
    silence.find,
    all_timed_out.find,
    exits.find,
]
