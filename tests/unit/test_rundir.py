import json
import os

from hangdoctor import rundir
from hangdoctor.probe import wire


def test_a_run_names_the_format_that_its_logs_have(tmp_path):
    assert json.loads((rundir.create(tmp_path).path / rundir.MARKER).read_text())["format"] == wire.VERSION


def test_the_default_is_the_state_folder_where_our_oldest_finished_runs_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(rundir, "KEPT_RUNS", 3)
    (tmp_path / "hangdoctor" / "run--not-ours").mkdir(parents=True)
    runs = []
    for number in range(6):
        made = rundir.create(None)
        runs.append(rundir.Run(made.path.rename(made.path.with_name(f"run-{number}"))))
        if number != 0:
            runs[-1].save_json("job.json", {})

    assert sorted(os.listdir(tmp_path / "hangdoctor")) == ["run--not-ours", "run-0", "run-3", "run-4", "run-5"]


def test_a_folder_that_the_user_names_is_never_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(rundir, "KEPT_RUNS", 1)
    for _ in range(3):
        rundir.create(tmp_path).save_json("job.json", {})

    assert len(rundir.runs_under(tmp_path)) == 3
