"""Call stacks, and whose code each frame is."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

TORCH = "torch"
PYTHON = "python"
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]([^/\\]+?)(?:\.py$|[/\\])")
_STANDARD = re.compile(r"[/\\]lib(?:64)?[/\\]python\d\.\d+t?[/\\]|^<frozen |^<string>$")
_PROBE = re.compile(r"run-\d{8}-[^/]*/probe/modules/")  # on the tracebacks that a recorded job prints
_TORCHS_TESTS = "torch/testing/_internal/distributed/"
# A source checkout of torch, known by its subpackages: a user's folder can be named `torch` too.
_CHECKOUT = re.compile(
    r"/torch/(?:nn/(?:modules|parallel)/|nn/functional\.py|distributed/|autograd/|multiprocessing/|cuda/|amp/|fx/"
    r"|optim/(?:optimizer|adamw?|sgd|lr_scheduler)\.py|utils/(?:_|data/|checkpoint\.py)|serialization\.py"
    r"|_(?:dynamo|inductor|functorch|library|subclasses)/|_(?:tensor|ops|utils|compile)\.py)"
)
_GENERATED = re.compile(r"[/\\]torchinductor_[^/\\]*[/\\]|^<eval_with_key>")
_DECORATOR = re.compile(r"wrap|decorat|^inner$|^<")


@lru_cache(maxsize=8192)
def package_of(file: str) -> str | None:
    """The installed package that a file belongs to, `PYTHON` for the standard library, None for the user's."""
    if installed := _INSTALLED.match(file):
        return PYTHON if installed[1] == "typing_extensions" else installed[1]  # its decorators wrap torch's functions
    if _GENERATED.search(file) or _CHECKOUT.search(file):
        return TORCH
    return PYTHON if _STANDARD.search(file) or _PROBE.search(file) else None


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int | None
    function: str | None
    package: str | None = None  # as `package_of` gives it


@dataclass(frozen=True)
class Stack:
    """Frames, innermost first."""

    frames: tuple[Frame, ...] = ()
    handling: str | None = field(default=None, compare=False)  # the exception being handled at that moment

    @cached_property
    def _hash(self) -> int:
        return hash(self.frames)

    def __hash__(self) -> int:
        return self._hash

    @property
    def user(self) -> tuple[Frame, ...]:
        """The frames of the user's own files."""
        return tuple(frame for frame in self.frames if frame.package is None)

    @property
    def outside_torch(self) -> tuple[Frame, ...]:
        """The user's and the frameworks' frames. Failing those, the frames of torch's own tests, or else all."""
        outside = tuple(frame for frame in self.frames if frame.package not in (TORCH, PYTHON))
        return outside or tuple(frame for frame in self.frames if _TORCHS_TESTS in frame.file) or self.frames

    @property
    def in_library(self) -> tuple[Frame, ...]:
        """The frames between the user's innermost line and torch. Empty if the user's code is not on the stack."""
        inside = self.frames[: self.frames.index(self.user[0])] if self.user else ()
        return tuple(frame for frame in inside if frame.package not in (TORCH, PYTHON))

    @property
    def library_entry(self) -> Frame | None:
        """The library's function that the user's innermost line has called, past its decorators."""
        frames = self.in_library
        undecorated = [frame for frame in frames if frame.function and not _DECORATOR.search(frame.function)]
        return (undecorated or frames)[-1] if frames else None

    def passes(self, file_suffix: str, *functions: str) -> bool:
        """Whether some frame lies in that file and, if any are named, in one of those functions."""
        return any(f.file.endswith(file_suffix) and (not functions or f.function in functions) for f in self.frames)
