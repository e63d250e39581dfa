"""What a rehearsal's verdict claims, live and from its folder: what it covered, and whose fault a death is."""

import json

import jsonschema
import pytest

import hangdoctor
from tests.support import jobs

COVERED = """
import torch.distributed._functional_collectives as funcol
import checkpoints

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, x = dist.get_rank(), torch.ones(2, device="cuda")

def mean(x):
    dist.all_reduce(
        x, op=dist.ReduceOp.AVG)

class Summed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient

weight = torch.nn.Parameter(x.clone())
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(3):
    Summed.apply(weight).sum().backward()
    optimizer.step()
    mean(x)
    if step == 1000:
        checkpoints.save()
funcol.all_reduce(x, "sum", dist.group.WORLD).sum().item()
with dist._coalescing_manager():
    dist.all_reduce(x)
if rank == 0:
    dist.send(x, 1)
else:
    dist.irecv(x, 0).wait()
import imported_late
dist.destroy_process_group()
"""
DIES = """
def end(when):
    if os.environ["RANK"] == "1" and sys.argv[1] == when:
        if sys.argv[2] == "raise":
            raise ValueError("bad label")
        os.kill(os.getpid(), signal.SIGKILL)

end("early")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.barrier()
end("late")
dist.barrier()
"""


def rehearse(folder, body, *arguments):
    script = jobs.script(folder, body, started=False)
    return jobs.finish(folder, jobs.start(folder, "rehearse", [str(script), *arguments], "--ranks", "2"))


def test_a_clean_verdict_lists_exactly_the_lines_that_never_ran(tmp_path):
    (tmp_path / "checkpoints.py").write_text("from torch import distributed as d\ndef save():\n    d.barrier()\n")
    (tmp_path / "imported_late.py").write_text("from torch.distributed import send\ndef tell(x):\n    send(x, 0)\n")
    result = rehearse(tmp_path, COVERED)

    assert result.code == 0, result.err
    covered = result.report["coverage"]
    assert (covered["steps"], covered["ranks"], covered["calls"], covered["lines"]) == (3, 2, 18, 9)
    assert [(line["file"], line["text"]) for line in covered["never_ran"]] == [
        ("job.py", "checkpoints.save()"),
        ("checkpoints.py", "d.barrier()"),
        ("imported_late.py", "send(x, 0)"),
    ]
    jsonschema.validate(result.report, hangdoctor.schema())
    assert json.loads(hangdoctor.render(hangdoctor.analyze(result.run), "json")) == result.report


@pytest.mark.parametrize("when", ["early", "late"])
def test_a_killed_rank_is_a_gap_also_in_its_folder_with_the_output(tmp_path, when):
    result = rehearse(tmp_path, DIES, when, "kill")

    assert (result.code, result.report["findings"]) == (3, []), result.err
    [gap] = result.report["gaps"]
    assert "killed by SIGKILL" in gap["message"]
    later = hangdoctor.analyze([result.run, tmp_path / "err.txt"])
    assert (later.verdict, [each.message for each in later.gaps]) == ("inconclusive", [gap["message"]])


def test_a_forked_ranks_exception_before_its_first_group_is_recorded(tmp_path):
    result = rehearse(tmp_path, DIES, "early", "raise")

    assert result.code == 1
    assert "ValueError: bad label" in json.dumps(result.report), result.err
