"""The stand-in itself: what the other tests here take for granted."""

from hangdoctor import api
from hangdoctor.rundir import Run
from hangdoctor.sources.recording import reader
from tests.support import jobs


def test_a_healthy_job_is_clean_and_recorded_on_torchs_own_backend(gpusim, tmp_path):
    script = gpusim.script(
        tmp_path,
        """
        total = torch.full((4,), rank + 1.0, device=device)
        dist.all_reduce(total)
        os.write(1, f"{total.tolist()}\\n".encode())
        dist.destroy_process_group()
        """,
    )
    result = gpusim.check(tmp_path, jobs.ranks(2, script))

    assert (result.code, result.report["verdict"]) == (0, "clean"), result.err
    assert result.out.splitlines() == ["[3.0, 3.0, 3.0, 3.0]"] * 2
    assert sorted((call.rank, call.signature.op) for call in api.calls(result.run)) == [
        (0, "all_reduce"),
        (1, "all_reduce"),
    ]
    facts = [fact for evidence in reader.read(Run(result.run)) for fact in evidence.facts]
    backends = {backend for fact in facts for backend in getattr(fact, "backends", ())}
    assert [(device, name) for device, name, _ in backends] == [("cuda", "nccl")]
    assert all("NCCL" in kind for _, _, kind in backends)
