"""Chooses the rank and the step of each accident, among the chances that a clean run has noted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hangdoctor.analysis.matching.replay import Replay
from hangdoctor.analysis.matching.worlds import Process
from hangdoctor.model.facts import Chance
from hangdoctor.model.stacks import package_of

LAST_STEP = 3  # as the stand-in has it
_NO_CHANCE = {
    "oom": "no training forward pass ran a matrix product, convolution or embedding on a GPU",
    "nan": "no backward pass began at a loss that was reduced on a GPU",
    "short-data": "no DataLoader of several batches came to its end",
    "clock": "the job read no clock after its first optimizer step",
}
_EQUAL_SHARDS = {
    "padded": "the job's sampler pads the shards to one length",
    "whole": "every rank has a data set of the same length",
    "sampled": "the job's own sampler sets the shards' lengths",
}
Chances = Mapping[int, list[Chance]]  # by rank


@dataclass(frozen=True, slots=True)
class AccidentPlan:
    accident: str
    rank: int
    step: int
    place: str = ""  # as in its chance


def by_rank(replay: Replay) -> dict[int, Process]:
    """The processes of the largest world."""
    worlds = [world for world in replay.registry.worlds if world.is_real]
    largest = max(worlds, key=lambda world: world.size, default=None)
    return {rank: process for process, rank in largest.ranks.items()} if largest else {}


def choose(replay: Replay, accident: str) -> list[AccidentPlan]:
    """A later plan is for a job that survives the earlier one. None is made for an accident that cannot happen."""
    ranks, chances = by_rank(replay), _chances(replay, accident)
    steps = min((each.steps.count for each in ranks.values() if each.steps and each.steps.count), default=0)
    step = max(1, min(LAST_STEP, (steps + 1) // 2))
    if len(ranks) < 2:
        return []
    if accident == "short-data":
        return _short_data(chances)
    return _clock(chances, max(step, 2)) if accident == "clock" else _in_a_pass(chances, step)


def why_none(replay: Replay, accident: str) -> str:
    if len(by_rank(replay)) < 2:
        return "the job has only one rank"
    sources = (chance.source for own in _chances(replay, accident).values() for chance in own)
    return next((_EQUAL_SHARDS[source] for source in sources if source in _EQUAL_SHARDS), _NO_CHANCE[accident])


def _chances(replay: Replay, accident: str) -> Chances:
    """Rank 0 comes last: it often has duties of its own, and the others stand for more ranks."""
    ranks = sorted(by_rank(replay).items(), key=lambda item: (item[0] == 0, item[0]))
    return {rank: [each for each in process.chances if each.accident == accident] for rank, process in ranks}


def _plan(rank: int, chance: Chance) -> AccidentPlan:
    return AccidentPlan(chance.accident, rank, chance.step, chance.place)


def _in_a_pass(chances: Chances, step: int) -> list[AccidentPlan]:
    plans = [_plan(rank, chance) for rank, own in chances.items() for chance in own]
    return sorted(plans, key=lambda plan: (plan.rank == 0, plan.step > step, abs(plan.step - step)))[:1]


def _clock(chances: Chances, step: int) -> list[AccidentPlan]:
    """Where rank 0 reads the clock at lines of its own, no other rank's jump can stand for its."""
    lines = {rank: {chance.place for chance in own if chance.step >= step} for rank, own in chances.items()}
    first = next((rank for rank in lines if lines[rank]), None)
    if first is None:
        return []
    of_rank_0 = any(package_of(line.rpartition(":")[0]) is None for line in lines.get(0, set()) - lines[first])
    return [AccidentPlan("clock", rank, step) for rank in ([first, 0] if of_rank_0 else [first])]


def _short_data(chances: Chances) -> list[AccidentPlan]:
    """Nothing fixes the length of a stream. Data sets that differ in length have as many batches only by luck."""
    sizes: dict[str, set[int | None]] = {}
    for chance in (chance for own in chances.values() for chance in own if chance.source == "whole"):
        sizes.setdefault(chance.place, set()).add(chance.size)
    possible = [
        (rank, chance)
        for rank, own in chances.items()
        for chance in own
        if chance.source == "stream" or (chance.source == "whole" and len(sizes[chance.place]) > 1)
    ]
    return [_plan(*each) for each in sorted(possible, key=lambda each: not each[1].trains)[:1]]
