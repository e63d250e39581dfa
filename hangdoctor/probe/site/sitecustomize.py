"""Python imports this at start-up, because its folder is first on PYTHONPATH.

It costs nothing until the job imports torch.distributed, is harmless in any Python from 2.7 on, and then hands over
to the sitecustomize that it hides.
"""

import os
import sys

MYPY = False
if MYPY:
    from typing import Any  # noqa: F401

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_hangdoctor_probe"
_WATCHED = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",
)


def _imported(module):
    # type: (Any) -> None
    try:
        if _PACKAGE not in sys.modules:
            package = type(sys)(_PACKAGE)
            package.__path__ = [os.path.join(_HERE, "modules")]
            sys.modules[_PACKAGE] = package
        __import__(_PACKAGE + ".boot", fromlist=["imported"]).imported(module, _HERE)
    except Exception as error:
        if not _Finder.warned and sys.stderr is not None:
            _Finder.warned = True
            sys.stderr.write("hangdoctor: process %d is not recorded: %r\n" % (os.getpid(), error))


class _Loader(object):
    def __init__(self, loader):
        # type: (Any) -> None
        self.loader = loader

    def __getattr__(self, name):
        # type: (str) -> Any
        return getattr(self.loader, name)

    def exec_module(self, module):
        # type: (Any) -> None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _imported(module)


class _Finder(object):
    is_hangdoctor = True
    warned = False
    searching = False
    module = None  # type: Any

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name not in _WATCHED or self.searching:
            return None
        self.searching = True  # another hook may ask every finder in turn, as we do
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self.searching = False

    def invalidate_caches(self):
        # type: () -> None
        pass


def _chain():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize", None)  # type: Any
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        _Finder.module = ours  # Python 2 empties a module that nothing refers to
        sys.modules.setdefault("sitecustomize", ours)


if sys.version_info >= (3, 7) and not any(getattr(finder, "is_hangdoctor", False) is True for finder in sys.meta_path):
    sys.meta_path.insert(0, _Finder())
if __name__ == "sitecustomize":  # the pytest plugin loads this file into a Python that has already started
    _chain()
