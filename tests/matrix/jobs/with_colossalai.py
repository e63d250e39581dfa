import sys

import colossalai
import torch
from colossalai.cluster import DistCoordinator

colossalai.launch_from_torch(backend="gloo")
coordinator = DistCoordinator()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for step in range(4):
    model(torch.randn(3, 4)).sum().backward()
    if coordinator.is_master() or step < 2 or sys.argv[1] != "broken":
        coordinator.block_all()  # broken
