"""The launcher of `--ranks`: `python launcher.py RANKS (SCRIPT | -m MODULE) [ARGUMENTS]`.

It imports torch once and forks the ranks, which then share its memory. In all else it behaves as torchrun does on
nodes of 8 GPUs. It is run as a file from among the probe's modules, so no recorded stack shows its frames.
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # our modules must not hide the job's, or Python's

import atexit
import builtins
import contextlib
import ctypes
import gc
import importlib
import io
import os
import runpy
import signal
import socket
import threading
import time
import types
import weakref
from importlib.machinery import SourceFileLoader
from typing import Any, NoReturn

RANKS_PER_NODE = 8
HOST = "127.0.0.1"
# Each rank would import these by itself: an optimizer needs Dynamo, and a dispatch mode needs DTensor.
SHARED_MODULES = ("torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp", "torch.distributed.pipelining")
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
POLL_S, GRACE_S = 0.1, 30.0  # as torchrun has them
NICENESS = 10  # hundreds of busy ranks must not starve their store, or the supervisor
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)
_exit = os._exit  # the probe replaces it


def launch(size: int) -> None:
    """Returns only in a rank."""
    with contextlib.suppress(OSError):
        os.setsid()  # Ctrl-C then reaches the ranks once, through us
    _end_with_parent(signal.SIGTERM)
    # The ranks can connect at once, though the store's thread must not start before the last fork.
    listener = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
    _describe_job(size, listener.getsockname()[1])
    _describe_rank(0, size)
    torch = _import_torch()
    ranks: dict[int, int] = {}  # by pid
    for rank in range(size):
        try:
            pid = os.fork()
        except OSError as error:
            _say(f"rank {rank} of {size} could not be started: {error.strerror}; ask for fewer `--ranks`")
            _end(ranks, signal.SIGKILL)
            _exit(1)
        if pid == 0:
            listener.close()
            return _become_rank(rank, size, torch)
        ranks[pid] = rank
    _serve(ranks, listener, torch)


def _end_with_parent(number: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def _describe_job(size: int, port: int) -> None:
    os.environ.update(
        MASTER_ADDR=HOST,
        MASTER_PORT=str(port),
        WORLD_SIZE=str(size),
        ROLE_NAME="default",
        ROLE_WORLD_SIZE=str(size),
        GROUP_WORLD_SIZE=str(-(-size // RANKS_PER_NODE)),
        TORCHELASTIC_RUN_ID=f"rehearsal-{os.getpid()}",
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_MAX_RESTARTS="0",
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    )
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")


def _describe_rank(rank: int, size: int) -> None:
    node, local_rank = divmod(rank, RANKS_PER_NODE)
    os.environ.update(
        RANK=str(rank),
        ROLE_RANK=str(rank),
        LOCAL_RANK=str(local_rank),
        GROUP_RANK=str(node),
        LOCAL_WORLD_SIZE=str(min(RANKS_PER_NODE, size - node * RANKS_PER_NODE)),
    )


def _import_torch() -> Any:
    gc.disable()
    import torch.distributed

    for name in SHARED_MODULES:
        with contextlib.suppress(Exception):  # a job that needs it will meet the error itself
            importlib.import_module(name)
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.atexit = False  # torch takes its operators apart at exit, which would copy 30 MB in each rank
    gc.freeze()  # a collection in a rank would otherwise write to, and so copy, every page of objects
    gc.enable()
    return torch


def _become_rank(rank: int, size: int, torch: Any) -> None:
    os.setpgid(0, 0)
    _end_with_parent(signal.SIGKILL)
    if size > RANKS_PER_NODE:
        os.nice(NICENESS)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # if the job does not fit, the supervisor must live to say so
    _describe_rank(rank, size)
    if recording := sys.modules.get("_hangdoctor_standin.recording"):
        recording.watch_start()
    # Ranks that were started apart draw different numbers, and some hangs come from just that.
    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _serve(ranks: dict[int, int], listener: socket.socket, torch: Any) -> NoReturn:
    """Hosts the store, which therefore outlives rank 0, until the ranks have ended."""
    received: list[int] = []
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    port = listener.getsockname()[1]
    _store = torch.distributed.TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while ranks:
        time.sleep(POLL_S)
        if received:
            _end(ranks, received[0])
            _exit(128 + received[0])
        if failed := [(rank, code) for rank, code in _reap(ranks) if code]:
            rank, code = failed[0]
            how = f"failed with exit code {code}" if code > 0 else f"was ended by signal {-code}"
            _say(f"rank {rank} {how}" + ("; ending the others" if ranks else ""))
            _end(ranks, signal.SIGTERM)
            _exit(1 if code > 0 else 128 - code)  # of a rank that has no log yet, this is all that is known
    _exit(0)


def _reap(ranks: dict[int, int]) -> list[tuple[int, int]]:
    """Takes out those that have ended, and returns each one's rank and exit code."""
    ended = []
    while ranks and (dead := os.waitpid(-1, os.WNOHANG))[0]:
        if dead[0] in ranks:
            ended.append((ranks.pop(dead[0]), os.waitstatus_to_exitcode(dead[1])))
    return ended


def _end(ranks: dict[int, int], first_signal: int) -> None:
    for number in (first_signal, signal.SIGKILL):
        for pid in ranks:
            try:
                os.killpg(pid, number)
            except OSError:  # it has no group of its own yet
                os.kill(pid, number)
        deadline = time.monotonic() + GRACE_S
        while ranks and time.monotonic() < deadline:
            time.sleep(POLL_S)
            _reap(ranks)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"hangdoctor: {line}\n".encode())


def prepare(words: list[str]) -> None:
    """Before any import, since a library may keep what it finds in `sys.argv`."""
    is_module = words[0] == "-m"
    sys.argv[:] = words[1:] if is_module else words
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0])))


def run_job(is_module: bool) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if is_module:
        vars(runpy)["_run_module_as_main"](sys.argv[0])  # what `python -m` itself calls
        return
    path = os.path.abspath(sys.argv[0])
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def exit_code(error: BaseException | None) -> int:
    """Does what Python does with whatever ends a script."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    whole = shown = error.__traceback__
    while shown is not None and shown.tb_frame.f_globals is globals():
        shown = shown.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, shown
    try:
        sys.excepthook(type(error), error.with_traceback(shown), shown)
    except SystemExit as request:
        return exit_code(request)
    except Exception:
        sys.__excepthook__(type(error), error, shown)
    error.with_traceback(whole)  # the probe knows an uncaught exception by its outermost frame
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def leave(code: int) -> NoReturn:
    """Python's own exit, short of taking the modules apart, which would copy all the memory that the ranks share."""
    with contextlib.suppress(BaseException):
        vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
    files = [each for each in gc.get_objects() if io.IOBase in type(each).__mro__ or type(each) in _BUFFERED]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()
    _libc.fflush(None)
    if code == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    _exit(code & 0xFF)


_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)

if __name__ == "__main__":
    sys.modules["_hangdoctor_launcher"] = sys.modules["__main__"]  # the job's module takes its place
    _size, *_words = sys.argv[1:]
    prepare(_words)
    launch(int(_size))
    _ending: BaseException | None = None
    try:
        run_job(_words[0] == "-m")
    except BaseException as _error:
        _ending = _error
    leave(exit_code(_ending))
