"""Real jobs in which one rank takes another path. The report marks the line at which it did, and no other."""

import subprocess
import textwrap
from typing import NamedTuple

import pytest

from tests.support import jobs

SETUP = """
from contextlib import nullcontext
torch.manual_seed(0)
ones = torch.ones(2)

def wrapped(module=None):
    return torch.nn.parallel.DistributedDataParallel(module or torch.nn.Linear(2, 2))
"""
# `odd(flag)` is true on rank 1 alone in the broken job. In its twin the ranks agree on it, as the advice says.
BROKEN = "def odd(flag=True):\n    return flag and rank == 1\n"
REPAIRED = """
def odd(flag=True):
    anywhere = torch.tensor(int(flag and rank == 1))
    dist.all_reduce(anywhere)
    return bool(anywhere)
"""


class Bug(NamedTuple):
    body: str  # with the line to mark ending in `# cause`
    advice: str
    detail: str
    kind: str = "missing-call"


BUGS = {
    "continue_long_before_the_hang": Bug(
        """
        for step in range(1, 400):
            if step > 1000:
                break
            if rank == 0 and step % 7 == 0:
                print(step)
            if odd(step == 201):
                continue  # cause
            dist.all_reduce(torch.ones(()))
        """,
        "skip on every rank",
        "in the 201st iteration",
    ),
    "break_on_one_line": Bug(
        """
        model = wrapped()
        for step in range(9):
            if step < 0: continue
            model(ones).sum().backward()
            if odd(step == 4): break  # cause
        """,
        "stop flag",
        "took the `break`",
    ),
    "return_in_a_helper": Bug(
        """
        def log(step):
            if step < 0:
                return
            if odd(step == 3):
                return  # cause
            dist.broadcast(ones, 0)
        step = 0
        while True:
            with torch.no_grad():
                log(step)
                dist.all_reduce(ones * 0)
            step += 1
            if step > 5:
                break
        """,
        "return on every rank",
        "in the 4th iteration",
    ),
    "caught_exception": Bug(
        """
        model = wrapped()
        for step in range(6):
            if step > 9:
                break
            try:
                share = 1 / (not odd(step == 2))
                (share * model(ones)).sum().backward()
            except ZeroDivisionError:  # cause
                continue
            finally:
                model.zero_grad()
        """,
        "failure flag",
        "caught ZeroDivisionError",
    ),
    "short_data_beside_unused_jumps": Bug(
        """
        model = wrapped()
        for batch in torch.utils.data.DataLoader([ones] * (5 - odd())):  # cause
            if batch.isnan().any():
                continue
            model(batch).sum().backward()
        """,
        "drop_last",
        "ended after 4",
        "uneven-inputs",
    ),
    "iterator_that_runs_out": Bug(
        """
        batches = iter([ones] * (5 - odd()))
        for step in range(9):
            try:
                batch = next(batches)
            except StopIteration:  # cause
                break
            dist.all_reduce(batch * 0)
        """,
        "as many batches",
        "caught StopIteration",
        "uneven-inputs",
    ),
    "more_keys": Bug(
        """
        for key in ["loss", "norm", "rare"][: 2 + odd()]:  # cause
            dist.all_reduce(torch.ones(()))
        """,
        "same items",
        "another iteration",
    ),
    "reduction_that_others_defer": Bug(
        """
        model = wrapped()
        for step in range(4):
            if step % 2 == 0 and not odd(step == 2):  # cause
                with model.no_sync():
                    model(ones).sum().backward()
            else:
                model(ones).sum().backward()
        """,
        "no_sync",
        "without a reduction",
    ),
    "cut_graph": Bug(
        """
        class Exchange(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: (dist.all_reduce(gradient.clone()), gradient)[1])
        weight = torch.ones(2, requires_grad=True)
        for step in range(5):
            hidden = Exchange.apply(weight)
            if rank == 0:
                print(step)
            if odd(step == 3):  # cause
                hidden = hidden.detach().requires_grad_()
            hidden.sum().backward()
            dist.broadcast(ones, 0)
        """,
        "keep the graph whole",
        "ran that backward pass too",
    ),
    "new_loss_long_before_the_hang": Bug(
        """
        model = wrapped()
        for step in range(60):
            loss = model(ones).sum()
            if odd(step == 12):  # cause
                loss = torch.zeros((), requires_grad=True)
            loss.backward()
        """,
        "keep the graph whole",
        "pair up wrongly",
    ),
    "resume_in_a_method": Bug(
        """
        class Loop:
            def __init__(self):
                self.first = 0
                if odd():  # cause
                    self.load()
            def load(self):
                self.first = 2
            def train(self, epochs):
                for epoch in range(self.first, epochs):
                    dist.all_reduce(ones * 0)
        Loop().train(5)
        """,
        "give `self.first` one value",
        "ended after 3",
        "uneven-inputs",
    ),
    "extra_call_on_another_group": Bug(
        """
        side = dist.new_group()
        for step in range(5):
            if odd(step == 3):  # cause
                dist.broadcast(ones, 0, group=side)
            dist.all_reduce(ones * 0)
        """,
        "every",
        "went into the branch",
    ),
}


def checked(folder, body, *options, prelude=BROKEN, ranks=3):
    job = jobs.script(folder, SETUP + prelude + textwrap.dedent(body) + "dist.barrier()\n")
    return jobs.check(folder, jobs.ranks(ranks, job), "--timeout", "10", *options)


def install(folder, package, text):
    library = folder / "site-packages" / package
    library.mkdir(parents=True)
    (library / "__init__.py").write_text(text)


def marked(finding):
    excerpt = finding["excerpts"][0]
    return next(each["text"] for each in excerpt["lines"] if each["line"] == excerpt["line"]), excerpt["observed"]


@pytest.mark.parametrize("name", BUGS)
def test_the_line_at_which_a_rank_went_its_own_way_is_marked(tmp_path, name):
    bug = BUGS[name]
    result = checked(tmp_path, bug.body)

    line, observed = marked(result.first)
    assert line.endswith("# cause") and observed, result.err
    assert (result.first["kind"], result.first["culprits"]) == (bug.kind, [1]), result.err
    assert bug.advice in result.first["help"] and bug.detail in str(result.first["details"]), result.err


def test_the_repaired_jobs_are_clean(tmp_path):
    result = checked(
        tmp_path, "dist.barrier()\n".join(textwrap.dedent(bug.body) for bug in BUGS.values()), prelude=REPAIRED
    )

    assert (result.code, result.report["findings"]) == (0, []), result.err


@pytest.mark.parametrize("name", ["continue_long_before_the_hang", "caught_exception"])
def test_without_a_trace_a_guess_is_shown_as_one(tmp_path, name):
    result = checked(tmp_path, BUGS[name].body, "--trace", "off")

    assert not marked(result.first)[1] and "only a candidate" in result.err, result.err
    assert result.first["kind"] != "uneven-inputs" and "--trace on" in result.first["help"]
    assert "drop_last" not in result.err and "stop flag" not in result.err


def test_without_a_trace_a_loader_that_ran_out_is_still_seen(tmp_path):
    result = checked(tmp_path, BUGS["short_data_beside_unused_jumps"].body, "--trace", "off")

    assert (result.first["kind"], marked(result.first)[1]) == ("uneven-inputs", True), result.err
    assert "ran out after 4 batches on rank 1" in result.err


def test_without_a_trace_a_step_that_the_scaler_skipped_is_still_seen(tmp_path):
    body = """
        class Sharded(torch.optim.SGD):
            def step(self):
                super().step()
                dist.broadcast(ones, 0)
        weight = torch.ones(2, requires_grad=True)
        optimizer, scaler = Sharded([weight], lr=0.1), torch.amp.GradScaler("cpu")
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * (float("inf") if odd(step == 3) else 1)).backward()
            scaler.step(optimizer)  # cause
            scaler.update()
            dist.all_reduce(ones * 0)
    """
    result = checked(tmp_path, body, "--trace", "off")

    assert marked(result.first) == ("    scaler.step(optimizer)  # cause", True), result.err
    assert result.first["culprits"] == [1] and "found_inf" in result.first["help"]


def test_a_skip_that_is_older_than_the_traces_is_found_from_the_counts(tmp_path):
    body = """
        for step in range(21_000):
            if odd(step == 5):
                continue  # cause
            if step == 20_900:
                dist.broadcast(ones, 0)
            dist.all_reduce(ones * 0)
    """
    result = checked(tmp_path, body, ranks=2)

    assert marked(result.first) == ("        continue  # cause", True), result.err
    assert "drop_last" not in result.err and "iteration" not in result.err


def test_of_two_ranks_the_one_that_caught_an_exception_is_at_fault(tmp_path):
    assert checked(tmp_path, BUGS["caught_exception"].body, ranks=2).first["culprits"] == [1]


def test_of_two_ranks_one_that_has_always_returned_early_is_not_blamed(tmp_path):
    body = """
        def log(writer):
            if writer is None:
                return  # cause
            dist.all_reduce(ones * 0)
        log(None if odd() else sys.stdout)
    """
    result = checked(tmp_path, body, ranks=2)

    assert result.first["culprits"] == [] and marked(result.first)[0].endswith("# cause"), result.err


def test_the_branch_that_left_parameters_unused_is_marked(tmp_path):
    body = """
        class Heads(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.main, self.rare = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
            def forward(self, x, step):
                x = self.main(x)
                if not odd(step == 3):  # cause
                    x = self.rare(x)
                return x
        model = wrapped(Heads())
        for step in range(6):
            model(ones, step).sum().backward()
    """
    result = checked(tmp_path, body)

    assert result.first["kind"] == "ddp-unused-parameters" and marked(result.first)[0].endswith("# cause"), result.err


def test_a_library_that_makes_fewer_calls_on_one_rank(tmp_path):
    install(
        tmp_path,
        "meters",
        "from torch.distributed import *\ndef compute(values):\n    for each in values:\n        all_reduce(each)\n",
    )
    body = """
        sys.path.insert(0, "site-packages")
        import meters
        for epoch in range(3):
            scores = []
            if not odd(epoch == 1):  # cause
                scores.append(ones * 0)
            meters.compute(scores)
            dist.barrier()
    """
    result = checked(tmp_path, body)

    assert result.first["message"].startswith("rank 1 skips `all_reduce`"), result.err
    assert marked(result.first)[0].endswith("# cause")


def test_a_value_that_steers_a_frameworks_loop_is_a_candidate(tmp_path):
    install(
        tmp_path,
        "transformers",
        "import torch, torch.distributed as dist\n"
        "def evaluate():\n    dist.broadcast(torch.ones(1), 0)\n"
        "def training_step():\n    dist.all_reduce(torch.ones(1))\n"
        "def train(max_steps, eval_steps):\n    for step in range(1, max_steps):\n"
        "        if step % eval_steps == 0:\n            evaluate()\n        training_step()\n",
    )
    body = """
        sys.path.insert(0, "site-packages")
        import transformers
        transformers.train(
            max_steps=9,
            eval_steps=3 if odd() else 50,  # cause
        )
    """
    result = checked(tmp_path, body)

    assert marked(result.first) == ("    eval_steps=3 if odd() else 50,  # cause", False), result.err
    assert "rank 1 in `evaluate`" in str(result.first["details"])


def test_a_frameworks_loop_that_runs_longer_on_one_rank_is_not_taken_for_a_skipped_barrier(tmp_path):
    install(
        tmp_path,
        "transformers",
        "import torch\ndef train(steps):\n    for _ in range(steps):\n"
        "        torch.distributed.all_reduce(torch.ones(1))\n",
    )
    body = """
        sys.path.insert(0, "site-packages")
        import transformers
        transformers.train(4 + odd())  # cause
    """
    result = checked(tmp_path, body)

    assert marked(result.first) == ("transformers.train(4 + odd())  # cause", False), result.err
    assert "leave the loop, while rank 1 calls" in result.first["message"] and "epochs" in result.first["help"]


def test_a_branch_in_a_callback_gets_no_advice_about_the_function_that_called_it(tmp_path):
    install(tmp_path, "transformers", "def _maybe_log_save_evaluate(on_log):\n    on_log()\n")
    body = """
        sys.path.insert(0, "site-packages")
        import transformers
        def on_log():
            if rank == 0:  # cause
                dist.all_reduce(ones)
        transformers._maybe_log_save_evaluate(on_log)
    """
    result = checked(tmp_path, body)

    assert marked(result.first)[0].endswith("# cause"), result.err
    assert result.first["help"] == "make the call on every rank, or drop it"


def test_the_branch_around_a_group_that_one_rank_does_not_make_is_marked(tmp_path):
    body = """
        if not odd():  # cause
            dist.new_group([0, 2])
        dist.new_group()
    """
    result = checked(tmp_path, body)

    assert (result.first["kind"], marked(result.first)) == ("group-creation-mismatch", ("if not odd():  # cause", True))


def test_tracing_stands_down_beside_a_debugger(tmp_path):
    body = """
        lines = []
        def debugger(frame, event, argument):
            lines.append(event)
            return debugger
        def step():
            dist.barrier()
        dist.barrier()
        sys.settrace(debugger)
        step()
        assert sys.gettrace() is debugger and "line" in lines
    """
    result = checked(tmp_path, textwrap.dedent(body) + textwrap.dedent(BUGS["continue_long_before_the_hang"].body))

    assert result.first["culprits"] == [1] and not marked(result.first)[1], result.err
    assert "--trace on" not in result.first["help"] and "a debugger or coverage" in result.first["help"]


def test_tracing_changes_no_compiled_graph(tmp_path):
    body = """
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph.forward
        def forward(x, flag):
            for _ in range(2):
                if flag:
                    x = x.sin()
            if x.sum() > 0:
                x = x.cos()
            return x
        model, compiled = wrapped(), torch.compile(forward, backend=backend)
        for step in range(4):
            compiled(model(ones), step % 2 == 0).sum().backward()
        print(graphs, dict(torch._dynamo.utils.counters["frames"]))
    """
    traced = checked(tmp_path, body, ranks=1)
    bare = subprocess.run(jobs.ranks(1, tmp_path / "job.py"), capture_output=True, text=True, env=jobs.environment())

    assert "sin" in traced.out and traced.out == bare.stdout, traced.err
