"""What a script expects of CUDA by itself. Values are compared with the host's, and dtypes with torch's docs."""

import copy
import io
import os
import pickle
import sys
import threading

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def error_of(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return ""


def try_devices(device):
    count = int(os.environ["LOCAL_WORLD_SIZE"])
    assert torch.cuda.is_available() and torch.cuda.device_count() == torch.accelerator.device_count() == count
    assert torch.accelerator.current_accelerator().type == "cuda" and torch.version.cuda
    with torch.cuda.device(1 - device.index):
        assert torch.ones(1, device="cuda").device.index == torch.accelerator.current_device_index() != device.index
    assert torch.cuda.current_device() == device.index
    assert "invalid device ordinal" in error_of(lambda: torch.cuda.set_device(count))
    assert len({torch.cuda.get_device_properties(index).uuid for index in range(count)}) == count
    assert torch.cuda.get_device_capability() == (9, 0) and torch.cuda.is_bf16_supported()
    assert torch.cuda.nccl.version() >= (2, 20) and not torch.cuda.is_current_stream_capturing()


def try_a_new_thread_starts_on_the_first_gpu(device):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.ones(1, device="cuda").device))
    thread.start()
    thread.join()
    assert seen == [torch.device("cuda:0")]


def try_memory_statistics(device):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_stats()["num_alloc_retries"] == 0
    assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(device).total_memory
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert "CUDA out of memory" in error_of(lambda: torch.empty(1 << 45, device=device))


def try_random_numbers(device):
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    ones = torch.ones(64, device=device)

    def draws():
        made = [
            torch.randn(4, device=device),
            torch.randperm(64, device=device),
            torch.randint(99, (9,), device=device),
        ]
        dropped = [functional.dropout(ones), torch.native_dropout(ones, 0.5, True)[0]]
        return [each.tolist() for each in (*made, *dropped, torch.rand_like(ones), ones.multinomial(8))]

    first, second = draws(), draws()
    torch.cuda.set_rng_state(state)
    assert draws() == first and all(one != other for one, other in zip(first, second, strict=True))
    with torch.random.fork_rng([device]):
        torch.cuda.manual_seed(0)
        assert draws() == first and torch.cuda.initial_seed() == 0
    assert draws() == second
    assert state.shape == (16,) and not state.is_cuda and torch.equal(host, torch.get_rng_state())


def try_generators(device):
    generator, default = torch.Generator("cuda").manual_seed(7), torch.cuda.get_rng_state()
    twin = pickle.loads(pickle.dumps(generator))
    first, second, again = (torch.rand(4, device=device, generator=each) for each in (generator, generator, twin))
    assert torch.equal(first, again) and not torch.equal(first, second)
    assert generator.device.type == "cuda" and torch.equal(default, torch.cuda.get_rng_state())
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    assert torch.equal(torch.rand(4, generator=torch.Generator().manual_seed(0)), torch.rand(4))


def try_activation_checkpoints(device):
    model, gradients = nn.Sequential(nn.Dropout(), network()).to(device), []
    for reentrant in (None, False, True):
        torch.cuda.manual_seed(1)
        batch = torch.ones(4, 8, device=device, requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16):
            result = model(batch) if reentrant is None else checkpoint(model, batch, use_reentrant=reentrant)
        result.sum().backward()
        gradients.append(batch.grad.tolist())
    assert gradients[0] == gradients[1] == gradients[2]


def try_autocast(device):
    matrix, on_host = torch.randn(8, 8, device=device), torch.randn(8, 8)
    with torch.autocast("cuda"):
        half = matrix @ matrix
        assert half.dtype == torch.float16 and (on_host @ on_host).dtype == torch.float32
        assert {half.softmax(0).dtype, half.sum().dtype, functional.layer_norm(half, [8]).dtype} == {torch.float32}
        assert torch.dot(half[0], matrix[0]).dtype == torch.float32 and torch.mv(half, matrix[0]).dtype == half.dtype
        assert nn.LSTM(8, 8).to(device)(matrix)[0].dtype == torch.cat([half, half]).dtype == torch.float16
        assert torch.is_autocast_enabled() and not torch.is_autocast_enabled("cpu")
        with torch.cuda.amp.autocast(enabled=False):
            assert (matrix @ matrix).dtype == torch.float32
    with torch.autocast("cpu"):
        assert ((on_host @ on_host).dtype, (matrix @ matrix).dtype) == (torch.bfloat16, torch.float32)
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        assert network().to(device)(matrix).dtype == torch.bfloat16
    assert_close(half.float(), matrix @ matrix, atol=0.02, rtol=0.02)


def try_custom_functions_under_autocast(device):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(context, matrix):
            return matrix @ matrix

    with torch.autocast("cuda"):
        assert Square.apply(torch.eye(2, device=device).half()).dtype == torch.float32


def try_grad_scaler(device):
    for fused in (False, True):
        weight = nn.Parameter(torch.ones(2, device=device))
        optimizer, scaler = torch.optim.SGD([weight], 0.5, fused=fused), torch.amp.GradScaler(init_scale=8)
        for factor in (float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (weight.tolist(), scaler.get_scale()) == ([0.5, 0.5], 4)


def try_optimizers(device):
    def trained(model, batch, **options):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, **options)
        for _ in range(2):
            model(batch).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        return model[0].weight.cpu()

    model, batch = network(), torch.randn(4, 8)
    expected = trained(copy.deepcopy(model), batch)
    for option in ("fused", "foreach", "capturable"):
        assert_close(trained(copy.deepcopy(model).to(device), batch.to(device), **{option: True}), expected)


def try_the_kernel_for_deepspeeds_adam(device):
    step = sys.modules["_hangdoctor_standin.libraries"]._multi_tensor_adam
    for decouples, kind in enumerate((torch.optim.Adam, torch.optim.AdamW)):
        expected = nn.Parameter(torch.randn(4, device=device))
        expected.grad = torch.randn(4, device=device)
        lists = [[expected.grad], [expected.detach().clone()], *([torch.zeros(4, device=device)] for _ in range(2))]
        optimizer = kind([expected], 0.1, weight_decay=0.5)
        for number in (1, 2):
            optimizer.step()
            step(0, None, lists, 0.1, 0.9, 0.999, 1e-8, number, decouples, 1, 0.5)
        assert_close(lists[1][0], expected)


def try_pinned_batches(device):
    for workers in (0, 1):
        batches = list(DataLoader(torch.arange(4), batch_size=2, pin_memory=True, num_workers=workers))
        assert all(batch.is_pinned() for batch in batches)
        assert [batch.to(device, non_blocking=True).tolist() for batch in batches] == [[0, 1], [2, 3]]


def try_half_precision(device):
    def attention(values):
        return functional.scaled_dot_product_attention(values, values, values, is_causal=True)

    def convolution(values):
        return functional.conv2d(values, values)

    def pooling(values):  # the CPU has no kernel for it in half precision
        return functional.avg_pool3d(values, 2)

    for function in (attention, convolution, pooling, lambda values: values @ values):
        for dtype in (torch.float16, torch.bfloat16):
            narrow = torch.rand(2, 2, 4, 4, device=device, dtype=dtype, requires_grad=True)
            wide = narrow.detach().cpu().float().requires_grad_()
            for values in (narrow, wide):
                function(values).sum().backward()
            assert_close(function(narrow).cpu(), function(wide).to(dtype))
            assert_close(narrow.grad.cpu(), wide.grad.to(dtype), atol=0.05, rtol=0.05)
    half = torch.ones(2, 2, device=device, dtype=torch.float16)
    assert half.clone().addmm_(half, half).tolist() == [[3, 3], [3, 3]]
    assert torch.mm(half, half, out_dtype=torch.float32).dtype == torch.float32
    assert "dtype" in error_of(lambda: half @ half.float())


def try_attention_kernels_of_a_gpu(device):
    values = torch.randn(1, 2, 4, 8, device=device)
    expected = functional.scaled_dot_product_attention(values, values, values)
    for backend in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            assert not torch.backends.cuda.math_sdp_enabled()
            assert_close(functional.scaled_dot_product_attention(values, values, values), expected)
            assert not torch.equal(functional.scaled_dot_product_attention(*[values] * 3, dropout_p=0.5), expected)
    assert torch.backends.cuda.math_sdp_enabled()


def try_flex_attention(device):
    values = torch.randn(1, 2, 16, 16, device=device, requires_grad=True)
    mask = create_block_mask(lambda batch, head, query, key: query >= key, 1, 1, 16, 16, device=device)
    result = torch.compile(flex_attention)(values, values, values, block_mask=mask)
    expected = functional.scaled_dot_product_attention(values, values, values, is_causal=True)
    assert_close(result, expected)
    assert_close(torch.autograd.grad(result.sum(), values), torch.autograd.grad(expected.sum(), values))


def try_histograms_of_integers(device):
    counts = torch.histc(torch.tensor([0, 2, 2], device=device), 3, 0, 3)
    assert (counts.tolist(), counts.dtype) == ([1, 0, 2], torch.int64)


def try_packed_sequences(device):
    model, batch = nn.GRU(4, 4), torch.randn(3, 2, 4)
    expected = model(nn.utils.rnn.pack_padded_sequence(batch, [3, 2]))[0]
    result = model.to(device)(nn.utils.rnn.pack_padded_sequence(batch.to(device), [3, 2]))[0]
    assert_close(result.data.cpu(), expected.data)


def try_lazy_modules(device):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).cuda().cpu().to(device).double()
    model(torch.ones(2, 3, dtype=torch.float64, device=device)).sum().backward()
    assert {each.device for each in (*model.state_dict().values(), model[0].weight.grad)} == {device}


def try_subclasses_of_tensors(device):
    class Image(torch.Tensor):
        pass

    image = torch.ones(2).as_subclass(Image).to(device)
    assert (type(image * 2), (image * 2).device, image.half().device) == (Image, device, device)
    assert (image.cpu().is_cuda, image.tolist(), image.copy_(torch.zeros(2)).sum().item()) == (False, [1, 1], 0)


def try_gradients_for_each_sample(device):
    each = torch.func.vmap(torch.func.grad(lambda sample: sample.to(device).square().sum()))
    assert each(torch.ones(2, 2, device=device)).tolist() == [[2, 2], [2, 2]]


def try_compiled_and_scripted_code(device):
    model, batch = network().to(device), torch.randn(4, 8, device=device)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    assert compiled._orig_mod is model and "_orig_mod.0.bias" in compiled.state_dict()
    scripted = torch.jit.script(model) if hasattr(torch.jit, "script") else model  # torch 2.16 has none
    for each in (compiled, scripted, torch.compile(lambda values: model(values))):
        assert each(batch).device == device and torch.equal(each(batch), model(batch))


def try_profilers(device):
    matrix = torch.ones(2, 2, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        matrix @ matrix
    assert "aten::mm" in profile.key_averages().table(sort_by="cuda_time_total")
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(), torch.cuda.nvtx.range("step"):
        assert (matrix @ matrix).sum() == 8


def try_saved_models(device):
    model, file = network().to(device), io.BytesIO()
    torch.save({**model.state_dict(), "random": torch.cuda.get_rng_state()}, file)
    for place, expected in ((None, device), ("cpu", torch.device("cpu"))):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert loaded["0.bias"].device == expected and loaded["0.bias"].tolist() == model[0].bias.tolist()
        assert not loaded["random"].is_cuda
