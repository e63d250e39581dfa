"""Real rehearsed jobs whose hang runs through a line that waits for the GPU, and their repaired twins."""

import pytest

from tests.support import jobs

START = """
import logging
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
forth, back = dist.new_group([0, 1]), dist.new_group([0, 1])
side, x, grad = torch.cuda.Stream(), torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
(dist.recv if rank else dist.send)(x, 1 - rank, group=forth)
(dist.send if rank else dist.recv)(x, 1 - rank, group=back)
torch.cuda.synchronize()
"""
STEP = """
if rank == 0:
    with torch.cuda.stream(side):
        dist.irecv(grad, 1, group=back).wait()
        arrived = side.record_event()
    {before}
    dist.send(x, 1, group=forth)
    {after}
else:
    dist.recv(x, 0, group=forth)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.send(x, 0, group=back)
"""
EXCHANGE = """
sending = dist.isend(x, 1 - rank, group=back if rank else forth)
{line}
dist.recv(grad, 1 - rank, group=forth if rank else back)
sending.wait()
"""
END = "torch.cuda.synchronize()\ndist.destroy_process_group()\n"
LINES = {
    "torch.cuda.synchronize()": ("the host", "synchronise only the compute stream"),
    "with torch.cuda.stream(side): grad.sum().item()": ("the host", "move this line after the send"),
    "with torch.cuda.stream(side): grad.cpu()": ("the host", "move this line after the send"),
    "with torch.cuda.stream(side): logging.warning('%s', grad)": ("the host", "move this line after the send"),
    "arrived.synchronize()": ("the host", "move this line after the send"),
    "torch.cuda.current_stream().wait_event(arrived)": ("a stream", "move this wait after the `send`"),
    "torch.cuda.current_stream().wait_stream(side)": ("a stream", "move this wait after the `send`"),
}


def rehearse(folder, body, *options):
    script = jobs.script(folder, START + body + END, started=False)
    options = ("--ranks", "2", "--confirm", "0", *options)
    return jobs.finish(folder, jobs.start(folder, "rehearse", [str(script)], *options))


def marked(result):
    excerpt = result.first["excerpts"][0]
    return (result.folder / excerpt["file"]).read_text().splitlines()[excerpt["line"] - 1].strip()


@pytest.mark.parametrize("line", LINES)
def test_a_line_that_waits_for_a_posted_receive_before_the_send_is_a_deadlock(tmp_path, line):
    result = rehearse(tmp_path, STEP.format(before=line, after=""))
    who, advice = LINES[line]

    assert (result.first["kind"], result.first["certainty"], marked(result)) == ("wait-cycle", "proven", line)
    assert f"makes {who} wait for `irecv`" in result.first["message"] and result.first["help"].startswith(advice)
    assert (result.report["job"]["ended"], result.first["culprits"]) == ("deadlock", [])


def test_a_stop_that_hangs_only_with_full_buffers_passes_and_is_predicted(tmp_path):
    result = rehearse(tmp_path, EXCHANGE.format(line="torch.cuda.synchronize()  # to time the step"))

    assert (result.first["certainty"], result.report["job"]) == ("predicted", {"ended": "exited", "exit_code": 0})
    assert marked(result).endswith("to time the step") and "outgrow the buffers" in result.err


def test_a_forked_rank_that_only_waits_to_exit_has_no_line_blamed_for_that(tmp_path):
    body = """
        import multiprocessing

        def main(rank):
            torch.cuda.set_device(rank)
            dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            groups, x = [dist.new_group(), dist.new_group()], torch.ones(1, device="cuda")
            for group in *groups, groups[rank]:
                dist.all_reduce(x, group=group)

        for rank in range(2):
            multiprocessing.get_context("fork").Process(target=main, args=(rank,)).start()
    """
    script = jobs.script(tmp_path, body, started=False)
    result = jobs.finish(tmp_path, jobs.start(tmp_path, "rehearse", ["python", str(script)]))

    assert marked(result) == "dist.all_reduce(x, group=group)", result.err
    assert any(detail.startswith("at its exit, the host of rank") for detail in result.first["details"])


def test_each_job_is_clean_once_its_help_is_followed(tmp_path):
    compute_only = "torch.cuda.current_stream().synchronize()"
    steps = [STEP.format(before="x.sum().item()", after=line) + "torch.cuda.synchronize()\n" for line in LINES]
    slow = STEP.format(before=f"{compute_only}; time.sleep(4)", after="")  # long enough for a proof to be tried
    result = rehearse(tmp_path, "".join([*steps, slow, EXCHANGE.format(line=compute_only)]))

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err
