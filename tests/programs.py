"""Programs that pip does not bring. A test that needs a missing one is skipped, except where `.ci/run` runs it."""

import os
import shutil

import pytest


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"{names[0]} is not on PATH")
    return found
