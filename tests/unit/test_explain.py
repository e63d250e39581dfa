import ast
import re
import sys

import pytest

from hangdoctor.cli.explain import PAGES, explain
from hangdoctor.errors import UsageError
from hangdoctor.model.diagnosis import Kind


@pytest.mark.parametrize("kind", [kind.value for kind in Kind])
def test_page_has_causes_and_two_examples(kind, capsys):
    explain(kind)
    page = capsys.readouterr().out
    assert re.findall(r"^#+ (.*)", page, re.MULTILINE) == [kind, "Usual causes", "Broken", "Repaired"]
    (language, broken), (_, repaired) = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    assert broken != repaired
    assert language == "sh" or (ast.parse(broken).body and ast.parse(repaired).body)


def test_list_names_each_page_once(capsys):
    explain(None)
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert sorted(listed) == sorted(page.stem for page in PAGES.glob("*.md"))


def test_terminal_gets_the_page_typeset(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    explain("WAIT_CYCLE")
    page = capsys.readouterr().out
    assert "batch_isend_irecv" in page
    assert "```" not in page


@pytest.mark.parametrize(
    ("typed", "advice"), [("mising-call", "`missing-call`"), ("stuck", "`rank-stuck`"), ("deadlock", "`more:`")]
)
def test_unknown_kind_gets_advice(typed, advice):
    with pytest.raises(UsageError) as raised:
        explain(typed)
    assert advice in raised.value.help
