"""A rank dies of its own error. What a timeout, a lost peer or the launcher's signal brings about does not count."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import replace

from hangdoctor.analysis.knowledge.stack_patterns import call_in
from hangdoctor.analysis.logs.context import Hearing
from hangdoctor.model.diagnosis import Finding, Kind, Label
from hangdoctor.model.log_events import Reaped, Said, Signalled, TextRead, Threw, TimedOut, Topic
from hangdoctor.model.ranks import doing

_AFTERMATH_TYPES = re.compile(
    r"KeyboardInterrupt|SystemExit|SignalException|ChildFailedError|Process(Raised|Exited)Exception|BrokenPipeError"
    r"|Dist[A-Z]\w*Error|Rendezvous\w*Error|Ray\w*Error|Actor\w*Error|WorkerCrashedError"
)
_AFTERMATH = re.compile(
    r"\bNCCL\b|\bnccl[A-Z]|\b[Gg]loo\b|Socket Timeout|TCPStore|signal: Terminated|^Aborted|got signal"
    r"|Detected mismatch|DDP expects|finished reduction"
)
_LOOKS_OWN = re.compile(r"more than 1EB|peer GPU")
_IS_OWN = re.compile(r"out of memory|CUDA error: |unhandled cuda error")
_LOST_CONTACT = re.compile(r"EOFError|Connection|Broken pipe|[Tt]imed out|already in use")
_LAUNCHERS = (
    "distributed/run.py",
    "distributed/launch.py",
    "launcher/api.py",
    "commands/launch.py",
    "launcher/launch.py",
)
_BACKEND_CALLERS = ("distributed_c10d.py", "nn/parallel/distributed.py", "torch/autograd/__init__.py")
_CONTROL_FLOW = ("StopIteration", "KeyError", "AttributeError", "Empty", "ImportError", "ModuleNotFoundError")
_FATAL_TYPES = ("Fatal Python error", "CUDA error", "HIP error")
_MOST_KINDS = 16  # of exception
_OWN_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL")


def find(hearing: Hearing) -> Iterator[Finding]:
    alike: dict[str, list[Threw]] = {}
    errors = _attributed(hearing, _own_errors(hearing))
    deaths = [death for death in _deaths(hearing) if death.rank not in {threw.rank for threw in errors} - {None}]
    for threw in errors:
        if threw.rank is not None or not any(other.rank is not None for other in (*errors[:64], *deaths[:64])):
            alike.setdefault(threw.type, []).append(threw)
    for same in list(alike.values())[:_MOST_KINDS]:
        yield _raised(hearing, same)
    if deaths and (not errors or deaths[0].rank is not None):
        yield _killed(hearing, deaths)


def _is_aftermath(threw: Threw) -> bool:
    if threw.known or _LOOKS_OWN.search(threw.message):
        return True
    if _IS_OWN.search(threw.message):
        return False
    if _AFTERMATH_TYPES.search(threw.type) or _AFTERMATH.search(threw.message):
        return True
    if threw.type == "RuntimeError" and (".wait(" in (threw.source or "") or threw.message.startswith(("[/", "[../"))):
        return True  # from a backend, whatever became of its words
    if _LOST_CONTACT.search(f"{threw.type} {threw.message}"):  # with a data server it is the rank's own trouble
        files = [frame.file for frame in threw.stack.frames[:4]] if threw.stack else []
        return not files or any("multiprocessing/" in file or "torch/distributed/" in file for file in files)
    # Ranks that are out of step read each other's data as a size or a pickle.
    return (call_in(threw.stack) or "").endswith(("_object", "_object_list"))


def _may_be_cut(threw: Threw) -> bool:
    """At the end of a file, the words that mark a backend's error may be missing."""
    by_backend = threw.stack is None or any(map(threw.stack.passes, _BACKEND_CALLERS))
    return threw.type == "RuntimeError" and by_backend and not _IS_OWN.search(threw.message)


def _own_errors(hearing: Hearing) -> list[Threw]:
    """Of each speaker whose first trouble was its own, the exception that ended it."""
    first_symptom: dict[Hashable, int] = {}
    endings = [*hearing.of(Signalled), *hearing.remarks(Topic.INTERRUPTED, Topic.CANCELLED)]
    for said in hearing.symptoms:
        for key in (said.file, (said.file, said.rank)):
            first_symptom[key] = min(first_symptom.get(key, said.at), said.at)
    ending = {said.file: said.at for said in sorted(endings, key=lambda said: -said.at)}
    failed = {said.rank for said in hearing.of(Reaped) if said.first or said.code == 1} - {None}
    last_lines = {(read.file, read.line) for read in hearing.of(TextRead)}
    own: dict[Hashable, Threw] = {}
    for threw in hearing.of(Threw):
        speaker = threw.rank if threw.rank is not None else (threw.file, threw.process, threw.type, threw.message)
        if _is_aftermath(threw) or ((threw.file, threw.line) in last_lines and _may_be_cut(threw)):
            if threw.chained and speaker in own and own[speaker].type.endswith(_CONTROL_FLOW):
                del own[speaker]
            continue
        hurt = first_symptom.get(threw.file if threw.rank is None else (threw.file, threw.rank))
        if hurt is None and threw.rank in hearing.victims:  # in another file, so which came first is unknown
            continue
        late = ending.get(threw.file, threw.at) < threw.at and threw.rank not in failed
        if not late and (hurt is None or threw.at < hurt) and _is_fatal(hearing, threw):
            own[speaker] = threw
    return list(own.values())


def _is_fatal(hearing: Hearing, threw: Threw) -> bool:
    """Jobs also print exceptions that they go on from."""
    if threw.ignored or threw.thread_name or (threw.stack and any(map(threw.stack.passes, _LAUNCHERS))):
        return False
    if threw.spawn_index is not None or threw.type in _FATAL_TYPES:
        return True
    if threw.outermost is False or threw.type.endswith("CalledProcessError") and threw.rank is None:
        return False
    troubled = bool(hearing.symptoms or hearing.of(Reaped))
    if threw.rank is not None:
        return troubled or not hearing.remarks(Topic.EXITING) or bool(threw.outermost)
    # Once torch prefixes uncaught exceptions with the rank, one without a prefix was caught, or is a helper's.
    prefixed = any(said.rank is not None for said in hearing.symptoms[:64] if said.file == threw.file)
    return troubled and not prefixed and (bool(threw.outermost) or "out of memory" in threw.message)


def _attributed(hearing: Hearing, errors: list[Threw]) -> list[Threw]:
    """An exception without a rank is that of the only worker that exited with 1, if nobody else raised."""
    exits = {said.rank for said in hearing.of(Reaped) if said.code == 1 and said.launcher == "torchrun"}
    others = [threw for threw in hearing.of(Threw) if threw.known]
    if len(errors) == len(exits) == 1 and errors[0].rank is None and not others:
        return [replace(errors[0], rank=exits.pop())]
    return errors


def _deaths(hearing: Hearing) -> list[Reaped]:
    signalled = {(said.file, said.process, said.pid) for said in hearing.of(Signalled)}
    cancelled = hearing.remarks(Topic.CANCELLED, Topic.INTERRUPTED) and not hearing.remarks(Topic.HOST_OUT_OF_MEMORY)
    hurt = {said.file: said.at for said in sorted(hearing.of(TimedOut), key=lambda said: -said.at)}
    deaths = [
        said
        for said in hearing.of(Reaped)
        if said.signal in _OWN_SIGNALS
        and (said.file, said.process, said.pid) not in signalled
        and said.rank not in hearing.victims
        and (said.signal != "SIGKILL" or (said.first and not cancelled))
        and said.at < hurt.get(said.file, said.at + 1)
    ]
    return sorted(deaths, key=lambda said: said.rank is None)


def _raised(hearing: Hearing, errors: list[Threw]) -> Finding:
    ranks = {threw.rank for threw in errors if threw.rank is not None}
    first = errors[0]
    # With nobody left waiting, the ranks that printed nothing may have been stopped on their way to the same line.
    everywhere = len(ranks) > 1 and not hearing.symptoms and 2 * len(ranks) >= (hearing.size or len(hearing.ranks))
    what = re.split(r"(?<=[a-z])\. (?=[A-Z])", first.message)[0][:120]
    name = first.type.rpartition(".")[2]
    memory = "out of memory" in first.message
    return hearing.finding(
        Kind.RANK_CRASHED,
        f"{doing(ranks, 'dies')} of `{name}{': ' if what else ''}{what}`",
        "lower that rank's memory use: a smaller batch, shorter sequences or activation checkpointing"
        if memory
        else "fix this error; the other ranks' timeouts and lost connections only follow from it",
        on=[*errors[:2], *hearing.symptoms[:1]],
        proven=bool(ranks) and bool(first.outermost),
        culprits=() if everywhere else ranks,
        calls=[Label(tuple(sorted(ranks)), f"raises {name}", stack=first.stack), *hearing.wait_labels()],
        details=[_misleading_root(hearing, ranks), "every rank may fail in the same way" if everywhere else ""],
    )


def _killed(hearing: Hearing, deaths: list[Reaped]) -> Finding:
    first = deaths[0]
    ranks = {said.rank for said in deaths if said.rank is not None and said.signal == first.signal}
    memory: list[Said] = [*hearing.remarks(Topic.HOST_OUT_OF_MEMORY)]
    worker = "a worker" if first.local_rank is None else f"local rank {first.local_rank}"
    return hearing.finding(
        Kind.RANK_CRASHED,
        f"{doing(ranks, 'dies') if ranks else f'{worker} dies'} of {first.signal}"
        + (": its host ran out of memory" if memory else ""),
        "look for the kernel's out-of-memory killer (`dmesg -T`), and lower the job's use of host memory"
        if first.signal == "SIGKILL"
        else "rerun with PYTHONFAULTHANDLER=1, or under `hangdoctor run`, to see the rank and the line",
        on=[*deaths[:2], *memory[:1]],
        proven=bool(ranks),
        culprits=ranks,
        calls=hearing.wait_labels(),
        details=["" if ranks else f"{first.launcher} does not say which global rank it was"],
    )


def _misleading_root(hearing: Hearing, ranks: set[int]) -> str:
    roots = {said.rank for said in hearing.of(Reaped) if said.first and said.rank is not None} - ranks
    return "the launcher's `Root Cause` is only the first process that it saw die" if roots and ranks else ""
