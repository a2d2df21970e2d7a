"""Causal attention whose lengths are put into buckets, so that a server tunes a few keys and not each new length."""

import torch
import triton
import triton.language as tl

import tuner

CONFIGS = tuner.configs(
    BLOCK_M=[64, 128],
    BLOCK_N=[32, 64, 128],
    num_warps=[4, 8],
    num_stages=[2, 3, 4],
    where=lambda config: config["BLOCK_N"] <= config["BLOCK_M"],
)


def bucket(args):
    return {"N": triton.next_power_of_2(args["N"]), "D": args["D"]}


@triton.jit
def attend(
    total, weight, most, query, k, v, rows, start, end, N, D: tl.constexpr, BLOCK_N: tl.constexpr, MASK: tl.constexpr
):
    """The keys from `start` to `end`, with a running softmax in base 2."""
    steps, dims = tl.arange(0, BLOCK_N), tl.arange(0, D)
    for first in range(start, end, BLOCK_N):
        columns = first + steps
        at = columns[:, None] * D + dims[None, :]
        keys = tl.load(k + at, columns[:, None] < N, 0.0) if MASK else tl.load(k + at)
        scores = tl.dot(query, keys.T) * (1.4426950408889634 / D**0.5)
        if MASK:
            scores = tl.where(rows[:, None] >= columns[None, :], scores, float("-inf"))
        raised = tl.maximum(most, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - raised[:, None]), tl.exp2(most - raised)
        values = tl.load(v + at, columns[:, None] < N, 0.0) if MASK else tl.load(v + at)
        total = tl.dot(shares.to(values.dtype), values, total * decay[:, None])
        weight, most = weight * decay + tl.sum(shares, 1), raised
    return total, weight, most


@tuner.autotune(CONFIGS, key=bucket, name="examples.attention")
@triton.jit
def attention_kernel(q, k, v, out, N, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    # A program reads its rows of q once, and the rows of k and v up to its last. The longest programs start first.
    head = tl.program_id(0).to(tl.int64) * N * D
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    rows = first + tl.arange(0, BLOCK_M)
    at = head + rows[:, None] * D + tl.arange(0, D)[None, :]
    query = tl.load(q + at, rows[:, None] < N, 0.0)
    total, weight = tl.zeros((BLOCK_M, D), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    most = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    k, v = k + head, v + head
    total, weight, most = attend(total, weight, most, query, k, v, rows, 0, first, N, D, BLOCK_N, False)
    total, weight, most = attend(total, weight, most, query, k, v, rows, first, first + BLOCK_M, N, D, BLOCK_N, True)
    tl.store(out + at, total / weight[:, None], rows[:, None] < N)


def attention(q, k, v, kernel=attention_kernel):
    """Each is contiguous, of shape [heads, length, head size]."""
    heads, N, D = q.shape
    out = torch.empty_like(q)
    kernel[lambda meta: (heads, triton.cdiv(N, meta["BLOCK_M"]))](q, k, v, out, N, D)
    return out


if __name__ == "__main__":
    device, lengths = ("cuda", [1100, 1500, 2048]) if torch.cuda.is_available() else ("cpu", [20, 30])
    for length in lengths:  # one bucket, so only the first is tuned. The CPU needs TRITON_INTERPRET=1
        q, k, v = torch.randn(3, 2, length, 16 if device == "cpu" else 64, dtype=torch.float16, device=device)
        expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
        torch.testing.assert_close(attention(q, k, v).float(), expected, rtol=1e-2, atol=1e-2)
        print(length, attention_kernel.best_config)
