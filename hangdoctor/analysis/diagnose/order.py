"""The order of all checks, with the reason for each one's place.

One fault shows as many symptoms, so in each list the first check that finds something wins, unless the list says
otherwise. A cause therefore stands before whatever it can bring about.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from hangdoctor.analysis.checks import (
    as_nccl,
    call_mismatch,
    crashes,
    cycles,
    ddp,
    devices,
    exits,
    forks,
    gpu_waits,
    group_creation,
    races,
    rendezvous,
    stuck,
    tags,
    teardown,
    transport,
    unwaited,
    wrong_group,
)
from hangdoctor.analysis.findings.context import Check, CheckContext
from hangdoctor.analysis.logs.checks import (
    absent,
    departed,
    desync,
    fingerprints,
    flight_recorder,
    last_words,
    nccl_collectives,
    nccl_p2p,
    network,
    own_report,
    ras,
    silence,
    splits,
    stacks,
    threads,
    two_groups,
    watchdog,
)
from hangdoctor.analysis.logs.checks import crashes as log_crashes
from hangdoctor.analysis.logs.checks import ddp as log_ddp
from hangdoctor.analysis.logs.checks import devices as log_devices
from hangdoctor.analysis.logs.checks import exits as log_exits
from hangdoctor.analysis.logs.checks import rendezvous as log_rendezvous
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.model.diagnosis import Finding, Kind, Note

_Context = TypeVar("_Context")
LogCheck = Callable[[LogContext], Iterator[Finding]]

# What to say of ranks that wait for each other: the most specific fault that explains the cycle.
CYCLE_EXPLANATIONS: list[cycles.Explanation] = [
    cycles.near_miss,  # a send and a receive that differ only in tag, group or batching
    wrong_group.in_cycle,  # the same collective on two groups
    cycles.first_batch,  # it waits for a communicator, so it would pass for a skipped collective or message
    cycles.skipped_collective,  # the source or the history shows the skip
    cycles.queued_behind_message,  # all calls were made, so before any counting
    gpu_waits.in_cycle,  # the call that would answer a message may be just behind a line that waits
    cycles.surplus_message,  # only counts, which any of the above would upset too
]
_find_cycle = partial(cycles.find, explanations=CYCLE_EXPLANATIONS)

# In a recording: why the job stopped.
CAUSES: list[Check] = [
    rendezvous.find_conflict,  # with two claims to one rank, no later evidence can be trusted
    forks.find,  # the rank waits for its child, which would pass for being stuck, or crashes when it gives up
    devices.find,  # the backend raises for these, which would pass for a crash
    ddp.find_model_mismatch,  # DDP raises on some ranks, and its own collectives disagree
    ddp.find_unused,  # DDP raises at the next forward, and leaves the others in a reduction
    crashes.find,  # a dead rank explains every wait and every missing call
    rendezvous.find_unfilled,  # after crashes, which also leave a world unfilled
    races.find_cause,  # a race swaps calls, which shows as a mismatch or a cycle
    tags.find,  # swapped messages show as a mismatch of sizes
    wrong_group.find,  # the stray call shows as a mismatch in the group that it went to
    call_mismatch.find,  # certain from the calls alone; all below rest on who waits for whom
    unwaited.find_cause,  # a dropped or polled message looks like a rank that has left or is stuck
    group_creation.find,  # ranks in different groups look like a cycle or a missing call
    group_creation.find_passed,  # the same, where the creation itself did not block
    exits.find,  # a rank that has left will never come, whatever else the others wait for
    rendezvous.find_store_wait,  # a rank that waits on the store looks stuck
    _find_cycle,  # a cycle stays even if a slow rank outside it arrives
    stuck.find,  # only likely: the rank may be slow
    transport.find,  # only once no code is to blame
    teardown.find,  # only once no rank waits for another
]
# In a job that `--steps` ended. It was moving, so whoever waits just then is no sign of a fault.
_OF_WAITS = (rendezvous.find_store_wait, group_creation.find, _find_cycle, stuck.find, transport.find, teardown.find)
CAUSES_WHILE_MOVING: list[Check] = [check for check in CAUSES if check not in _OF_WAITS]
# Among the ranks that a cause leaves over. A slow rank is none of these: it may only have been caught in a pause.
FURTHER_CAUSES: list[Check] = [wrong_group.find, call_mismatch.find, exits.find, _find_cycle]
# All of these run. They spoil results without stopping anything, so they stand beside a cause ...
LATENT: list[Check] = [call_mismatch.find_passed, races.find, unwaited.find]
# ... but after one of these any calls may pair and disagree, so only what the cause cannot explain is shown.
LATENT_AFTER: dict[Kind, list[Check]] = {
    Kind.MISSING_CALL: [call_mismatch.find_passed_in_step],
    Kind.OP_MISMATCH: [call_mismatch.find_passed_in_step],
    Kind.UNEVEN_INPUTS: [call_mismatch.find_passed_in_step],
    Kind.THREAD_UNSAFE: [],
}
# All of these run, after `call_mismatch.find`, and need no stalled job.
WHILE_RUNNING: list[Check] = [call_mismatch.find_passed, tags.find]
NOTES: list[Callable[[CheckContext], Iterator[Note]]] = [group_creation.notes, races.notes, unwaited.notes]

# In a run that passed on Gloo, under `--as nccl`. The order and its reasons are those of CAUSES.
PREDICTED_HANGS: list[Check] = [group_creation.find, _find_cycle, exits.find]
AS_NCCL: list[Check] = [
    partial(as_nccl.find_forbidden, checks=[devices.find, races.find, tags.find]),
    partial(as_nccl.find_hang, checks=PREDICTED_HANGS),
]

# In logs: a message names the fault. These also add to what a recording shows.
STATED: list[LogCheck] = [
    own_report.find_proven,  # it rests on a recording
    log_devices.find,  # it ends in an exception, which would pass for a crash
    log_devices.find_crowded,  # so does this
    threads.find,  # and this
    log_crashes.find,  # a dead rank brings about all of the messages below
    last_words.find_killed,  # the same, where no launcher names the rank
    log_ddp.find,  # it throws the calls out of step
    fingerprints.find,  # it names ranks and calls
    network.find_size_mismatch,  # it shows a mismatch too, but names neither
    network.find_failure,  # any of the above can break a connection
    last_words.find_nccl_error,  # NCCL's reason, where it is none of the above
]
# In logs: the fault is inferred, which a recording does better. Richer evidence comes first.
INFERRED: list[LogCheck] = [
    own_report.find,  # a guess at a stall, from each rank's calls and stacks
    flight_recorder.find,  # each rank's calls, with groups, stacks and completion
    nccl_collectives.find,  # each rank's calls, without those
    nccl_p2p.find,  # the same for messages, which a mismatch of collectives also leaves unpaired
    watchdog.find_mismatch,  # one call of each rank that timed out
    ras.find,  # counts of launches, of every rank
    absent.find,  # torch names the ranks that did not come, but not why
    desync.find,  # the same report, where all did come
    splits.find,  # the stacks of these ranks would only show different calls
    stacks.find,  # where ranks stand, without positions or groups
    log_rendezvous.find,  # a stack shows better why a rank never joined
    two_groups.find,  # the same timeouts, where the calls are on different groups
    watchdog.find_late,  # it compares the clocks of hosts
    departed.find,  # it rests on whom the launcher does not list, and such a rank is silent too
    silence.find,  # it rests on what a rank did not print
    watchdog.find_all_timed_out,  # only once no code is to blame
    last_words.find_reason_of_exit,  # an error that was only printed, and may be harmless
    log_exits.find,  # it cannot even say who left
]
# A mismatch in Flight Recorder dumps outranks what logs state, apart from these, which throw calls out of step.
BEFORE_A_MISMATCH = (Kind.DDP_UNUSED_PARAMETERS, Kind.DDP_MODEL_MISMATCH, Kind.DEVICE_CONFLICT, Kind.THREAD_UNSAFE)


def first_findings(checks: Sequence[Callable[[_Context], Iterator[Finding]]], context: _Context) -> list[Finding]:
    """Those of the first check that finds something."""
    return next((findings for check in checks if (findings := list(check(context)))), [])
