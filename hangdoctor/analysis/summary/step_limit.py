"""What is left open when `--steps` ends a job."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from posixpath import basename

from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.matching.messages import RECEIVES, SENDS
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.model.diagnosis import Gap, Note
from hangdoctor.model.ranks import named
from hangdoctor.model.traces import PointKind

RUN_TO_THE_END = "shorten the job by its own options, and rehearse it without `--steps`"


def notes(replay: Replay) -> Iterator[Note]:
    if any(process.finished for process in replay.processes.values()):
        yield Note("`--steps` ended the job, so the end of its loop and all that follows it did not run")


def gaps(replay: Replay) -> list[Gap]:
    """Ranks that were all held after the same step have as a rule made the same calls. Others were cut anywhere."""
    ranks = [process for process in replay.processes.values() if process.finished and process.memberships]
    if not ranks or not all(process.held_at > process.last_id for process in ranks):
        return []
    # After a provoked accident, the counts are compared with those of the clean run instead.
    skips = () if any(process.provoked for process in ranks) else _skipped(ranks)
    open_ends = chain(_unanswered(replay), skips)
    return [Gap(f"when `--steps` ended the job, {each}", RUN_TO_THE_END) for each in islice(open_ends, 1)]


def _skipped(ranks: list[Process]) -> Iterator[str]:
    """A rank that drops a batch after DDP's forward pass pairs its later reductions as if nothing had happened."""
    passes: dict[tuple[str, int], dict[int, int]] = {}  # by line, then by rank
    for process in ranks:
        for point, count in process.traces.counted.points if process.traces.counted else ():
            if point.kind is PointKind.SYNCED_FORWARD and process.world_memberships:
                passes.setdefault((point.file, point.line), {})[process.world_memberships[-1].rank] = count
    for (file, line), counts in passes.items():
        if ahead := [rank for rank, count in counts.items() if count > min(counts.values())]:
            yield (
                f"{named(ahead)} had run more forward passes than the others at {basename(file)}:{line}, "
                "and a rank that skips a step alone hangs the job at the end of its loop"
            )


def _unanswered(replay: Replay) -> Iterator[str]:
    for sequence in replay.sequences:
        position = sequence.reached_by_all + 1
        if calls := sequence.calls(position):
            ahead = named(call.rank for call in calls)
            yield f"only {ahead} had called {describe.title(calls[0])} at {describe.place(calls[0].stack)}"
    for queue in replay.peer_queues.values():
        sent, received = queue.reached[SENDS], queue.reached[RECEIVES]
        # One message may be on its way to the next step.
        if not queue.has_several_fifos and sent - received > min(received, 1):
            sender, receiver = queue.ends
            yield f"rank {receiver} had received only {received} of the {sent} messages of rank {sender}"
