"""Which printed exceptions are a worker's own, and which of those ended it. Jobs also print some that they survive."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import replace

from hangdoctor.analysis.knowledge import exceptions
from hangdoctor.analysis.knowledge.exceptions import Origin
from hangdoctor.analysis.logs.context import LogContext, first_in_each_file, numbers
from hangdoctor.analysis.logs.coverage import without_symptoms
from hangdoctor.analysis.logs.timeline import is_near_the_end, went_on
from hangdoctor.model.log_events import (
    MessageKind,
    PrintedException,
    WorkerEnded,
    WorkerSignalled,
)

_LAUNCHERS = (
    "distributed/run.py",
    "distributed/launch.py",
    "launcher/api.py",
    "commands/launch.py",
    "launcher/launch.py",
)
_BACKEND_CALLERS = ("distributed_c10d.py", "nn/parallel/distributed.py", "torch/autograd/__init__.py")
_HELPERS = (
    "utils/data/_utils/worker.py",
    "multiprocessing/pool.py",
    "threading.py",
    "wandb/",
    "concurrent/futures/process.py",
)
_CONTROL_FLOW = ("StopIteration", "KeyError", "AttributeError", "Empty", "ImportError", "ModuleNotFoundError")
_FATAL_TYPES = ("Fatal Python error", "CUDA error", "HIP error")
_NUMBER = re.compile(r"[\d.]+")
_TELLING_CHARS = 160
_LONGEST_CUT = 50  # a backend's error has told what it is by then
_LAST_LINES = 200  # of a log with no launcher


def fatal(context: LogContext) -> list[PrintedException]:
    return _attributed(context, _ending(context))


def follows_failed_start(context: LogContext, error: PrintedException) -> bool:
    """The program caught the store's error, and went on without a process group."""
    return "process group has not been initialized" in error.message and bool(context.messages(MessageKind.PORT_TAKEN))


def origin(error: PrintedException) -> Origin:
    if error.known:  # its message is that of a timeout, a lost peer or the like
        return Origin.COMMUNICATION
    return exceptions.origin(error.type, error.message, error.stack or error.mixed_stack, code=error.source)


def _may_be_cut(error: PrintedException) -> bool:
    """Whether it may be a backend's error that has lost its telling words, as at the end of a cut file."""
    by_backend = error.stack is None or any(map(error.stack.passes, _BACKEND_CALLERS))
    is_short = error.type == "RuntimeError" and len(error.message) < _LONGEST_CUT
    return is_short and by_backend and not exceptions.is_of_its_gpu(error.message)


def _ending(context: LogContext) -> list[PrintedException]:
    """The exception that ended each process, if it came before any sign that the process was waiting for another."""
    first_symptom: dict[Hashable, int] = {}
    endings = [*context.events_of(WorkerSignalled), *context.messages(MessageKind.INTERRUPTED, MessageKind.CANCELLED)]
    for event in context.symptoms:
        for key in (event.file, (event.file, event.rank)):
            first_symptom[key] = min(first_symptom.get(key, event.at), event.at)
    ending = first_in_each_file(endings)
    failed = {event.rank for event in context.events_of(WorkerEnded) if event.first or event.code == 1} - {None}
    own: dict[Hashable, PrintedException] = {}
    for error in context.events_of(PrintedException):
        process = error.rank if error.rank is not None else (error.file, error.process, error.type, error.message)
        if _is_cut(context, error) or origin(error) not in (Origin.OWN, Origin.OWN_CONNECTION):
            if error.chained and process in own and own[process].type.endswith(_CONTROL_FLOW):
                del own[process]
            continue
        symptom_at = first_symptom.get(error.file if error.rank is None else (error.file, error.rank))
        if symptom_at is None and error.rank in context.victims:  # in another file, so which came first is unknown
            continue
        late = ending.get(error.file, error.at) < error.at and error.rank not in failed
        is_first = not late and (symptom_at is None or error.at < symptom_at)
        # `mp.spawn` prints the first exception only after it has ended the other processes.
        if (is_first or (error.spawn_index is not None and not context.timed_out_calls)) and _is_fatal(context, error):
            own[process] = error
    return list(own.values())


def caught(context: LogContext) -> list[PrintedException]:
    """A worker's own exceptions that are not known to have ended it, as when it prints one and then exits."""
    errors = context.events_of(PrintedException)[-256:]
    own = [error for error in errors if origin(error) in (Origin.OWN, Origin.OWN_CONNECTION) and _is_of_a_worker(error)]
    return [error for error in own if not exceptions.is_of_a_child(error.type) and not _is_cut(context, error)]


def of_launchers(context: LogContext) -> list[PrintedException]:
    """Those that ended a launcher for a reason of its own, such as a wrong option."""
    uncaught = (error for error in context.events_of(PrintedException) if error.outermost and not error.ignored)
    own = (error for error in uncaught if origin(error) is Origin.OWN and not exceptions.is_of_a_child(error.type))
    return [error for error in own if _is_of_a_launcher(error)]


def _is_cut(context: LogContext, error: PrintedException) -> bool:
    return is_near_the_end(context, error, 0) and _may_be_cut(error)


def _is_of_a_launcher(error: PrintedException) -> bool:
    return error.stack is not None and any(frame.file.endswith(_LAUNCHERS) for frame in error.stack.frames)


def _is_of_a_worker(error: PrintedException) -> bool:
    return not (error.ignored or error.thread_name or _is_of_a_launcher(error))


def _is_fatal(context: LogContext, error: PrintedException) -> bool:
    if not _is_of_a_worker(error) or follows_failed_start(context, error):
        return False
    if error.spawn_index is not None or error.type in _FATAL_TYPES:
        return True
    if error.outermost is False or exceptions.is_of_a_child(error.type) and error.rank is None:
        return False
    troubled = bool(context.symptoms or context.events_of(WorkerEnded))
    if error.rank is not None:
        return troubled or not context.messages(MessageKind.EXITING) or bool(error.outermost)
    if context.timed_out_calls and _ended_a_child(error):
        return not went_on(context, error)
    # Once torch prefixes uncaught exceptions with the rank, one without a prefix was caught, or is a helper's.
    prefixed = any(event.rank is not None for event in context.symptoms[:64] if event.file == error.file)
    is_last = not went_on(context, error) and (troubled or is_near_the_end(context, error, _LAST_LINES))
    return is_last and not prefixed and (bool(error.outermost) or "out of memory" in error.message)


def _ended_a_child(error: PrintedException) -> bool:
    """`multiprocessing` prints a child's exception itself, so even that of a rank has no prefix."""
    stack = error.stack
    return bool(stack and stack.frames[-1].function == "_bootstrap" and not any(map(stack.passes, _HELPERS)))


def _attributed(context: LogContext, errors: list[PrintedException]) -> list[PrintedException]:
    """Exceptions without a rank are those of as many workers that exited with 1, or that the others wait for."""
    if not errors or any(error.rank is not None or gist(error) != gist(errors[0]) for error in errors):
        return errors
    first, count = errors[0], max(copies(context, errors[0]), 1)
    exits = {event.rank for event in context.events_of(WorkerEnded) if event.code == 1 and event.launcher == "torchrun"}
    exits -= {None, *context.victims}
    unplaced = any(
        error.known and error.rank is None and error.outermost for error in context.events_of(PrintedException)
    )
    if len(exits) == count and not unplaced and (count == 1 or _are_of_several(context, first)):
        return [replace(first, rank=rank) for rank in sorted(exits, key=lambda rank: rank or 0)]
    absent = _awaited(context)
    if len(absent) == count:
        return [replace(first, rank=rank, outermost=None) for rank in sorted(absent)]  # which makes it only likely
    return errors


def _are_of_several(context: LogContext, error: PrintedException) -> bool:
    """Whether its copies are each another process's. One can print it twice, as with wandb, but alike and in turn."""
    alike = _alike(context, error)
    return len(alike) > 2 or alike[0].message != alike[-1].message or any(each.mixed_stack for each in alike)


def _awaited(context: LogContext) -> set[int]:
    """The ranks that missed a barrier of the whole job, or else the only ones that do not time out."""
    if barriers := context.messages(MessageKind.BARRIER_MISSED):
        in_world = all(each.rank in (None, 0) for each in barriers) and any(each.rank == 0 for each in barriers)
        return {rank for each in barriers for rank in numbers(each.values[0])} if in_world else set()
    waits = context.timed_out_calls
    is_placed = bool(waits and context.size) and all(wait.event.rank is not None for wait in waits)
    return without_symptoms(context) if is_placed else set()


def gist(error: PrintedException) -> tuple[str, str]:
    """Equal for one error in several ranks, whose devices and sizes differ."""
    return error.type, _NUMBER.sub("", error.message[:_TELLING_CHARS])[: _TELLING_CHARS // 2]


def copies(context: LogContext, error: PrintedException) -> int:
    """How often it ended a process. Without prefixes that is all that tells several ranks from one."""
    return len(_alike(context, error))


def _alike(context: LogContext, error: PrintedException) -> list[PrintedException]:
    unranked = (each for each in context.events_of(PrintedException) if each.rank is None and not each.quoted)
    alike = [each for each in unranked if gist(each) == gist(error)]
    return [each for each in alike if each.outermost is not False] or alike
