import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state

dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
for step in range(3):
    if parallel_state.get_tensor_model_parallel_rank() == 0 or step < 2 or sys.argv[1] != "broken":
        dist.all_reduce(torch.ones(4), group=parallel_state.get_tensor_model_parallel_group())  # broken
    dist.barrier()
