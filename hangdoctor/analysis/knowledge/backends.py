"""How each backend pairs and blocks. No other module asks which backend it is dealing with."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from hangdoctor.analysis.knowledge import gloo_routes
from hangdoctor.analysis.knowledge.rule import ONE_KERNEL, WaitRule
from hangdoctor.model.facts import Started

ABOUT_THE_TIMEOUT = 0.8  # by default, torch aborts a rank whose watchdog is itself stuck after 480 s of the 600


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendRules:
    name: str
    releases: str = ""
    queued: bool = False  # calls return at once and run in order on a device
    tags: bool = True
    any_source: bool = True
    cpu_tensors: bool = True
    lazy_communicator: bool = False  # a group's is made at its first use
    pair_communicators: bool = False  # unbatched messages run on one per pair, made at first use
    creation_waits: bool = True
    non_members_split: bool = False
    splits_for_gloo: bool = True  # they do so even for a group of another backend
    members_split: str | None = None  # `at creation` or `at first use`
    always_bound: bool = False  # to a device, even without `device_id`
    wait_blocks_host: bool = True
    one_kernel: WaitRule | None = None
    shares_gpus: bool = True
    default_timeout_s: float = 1800
    inferred: bool = False  # true of every rule here

    def watchdog_after_s(self, timeout_s: float | None) -> float | None:
        """How long a wait with that timeout lasts before a watchdog may abort the rank. None if it raises instead."""
        return ABOUT_THE_TIMEOUT * (timeout_s or self.default_timeout_s) if self.queued else None

    def needs(self, op: str, member: int, root: int | None, size: int, elements: int | None) -> set[int] | None:
        """The group ranks without which one member's collective cannot complete; None for all of them."""
        if self.queued and op == "all_to_all":
            return set()  # it is made of sends and receives, any of which may be empty
        if root is None:
            return None
        if self.queued:
            return (None if member == root else set()) if op in ("reduce", "gather") else {root} - {member}
        return gloo_routes.needs(op, member, root, size, elements)


GLOO = BackendRules(name="Gloo")
# For these we only compare the calls.
UNKNOWN = BackendRules(name="this backend", queued=True, wait_blocks_host=False, creation_waits=False, inferred=True)

_NCCL = BackendRules(
    name="NCCL",
    queued=True,
    tags=False,
    any_source=False,
    cpu_tensors=False,
    creation_waits=False,
    wait_blocks_host=False,
    one_kernel=ONE_KERNEL,
    shares_gpus=False,
    default_timeout_s=600,
)
LAZY = replace(
    _NCCL, releases="torch 1.13 to 2.14 without `device_id`", lazy_communicator=True, pair_communicators=True
)
EAGER = replace(
    _NCCL, releases="torch 2.9 to 2.14 with `device_id`", non_members_split=True, members_split="at creation"
)
EAGER_OLD = replace(EAGER, releases="torch 2.3 to 2.8 with `device_id`", pair_communicators=True)
NCCL2 = replace(EAGER, releases="torch 2.15 and later", creation_waits=True, splits_for_gloo=False, always_bound=True)
_LEGACY_CLASS, _NCCL2_CLASS = "ProcessGroupNCCL", "ProcessGroupNCCL2"


def release(version: str | None) -> tuple[int, int] | None:
    found = re.match(r"(\d+)\.(\d+)", version or "")
    return (int(found[1]), int(found[2])) if found else None


def by_name(backend: str | None) -> BackendRules:
    """For evidence that gives only the backend's name, which does not tell NCCL's releases apart."""
    return GLOO if backend == "gloo" else UNKNOWN


def recorded(
    backend: str | None, cls: str | None, started: Started | None, *, bound: bool, world: bool
) -> BackendRules:
    """The rules of a backend as it was recorded. `bound` says that its group has a `device_id`."""
    if backend not in ("nccl", "nccl2", "nccl-legacy", "nccl-lazy") or (started and started.hip):
        return by_name(backend)
    env = dict(started.env) if started else {}
    version = release(started.torch if started else None)
    if backend == "nccl-lazy":
        rules = replace(NCCL2, pair_communicators=True, releases="the `nccl-lazy` backend", inferred=True)
    elif backend == "nccl2" or cls == _NCCL2_CLASS:
        rules = NCCL2
    elif cls not in (None, _LEGACY_CLASS):  # another library's backend under NCCL's name, such as torchcomms'
        rules = replace(profile(version, bound=bound, world=world), inferred=True)
    elif backend == "nccl-legacy" or cls is not None or not _is_on(env.get("TORCH_DIST_USE_NCCL2", "1")):
        rules = _legacy(version, bound=bound, world=world)
    else:
        rules = profile(version, bound=bound, world=world)
    blocking = _is_on(env.get("TORCH_NCCL_BLOCKING_WAIT", env.get("NCCL_BLOCKING_WAIT", "")))
    return replace(rules, wait_blocks_host=blocking, shares_gpus=env.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1")


def profile(version: tuple[int, int] | None, *, bound: bool, world: bool) -> BackendRules:
    """What the backend `nccl` means in that release of torch."""
    if version is not None and version >= (2, 15):
        return NCCL2
    return _legacy(version, bound=bound, world=world)


def without_splits(rules: BackendRules) -> BackendRules:
    """For a group whose world has no communicator to split: its members make one among themselves."""
    if rules.members_split is None:
        return rules
    waits = rules.members_split == "at creation"
    return replace(rules, non_members_split=False, members_split=None, creation_waits=waits)


def _is_on(setting: str) -> bool:
    return setting.lower() in ("1", "y", "yes", "t", "true")


def _legacy(version: tuple[int, int] | None, *, bound: bool, world: bool) -> BackendRules:
    if version is None:
        return replace(LAZY, inferred=True)
    if not bound or version < (2, 3):
        return LAZY
    if version >= (2, 9):
        return EAGER
    if version < (2, 6) and not world:
        return replace(EAGER_OLD, lazy_communicator=True, members_split="at first use")
    return replace(EAGER_OLD, inferred=version == (2, 7))
