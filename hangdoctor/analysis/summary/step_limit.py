"""What is left open when `--steps` ends a job."""

from __future__ import annotations

from collections.abc import Iterator

from hangdoctor.analysis.findings import describe
from hangdoctor.analysis.matching.messages import RECEIVES, SENDS
from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.model.diagnosis import Gap, Note
from hangdoctor.model.ranks import named

RUN_TO_THE_END = "shorten the job by its own options, and rehearse it without `--steps`"


def notes(replay: Replay) -> Iterator[Note]:
    if any(process.finished for process in replay.processes.values()):
        yield Note("`--steps` ended the job, so the end of its loop and all that follows it did not run")


def gaps(replay: Replay) -> list[Gap]:
    """Ranks that were all held after the same step have as a rule made the same calls. Others were cut anywhere."""
    ranks = [process for process in replay.processes.values() if process.finished and process.memberships]
    if not ranks or not all(process.held_at > process.last_id for process in ranks):
        return []
    return [Gap(f"when `--steps` ended the job, {each}", RUN_TO_THE_END) for each in _unanswered(replay)][:1]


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
