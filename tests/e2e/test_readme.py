"""The README shows a real report, and commands that work."""

import re
import shlex
import shutil

import pytest

from tests.support import jobs

README = (jobs.ROOT / "README.md").read_text()
COMMANDS = [shlex.split(line, comments=True)[1:] for line in re.findall(r"^\$ (.+)", README, re.MULTILINE)]


def test_the_report_is_the_demos():
    recorded = jobs.ROOT / "hangdoctor" / "demos" / "recorded" / "rank0-logs"

    assert f"```text\n{jobs.cli('analyze', recorded, env=jobs.environment(COLUMNS='80')).stdout}```" in README


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_the_command_works(tmp_path, words):
    shutil.copy(jobs.ROOT / "fixtures" / "jobs" / "wait_cycle_on_nccl" / "fixed.py", tmp_path / "train.py")
    (tmp_path / "slurm-1234.out").write_text(
        "[rank1]: Traceback (most recent call last):\n"
        '[rank1]:   File "/job/train.py", line 12, in <module>\n'
        "[rank1]: KeyError: 'labels'\n"
    )
    if words[0] == "status":
        shutil.copytree(jobs.ROOT / "hangdoctor" / "demos" / "recorded" / "rank0-logs", tmp_path / "hangdoctor")
    done = jobs.cli(*words, cwd=tmp_path, env=jobs.environment(XDG_STATE_HOME=str(tmp_path)))

    wanted = {"demo": "only rank 0 calls", "analyze": "KeyError", "explain": "missing-call", "status": "ended: "}
    assert wanted.get(words[0], "clean") in done.stdout + done.stderr and "bundled" not in done.stderr
    assert done.returncode in ((1, 3) if words[0] == "analyze" else (0,))


def test_every_link_of_the_manual_leads_somewhere():
    for page in [jobs.ROOT / "README.md", *(jobs.ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert linked.exists() and (not anchor or anchor in anchors), f"{page.name}: {target}#{anchor}"
