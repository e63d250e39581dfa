"""DistributedDataParallel: ranks wrap different models, or parameters get no gradient."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

from hangdoctor.analysis import labels, naming, threads
from hangdoctor.analysis.process import Call, Process
from hangdoctor.analysis.scene import Scene
from hangdoctor.model.diagnosis import Certainty, Finding, Kind, Label
from hangdoctor.model.facts import ModelWrapped
from hangdoctor.model.ranks import doing, named

_UNFINISHED = "Expected to have finished reduction"


def find_model_mismatch(scene: Scene) -> Iterator[Finding]:
    meetings: dict[tuple[int, int], list[tuple[Call, ModelWrapped]]] = {}
    for process in scene.processes:
        for model in process.models:
            if call := _first_call(process, model):
                meetings.setdefault((call.channel, call.index), []).append((call, model))
    for wrapped in meetings.values():
        for parameters in zip_longest(*(model.parameters for _, model in wrapped)):
            if len({parameter and parameter[1:] for parameter in parameters}) > 1:
                yield _model_mismatch(scene, wrapped, parameters)
                return


def _first_call(process: Process, model: ModelWrapped) -> Call | None:
    """The constructor's check of the model, which tells whom this model is compared with."""
    rows = (process.history["id"] > model.at).nonzero()[0][:1]
    call = next(iter(process.calls(rows)), None)
    return call if call and call.channel >= 0 and naming.purpose(call) == "DDP's model check" else None


def _model_mismatch(
    scene: Scene,
    wrapped: list[tuple[Call, ModelWrapped]],
    parameters: tuple[tuple[str, tuple[int, ...], str] | None, ...],
) -> Finding:
    sides: dict[str, list[int]] = {}
    shown = []
    for (call, model), parameter in zip(wrapped, parameters, strict=True):
        text = f"{parameter[0]} {parameter[2]}{naming.shape_text(parameter[1])}" if parameter else "no such parameter"
        sides.setdefault(text, []).append(call.rank)
        shown.append(Label((call.rank,), text, "DistributedDataParallel", call.group.ref, stack=model.stack))
    ordered = sorted(sides.values(), key=len)
    name = next(parameter[0] for parameter in parameters if parameter)
    clear = len(ordered[-1]) > len(wrapped[0][0].group.members) / 2
    return scene.finding(
        Kind.DDP_MODEL_MISMATCH,
        Certainty.PROVEN,
        wrapped[0][0].group.world,
        f"ranks wrap different models: the first parameter that differs is `{name}`",
        "build the model from settings that all ranks share, not from a rank's own data",
        culprits=[rank for side in ordered[:-1] for rank in side] if clear else (),
        calls=shown,
    )


def find_unused(scene: Scene) -> Iterator[Finding]:
    affected = [process for process in scene.processes if _is_unfinished(scene, process)]
    if not affected:
        return
    world = scene.world_of(affected[0])
    affected = [process for process in affected if process in world.ranks]
    names = {world.ranks[each]: each.unfinished.parameters if each.unfinished else () for each in affected}
    unused = next(iter(names.values()))
    # A launcher may end a rank before it raises the same error, so only those that reduced are known to differ.
    reducing = [wait for wait in scene.standstill.waits if wait.step.hidden and wait.process not in affected]
    reducing = [wait for wait in reducing if wait.call and "bucket" in (wait.call.signature.label or "")]
    differ = bool(reducing) or any(c.process not in affected for each in scene.disagreements for c in each.calls)
    subject = naming.listed(unused) if unused else "some parameters"
    where = f"on {named(names)}" if differ or len(names) == world.size else "on any rank that got that far"
    yield scene.finding(
        Kind.DDP_UNUSED_PARAMETERS,
        Certainty.PROVEN,
        world,
        f"{subject} got no gradient {where}, so DDP's reduction never finishes",
        "make every parameter take part in the loss, freeze it, or pass `find_unused_parameters=True`",
        culprits=names if differ else (),
        calls=[
            *(_where(scene, each, world.ranks[each]) for each in affected),
            *(labels.of_subject(w.subject) for w in reducing),
        ],
        excerpts=labels.excerpts_of(scene.sources, [labels.of_subject(wait.subject) for wait in reducing[:1]]),
        details=[
            f"{doing([rank], 'lacks')} {naming.listed(own)}" for rank, own in list(names.items())[:4] if own != unused
        ],
    )


def _is_unfinished(scene: Scene, process: Process) -> bool:
    if process.crash is not None:
        return _UNFINISHED in process.crash.message or (process.unfinished is not None and bool(process.failed_waits))
    # A reduction that an exception cut short, or that the job abandoned at its end, holds nobody up.
    if process.unfinished is None or process.unfinished.at <= process.last_id:
        return False
    others_wait = any(wait.step.hidden and wait.process is not process for wait in scene.standstill.waits)
    return others_wait and (process in scene.standstill.by_process or process.exiting is not None)


def _where(scene: Scene, process: Process, rank: int) -> Label:
    if process.crash is not None:
        return Label((rank,), "raises at its next call", stack=process.crash.stack)
    waits, main = scene.standstill.by_process.get(process), threads.main_thread(process)
    return (
        labels.of_subject(waits[0].subject) if waits else Label((rank,), "went on", stack=main.stack if main else None)
    )
