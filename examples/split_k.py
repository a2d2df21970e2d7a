"""A matrix product that splits K over two kernels or leaves it to torch, whichever is faster for the shapes."""

import torch
import triton
import triton.language as tl

import tuner


@triton.jit
def partial_products(a, b, sums, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    # Each program takes every num_programs(2)-th block of K, and writes its tile of one partial sum.
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(tl.program_id(2) * BLOCK_K, K, tl.num_programs(2) * BLOCK_K):
        steps = first + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows[:, None] * K + steps[None, :], (rows[:, None] < M) & (steps[None, :] < K), 0.0)
        right = tl.load(b + steps[:, None] * N + columns[None, :], (steps[:, None] < K) & (columns[None, :] < N), 0.0)
        total = tl.dot(left, right, total)
    at = (tl.program_id(2) * M + rows[:, None]) * N + columns[None, :]
    tl.store(sums + at, total, (rows[:, None] < M) & (columns[None, :] < N))


@triton.jit
def add_up(sums, c, size, SPLIT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    parts = tl.load(sums + tl.arange(0, SPLIT)[:, None] * size + at[None, :], at[None, :] < size)
    tl.store(c + at, tl.sum(parts, 0), at < size)


CONFIGS = [
    triton.Config({"USE": "torch"}),  # the first config also runs wherever nothing is tuned
    *tuner.configs(USE=["triton"], SPLIT=[4, 8, 16, 32, 64], BLOCK_M=[16, 64], BLOCK_N=[32, 64, 128], num_stages=[4]),
]


@tuner.autotune(
    CONFIGS,
    key=["a", "b"],
    reference=lambda args: args["a"].double() @ args["b"].double(),
    flops=lambda args: 2 * args["a"].numel() * args["b"].shape[1],
)
def matmul(a, b, *, USE, SPLIT=1, BLOCK_M=16, BLOCK_N=32, num_stages=3):
    """Both are contiguous, of a 16-bit dtype, and under 2^31 elements."""
    if USE == "torch":
        return torch.matmul(a, b)
    (M, K), N = a.shape, b.shape[1]
    sums, c = a.new_empty(SPLIT, M, N, dtype=torch.float32), a.new_empty(M, N)
    grid = triton.cdiv(M, BLOCK_M), triton.cdiv(N, BLOCK_N), SPLIT
    partial_products[grid](a, b, sums, M, N, K, BLOCK_M, BLOCK_N, 128, num_stages=num_stages)
    add_up[(triton.cdiv(M * N, 128),)](sums, c, M * N, SPLIT, 128)
    return c


if __name__ == "__main__":
    device, K = ("cuda", 32768) if torch.cuda.is_available() else ("cpu", 200)  # the CPU needs TRITON_INTERPRET=1
    a, b = torch.randn(16, K, device=device).half(), torch.randn(K, 32, device=device).half()
    torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), rtol=2e-3, atol=0.2)
    print(matmul.best_config)
