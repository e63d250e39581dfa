"""Builds the stand-in for the torch of this Python, unless that is done, and prints the variables that load it."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("GPUSIM_CACHE") or CACHES / "gpusim").resolve()
COMPILER = os.environ.get("CXX", "g++")


def find_torch():
    """The folder of this Python's torch, or None if that is no CUDA build."""
    spec = importlib.util.find_spec("torch")
    torch = Path(spec.origin).parent if spec and spec.origin else None
    return torch if torch and (torch / "lib" / "libtorch_cuda.so").exists() else None


def lacking():
    """Why the stand-in cannot be built here, or None."""
    if find_torch() is None:
        return f"{sys.executable} has no CUDA build of torch"
    return None if shutil.which(COMPILER) else f"{COMPILER} is not on PATH"


def cuda_headers(packages):
    """The runtime's wheel lacks the folder `crt`, which triton's has."""
    folders = [*sorted(packages.glob("nvidia/*/include")), packages / "triton/backends/nvidia/include"]
    return [f"-isystem{folder}" for folder in folders]


def library(name, sources, options, torch):
    """Compiles the sources as one unit, which takes a fraction of the time."""
    digest = hashlib.sha256(repr(options).encode() + (torch / "version.py").read_bytes())
    for path in [*sources, *sorted(HERE.glob("*/*.h"))]:
        digest.update(path.read_bytes())
    target = CACHE / digest.hexdigest()[:16] / name
    if not target.exists():
        print(f"gpusim: building {name}", file=sys.stderr)
        target.parent.mkdir(exist_ok=True)
        unit, draft = "".join(f'#include "{path}"\n' for path in sources), target.with_suffix(".draft")
        command = [COMPILER, "-std=c++20", "-shared", "-fPIC", "-pthread", "-Wall", "-xc++", "-"]
        if subprocess.run([*command, *options, "-o", draft], input=unit, text=True).returncode:
            sys.exit(f"gpusim: {name} did not compile")
        draft.rename(target)
    return target


def libraries():
    """The one to preload and the one that computes values. Of several processes, one builds and the others wait."""
    torch = find_torch()
    headers = cuda_headers(torch.parent)
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        sources = sorted([*HERE.glob("cuda/*.cpp"), *HERE.glob("nccl/*.cpp")])
        core = library("libcuda.so.1", sources, ["-O1", *headers, "-Wl,-soname,libcuda.so.1", "-ldl"], torch)
        if not (alias := core.with_name("libnvidia-ml.so.1")).exists():
            alias.symlink_to(core.name)
        against_torch = [f"-isystem{torch}/include", f"-L{torch}/lib", "-ltorch_cpu", "-lc10"]
        values = library("values.so", [HERE / "values/values.cpp"], ["-DNDEBUG", *headers, *against_torch], torch)
    return core, values


def variables():
    """What a command needs in its environment to run on the stand-in."""
    core, values = libraries()
    first = {"LD_PRELOAD": str(core), "LD_LIBRARY_PATH": str(core.parent)}
    paths = {name: ":".join(filter(None, [ours, os.environ.get(name)])) for name, ours in first.items()}
    return {**paths, "GPUSIM_VALUES_LIBRARY": str(values)}


if __name__ == "__main__":
    if reason := lacking():
        sys.exit(f"gpusim: {reason}")
    print(*(f"{name}={value}" for name, value in variables().items()), sep="\n")
