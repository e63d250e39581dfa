"""Records the creation, timeouts and destruction of worlds and groups. It holds only weak references to them."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import time
import weakref
import zlib
from types import ModuleType
from typing import Any, Callable, Dict, List, Optional, Tuple

from . import frames, patching, stores, torch_compat
from .recorder import Recorder

Arguments = Dict[str, Any]
MOST_PATTERNS = 1024


class RecordedGroup:
    def __init__(self, number: int, log: Optional[str]) -> None:
        self.number = number
        self.positions: Dict[Any, List[int]] = {}  # calls so far, by device type and, for p2p, (op, peer)
        self.reference: Any = None
        self.sequences: Dict[str, str] = {}  # by device type: the first type that has the same backend object
        self.queuing: List[str] = []  # the device types whose calls return before they have run
        self.flight_recorder: Optional[str] = None
        self.timeouts: Dict[str, float] = {}  # by device type, as it was made
        self.changed_timeouts: Dict[str, float] = {}
        self.pid, self.log = os.getpid(), log
        self.name, self.opened_ns = "", time.time_ns()

    def queued_calls(self) -> int:
        return sum(count[0] for (kind, _), count in list(self.positions.items()) if kind in self.queuing)


class Creation:
    """A group that a thread is making."""

    def __init__(self, number: int, ranks: Optional[List[int]]) -> None:
        self.number, self.ranks, self.is_named = number, ranks, False


class RecordedWorld:
    """The default group, and what has been made in it."""

    def __init__(self, number: int, rank: int) -> None:
        self.number, self.rank = number, rank
        self.checksum = 0  # over the members of the groups that all ranks must make
        self.patterns: Dict[Any, Tuple[int, Any]] = {}  # an id, and the code objects whose ids the key holds

    def count_in(self, members: Any, given: Any) -> int:
        """Returns the new checksum. After members that were given and could not be read, it equals no other rank's."""
        text = repr(os.urandom(8) if members is None and given is not None else members)
        self.checksum = zlib.crc32(text.encode(), self.checksum)
        return self.checksum


live: Dict[int, RecordedGroup] = {}  # by the id of torch's object
_inherited: Dict[int, RecordedGroup] = {}  # likewise, those of the processes from which this one was forked
any_ended = [False]  # whether a group whose backend queues its calls has been destroyed or freed
_numbers = itertools.count()
_world: List[Optional[RecordedWorld]] = [None]
_pattern_ids = itertools.count(1)


def install(recorder: Recorder, c10d: ModuleType) -> None:
    recorder.on_fork.append(_forget)
    creators = {"init_process_group": _world_fields, "split_group": _split_fields, "_new_group_with_tag": _group_fields}
    if not hasattr(c10d, "_new_group_with_tag"):
        creators["new_group"] = _group_fields
    creators["_new_process_group_helper"] = _helper_fields
    for name, fields in creators.items():
        patching.replace(c10d, name, _creating(recorder, fields))
    patching.replace(c10d, "destroy_process_group", lambda original: _destroying(recorder, original))


def find(recorder: Recorder, process_group: Any) -> RecordedGroup:
    """Record a group whose creation we did not see, as a world of its own that is identified by its store."""
    number = next(_numbers)
    store = process_group.get_group_store() if hasattr(process_group, "get_group_store") else None
    fields = {"store": stores.identity(store), "rank": process_group.rank(), "size": process_group.size()}
    original = _inherited.get(id(process_group))
    if original is not None and original.log and original.reference() is process_group:
        fields["inherited"] = [original.log, original.number]
    recorder.fact("opening", True, group=number, how="found", **fields)
    return _opened(recorder, number, process_group)


def positions() -> List[List[Any]]:
    """How many calls each sequence has had, so that a log with a gap can still be paired."""
    return [
        [group.number, device_type, *(message or (None, None)), count[0]]
        for group in list(live.values())
        for (device_type, message), count in list(group.positions.items())
    ]


def _forget() -> None:
    for key, group in list(live.items()):
        if group.pid != os.getpid():  # a log also ends without a fork
            _inherited.setdefault(key, group)
    live.clear()
    _world[0] = None


def _creating(recorder: Recorder, fields: Callable[[Arguments], Arguments]) -> Callable[[Any], Callable[..., Any]]:
    def make(original: Any) -> Callable[..., Any]:
        signature = inspect.signature(original)

        def create(*args: Any, **kwargs: Any) -> Any:
            opening = recorder.attempt(_opening, recorder, fields, signature, args, kwargs) if recorder.open() else None
            if opening is None:
                return original(*args, **kwargs)
            creation, watched = opening
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                recorder.attempt(_failed, recorder, creation.number, error)
                raise
            finally:
                fingerprint = watched and watched.end()
            recorder.attempt(_created, recorder, creation, fields is _world_fields, result, fingerprint)
            return result

        return create

    return make


def _opening(
    recorder: Recorder, fields: Any, signature: inspect.Signature, args: Any, kwargs: Any
) -> Optional[Tuple[Creation, Optional[stores.StoreWatcher]]]:
    state = recorder.state()
    try:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        if state.creating is not None:
            if fields is _helper_fields:
                _named(recorder, state.creating, arguments)
            return None
        own = fields(arguments)
    except (TypeError, ValueError, LookupError):  # torch is about to reject these arguments itself
        return None
    timeout, backend, device = (arguments.get(name) for name in ("timeout", "backend", "device_id"))
    own.update(
        backend=None if backend is None else str(backend),
        device_id=None if device is None else str(device),
        timeout_s=timeout.total_seconds() if hasattr(timeout, "total_seconds") else None,  # type: ignore[union-attr]
        role=arguments.get("group_desc"),
    )
    state.creating = creation = Creation(next(_numbers), own.get("ranks"))
    world = _world[0] if "world" in own else None
    place = {"group": creation.number}
    if world and not own.get("local_sync"):
        place["checksum"] = world.count_in(own.get("split") or creation.ranks, arguments.get("ranks"))
    if world and own["how"] == "new_group" and creation.ranks and _leaves_out(creation.ranks, world.rank):
        recorder.fact("opening", True, pattern=_pattern(recorder, world, own), first=creation.ranks[0], **place)
    else:
        recorder.fact("opening", True, stack=frames.here(), **own, **place)
    if fields is _helper_fields:
        _named(recorder, creation, arguments)
    return creation, stores.StoreWatcher() if own.get("python_store") else None


def _leaves_out(ranks: List[int], rank: int) -> bool:
    return rank not in ranks and 0 <= ranks[0] < 1 << 31


def _pattern(recorder: Recorder, world: RecordedWorld, own: Arguments) -> int:
    """The id of all that a loop's calls of `new_group` share. Their members differ only by where they start."""
    first = own["ranks"][0]
    shared = {**own, "ranks": tuple([rank - first for rank in own["ranks"]]), "role": own["role"] and str(own["role"])}
    key = (frames.key(sys._getframe()), *shared.values())
    if key not in world.patterns:
        if len(world.patterns) >= MOST_PATTERNS:
            world.patterns.clear()
        number = next(_pattern_ids)
        recorder.fact("pattern", True, id=number, stack=frames.here(), **shared)
        world.patterns[key] = number, [frame.f_code for frame in frames.walk(sys._getframe())]
    return world.patterns[key][0]


def _world_fields(arguments: Arguments) -> Arguments:
    def given(name: str, variable: str) -> Optional[int]:
        value = int(arguments.get(name, -1))
        if value >= 0:
            return value
        text = os.environ.get(variable, "") if arguments.get("init_method") in (None, "env://") else ""
        return int(text) if text.isdigit() else None

    store = arguments.get("store")
    where = stores.identity(store) if store is not None else stores.identity_of_url(arguments.get("init_method"))
    own = {"rank": given("rank", "RANK"), "size": given("world_size", "WORLD_SIZE")}
    return {"how": "init_process_group", "store": where, "python_store": stores.is_python(store), **own}


def _group_fields(arguments: Arguments) -> Arguments:
    ranks = arguments.get("ranks")
    if _world[0] is None:
        raise LookupError("no world")
    # Only these can be read without using up an iterator or reading a tensor; the rest is known once it is named.
    members = [int(rank) for rank in ranks] if isinstance(ranks, (list, tuple, range, set)) else None
    if members and arguments.get("sort_ranks", True):
        members.sort()
    local_sync = bool(arguments.get("use_local_synchronization"))
    return {"how": "new_group", "world": _world[0].number, "ranks": members, "local_sync": local_sync}


def _split_fields(arguments: Arguments) -> Arguments:
    c10d = torch_compat.c10d()
    parent = arguments.get("parent_pg") or c10d.GroupMember.WORLD
    if parent is None or _world[0] is None:
        raise LookupError("no world")
    of_parent = c10d.get_process_group_ranks(parent)
    lists = [[of_parent[rank] for rank in ranks] for ranks in arguments.get("split_ranks") or ()]
    own = next((ranks for ranks in lists if c10d.get_rank() in ranks), [])
    return {"how": "split_group", "world": _world[0].number, "ranks": own, "split": lists, "parent": of_parent}


def _helper_fields(arguments: Arguments) -> Arguments:
    """A job that calls `_new_process_group_helper` itself makes a new world, out of processes of any others."""
    store = "%s/%s" % (stores.identity(arguments["store"]), arguments.get("group_name"))
    own = {"rank": arguments.get("group_rank"), "size": arguments.get("group_size")}
    python_store = stores.is_python(arguments["store"])
    return {"how": "_new_process_group_helper", "store": store, "python_store": python_store, **own}


def _named(recorder: Recorder, creation: Creation, arguments: Arguments) -> None:
    """Of the arguments of `_new_process_group_helper`, it writes what the `opening` fact may lack."""
    ranks, fields = list(map(int, arguments.get("global_ranks_in_group") or ())), {}
    if not ranks or ranks != creation.ranks:
        fields = {"ranks": ranks or None, "rank": arguments.get("group_rank"), "size": arguments.get("group_size")}
    creation.is_named = True
    recorder.fact("named", True, group=creation.number, name=str(arguments.get("group_name")), **fields)


def _failed(recorder: Recorder, number: int, error: BaseException) -> None:
    recorder.state().creating = None
    recorder.fact("opened", True, group=number, error=frames.summary(error))


def _created(recorder: Recorder, creation: Creation, is_world: bool, result: Any, fingerprint: Optional[str]) -> None:
    recorder.state().creating = None
    c10d, number = torch_compat.c10d(), creation.number
    if is_world:
        result = c10d.GroupMember.WORLD
        _world[0] = RecordedWorld(number, -1 if result is None else result.rank())
    elif isinstance(result, tuple):
        result = result[0]
    if not isinstance(result, c10d.ProcessGroup) or id(result) in live:
        recorder.fact("opened", True, group=number)
        return
    world = None if is_world or creation.is_named else getattr(c10d, "_world", None)
    if world is not None and result in world.pg_group_ranks and result in world.pg_names:
        ranks = sorted(world.pg_group_ranks[result], key=world.pg_group_ranks[result].get)
        recorder.fact("named", True, group=number, name=str(world.pg_names[result]), ranks=ranks)
    _opened(recorder, number, result, fingerprint=fingerprint)


def _opened(recorder: Recorder, number: int, process_group: Any, **more: Any) -> RecordedGroup:
    group, key = RecordedGroup(number, recorder.opened.log_name if recorder.opened else None), id(process_group)
    objects = torch_compat.backend_objects(process_group) if torch_compat.has_dispatcher_hook() else {}
    backends = torch_compat.describe_backends(process_group, objects) if torch_compat.has_dispatcher_hook() else []
    for kind, backend in objects.items():
        group.sequences[kind] = min(other for other in objects if objects[other] is backend)
    group.queuing = [str(kind) for kind, name, _ in backends if name not in ("gloo", "fake")]
    if "cuda" in objects:
        group.flight_recorder = torch_compat.flight_recorder_of(objects["cuda"])
        group.name = str(getattr(process_group, "group_name", "")) if group.flight_recorder else ""
    queues = bool(group.queuing)

    def freed(_: Any, table: Dict[int, RecordedGroup] = live, ended: List[bool] = any_ended) -> None:
        table.pop(key, None)
        ended[0] |= queues

    group.reference = weakref.ref(process_group, freed)
    live[key] = group
    group.timeouts = torch_compat.timeouts_of(process_group) if objects else {}
    timeout_s = max(group.timeouts.values(), default=None)
    bound = getattr(process_group, "bound_device_id", None) is not None
    recorder.fact("opened", True, group=number, backends=backends, timeout_s=timeout_s, bound=bound, **more)
    return group


def _destroying(recorder: Recorder, original: Any) -> Callable[..., Any]:
    def destroy(*args: Any, **kwargs: Any) -> Any:
        number = recorder.attempt(_closing, recorder, args[0] if args else kwargs.get("group"))
        try:
            return original(*args, **kwargs)
        finally:
            if number is not None:
                recorder.attempt(lambda: recorder.gpu_timer.read())
                recorder.attempt(lambda: recorder.fact("closed", True, group=number))

    return destroy


def _closing(recorder: Recorder, process_group: Any) -> Optional[int]:
    group = live.get(id(torch_compat.c10d().GroupMember.WORLD if process_group is None else process_group))
    if group is None:
        return None
    is_world = _world[0] is not None and group.number == _world[0].number
    any_ended[0] |= bool(group.queuing) or is_world
    if is_world:
        _world[0] = None
    recorder.state()
    recorder.end_trace()
    recorder.fact("closing", True, group=group.number, stack=frames.here(), handling=frames.handling())
    return group.number


def watch_timeouts(recorder: Recorder) -> None:
    """A call keeps the timeout that it started with, so a change that is undone again must be seen too."""
    for owner, name in torch_compat.timeout_setters():
        patching.after(owner, name, lambda *_, **__: recorder.attempt(changed_timeouts, recorder))


def changed_timeouts(recorder: Recorder) -> List[List[Any]]:
    """Read all timeouts again. Returns group, device type and seconds of each that has changed since creation."""
    groups = list(live.values())
    for group in groups:
        process_group = group.reference()
        if process_group is None or not group.timeouts:
            continue
        now = torch_compat.timeouts_of(process_group)
        differing = {kind: seconds for kind, seconds in now.items() if seconds != group.timeouts.get(kind)}
        if differing != group.changed_timeouts:
            group.changed_timeouts, recorder.signatures = differing, {}  # a signature holds its call's timeout
    return [[group.number, kind, seconds] for group in groups for kind, seconds in group.changed_timeouts.items()]
