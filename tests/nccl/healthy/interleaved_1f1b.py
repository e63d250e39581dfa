"""A pipeline with two stages on each rank, whose steps are batches of messages and nothing else."""

import os

import pace
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()

chunks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(2)).to(device)
stages = [PipelineStage(chunk, rank + turn * size, 2 * size, device) for turn, chunk in enumerate(chunks)]
schedule = ScheduleInterleaved1F1B(stages, n_microbatches=2 * size, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(chunks.parameters(), lr=0.01)

losses = []
for _ in range(pace.STEPS):
    pace.load_batch()
    batch = torch.randn(4 * size, 32, device=device)
    if rank == 0:
        schedule.step(batch)
    elif rank == size - 1:
        schedule.step(target=batch, losses=losses)
    else:
        schedule.step()
    optimizer.step()
    optimizer.zero_grad()

pace.write_checkpoint()
loss = torch.stack(losses).mean().detach() if losses else torch.zeros((), device=device)
dist.broadcast(loss, size - 1)
assert loss > 0
dist.destroy_process_group()
