"""A matrix product on the decorator, with over a thousand configs. Run it to tune a shape."""

import torch
import triton
import triton.language as tl

import tuner


def fits(config):
    """The pipeline's stages in shared memory, and the accumulator in registers."""
    m, n, k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    per_thread = m * n // (32 * config["num_warps"])
    return 2 * (m + n) * k * config["num_stages"] <= 227 * 1024 and 4 <= per_thread <= 128


CONFIGS = tuner.configs(
    BLOCK_M=[16, 32, 64, 128, 256],
    BLOCK_N=[32, 64, 128, 256],
    BLOCK_K=[32, 64, 128, 256],
    GROUP=[1, 8],
    num_warps=[2, 4, 8],
    num_stages=[2, 3, 4, 5],
    where=fits,
)


@tuner.autotune(
    CONFIGS,
    key=["M", "N", "K"],
    reference=lambda args: {"c": args["a"].float() @ args["b"].float()},
    flops=lambda args: 2 * args["M"] * args["N"] * args["K"],
)
@triton.heuristics({"EVEN_K": lambda args: args["K"] % args["BLOCK_K"] == 0})
@triton.jit
def matmul_kernel(
    a, b, c, M, N, K, a_row, a_column, b_row, b_column,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr, EVEN_K: tl.constexpr,
):  # fmt: skip
    # GROUP rows of tiles go together, so that their columns of b are still in L2.
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    tile_m, tile_n = tl.swizzle2d(tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n, tiles_m, tiles_n, GROUP)
    rows, columns = tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    steps = tl.arange(0, BLOCK_K)
    a += (rows % M)[:, None] * a_row + steps[None, :] * a_column
    b += steps[:, None] * b_row + (columns % N)[None, :] * b_column
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        if EVEN_K:
            left, right = tl.load(a), tl.load(b)
        else:
            left, right = tl.load(a, steps[None, :] < K - k, 0.0), tl.load(b, steps[:, None] < K - k, 0.0)
        total = tl.dot(left, right, total)
        a += BLOCK_K * a_column
        b += BLOCK_K * b_row
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


def matmul(a, b, kernel=matmul_kernel):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)

    def grid(meta):
        return (triton.cdiv(M, meta["BLOCK_M"]) * triton.cdiv(N, meta["BLOCK_N"]),)

    kernel[grid](a, b, c, M, N, K, *a.stride(), *b.stride())
    return c


if __name__ == "__main__":
    device, size = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 16)  # the CPU needs TRITON_INTERPRET=1
    a, b = torch.randn(2, size, size, dtype=torch.float16, device=device)
    torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), rtol=2e-3, atol=1e-2)
    print(matmul_kernel.best_config)
