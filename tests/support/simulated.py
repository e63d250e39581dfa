"""Runs real NCCL jobs on gpusim, as `jobs` runs Gloo ones. A test gets a `Gpusim` from the fixture `gpusim`."""

import textwrap
from dataclasses import dataclass
from importlib import metadata

from tests.support import jobs

TORCH = tuple(int(part) for part in metadata.version("torch").split(".")[:2])
STARTED = """\
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl"{options})
rank, size = dist.get_rank(), dist.get_world_size()
"""


@dataclass(frozen=True)
class Gpusim:
    """In each method, `env` holds only the variables to add, such as `GPUSIM_NETWORK`."""

    variables: dict
    torch = TORCH

    def environment(self, **more):
        return jobs.environment(**{**self.variables, **more})

    def script(self, folder, body, *, started=True, init="", name="job.py"):
        """A job's file. By default the body finds an NCCL world started, and `rank`, `size` and `device` set.

        `init` is further arguments of `init_process_group`, such as `device_id=device`.
        """
        start = STARTED.format(options=init and f", {init}") if started else ""
        return jobs.script(folder, start + textwrap.dedent(body), started=False, name=name)

    def start(self, folder, verb, command, *options, env=None, **popen):
        return jobs.start(folder, verb, command, *options, env=self.environment(**env or {}), **popen)

    def check(self, folder, command, *options, **more):
        return jobs.finish(folder, self.start(folder, "check", command, *options, **more))

    def run(self, folder, command, *options, **more):
        return jobs.finish(folder, self.start(folder, "run", command, *options, **more))
