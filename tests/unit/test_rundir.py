import json
import os

import pytest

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


def attach_folder(place, name, content='{"hangdoctor_attach": 1}'):
    (place / name).mkdir(parents=True)
    (place / name / "stacks-a.json").write_text(content)
    return name


@pytest.mark.parametrize("create", [rundir.create, rundir.create_for_attach])
def test_the_folders_of_attach_make_room_in_their_turn_among_the_runs(tmp_path, monkeypatch, create):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    place = tmp_path / "hangdoctor"
    old_run = rundir.create(None)
    old_run.save_json("job.json", {})
    old_run.path.rename(place / "run-20200102-000000.000-aaaaaaaa")
    _, *newer = (attach_folder(place, f"attach-2020010{day}-000000-aaaaaaaa") for day in (1, 3, 4))
    not_ours = [
        attach_folder(place, "attach-20190101-000000-aaaaaaaa", "[]"),
        attach_folder(place, "attach-2019-keep-this"),
        attach_folder(tmp_path, "attach-20190102-000000-aaaaaaaa"),
    ]
    (place / not_ours[2]).symlink_to(tmp_path / not_ours[2])
    monkeypatch.setattr(rundir, "KEPT_RUNS", 3)
    before = set(os.listdir(place))

    create(None)

    assert {name for name in before if (place / name).exists()} == {*newer, *not_ours}


def test_the_dumps_that_attach_copied_count_towards_the_size(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(rundir, "KEPT_BYTES", 1000)
    place = tmp_path / "hangdoctor"
    names = [attach_folder(place, f"attach-2020010{day}-000000-aaaaaaaa") for day in (1, 2)]
    for name in names:
        (place / name / "dump_rank_0").write_bytes(bytes(600))

    rundir.create_for_attach(place)
    assert [(place / name).exists() for name in names] == [True, True]  # the user named it
    rundir.create_for_attach(None)
    assert [(place / name).exists() for name in names] == [False, True]
