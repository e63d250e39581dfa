import gzip
import json
import os
import pickle
import subprocess
import sys
import tarfile

import pytest

from hangdoctor import api
from hangdoctor.cli import progress
from hangdoctor.errors import EvidenceError
from hangdoctor.sources import limits
from tests.support.jobs import ROOT
from tests.unit.foreign import damage, dumps, logs
from tests.unit.foreign.logs import analyze_files, found, said

LOG = logs.text(logs.stories(1)["raises"]).encode()
CRASH = [("rank-crashed", [1])]
FROZEN = ROOT / "fixtures" / "recorded" / "1"
DUMP_HEAD = b"\x80\x02X\x09\x00\x00\x00pg_config0"


def beside_a_log(data):
    """What is said of a bad file, which must not keep the log next to it from being read."""
    diagnosis = analyze_files({"bad_0": data, "job.log": LOG})
    assert found(diagnosis) == CRASH
    return said(diagnosis)


def test_globs_and_standard_input(tmp_path):
    (tmp_path / "a.out").write_bytes(LOG)
    assert found(api.analyze(f"{tmp_path}/*.out")) == CRASH
    command = [sys.executable, "-m", "hangdoctor", "analyze", "--json", "-", "-"]
    done = subprocess.run(command, input=damage.zipped({"a": LOG}), capture_output=True)
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["culprits"]) == (1, [1])


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(EvidenceError, match="does not exist"):
        api.analyze(tmp_path / "*.out")
    (tmp_path / "empty.log").touch()
    (tmp_path / "weights.bin").write_bytes(bytes(range(256)) * 9)
    with pytest.raises(EvidenceError, match="no recording, log or dump"):
        api.analyze(tmp_path)


def test_checkpoints_and_code_are_skipped_unread_and_counted(tmp_path):
    (tmp_path / "job.log").write_bytes(LOG)
    (tmp_path / "fit.py").write_text("# Duplicate GPU detected : rank 0 and rank 2 both on CUDA device 1a000\n")
    (tmp_path / "a.pt").write_bytes(damage.zipped({"a/data.pkl": LOG}))
    (tmp_path / "b.pkl").write_bytes(pickle.dumps({"epoch": 3}))
    with open(tmp_path / "c.safetensors", "wb") as file:
        file.write(b'\x40\0\0\0\0\0\0\0{"weight"')
        file.truncate(1 << 32)
    reports = []
    diagnosis = api.analyze(tmp_path, progress=lambda done, total: reports.append((done, total)))
    assert found(diagnosis) == CRASH
    assert "skipped 4 files" in said(diagnosis)
    assert len(reports) < 20 and reports == sorted(reports) and reports[-1][0] == reports[-1][1]


def samples():
    """One set of files for each reader that takes text."""
    bars = f" 40%|{'█' * 90}| 4/10\n" * 200
    histories = {rank: [dumps.call("broadcast" if rank == 2 else "all_reduce", done=False)] for rank in range(3)}
    attached = (FROZEN / "attached" / "stacks-node-a.json").read_text()
    return {
        "log": {"job.log": bars + LOG.decode()},
        "digests": {path.name: path.read_text() for path in FROZEN.glob("two_nodes/digests/*")},
        "RAS": {"ras.json": logs.text(logs.ras_json([{0: 5, 1: 5, 2: None}]))},
        "stacks": {"stacks.json": attached.replace("sleeper.py", "schläfer•.py")},
        "dumps": {name: data.decode() for name, data in dumps.files(histories, write=dumps.as_json).items()},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("kind", samples())
def test_files_that_windows_saved_with_a_byte_order_mark_read_the_same(tmp_path, kind, encoding):
    def diagnosis(encode):
        for name, text in samples()[kind].items():
            (tmp_path / name).write_bytes(encode(text))
        return api.analyze(tmp_path)

    plain = diagnosis(str.encode)
    assert plain.findings
    assert diagnosis(lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)) == plain


def test_an_earlier_report_in_the_folder_is_no_evidence():
    assert "skipped 1 file" in beside_a_log(api.render(analyze_files({"job.log": LOG}), "json").encode())


def test_pipes_loops_and_dangling_links_in_a_folder_do_no_harm(tmp_path):
    (tmp_path / "job.log").write_bytes(LOG)
    os.mkfifo(tmp_path / "dump_0.pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone").symlink_to(tmp_path / "nowhere")
    diagnosis = api.analyze(tmp_path)
    assert found(diagnosis) == CRASH
    assert [gap.message.rpartition("/")[2] for gap in diagnosis.gaps] == ["gone: No such file or directory"]


@pytest.mark.parametrize("pack", [gzip.compress, damage.zstd.compress])
def test_a_cut_archive_gives_what_it_holds_and_a_gap(pack):
    noise = "".join(f"step {step} loss {step * 7919 % 1009}\n" for step in range(9000)).encode()
    diagnosis = analyze_files({"job.log": (pack(LOG[:900]) + pack(LOG[900:] + noise))[:-500]})
    assert found(diagnosis) == CRASH
    assert "was not read to its end" in said(diagnosis)


def test_names_in_an_archive_are_never_paths(tmp_path):
    members = {f"{tmp_path}/absolute": LOG, f"run-20250312-1/logs/../../../../../..{tmp_path}/climbed": b"x"}
    assert found(analyze_files({"a.tar": damage.tar(members)})) == CRASH
    assert list(tmp_path.iterdir()) == []


def test_a_pickle_runs_nothing(tmp_path):
    target = tmp_path / "made"
    assert "`os.mkdir`" in beside_a_log(DUMP_HEAD + b"cos\nmkdir\n(V%s\ntR." % bytes(target))
    assert not target.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's memory")
@pytest.mark.parametrize(
    "opcodes",
    [b"]r\xff\xff\xff\x7f.", b"\x96\xff\xff\xff\xff\x00\x00\x00\x00", b"})" + b"\x85" * 2_000_000 + b"Ns."],
    ids=["a huge memo", "a huge array", "a deep key"],
)
def test_a_pickle_cannot_take_the_memory_or_the_stack(opcodes):
    assert "cannot read" in beside_a_log(DUMP_HEAD + opcodes)


def test_deep_json_is_a_gap():
    assert "cannot read" in beside_a_log(b'{"pg_config": ' + b"[" * 200_000)
    assert "cannot read" in beside_a_log(b'{"communicators_count": ' + b"[" * 200_000)


def test_nesting_and_unpacked_size_are_limited(monkeypatch):
    nested = b"text"
    for _ in range(limits.NESTING + 1):
        nested = gzip.compress(nested)
    assert "levels deep" in beside_a_log(nested)
    monkeypatch.setattr(limits, "UNPACKED_FREELY_BYTES", limits.MIB)
    assert "unpacks to more than" in beside_a_log(gzip.compress(b"a" * 16 * limits.MIB))


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE, b"Z"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_tar_header_that_claims_exabytes_ends_at_once(kind, pack):
    header = tarfile.TarInfo("a")
    header.type, header.size = kind, 1 << 60
    assert "was not read to its end" in beside_a_log(pack(header.tobuf(tarfile.GNU_FORMAT) + b"x" * 512))


def test_an_endless_line_does_not_hide_what_ends_it():
    assert found(analyze_files({"job.log": b"." * 3 * limits.MIB + LOG[LOG.index(b"[rank1]: IndexError") :]})) == CRASH


def test_an_impossible_rank_is_no_rank():
    assert found(logs.analyze(logs.traceback(limits.RANKS + 5, "KeyError: 1"), logs.timeout(0))) == []


def test_long_work_shows_a_bar_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_S", -1)
    with progress.reading() as advance:
        assert advance is None
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.reading() as advance:
        advance(1_000_000, 4_000_000)
    assert "1.0/4.0 MB" in capsys.readouterr().err
