"""A program that knows nothing of the tuner. Its launch has guessed options, as most published ones do."""

import torch
import triton
import triton.language as tl


@triton.jit
def product(a, b, c, N: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, N, 64):
        inner = start + tl.arange(0, 64)
        total = tl.dot(tl.load(a + rows[:, None] * N + inner), tl.load(b + inner[:, None] * N + columns), total)
    tl.store(c + rows[:, None] * N + columns, total)


if __name__ == "__main__":
    device, size = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 128)
    a, b, c = torch.randn(3, size, size, device=device, dtype=torch.float16)
    for _ in range(10):
        product[(size // 128, size // 128)](a, b, c, size, BLOCK=128, num_warps=8, num_stages=1)
    torch.testing.assert_close(c, a @ b, atol=0.1, rtol=0.01)
