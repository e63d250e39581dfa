"""What an exception says in a headline, and the reason that the log holds where the exception itself gives none."""

from __future__ import annotations

import re
from dataclasses import replace

from hangdoctor.analysis.knowledge.exceptions import is_of_its_gpu
from hangdoctor.analysis.logs.context import LogContext
from hangdoctor.analysis.logs.timeline import lines_between, shortly_before
from hangdoctor.model.log_events import PrintedException
from hangdoctor.model.output_events import ErrorLogged, ErrorSource
from hangdoctor.model.stacks import Stack

_VAGUE = re.compile(
    r"API call failed|device-side assert|CUBLAS_STATUS_|CUDNN_STATUS_|unable to find an engine|NCCL [Ee]rror"
)
_HARMLESS_WARNING = re.compile(r"libibverbs|Connection closed by localRank|NET/Plugin|TUNER|^\[(?:Service|Proxy)")
_SENTENCE_END = re.compile(r"(?<=[A-Za-z')])\. (?=[A-Z])| ?\(run with NCCL_DEBUG| If reserved memory")
_PLACE_IN_TORCH = re.compile(r"^\[(?:PG |enforce fail at )[^\]]{0,200}\] (?:\. )?")
_PASSED_ON = re.compile(r"Caught \w+ in (?:DataLoader worker|replica|pin memory)")
_NEAR_LINES = 500  # the tracebacks of other ranks come between
_SHORTEST, _LONGEST = 30, 220


def brief(message: str) -> str:
    """Its first sentences."""
    text = _PLACE_IN_TORCH.sub("", " ".join(message.split()))
    end = next((found.start() for found in _SENTENCE_END.finditer(text) if found.start() >= _SHORTEST), None)
    return shortened(text[:end])


def shortened(text: str) -> str:
    """Cut between words. The end stays too, as it often names the cause."""
    if len(text) <= _LONGEST:
        return text
    head, tail = text[: _LONGEST * 2 // 3], text[-_LONGEST // 3 :]
    return f"{head.rsplit(' ', 1)[0]} ... {tail.split(' ', 1)[-1]}"


def name(error: PrintedException) -> str:
    return error.type.rpartition(".")[2]


def headline(error: PrintedException) -> str:
    what = brief(error.message)
    if not what and error.source and error.source.startswith("assert"):
        return f"`{name(error)}` at `{brief(error.source)}`"
    return f"`{name(error)}{': ' if what else ''}{what}`"


def logged_reason(context: LogContext, error: PrintedException) -> ErrorLogged | None:
    """What C++ or NCCL logged in the same process just before an exception that only says that something failed."""
    if error.reason or not _VAGUE.search(error.message):
        return None
    source = ErrorSource.NCCL if "NCCL" in error.message else ErrorSource.NATIVE
    near = [
        event
        for event in shortly_before(context.events_of(ErrorLogged), error, _NEAR_LINES)
        if event.source is source and event.rank in (None, error.rank) and not _HARMLESS_WARNING.search(event.reason)
    ]
    return min(near, key=lambda event: event.rank is None, default=None)


def reason(context: LogContext, error: PrintedException) -> str | None:
    logged = logged_reason(context, error)
    handled = cause(context, error)
    if handled and is_of_its_gpu(handled.message) and not is_of_its_gpu(error.message):
        return handled.message
    return logged.reason if logged else error.reason


def with_reason(context: LogContext, error: PrintedException) -> str:
    """`RuntimeError`, after `CUDA out of memory`."""
    why = reason(context, error)
    return f"`{name(error)}`, after `{brief(why)}`" if why else headline(error)


def original(context: LogContext, error: PrintedException) -> PrintedException:
    """With the words and frames of the exception that it passes on, as a DataLoader does for its workers."""
    if not _PASSED_ON.match(error.message):
        return error
    later = (
        each for each in context.events_of(PrintedException) if 0 < (lines_between(error, each) or 0) <= _NEAR_LINES
    )
    inner = next(
        (each for each in later if each.rank in (None, error.rank) and not _PASSED_ON.match(each.message)), None
    )
    if inner is None or name(inner) != name(error):
        return error
    frames = (*inner.stack.frames, *error.stack.frames) if inner.stack and error.stack else ()
    stack = Stack(frames) if frames else inner.stack
    return replace(error, message=inner.message, continuation=inner.continuation, source=inner.source, stack=stack)


def cause(context: LogContext, error: PrintedException) -> PrintedException | None:
    """The exception that the same process was handling, if that says something else."""
    if not error.chained:
        return None
    before = shortly_before(context.events_of(PrintedException), error, _NEAR_LINES)
    own = [each for each in before if each is not error and (each.rank, each.process) == (error.rank, error.process)]
    first = next((each for each in reversed(own) if not each.chained), None)
    return first if first and first.message not in error.message else None
