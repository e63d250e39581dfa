"""`rehearse --provoke`."""

import json
import textwrap
from pathlib import Path

from tests.support import jobs

JOBS = Path(__file__).with_name("jobs")
START = """
    import datetime
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.randn(16, 4)
"""


def rehearse(folder, script, accidents, *options):
    if isinstance(script, str):
        script = jobs.script(folder, textwrap.dedent(START) + textwrap.dedent(script), started=False)
    options = ("--ranks", "2", "--confirm", "0", "--provoke", accidents, *options)
    return jobs.finish(folder, jobs.start(folder, "rehearse", [str(script)], *options))


def notes(result):
    return [note["message"] for note in result.report["notes"] if note["message"].startswith("`--provoke")]


def test_each_accident_that_a_rank_handles_alone_is_a_hang_at_its_handler(tmp_path):
    result = rehearse(tmp_path, JOBS / "handles_alone.py", "all")
    assert result.code == 1, result.err
    source = (JOBS / "handles_alone.py").read_text().splitlines()
    found = [
        (each["premise"]["accident"], each["premise"]["rank"], source[each["excerpts"][0]["line"] - 1].split("# ")[-1])
        for each in result.report["findings"]
    ]
    assert found == [(accident, 1, accident) for accident in ("oom", "nan", "short-data", "clock")]
    assert all(each["help"].startswith("agree first") for each in result.report["findings"])
    assert result.err.count("if rank 1 runs out of memory in step 3") == 1
    assert json.loads((result.run / "report.json").read_text())["findings"] == result.report["findings"]


def test_ranks_that_agree_first_survive_every_accident(tmp_path):
    result = rehearse(tmp_path, JOBS / "agrees_first.py", "all")
    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err
    assert [note.rpartition(": ")[2] for note in notes(result)] == ["the job survived it"] * 4


def test_dying_of_an_accident_is_clean_and_what_cannot_happen_is_said(tmp_path):
    body = """
        for x in DataLoader(data, sampler=DistributedSampler(data)):
            model(x.cuda()).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    result = rehearse(tmp_path, body, "oom,short-data,clock")
    assert (result.code, result.report["job"]["exit_code"]) == (0, 0), result.err
    oom, short_data, clock = notes(result)
    assert oom.endswith("the job died of `OutOfMemoryError`, and did not hang")
    assert "could not be provoked" in short_data and "pads the shards" in short_data
    assert "could not be provoked" in clock
    assert "Traceback" not in result.err


def test_a_skipped_step_whose_hang_the_step_limit_cuts_off_is_not_clean(tmp_path):
    body = """
        for step in range(10**6):
            loss = model(data.cuda()).mean()
            if loss.isnan():
                continue
            loss.backward()
            optimizer.step()
    """
    result = rehearse(tmp_path, body, "nan", "--steps", "6")
    assert result.code == 3, result.err
    assert "rank 1 fell out of step" in result.report["gaps"][0]["message"]


def test_a_repeat_that_resumes_at_the_end_has_tested_nothing(tmp_path):
    body = """
        for step in range(6 if os.path.exists("checkpoint") else 0, 6):
            model(data.cuda()).mean().backward()
            optimizer.step()
            print(datetime.datetime.now())
        dist.barrier()
        open("checkpoint", "w")
        dist.destroy_process_group()
    """
    result = rehearse(tmp_path, body, "clock")
    assert result.code == 3, result.err
    assert "before rank 1 had its accident" in result.report["gaps"][0]["message"]
    assert "switch off resuming" in result.report["gaps"][0]["help"]
