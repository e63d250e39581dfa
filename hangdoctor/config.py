"""Settings from outside the code. A flag beats a variable, which beats `pyproject.toml`, which beats the default."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hangdoctor.errors import UsageError
from hangdoctor.model.diagnosis import Kind
from hangdoctor.settings import (
    CHECK,
    DURATION,
    REHEARSE,
    SOME_ACCIDENTS,
    UNITS_S,
    Acceptance,
    Judging,
    Rehearsal,
    Settings,
    accidents_in,
    seconds_in,
    seconds_of_flag,
)

Command = Literal["run", "check", "rehearse", "analyze", "pytest"]
Values = dict[str, Any]

PREFIX = "HANGDOCTOR_"
DEFAULTS: dict[str, Settings] = {
    "run": Settings(),
    "check": CHECK,
    "rehearse": REHEARSE,
    "analyze": Settings(),
    "pytest": replace(CHECK, startup_timeout_s=None),  # most tests never have a process group
}
REPORTS = ("json", "html", "junit")
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True, slots=True)
class Config:
    settings: Settings
    reports: dict[str, str]  # the file for each format that is asked for
    redact: bool = False


@dataclass(frozen=True, slots=True)
class _Key:
    wanted: str  # completes "must be ..."
    fits: Callable[[Any], object]
    commands: tuple[str, ...]
    from_text: Callable[[str], object] = str  # for a variable


def _seconds(*commands: str, zero: bool = False) -> _Key:
    wanted = f"{DURATION}, and {'0 or more' if zero else 'above 0'}"
    return _Key(wanted, lambda s: type(s) in (int, float) and (s >= 0 if zero else s > 0), commands, seconds_in)


def _text(wanted: str, pattern: str, *commands: str) -> _Key:
    return _Key(wanted, lambda value: isinstance(value, str) and re.fullmatch(pattern, value, re.DOTALL), commands)


def _count(*commands: str) -> _Key:
    return _Key("1 or more", lambda value: type(value) is int and value > 0, commands, int)


def _names_accidents(value: object) -> bool:
    try:
        return isinstance(value, (str, list)) and accidents_in(value) is not None
    except ValueError:
        return False


_AROUND_A_JOB = ("run", "check", "rehearse")
_SWITCH = _Key("true or false", lambda value: isinstance(value, bool), (*DEFAULTS,), lambda t: _TRUTH.get(t.lower(), t))
_KEYS = {
    "dir": _text("a folder", ".+", *_AROUND_A_JOB, "pytest"),
    "run-id": _text("a name", ".+", *_AROUND_A_JOB),
    **dict.fromkeys(REPORTS, _text("a file", ".+", *_AROUND_A_JOB, "analyze")),
    "timeout": _seconds(*_AROUND_A_JOB, "pytest"),
    "startup-timeout": _seconds(*_AROUND_A_JOB),
    "grace": _seconds(*_AROUND_A_JOB, "pytest", zero=True),
    "confirm": _seconds(*_AROUND_A_JOB, "pytest", zero=True),
    "warn-after": _seconds("run"),
    "on-deadlock": _text('"kill" or "wait"', "kill|wait", "run"),
    "trace": _text('"on", "off" or "auto"', "on|off|auto", *_AROUND_A_JOB, "pytest"),
    "on-hang": _text("a shell command", ".+", "run"),
    "on-resume": _text("a shell command", ".+", "run"),
    "gpu-timing": _text('"on" or "off"', "on|off", "run", "check", "pytest"),
    "expect-ranks": _count(*_AROUND_A_JOB, "analyze"),
    "as": _text('"nccl" or "none"', "nccl|none", *DEFAULTS),
    "as-torch": _text('a release in quotes, such as "2.13"', r"\d+\.\d+(\.\d+)?", *DEFAULTS),
    "redact": _SWITCH,
    "as-device-id": _SWITCH,
    "as-all-groups": _SWITCH,
    "ranks": _count("rehearse"),
    "steps": _count("rehearse"),
    "provoke": _Key(SOME_ACCIDENTS, _names_accidents, ("rehearse",)),
}
_FIELDS = {
    "timeout": "timeout_s",
    "startup-timeout": "startup_timeout_s",
    "grace": "grace_s",
    "confirm": "confirm_s",
    "warn-after": "warn_after_s",
    "on-hang": "on_hang",
    "on-resume": "on_resume",
    "run-id": "run_id",
    "trace": "trace",
}


def load(command: Command, folder: Path | None = None, *, rehearsed: bool = False, **flags: object) -> Config:
    """`flags` go by their keys, spelt with underscores. None and False stand for a flag that was not given.

    `rehearsed` gives the job stand-in GPUs whatever the command.
    """
    if command not in DEFAULTS:
        raise UsageError(f"there are no settings for {command!r}", help=_guess(command, DEFAULTS))
    given = {name.strip("_").replace("_", "-"): v for name, v in flags.items() if v is not None and v is not False}
    if rehearsed := rehearsed or command == "rehearse":
        given["as"] = "nccl"
    stored = {**_of_project(command, folder), **_of_variables(os.environ)}
    values = {name: value for name, value in stored.items() if name == "accept" or command in _KEYS[name].commands}
    if given.get("as", values.get("as")) != "nccl":  # stored refinements wait for the runs that ask for `--as nccl`
        values = {name: value for name, value in values.items() if not name.startswith("as-")}
    for name, value in given.items():
        values[name] = seconds_of_flag(name, value) if _is_time(name) and isinstance(value, str) else value
    settings = _settings(DEFAULTS[command], values)
    if rehearsed:
        rehearsal = Rehearsal(ranks=values.get("ranks"), steps=values.get("steps"), provoke=values.get("provoke", ()))
        settings = replace(settings, rehearsal=rehearsal)
    return Config(settings, {name: values[name] for name in REPORTS if name in values}, values.get("redact", False))


def _is_time(name: str) -> bool:
    return name in _KEYS and _KEYS[name].from_text is seconds_in


def _settings(defaults: Settings, values: Values) -> Settings:
    judging = Judging(
        expect_ranks=values.get("expect-ranks"),
        as_nccl=values.get("as") == "nccl",
        as_torch=values.get("as-torch"),
        as_device_id=values.get("as-device-id", False),
        as_all_groups=values.get("as-all-groups", False),
        accepted=values.get("accept", ()),
    )
    return replace(
        defaults,
        dir=Path(values["dir"]) if "dir" in values else None,
        kill_on_deadlock=values.get("on-deadlock") != "wait",
        gpu_timing=values.get("gpu-timing") != "off",
        judging=judging,
        **{field: values[name] for name, field in _FIELDS.items() if name in values},
    )


def _of_variables(environment: Mapping[str, str]) -> Values:
    """A name that is like none of ours is let pass: Kubernetes, for one, makes variables from a service's name."""
    names = {name.upper().replace("-", "_"): name for name in _KEYS}
    values = {}
    for variable, text in environment.items():
        if not variable.startswith(PREFIX) or not text:
            continue
        if name := names.get(variable.removeprefix(PREFIX)):
            try:
                value = _KEYS[name].from_text(text)
            except ValueError:
                value = text
            values[name] = _checked(name, value, f"the variable {variable}")
        elif close := difflib.get_close_matches(variable.removeprefix(PREFIX).upper(), names, n=1, cutoff=0.75):
            raise UsageError(f"the variable {variable} is not a setting", help=f"did you mean {PREFIX}{close[0]}?")
    return values


def _of_project(command: str, start: Path | None) -> Values:
    """From the nearest `pyproject.toml` that has our table, looking no higher than the top of the repository."""
    try:
        start = Path(os.path.abspath(start or "."))
    except OSError:  # the working folder has been deleted
        return {}
    for folder in (start, *start.parents):
        file = folder / "pyproject.toml"
        if (table := _read(file)) is not None:
            shared = _of_table(table, file, None)
            own = {name: _of_table(table[name], file, name) for name in DEFAULTS if name in table}.get(command, {})
            return {**shared, **own, "accept": shared.get("accept", ()) + own.get("accept", ())}
        if os.path.exists(folder / ".git"):
            break
    return {}


def _read(file: Path) -> Any:
    try:
        content = file.read_bytes() if file.is_file() else b""
    except OSError:
        return None
    if b"hangdoctor" not in content:  # a file that is not for us may be as broken as it likes
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except ValueError as error:
        raise UsageError(f"{file} is not valid TOML: {error}", help="repair it, and save it as UTF-8") from None
    return tools.get("hangdoctor") if isinstance(tools, dict) else None


def _of_table(table: object, file: Path, command: str | None) -> Values:
    where = f"[tool.hangdoctor{f'.{command}' if command else ''}] of {file}"
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table", help="put the name in single brackets, on a line of its own")
    values: Values = {}
    for name, value in table.items():
        if name == "accept":
            values[name] = tuple(_acceptance(entry, where) for entry in (value if isinstance(value, list) else [value]))
        elif name in _KEYS:
            if command and command not in _KEYS[name].commands:
                advice = f"it is a setting of {', '.join(_KEYS[name].commands)}"
                raise UsageError(f"`{name}` in {where} has no meaning for {command}", help=advice)
            if _is_time(name) and isinstance(value, str) and value[-1:] in UNITS_S:
                with contextlib.suppress(ValueError):
                    value = seconds_in(value)
            values[name] = _checked(name, value, f"`{name}` in {where}")
            if name in ("dir", *REPORTS) and value != "-":
                values[name] = str(file.parent / os.path.expanduser(value))
        elif command or name not in DEFAULTS:
            known = [*_KEYS, "accept", *(() if command else DEFAULTS)]
            raise UsageError(f"`{name}` in {where} is not a setting", help=_guess(name, known))
    return values


def _checked(name: str, value: object, what: str) -> object:
    if not _KEYS[name].fits(value):
        raise UsageError(f"{what} cannot be {value!r}", help=f"it must be {_KEYS[name].wanted}")
    return value


def _acceptance(entry: object, where: str) -> Acceptance:
    fields = ("kind", "place", "reason")
    advice = "each [[tool.hangdoctor.accept]] needs `kind`, `place` and `reason`, all in quotes"
    if not isinstance(entry, dict):
        raise UsageError(f"`accept` in {where} cannot hold {entry!r}", help=advice)
    for name in entry.keys() - fields:
        raise UsageError(f"an accepted finding in {where} has no key `{name}`", help=_guess(name, fields))
    for name in fields:
        if not isinstance(entry.get(name), str) or not entry[name].strip():
            raise UsageError(f"an accepted finding in {where} lacks its `{name}`", help=advice)
    kinds = [kind.value for kind in Kind]
    if entry["kind"] not in kinds:
        raise UsageError(f"`{entry['kind']}` in {where} is not a kind of finding", help=_guess(entry["kind"], kinds))
    return Acceptance(**entry)


def _guess(typed: str, known: Iterable[str]) -> str:
    names = list(known)
    close = difflib.get_close_matches(typed.lower().replace("_", "-"), names, n=1)
    return f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(names)}"
