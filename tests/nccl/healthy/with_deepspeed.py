"""DeepSpeed ZeRO-3 with torch's Adam, so that none of DeepSpeed's own kernels is compiled."""

import deepspeed
import pace
import torch
from torch import nn

deepspeed.init_distributed("nccl")
model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(4)))
settings = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "Adam", "params": {"lr": 0.001, "torch_adam": True}},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": 2048,
        "stage3_prefetch_bucket_size": 2048,
        "stage3_param_persistence_threshold": 64,
    },
}
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]

for _ in range(pace.STEPS):
    pace.load_batch()
    engine.backward(engine(torch.randn(8, 32, device=engine.device)).square().mean())
    engine.step()

pace.write_checkpoint()
with deepspeed.zero.GatheredParameters(model[0][0].weight):
    assert model[0][0].weight.isfinite().all()
torch.distributed.destroy_process_group()
