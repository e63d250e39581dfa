"""Credentials that are planted in a recording or a log reach no report, and `--redact` leaves out the rest."""

import json
import shutil
import zlib
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest
from msgspec import Struct

import hangdoctor
from hangdoctor import api, config, rundir
from hangdoctor.cli.log import log
from hangdoctor.cli.output import Output
from hangdoctor.model.cluster import Member, NodeExcerpt
from hangdoctor.model.diagnosis import Diagnosis, Label, Note, StallTime, Straggler, Verdict
from hangdoctor.model.stacks import Frame, Stack
from hangdoctor.probe import wire
from hangdoctor.report.audience import Audience
from hangdoctor.report.masking import masked
from hangdoctor.sources.cluster import codec, digest, excerpt_cut
from tests.support import jobs
from tests.support.fake_credentials import HF_TOKEN, KEY_LINES, PASSWORD, leaked

DEMO = jobs.ROOT / "hangdoctor" / "demos" / "recorded" / "rank0-logs"
RECORDED = sorted((jobs.ROOT / "fixtures" / "recorded" / "1").iterdir())
SECRETS = (HF_TOKEN[3:], PASSWORD, KEY_LINES[2])
ERROR = f"401 from https://alice:{PASSWORD}@data.example.com/private/shard.tar for {HF_TOKEN}"
LOG = f"""\
gandalf:41:41 [0] NCCL INFO Bootstrap : Using eth0:10.1.2.3<0>
[rank1]: Traceback (most recent call last):
[rank1]:   File "/home/alice/moonshot/train.py", line 12, in load
[rank1]:     fetch(token="{HF_TOKEN}")
[rank1]: PermissionError: {ERROR} via 10.1.2.3
"""


def leaks(text):
    unwrapped = "".join(text.split())
    return [piece for secret in SECRETS for piece in leaked(secret, unwrapped)]


@pytest.fixture
def planted(tmp_path):
    """The demo's recording, with credentials in the marked line and in those around it."""
    folder = shutil.copytree(DEMO, tmp_path / "run")
    (source,) = (folder / "sources").iterdir()
    text = source.read_text().replace('"loss"', f'"{HF_TOKEN}"').replace("== 0:", f"== 0:  # password={PASSWORD}")
    source.write_text(text.replace("optimizer.step()\n", f'optimizer.step(secret="""{KEY_LINES[2]}""")\n'))
    return folder


def every_form(folder, evidence, *options, **variables):
    names = {"json": "r.json", "html": "r.html", "junit": "r.xml"}
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(folder / "summary.md"), **variables}
    flags = [f"--{format}={name}" for format, name in names.items()]
    done = jobs.cli("analyze", *flags, *options, evidence, cwd=folder, env=jobs.environment(**github))
    assert done.returncode == 1, done.stderr
    return {"screen": done.stdout + done.stderr, **{form: (folder / name).read_text() for form, name in names.items()}}


def test_credentials_in_the_source_reach_no_report(tmp_path, planted):
    forms = {**every_form(tmp_path, planted), "text": hangdoctor.render(api.analyze(planted))}

    for form, text in forms.items():
        assert not leaks(text) and "hf_***" in text and "password=***" in text, form


def test_credentials_in_a_log_reach_no_report_or_annotation(tmp_path, monkeypatch, capsys):
    (tmp_path / "job.log").write_text(LOG)
    forms = every_form(tmp_path, "job.log")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    Output(around_job=True).annotate(api.analyze(tmp_path / "job.log"))
    forms |= {"annotation": capsys.readouterr().err, "summary": (tmp_path / "summary.md").read_text()}

    for form, text in forms.items():
        assert not leaks(text) and "alice:***@" in text, form


@pytest.mark.parametrize("folder", [DEMO, *RECORDED], ids=lambda folder: folder.name)
def test_a_diagnosis_without_credentials_is_unchanged(folder):
    diagnosis = api.analyze(folder)

    assert masked(diagnosis) == diagnosis


def digest_of(folder):
    raised = {"type": "raised", "at": 1, "exception": "OSError", "message": f"retrying:\n{ERROR}"}
    tails = [excerpt_cut.LogTail(each) for each in sorted(rundir.runs_under(folder)[0].logs.iterdir())]
    tails[1].facts.insert(0, wire.encode(raised))
    blank = NodeExcerpt(member=Member("0000000-aaaaaaaa", "node-a", (0, 1, 2), "run-a"), serial=1)
    return digest.lines(excerpt_cut.cut(blank, tails, dict(api.analyze(folder).sources), digest.MOST_BYTES))


def test_a_digest_holds_no_credential_and_gives_the_same_finding(tmp_path, planted, capsys):
    for line in digest_of(planted):
        Output(around_job=True).say(line)
    (tmp_path / "console.log").write_text(capsys.readouterr().err)
    digests = digest.Digests()
    list(digests.sift([(tmp_path / "console.log").read_bytes()]))
    inside = zlib.decompress(codec.pack(digests.newest()[0][0])).decode()

    assert not leaks(inside) and "alice:***@" in inside
    assert api.analyze(tmp_path / "console.log").findings == masked(api.analyze(planted)).findings


def test_a_digest_line_that_happens_to_look_like_a_token_is_not_damaged(capsys):
    line = f"hangdoctor-digest 1 0badcafe 1/1 AA{HF_TOKEN}-AA 0badcafe"
    Output(around_job=True).say(line)
    Output(around_job=True).say(f"stopped the job: {ERROR}")

    first, second = capsys.readouterr().err.splitlines()
    assert first == f"hangdoctor: {line}" and not leaks(second)


def test_redact_prints_no_digest(planted, capsys):
    for line in digest_of(planted):
        Output(around_job=True, redact=True).say(line)

    (said,) = capsys.readouterr().err.splitlines()
    assert "leaves out this node's digest" in said


def test_redact_leaves_out_source_hosts_and_folders_and_keeps_the_finding(tmp_path, planted):
    whole = api.analyze(planted)
    forms = {**every_form(tmp_path, planted, "--redact"), "text": hangdoctor.render(whole, redact=True)}

    for form, text in forms.items():
        private = ["get_rank", "detach", "node-a", whole.root + "/", "site-packages"]
        assert [word for word in private if word in text] == [] and not leaks(text), form
        assert "rank0_logs.py" in text and "host-1" in text, form
    first = json.loads(forms["json"])["findings"][0]
    assert (first["message"], first["excerpts"][0]["line"]) == (whole.findings[0].message, 23)


def test_redact_as_a_variable_reaches_into_quoted_lines(tmp_path):
    (tmp_path / "job.log").write_text(LOG)

    for form, text in every_form(tmp_path, tmp_path / "job.log", HANGDOCTOR_REDACT="1").items():
        private = ["alice", "moonshot", "example.com", "private", "gandalf", "10.1.2.3", str(tmp_path)]
        assert [word for word in private if word in text] == [] and "PermissionError" in text, form


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("node gandalf (ranks 0-7) is lost; ask gandalf", "node host-1 (ranks 0-7) is lost; ask host-1"),
        ("pid 4 on gpu7.example.com, see /a/dmesg-gpu7.txt:3", "pid 4 on host-1, see dmesg-host-1.txt:3"),
        ("traffic of a1, b2 with 10.0.0.7 fails: x", "traffic of host-1, host-2 with address-1 fails: x"),
        ("GPU 0000:3b:00 on frodo reports Xid 79", "GPU 0000:3b:00 on host-1 reports Xid 79"),
        ("peer [::ffff:10.0.0.7]:22, 10.0.0.7 or fe80::1:2.", "peer [address-1]:22, address-1 or address-2."),
        ("Mar 12 03:10:00 frodo kernel: NVRM: Xid", "Mar 12 03:10:00 host-1 kernel: NVRM: Xid"),
        ("cannot read /scratch/alice/trace_rank_3: cut short", "cannot read trace_rank_3: cut short"),
        ("cannot connect to the store at master:29500", "cannot connect to the store at host-1:29500"),
        ("no s3://bucket/team/a.pt?v=1 for bob@example.com", "no s3://host-1/a.pt for host-2"),
        ("cannot open '/my data/x.bin' in /home/john.doe", "cannot open 'x.bin' in path-1"),
        ("at /v/lib/python3.12/site-packages/torch/optim/sgd.py:3", "at torch/optim/sgd.py:3"),
        ("recording in /my runs/run-20270101-000000.000-ab", "recording in run-20270101-000000.000-ab"),
        ("rank 1 dies of `AssertionError` at `assert loss < limit`", "rank 1 dies of `AssertionError`"),
    ],
)
def test_redact_puts_aliases_into_sentences(said, shown):
    assert Audience(public=True).line(said) == shown


@pytest.mark.parametrize(
    "said",
    [
        "rank 0 waits in `all_reduce float32[8]` on cuda:0 at train.py:1204, since 03:12:45 UTC",
        "NET/IB : 7/8 clients joined at 2.5it/s on rank 3; clear /dev/shm, and see https://pytorch.org/docs/stable",
        "c10d::add fails on 127.0.0.1:29500 and tcp://localhost:29500 with NCCL 2.29.7",
        "drain that node and restart the job without it",
        "a failing GPU gives this, as does a faulty kernel: pass that node's `dmesg -T`",
    ],
)
def test_redact_leaves_other_sentences_alone(said):
    assert Audience(public=True).line(said) == said


def test_a_host_has_one_alias_in_every_field_and_in_later_lines():
    began, audience = datetime(2027, 1, 1), Audience(public=True)
    call = Label((1,), "barrier", stack=Stack((Frame("/home/alice/train.py", 3, "train"),)))
    slow = Straggler(ranks=(1,), hosts=("train",), delay_s=1, share=0.5, since=began, between=(call,))
    diagnosis = Diagnosis(verdict=Verdict.CLEAN, notes=(Note("train is slow"),), stall=StallTime(began))
    shown = audience.shown(replace(diagnosis, stragglers=(slow,)))

    assert (shown.stragglers[0].hosts, shown.notes, shown.stall) == (
        ("host-1",), (Note("host-1 is slow"),), diagnosis.stall,
    )  # fmt: skip
    assert shown.stragglers[0].between[0].stack.frames == (Frame("train.py", 3, "train"),)
    assert audience.line("train runs train.py") == "host-1 runs train.py"


class Screen(Struct, frozen=True):
    host: str
    folder: Path
    root: str | None
    notes: dict[int, str]


def test_any_value_of_the_model_can_be_masked_and_redacted():
    screen = Screen("frodo", Path("/my runs/alice"), "/home/alice", {3: f"frodo was refused {HF_TOKEN}"})

    assert Audience(public=False).shown(screen).notes == {3: "frodo was refused hf_***"}
    assert Audience(public=True).shown(screen) == Screen(
        "host-1", Path("path-1"), None, {3: "host-1 was refused hf_***"}
    )


@pytest.mark.parametrize("form", [None, "-"], ids=["table", "json"])
def test_log_masks_the_names_that_the_job_chose_and_redacts_folders(monkeypatch, capsys, form):
    stack = Stack((Frame("/home/alice/train.py", 3, "train"),))
    calls = [replace(c, thread=ERROR, group=replace(c.group, role=HF_TOKEN), stack=stack) for c in api.calls([DEMO])]
    monkeypatch.setattr(api, "calls", lambda paths: calls)
    log([str(DEMO)], json=form)
    whole = capsys.readouterr().out
    log([str(DEMO)], json=form, redact=True)
    public = capsys.readouterr().out

    assert not leaks(whole + public) and "***" in whole
    assert "alice" not in public and "train.py" in public


def test_an_error_message_is_masked():
    done = jobs.cli("analyze", f"https://alice:{PASSWORD}@logs.example.com/job.log", cwd=jobs.ROOT)

    assert done.returncode == 2 and not leaks(done.stderr) and "***" in done.stderr


@pytest.mark.parametrize("command", config.DEFAULTS)
def test_redact_is_a_setting_of_every_command(tmp_path, command):
    assert not config.load(command, tmp_path).redact
    (tmp_path / "pyproject.toml").write_text("[tool.hangdoctor]\nredact = true\n")

    assert config.load(command, tmp_path).redact


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("90s", 90), ("10m", 600), ("2h", 7200)])
def test_every_duration_takes_a_unit(tmp_path, text, seconds):
    names = ("timeout", "startup_timeout", "warn_after", "grace", "confirm")
    settings = config.load("run", tmp_path, **dict.fromkeys(names, text)).settings

    assert [getattr(settings, f"{name}_s") for name in names] == [seconds] * 5
