"""`pytest --hangdoctor`. pytest loads this in every run, so it imports nothing of ours until it is asked to watch."""

from __future__ import annotations

import contextlib

import pytest

MARKER = "no_hangdoctor"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hangdoctor", "hangs of torch.distributed")
    group.addoption(
        "--hangdoctor", action="store_true", help="fail a test whose ranks hang or pair their calls wrongly"
    )
    group.addoption(
        "--hangdoctor-rehearse", action="store_true", help="as --hangdoctor, with stand-in GPUs and a simulated NCCL"
    )
    group.addoption("--hangdoctor-as", choices=["nccl"], help="also judge Gloo ranks by NCCL's rules; or just --as")
    group.addoption("--hangdoctor-timeout", metavar="SECONDS", help="how long ranks may make no progress")
    group.addoption("--hangdoctor-confirm", metavar="SECONDS", help="how long a deadlock must stand to fail its test")
    group.addoption("--hangdoctor-dir", metavar="DIR", help="where the recordings of failed tests are kept")


def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    if "--hangdoctor" in args:  # in other runs, so short a name is not ours to take
        with contextlib.suppress(ValueError):
            parser.getgroup("hangdoctor").addoption("--as", dest="hangdoctor_as", choices=["nccl"], help="see above")
    if "--hangdoctor-rehearse" in args and _runs_tests(early_config.known_args_namespace):
        from hangdoctor.pytest_plugin import hooks

        hooks.register_early(early_config)  # a conftest may already ask whether there is a GPU


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: --hangdoctor leaves this test alone, as it kills ranks on purpose")
    if not (config.option.hangdoctor or config.option.hangdoctor_rehearse):
        for name in ("as", "timeout", "confirm", "dir"):
            if config.getoption(f"hangdoctor_{name}") is not None:
                raise pytest.UsageError(f"--hangdoctor-{name} does nothing by itself; add --hangdoctor")
    elif _runs_tests(config.option):
        from hangdoctor.pytest_plugin import hooks

        hooks.register(config)


def _runs_tests(options: object) -> bool:
    return not any(getattr(options, name, False) for name in ("collectonly", "help", "version", "setuponly"))
