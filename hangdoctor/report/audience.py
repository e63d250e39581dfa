"""Who will read a report. Nobody is shown credentials, and the public is not shown what `--redact` leaves out."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from hangdoctor.report.redaction import Redactor

T = TypeVar("T")


class Audience:
    """A host has one alias in all that this returns. It imports late, so that no job waits for it to start."""

    def __init__(self, *, public: bool) -> None:
        self.public = public

    def shown(self, tree: T) -> T:
        """A copy of a diagnosis or of any other value of the model. Fields of hosts must be named `host` or `hosts`."""
        from hangdoctor.report.masking import masked

        return self._redactor.redacted(masked(tree)) if self.public else masked(tree)

    def line(self, line: str) -> str:
        from hangdoctor.model.credentials import mask

        return self._redactor.line(mask(line)) if self.public else mask(line)

    def learn_names(self, tree: object) -> None:
        """Before a line that quotes it, so that its hosts and folders are known there."""
        if self.public:
            self._redactor.learn_names(tree)

    @cached_property
    def _redactor(self) -> Redactor:
        from hangdoctor.report.redaction import Redactor

        return Redactor()
