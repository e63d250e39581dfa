"""Compares a report with its golden file. `UPDATE_GOLDEN=1 pytest tests/golden` writes the files anew."""

import os
from pathlib import Path

FOLDER = Path(__file__).with_name("reports")


def golden(name, actual):
    if os.environ.get("UPDATE_GOLDEN"):
        (FOLDER / name).write_text(actual, encoding="utf-8")
    return (FOLDER / name).read_text(encoding="utf-8")
