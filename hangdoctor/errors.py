"""Errors that end a command. Each carries its remedy and its exit code."""

from __future__ import annotations


class HangdoctorError(Exception):
    """hangdoctor cannot go on."""

    exit_code = 125

    def __init__(self, message: str, *, help: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.help = help


class UsageError(HangdoctorError):
    """An option or a setting makes no sense."""

    exit_code = 2


class EvidenceError(HangdoctorError):
    """There is nothing that can be read."""

    exit_code = 2


class CannotRunError(HangdoctorError):
    """The job's command exists but cannot be executed."""

    exit_code = 126


class CommandNotFoundError(HangdoctorError):
    """The job's command does not exist."""

    exit_code = 127
