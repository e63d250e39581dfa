"""The first fact of a log: which process this is, and the settings that decide how its backend behaves."""

from __future__ import annotations

import os
import re
import socket
import sys
import time
from typing import Any, Dict, List

from . import torch_compat

PREFIXES = ("TORCH_NCCL_", "TORCH_DIST_", "TORCH_FR_", "TORCH_GLOO_", "NCCL_")
VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "SLURM_JOB_ID",
    "SLURM_RESTART_COUNT",
)
# These may be imported only after the first group has been made.
FRAMEWORKS = ("accelerate", "colossalai", "deepspeed", "lightning", "megatron", "torchmetrics", "transformers")
_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|KEY")
_LOADED_NS = time.time_ns()


def log_name() -> str:
    return "%s-%d-%x" % (re.sub(r"[^\w.]", "_", socket.gethostname())[:64], os.getpid(), time.time_ns())


def _addresses() -> List[str]:
    """This host's own IPv4 addresses, with no look-up of any name."""
    try:
        with open("/proc/net/fib_trie") as table:
            found = re.findall(r"([\d.]+)\n\s+/32 host LOCAL", table.read(1 << 20))
    except OSError:
        return []
    return sorted({address for address in found if not address.startswith("127.")})[:32]


def _packages() -> Dict[str, str]:
    """Versions of the packages in use, from the listings that Python's importer has already made."""
    found = {}
    for entry in reversed(sys.path):
        for name in list(getattr(sys.path_importer_cache.get(entry), "_path_cache", ())):
            package, _, version = name[: -len(".dist-info")].replace("_core-", "-").partition("-")
            if name.endswith(".dist-info") and (package in sys.modules or package in FRAMEWORKS):
                found[package] = version
    return found


def started() -> Dict[str, Any]:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    listed = {name: value for name, value in os.environ.items() if name in VARIABLES or name.startswith(PREFIXES)}
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = None
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "launcher_pid": os.getppid() if os.getsid(0) == os.getpid() else None,  # torchrun gives each rank a session
        "attempt": int(attempt) if attempt.isdigit() else 0,
        "started_ns": _LOADED_NS,
        "utc_offset_s": time.localtime().tm_gmtoff,
        "cwd": cwd,
        "python": "%d.%d.%d" % sys.version_info[:3],
        "executable": sys.executable,
        "packages": _packages(),
        "addresses": _addresses(),
        "stdlib": os.path.dirname(os.__file__),
        "torch_path": os.path.dirname(torch_compat.torch().__file__),
        "env": {name: value for name, value in listed.items() if not _SECRET.search(name)},
        **torch_compat.build_facts(),
    }
