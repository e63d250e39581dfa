import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
model = accelerator.prepare(torch.nn.Linear(4, 1))
for step in range(4):
    error = model(torch.randn(3, 4)).abs().mean()
    accelerator.backward(error)
    if accelerator.is_main_process or step < 2 or sys.argv[1] != "broken":
        accelerator.gather(error.detach())  # broken
    accelerator.wait_for_everyone()
