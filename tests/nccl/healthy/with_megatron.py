"""Megatron-Core's interleaved pipeline on a tiny GPT, with its messages overlapped with computation."""

import os

import pace
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, MICROBATCH, CHUNKS = 64, 8, 2, 2

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
size = dist.get_world_size()
pipeline = {"pipeline_model_parallel_size": size, "virtual_pipeline_model_parallel_size": CHUNKS}
parallel_state.initialize_model_parallel(**pipeline)
model_parallel_cuda_manual_seed(1)

config = TransformerConfig(
    num_layers=CHUNKS * size,
    hidden_size=16,
    num_attention_heads=2,
    use_cpu_initialization=True,
    pipeline_dtype=torch.float32,
    overlap_p2p_comm=True,
    batch_p2p_comm=False,
    **pipeline,
)
chunks = [
    GPTModel(
        config,
        get_gpt_layer_local_spec(),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
        vp_stage=chunk,
    ).cuda()
    for chunk in range(CHUNKS)
]
optimizer = torch.optim.Adam(parameter for chunk in chunks for parameter in chunk.parameters())


def batches():
    while True:
        yield torch.randint(VOCABULARY, (MICROBATCH, LENGTH)).cuda()


def forward_step(data, model):
    tokens = next(data)
    positions = torch.arange(LENGTH, device="cuda").expand_as(tokens)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    output = model(tokens, positions, future, labels=tokens)
    return output, lambda losses: (losses.mean(), {"loss": losses.mean().detach()})


for _ in range(pace.STEPS):
    pace.load_batch()
    reported = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[batches() for _ in chunks],
        model=chunks,
        num_microbatches=2 * size,
        seq_length=LENGTH,
        micro_batch_size=MICROBATCH,
    )
    optimizer.step()
    optimizer.zero_grad()

pace.write_checkpoint()
loss = reported[-1]["loss"] if reported else torch.zeros((), device="cuda")
dist.all_reduce(loss)
assert loss > 0
dist.destroy_process_group()
