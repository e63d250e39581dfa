"""Which lines of the user's files count as communicating, and which of them a rehearsal lists as never run."""

import textwrap
from dataclasses import replace

import pytest
from msgspec import structs

from hangdoctor.analysis.diagnose import recordings
from hangdoctor.analysis.user_code.communication import communicating_calls
from hangdoctor.model import facts
from hangdoctor.model.diagnosis import Ending, Job
from hangdoctor.model.evidence import Evidence, Site
from hangdoctor.model.stacks import Frame, Stack
from hangdoctor.settings import Judging
from tests.support.histories import History, replayed
from tests.support.programs import all_reduce, program

IMPORTS = """
    import torch, torch.distributed as dist
    import torch.distributed._functional_collectives as funcol
    from torch import distributed as td
    from torch.distributed import barrier as meet, gather, ReduceOp
    try:
        from torch.distributed.nn import functional
    except ImportError:
        functional = None
    add_up = dist.all_reduce

    torch.distributed.all_gather_into_tensor(a, b)  # talks
    td.broadcast_object_list(things)  # talks
    meet()  # talks
    add_up(x, op=ReduceOp.SUM)  # talks
    funcol.reduce_scatter_tensor(x)  # talks
    functional.all_to_all_single(a, b)  # talks
    works = dist.batch_isend_irecv(ops)  # talks
    op = dist.P2POp(dist.isend, x, 1)
    dist.get_rank(), dist.new_group(), torch.gather(x, 0, index), x.scatter(0), socket.send(b"")

    def shadows(gather, x):
        dist = torch.cdist(x, x)
        return gather(dist.gather(0, x))

    class Model:
        meet = None
        def forward(self):
            gather(x)  # talks
            return [meet() for _ in range(2)]  # talks
"""
FUNCTIONS = """
    import sys
    import torch.distributed as dist

    @torch.no_grad()
    def mean(x):
        with timer():
            dist.all_reduce(x)  # talks
        return x / 2

    def log(x):
        print(mean(x))  # talks

    def guarded(x):
        if x is None:
            return
        dist.all_reduce(x)  # talks

    def sometimes(x):
        x and dist.barrier()  # talks
        for each in x:
            dist.barrier()  # talks

    def gives_up(x):
        if x:
            sys.exit()
        dist.barrier()  # talks

    def batches():
        dist.barrier()  # talks
        yield

    @rank_zero_only
    def decorated():
        dist.barrier()  # talks

    def again():
        again()

    log(x)  # talks
    guarded(x), sometimes(x), gives_up(x), batches(), decorated(), again()

    class Trainer:
        def sync(self):
            dist.barrier()  # talks
        def hook(self):
            dist.barrier()  # talks
        def fit(self):
            self.sync()  # talks
            self.hook()

    class Quiet(Trainer):
        def hook(self):
            pass
"""
REBOUND = """
    from torch.distributed import all_reduce, barrier
    if alone:
        def barrier(): pass
    def switch_off():
        global all_reduce
        all_reduce = print
    barrier(), all_reduce(x)
"""
PACKAGE = {
    "/job/main.py": """
        import lib.comm
        from lib import comm, sync
        from lib.comm import dist
        lib.comm.sync()  # talks
        comm.sync()  # talks
        sync()  # talks
        dist.barrier()  # talks
        comm.quiet()
    """,
    "/job/lib/__init__.py": "from .comm import *",
    "/job/lib/comm.py": """
        import torch.distributed as dist
        def sync():
            dist.barrier()  # talks
        def quiet():
            pass
    """,
    "/job/lib/deep/user.py": """
        from .. import comm
        from ..comm import sync as wait
        comm.sync()  # talks
        wait()  # talks
    """,
    "/env/site-packages/framework/run.py": "import torch\ntorch.distributed.barrier()",
    "/job/broken.py": "def (",
}


@pytest.mark.parametrize("files", [*({"/job/main.py": text} for text in (IMPORTS, FUNCTIONS, REBOUND)), PACKAGE])
def test_exactly_the_lines_that_must_communicate_are_found(files):
    sources = {file: textwrap.dedent(text) for file, text in files.items()}
    lines = [(file, *line) for file, text in sources.items() for line in enumerate(text.split("\n"), 1)]

    found = {(call.file, call.line) for call in communicating_calls(sources)}

    assert found == {(file, number) for file, number, text in lines if text.endswith("# talks")}


MAIN = """\
import torch.distributed as dist
def save():
    dist.barrier()
dist.all_reduce(
    x)
if rank == 1:
    dist.all_reduce(y, group=own)
if step == 1000:
    dist.all_reduce(z)
    save()
"""


def covered(*inner_frames, expect_ranks=None):
    history = History(program([all_reduce(line=5)], [all_reduce(line=5), all_reduce("own", line=7)], own=[1]))
    for rank in history.finished().ranks:
        rank.facts[0] = structs.replace(rank.facts[0], observes=(*rank.facts[0].observes, "stand-in"))
        rank.facts = [structs.replace(each, stack=None) if hasattr(each, "stack") else each for each in rank.facts]
    evidence = history.evidence()
    tracks = [
        replace(track, sites=tuple(Site(s.signature, Stack((*inner_frames, *s.stack.frames))) for s in track.sites))
        for track in evidence.tracks
    ]
    source = Evidence((facts.SourceText(process="rank0", file="/job/main.py", text=MAIN),))
    judging = Judging(expect_ranks=expect_ranks).of_run(rehearsed=True)
    replay = replayed(replace(evidence, tracks=tuple(tracks)), source, judging=judging)
    coverage = recordings.diagnose(replay, Job(Ending.EXITED, 0)).coverage
    return coverage.lines, [(each.line, each.text) for each in coverage.never_ran]


def test_a_line_that_ran_on_any_rank_is_not_listed():
    assert covered() == (5, [(3, "dist.barrier()"), (9, "dist.all_reduce(z)"), (10, "save()")])


def test_a_line_that_may_have_run_without_a_record_is_not_listed():
    deep = [Frame("/env/torch/nn/modules/module.py", 1, "_call_impl", "torch")] * 128
    coalescing = Frame("/env/torch/distributed/distributed_c10d.py", 1, "_coalescing_manager", "torch")

    assert [line for line, _ in covered(*deep)[1]] == [3, 9]
    assert [line for line, _ in covered(coalescing)[1]] == [3, 10]


def test_no_line_is_listed_where_a_rank_may_be_missing():
    assert covered(expect_ranks=3) == (None, [])
