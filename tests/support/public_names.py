"""Lists what users can depend on, by owner. `python -m tests.support.public_names` prints the list for a release."""

import dataclasses
import enum
import inspect
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
import yaml

import hangdoctor
from hangdoctor import api, cli, pytest_plugin
from hangdoctor.model.diagnosis import Gap, Note
from hangdoctor.report import listing

ROOT = Path(__file__).parents[2]
RECORDED = ROOT / "fixtures" / "recorded" / "1"
Names = Iterator[tuple[str, list[str]]]


def of_function(name: str, function: Any) -> Names:
    """A new parameter changes none of these lines, unless it is required or moves another."""
    parameters = list(inspect.signature(function).parameters.values())
    lines = [f"requires ({', '.join(each.name for each in parameters if each.default is each.empty)})"]
    for position, each in enumerate(parameters):
        lines.append(f"takes {each.name}")
        if each.kind is not each.KEYWORD_ONLY:
            lines.append(f"takes {each.name} at position {position}")
        if each.default is not each.empty and not dataclasses.is_dataclass(each.default):
            lines.append(f"{each.name} defaults to {each.default!r}")
    yield name, lines


def classes_in(hint: Any) -> Iterator[type]:
    if dataclasses.is_dataclass(hint) or isinstance(hint, enum.EnumMeta):
        yield hint
    for argument in typing.get_args(hint):
        yield from classes_in(argument)


def of_value(name: str, value: Any) -> Names:
    """With the classes that its fields lead to."""
    if isinstance(value, enum.EnumMeta):
        yield name, [f"{member.name} = {member.value}" for member in value]
    elif callable(value):
        yield from of_function(name, value)
    if dataclasses.is_dataclass(value):
        yield f"fields of {name}", [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
        if properties := [key for key, each in vars(value).items() if isinstance(each, property) and key[0] != "_"]:
            yield f"properties of {name}", properties
        for hint in typing.get_type_hints(value).values():
            for inner in classes_in(hint):
                yield from of_value(inner.__name__, inner)


def of_command(name: str, command: Any) -> Names:
    hints = typing.get_type_hints(inspect.unwrap(command.callback))
    choices = {key: [member.value for kind in classes_in(hint) for member in kind] for key, hint in hints.items()}
    lines = [f"requires ({', '.join(each.name for each in command.params if each.required)})"]
    for each in command.params:
        if each.param_type_name == "argument":
            lines.append(f"argument {each.name}")
            continue
        for flag in (*each.opts, *each.secondary_opts):
            lines.append(flag if each.is_flag else f"{flag} VALUE")
            lines += [f"{flag} {choice}" for choice in choices.get(each.name, ())]
    yield name, lines
    for verb, inner in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {verb}", inner)


def key_paths(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from key_paths(inner, f"{path}[]")


def of_json() -> Names:
    diagnoses = [hangdoctor.analyze(RECORDED / name) for name in ("nccl_circle", "attached", "two_nodes")]
    diagnoses.append(dataclasses.replace(diagnoses[0], notes=(Note("odd"),), gaps=(Gap("lost", "look"),)))
    reports = [json.loads(hangdoctor.render(each, "json")) for each in diagnoses]
    yield "JSON report", sorted({path for report in reports for path in key_paths(report)})
    calls = [json.loads(listing.json_line(call)) for call in api.calls(RECORDED / "nccl_healthy")]
    yield "JSON of a listed call", sorted({path for call in calls for path in key_paths(call)})


class _Options:
    """Takes the place of pytest's parser."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def getgroup(self, *names: str) -> "_Options":
        return self

    def addoption(self, flag: str, *, action: str = "store", choices: Any = (), **rest: Any) -> None:
        self.lines += [f"{flag} VALUE" if action == "store" else flag, *(f"{flag} {choice}" for choice in choices)]


def of_plugin_and_action() -> Names:
    options: Any = _Options()
    pytest_plugin.pytest_addoption(options)
    pytest_plugin.pytest_load_initial_conftests(options, options, ["--hangdoctor"])
    yield "pytest", [*options.lines, f"marker {pytest_plugin.MARKER}"]
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    required = [name for name, each in action["inputs"].items() if each.get("required")]
    inputs = [f"input {name} defaults to {each.get('default')!r}" for name, each in action["inputs"].items()]
    yield "action", [f"requires ({', '.join(required)})", *inputs, *(f"output {name}" for name in action["outputs"])]


def public_names() -> dict[str, list[str]]:
    names = {"hangdoctor.__all__": list(hangdoctor.__all__)}
    for name in hangdoctor.__all__:
        names.update(of_value(name, getattr(hangdoctor, name)))
    names.update(of_command("hangdoctor", typer.main.get_command(cli.app())))
    names.update(of_json())
    names.update(of_plugin_and_action())
    return names


if __name__ == "__main__":
    print(json.dumps(public_names(), indent=1))
