"""Programs that pip does not bring. A test that needs a missing one is skipped, unless REQUIRE_PROGRAMS names it."""

import os
import shutil

import pytest


def missing(name, reason):
    required = name in os.environ.get("REQUIRE_PROGRAMS", "").split()
    (pytest.fail if required else pytest.skip)(reason)


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        missing(names[0], f"{names[0]} is not on PATH")
    return found
