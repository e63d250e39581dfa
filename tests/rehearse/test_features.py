"""One rehearsed job tries what scripts use of CUDA, on whichever build of torch is installed."""

import pytest

from tests.support import features, jobs


def test_features(tmp_path):
    assert not (complaint := features.complaint(tmp_path)), complaint


@pytest.mark.usefixtures("gpusim")  # only for its CUDA build: the job does not load the simulator
def test_features_on_a_cuda_build(tmp_path):
    assert not (complaint := features.complaint(tmp_path)), complaint


def test_the_gpus_that_a_machine_has_are_left_alone(tmp_path, gpusim):
    body = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
        model(torch.ones(2).pin_memory().to(device)).sum().backward()
        torch.cuda.synchronize()
        print("visible", os.popen("echo $CUDA_VISIBLE_DEVICES").read().strip(), torch.cuda.device_count())
        dist.destroy_process_group()
    """
    command = jobs.torchrun(1, gpusim.script(tmp_path, body))
    variables = {"GPUSIM_TRACE": "1", "CUDA_VISIBLE_DEVICES": "1,2"}
    contexts = {}
    for verb in ("check", "rehearse"):
        result = jobs.finish(tmp_path, gpusim.start(tmp_path, verb, command, env=variables))
        assert result.code == 0 and "visible 1,2 2" in result.out, result.err
        contexts[verb] = "context on GPU" in result.err
    assert contexts == {"check": True, "rehearse": False}
