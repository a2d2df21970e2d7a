"""A program of published hard-coded launches, at real sizes: `python results/library_steps.py GROUP [OUT]`.

With OUT it also times each step by torch's profiler, and saves the times and the results there.
It needs liger-kernel, and the files of vLLM and SGLang that engine_files.py names. The two autotuned steps are for
first_step.py.
"""

import importlib.util
import sys
import time
from functools import partial

import engine_files  # noqa: F401
import torch
import triton

DEVICE, BF16, FP8 = "cuda", torch.bfloat16, torch.float8_e4m3fn
HEADS, KV_HEADS, HEAD = 32, 8, 128
LENGTHS = [512 + 55 * at for at in range(64)]
CALLS, TIMED_CALLS = 3, 30


def random(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def integers(values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


def starts_of(lengths):
    return integers([0, *lengths]).cumsum(0, dtype=torch.int32)


def with_gradients(function, *tensors):
    """Return a step that runs a function forward and backward."""
    tensors, seeds = [tensor.requires_grad_() for tensor in tensors], []

    def step():
        output = function(*tensors)
        output = output[0] if isinstance(output, tuple) else output
        seeds[:] = seeds or [torch.randn_like(output)]
        return [output, *torch.autograd.grad(output, tensors, seeds[0].clone())]

    return step


def joined(*steps):
    return lambda: [tensor for step in steps for tensor in step()]


def liger_llama():
    """The Triton kernels of a Llama-3-8B layer on 8,192 tokens, and its loss."""
    from liger_kernel.transformers import functional as liger

    labels, angles = torch.randint(0, 128256, (2048,), device=DEVICE), random(1, 2048, HEAD)

    def rope(q, k):
        return liger.liger_rope(q.clone().transpose(1, 2), k.clone().transpose(1, 2), angles.cos(), angles.sin())

    return joined(
        with_gradients(lambda x, w: liger.liger_rms_norm(x, w, 1e-5), random(8192, 4096), random(4096)),
        with_gradients(lambda a, b: liger.liger_swiglu(a.clone(), b.clone()), random(8192, 14336), random(8192, 14336)),
        with_gradients(rope, random(4, 2048, HEADS, HEAD), random(4, 2048, KV_HEADS, HEAD)),
        with_gradients(lambda x: liger.liger_cross_entropy(x.clone(), labels), random(2048, 128256)),
    )


def liger_gemma():
    """A layer norm and Gemma-2-9B's GeGLU, on 4,096 tokens."""
    from liger_kernel.transformers import functional as liger

    norm = partial(liger.liger_layer_norm, eps=1e-5)
    return joined(
        with_gradients(norm, random(4096, 3584), random(3584), random(3584)),
        with_gradients(lambda a, b: liger.liger_geglu(a.clone(), b.clone()), random(4096, 14336), random(4096, 14336)),
    )


def vllm_attention(queries, lengths):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    pages = triton.cdiv(max(lengths), 16)
    table = torch.randperm(pages * len(lengths), device=DEVICE, dtype=torch.int32).view(-1, pages)
    k, v = (random(table.numel(), 16, KV_HEADS, HEAD) for _ in range(2))
    q, sizes = random(sum(queries), HEADS, HEAD), (starts_of(queries), max(queries), integers(lengths), max(lengths))

    def step():
        out = torch.empty_like(q)
        unified_attention(q, k, v, out, *sizes, HEAD**-0.5, True, (-1, -1), table, 0, None, None, None)
        return [out]

    return step


def vllm_fp8():
    """Block-fp8 products of a layer for which vLLM ships no config file."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm as product

    def operands(m, n, k):
        scales = (random(rows, k // 128, dtype=torch.float32).abs() for rows in (m, n // 128))
        return random(m, k, dtype=FP8), random(n, k, dtype=FP8), *scales

    calls = [operands(16, 5120, 13824), operands(128, 7168, 5120), operands(2048, 7168, 5120)]
    return lambda: [product(*call, [128, 128], BF16) for call in calls]


def vllm_quantise():
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    x = random(4096, 7168)
    return lambda: list(per_token_group_quant_fp8(x, 128, use_ue8m0=False))


def vllm_merge():
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    parts = [part for _ in range(2) for part in (random(4096, HEADS, HEAD), random(HEADS, 4096, dtype=torch.float32))]

    def step():
        merge_attn_states(out := torch.empty_like(parts[0]), *parts)
        return [out]

    return step


def token_pool(lengths):
    k, v = (random(sum(lengths), KV_HEADS, HEAD) for _ in range(2))
    return k, v, starts_of(lengths), torch.randperm(sum(lengths), device=DEVICE)


def sglang_decode():
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    (k, v, starts, indices), q, splits = token_pool(LENGTHS), random(64, HEADS, HEAD), integers([8] * 64)

    def step():
        out = torch.empty_like(q)
        parts, sums = (q.new_empty((64, HEADS, 8, *last), dtype=torch.float32) for last in ([HEAD], []))
        decode_attention_fwd(
            q, k, v, out, starts, indices, parts, sums, splits, 8, HEAD**-0.5, 1.0, 1.0, enable_lean=False
        )
        return [out]

    return step


def sglang_extend():
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    new, (k_pool, v_pool, starts, indices) = [2048, 1024, 512, 512], token_pool([100, 1976, 700, 3584])
    (q, k, v), new_starts = (random(sum(new), heads, HEAD) for heads in (HEADS, KV_HEADS, KV_HEADS)), starts_of(new)

    def step():
        out = torch.empty_like(q)
        extend_attention_fwd(
            q, k, v, out, k_pool, v_pool, new_starts, starts, indices, None, True, None, max(new), 1.0, 1.0
        )
        return [out]

    return step


def sglang_prefill():
    from sglang.kernels.ops.attention.prefill_attention import context_attention_fwd

    lengths = [2048, 3000, 512, 4096]
    q, k, v = (random(sum(lengths), heads, HEAD) for heads in (HEADS, KV_HEADS, KV_HEADS))
    sizes = starts_of(lengths)[:-1], integers(lengths), max(lengths)

    def step():
        context_attention_fwd(q, k, v, out := torch.empty_like(q), *sizes)
        return [out]

    return step


def fla_delta():
    """A gated delta rule, forward and backward, on 2 sequences of 4,096 tokens with 16 heads."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v = ((0.3 * random(2, 4096, 16, HEAD, dtype=torch.float32)).to(BF16) for _ in range(3))
    gate, beta = torch.nn.functional.logsigmoid(random(2, 4096, 16, dtype=torch.float32)), random(2, 4096, 16).sigmoid()
    return with_gradients(partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True), q, k, v, gate, beta)


def mamba2():
    """Mamba-2's scan, forward and backward, on 2 sequences of 4,096 tokens with 64 heads."""
    # The package's own __init__ imports its CUDA extension.
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    x, dt, a = random(2, 4096, 64, 64), random(2, 4096, 64) - 3, -random(64, dtype=torch.float32).exp()
    b, c = ((0.3 * random(2, 4096, 1, 128, dtype=torch.float32)).to(BF16) for _ in range(2))
    return with_gradients(partial(mamba_chunk_scan_combined, chunk_size=256, dt_softplus=True), x, dt, a, b, c)


vllm_prefill = partial(vllm_attention, [2048, 1024, 512, 512], [2048, 3000, 512, 4096])
vllm_decode = partial(vllm_attention, [1] * 64, LENGTHS)

GROUPS = {
    "steps": {
        "vllm_fp8": vllm_fp8,
        "vllm_prefill": vllm_prefill,
        "sglang_decode": sglang_decode,
        "vllm_decode": vllm_decode,
        "liger_llama": liger_llama,
    },
    "others": {step.__name__: step for step in (sglang_extend, sglang_prefill, vllm_merge, vllm_quantise, liger_gemma)},
    "attention": {
        "warm-up, 64 sequences of length 1": partial(vllm_attention, [1] * 64, [1] * 64),
        "prefill of 4,096 tokens": vllm_prefill,
        "64 new tokens on 8,192": partial(vllm_attention, [64], [8192]),
        "decode, 24 sequences of 8,192": partial(vllm_attention, [1] * 24, [8192] * 24),
        "decode, 64 sequences of 512 to 4,000": vllm_decode,
    },
}


def gpu_times(step):
    """Return the microseconds of each kernel in one call of a step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(TIMED_CALLS):
            step()
        torch.cuda.synchronize()
    events = (event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA)
    return {event.key: event.device_time_total / TIMED_CALLS for event in events}


def main(group, out=None):
    steps, results = {}, {}
    for name, make in GROUPS[group].items():
        torch.manual_seed(0)
        steps[name] = make()
        for _ in range(CALLS):
            results[name] = [tensor.detach() for tensor in steps[name]()]
    torch.cuda.synchronize()
    if out:
        ended = time.time()
        torch.save({"ended": ended, "times": {name: gpu_times(steps[name]) for name in steps}, "results": results}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
