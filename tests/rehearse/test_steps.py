"""`rehearse --steps`, and the line of progress on a terminal."""

import fcntl
import os
import pty
import re
import struct
import termios
import textwrap

import hangdoctor
from hangdoctor.cli.status_line import StatusLine
from tests.support import jobs

START = """
    from itertools import count
    from torch import nn

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    open(f"pid{rank}", "w").write(str(os.getpid()))
    x = torch.ones(2, 4, device="cuda")
    model = nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""


def rehearse(folder, body, steps, *, launch=lambda script: [str(script)], options=("--ranks", "2")):
    script = jobs.script(folder, textwrap.dedent(START) + textwrap.dedent(body), started=False)
    options = ("--steps", str(steps), "--confirm", "0", *options)
    return jobs.finish(folder, jobs.start(folder, "rehearse", launch(script), *options))


def test_an_endless_job_under_torchrun_ends_silently_after_steps_of_several_nested_and_skipped_optimizers(tmp_path):
    body = """
        from torch.distributed.optim import ZeroRedundancyOptimizer

        critic = nn.parallel.DistributedDataParallel(nn.Linear(4, 1).cuda())
        nested = ZeroRedundancyOptimizer(critic.parameters(), torch.optim.SGD, lr=0.01)
        scaler, side = torch.amp.GradScaler("cuda"), dist.new_group()
        dist.all_reduce(x, group=side)
        for step, _ in zip(count(1), torch.utils.data.DataLoader(range(10**9), num_workers=1)):
            ahead = dist.all_reduce(x.clone(), group=side, async_op=True)
            scaler.scale(critic(model(x)).sum() * (float("inf") if step == 2 else 1e-3)).backward()
            scaler.step(optimizer)
            print(f"rank {rank} is in step {step}")
            scaler.step(nested)
            scaler.update()
            optimizer.zero_grad()
            nested.zero_grad()
            ahead.wait()
    """
    result = rehearse(tmp_path, body, 4, launch=lambda script: jobs.torchrun(2, script), options=())
    assert (result.code, result.report["gaps"], result.report["coverage"]["steps"]) == (0, [], 4), result.err
    assert re.findall(r"rank 1 is in step (\d+)", result.out) == ["1", "2", "3", "4"]
    assert "Traceback" not in result.err and "SIG" not in result.err
    assert not any(jobs.is_alive(int(each.read_text())) for each in tmp_path.glob("pid*"))
    assert hangdoctor.analyze(result.run).verdict is hangdoctor.Verdict.CLEAN


def test_ranks_that_have_their_steps_run_on_for_one_that_needs_them(tmp_path):
    body = """
        for turn in count():
            dist.all_reduce(x)
            if rank == 0 or turn % 3 == 2:
                optimizer.step()
            x.fill_(1).sum().item()
    """
    result = rehearse(tmp_path, body, 3)
    assert result.code == 0, result.err
    assert result.report["coverage"]["steps"] >= 3
    assert "rank 1 has not got through step 3, so the others run on" in result.err


def test_a_hang_in_the_last_step_is_found_though_every_host_gets_through_it(tmp_path):
    body = """
        for step in count(1):
            if step == 3 and rank == 1:
                dist.all_reduce(torch.ones(1, device="cuda"))
            dist.all_reduce(x)
            optimizer.step()
            x.fill_(1).sum().item()
    """
    result = rehearse(tmp_path, body, 3)
    assert (result.code, result.report["job"]["ended"]) == (1, "deadlock"), result.err
    assert 'dist.all_reduce(torch.ones(1, device="cuda"))' in result.lines()


def test_a_call_that_only_one_rank_has_made_by_the_last_step_is_not_clean(tmp_path):
    body = """
        side = dist.new_group()
        dist.all_reduce(x, group=side)
        for step in count(1):
            if rank == 0:
                dist.broadcast(x, 0, group=side)
            optimizer.step()
    """
    result = rehearse(tmp_path, body, 3)
    assert result.code == 3, result.err
    assert "only rank 0 had called `broadcast`" in result.report["gaps"][0]["message"]


def test_a_rank_that_has_skipped_a_step_alone_is_not_clean(tmp_path):
    body = """
        model = nn.parallel.DistributedDataParallel(model)
        for step in count(1):
            loss = model(x).sum()
            if (rank, step) != (1, 3):
                loss.backward()
                optimizer.step()
    """
    result = rehearse(tmp_path, body, 4)
    assert result.code == 3, result.err
    assert "rank 1 had run more forward passes" in result.report["gaps"][0]["message"]


def test_progress_keeps_to_the_last_row_of_a_terminal_and_gives_it_back(tmp_path):
    script = jobs.script(tmp_path, textwrap.dedent(START) + "while True: optimizer.step()", started=False)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    options = ("--ranks", "2", "--steps", "5")
    env = jobs.environment(TERM="xterm")
    process = jobs.start(tmp_path, "rehearse", [str(script)], *options, stderr=terminal, env=env)
    assert jobs.finish(tmp_path, process).code == 0
    os.close(terminal)
    shown = b""
    while b"no fault" not in shown:
        shown += os.read(screen, 1 << 16)
    os.close(screen)
    during, _, after = shown.decode().partition("\x1b[r")
    assert "\x1b[1;23r" in during and "no fault" in after
    lines = re.findall(r"\x1b7\x1b\[24;1H\x1b\[2K\x1b\[0;7mhangdoctor: (.*?)\x1b8", during)
    assert (lines[0], lines[-1]) == ("0 of 2 ranks have started", "2 ranks, step 5 of 5, 0 calls")


def test_no_progress_is_written_to_a_file(tmp_path):
    with open(tmp_path / "log", "w") as log:
        StatusLine(log).show("2 ranks")
    assert (tmp_path / "log").read_text() == ""
