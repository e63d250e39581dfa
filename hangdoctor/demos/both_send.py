"""Two ranks swap their weights, and each sends before it receives."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
other = 1 - dist.get_rank()
mine, theirs = torch.randn(256), torch.empty(256)

dist.send(mine, other)
dist.recv(theirs, other)

dist.destroy_process_group()
