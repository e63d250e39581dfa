"""The commands that need no job, and what bad input gets."""

import ast
import json
import subprocess
import sys

import pytest

from tests.support import jobs

DEMO = jobs.ROOT / "hangdoctor" / "demos" / "recorded" / "rank0-logs"
PROBE = sorted((jobs.ROOT / "hangdoctor" / "probe").rglob("*.py"))
WITHOUT_LINUX = """\
import sys
import numpy, psutil, rich.console, typer, hangdoctor.cli
sys.modules.update(dict.fromkeys(["torch", "fcntl", "resource"]))
import hangdoctor.api, hangdoctor.cli.output, sysconfig
sysconfig.get_config_vars()
sys.platform = "darwin"
hangdoctor.cli.main()
"""


@pytest.mark.parametrize(
    "arguments, code, words",
    [
        (["run", "no-such-launcher"], 127, "command not found"),
        (["check", "./pyproject.toml"], 126, "executable"),
        (["analyze", "no/such/folder"], 2, "no/such/folder"),
        (["log", "tests/support"], 2, "no recording"),
        (["log", "--rank", "first", DEMO], 2, "--rank 0,4-7"),
        (["check", "--timeout", "-1", "true"], 2, "above 0"),
        (["run", "--warn-after", "1d", "true"], 2, "`10m`"),
        (["attach", "--seconds", "2h", "1"], 2, "not 7200"),
        (["run", "--confirm", "-1", "true"], 2, "0 or more"),
        (["check", "--as-torch", "2.4", "true"], 2, "--as nccl"),
        (["check", "--json", "tests", "true"], 2, "cannot be written"),
        (["demo", "nothing"], 2, "rank0-logs"),
        (["run"], 2, "COMMAND"),
    ],
)
def test_bad_input_gets_a_message_and_the_contracts_code(tmp_path, arguments, code, words):
    done = jobs.cli(*arguments, cwd=jobs.ROOT, env=jobs.environment(XDG_STATE_HOME=str(tmp_path)))

    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (code, True, False), done.stderr
    assert not list(tmp_path.glob("hangdoctor/run-*"))


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "hangdoctor", "--help"]
    loaded = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }

    assert "typer" in loaded and loaded.isdisjoint({"torch", "numpy", "psutil"})


@pytest.mark.parametrize("arguments, code", [(["demo"], 0), (["analyze", DEMO], 1), (["log", DEMO], 0)])
def test_reading_needs_neither_torch_nor_linux(arguments, code):
    done = subprocess.run([sys.executable, "-c", WITHOUT_LINUX, *map(str, arguments)], capture_output=True, text=True)

    assert (done.returncode, "rank0_logs.py" in done.stdout) == (code, True), done.stderr
    assert ("bundled recording" in done.stderr) == (arguments == ["demo"])


def test_log_puts_ranks_side_by_side_and_marks_the_difference():
    shown = jobs.cli("log", "--from", "25", DEMO).stdout.splitlines()

    assert shown[1].split() == ["call", "time", "max", "wait", "rank", "0", "ranks", "1-2"]
    assert [line.split()[0] for line in shown[2:]] == ["25", ">"]


def test_log_filters_its_json_lines():
    lines = jobs.cli(
        "log", "--json", "-", "--rank", "1-2", "--group", "default", "--from", "3", "--to", "4", DEMO
    ).stdout

    assert sorted((call["rank"], call["index"]) for call in map(json.loads, lines.splitlines())) == [
        (1, 3), (1, 4), (2, 3), (2, 4),
    ]  # fmt: skip


def test_fewer_ranks_than_expected_is_never_clean():
    healthy = jobs.ROOT / "fixtures" / "recorded" / "1" / "healthy_threads"

    assert [jobs.cli("analyze", "--expect-ranks", count, healthy).returncode for count in (2, 3)] == [0, 3]


@pytest.mark.parametrize("path", PROBE, ids=lambda path: path.name)
def test_the_probe_is_python_3_7_and_imports_only_the_standard_library(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 7))
    imported = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]

    assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names
