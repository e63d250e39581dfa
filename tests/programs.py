"""Programs that pip does not bring. A test that needs a missing one is skipped, unless REQUIRE_PROGRAMS names it."""

import os
import shutil

import pytest


def is_required(name):
    return name in os.environ.get("REQUIRE_PROGRAMS", "").split()


def missing(name, reason):
    (pytest.fail if is_required(name) else pytest.skip)(reason)


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        missing(names[0], f"{names[0]} is not on PATH")
    return found
