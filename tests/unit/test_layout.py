"""Rules of the source that import-linter cannot see."""

import ast
from collections import defaultdict

from tests.support.jobs import ROOT


def test_no_class_name_has_two_meanings():
    homes = defaultdict(list)
    for path in (ROOT / "hangdoctor").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path.name)

    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
