"""Runs every trial of the modules beside it on each rank, or those that are named, and writes down how each ended."""

import inspect
import json
import os
import sys
import traceback

import one_gpu
import several_gpus
import torch
import torch.distributed as dist

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", device_id=device)
assert not torch.cuda.is_initialized()
several_gpus.mesh()  # which therefore chooses the rank's GPU
assert torch.cuda.is_initialized() and torch.cuda.current_device() == device.index
endings = {}
for module in (one_gpu, several_gpus):
    for name, trial in list(vars(module).items()):
        if inspect.isfunction(trial) and name.startswith("try_") and name[4:] in (sys.argv[1:] or [name[4:]]):
            torch.manual_seed(0)
            try:
                trial(device)
                endings[name] = None
            except Exception:
                endings[name] = traceback.format_exc()
                print(name, endings[name], file=sys.stderr)
with open(f"endings-{dist.get_rank()}.json", "w") as file:
    json.dump(endings, file)
dist.destroy_process_group()
