"""Tune a kernel of your own, one of whose configs is wrong. With no GPU it runs on Triton's interpreter."""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import tuner  # noqa: E402

ROWS, COLUMNS = (4096, 3072) if DEVICE == "cuda" else (4, 3072)
CONFIGS = tuner.configs(BLOCK=[128, 256, 512, 1024, 2048], num_warps=[4]) + tuner.configs(BLOCK=[1024], num_warps=[8])


@tuner.autotune(CONFIGS, key=["columns"], name="row_sums")
@triton.jit
def row_sums(x, out, columns, BLOCK: tl.constexpr):
    x += tl.program_id(0) * columns
    total = tl.zeros([BLOCK], tl.float32)
    for step in range(columns // BLOCK):  # the planted bug: a block that does not divide the row skips its end
        total += tl.load(x + step * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.sum(total))


if __name__ == "__main__":
    print(f"Tuning row_sums over {len(CONFIGS)} configs. BLOCK=2048 reads the least, because it is wrong.", flush=True)
    x, out = torch.randn(ROWS, COLUMNS, device=DEVICE), torch.empty(ROWS, device=DEVICE)
    row_sums[(ROWS,)](x, out, COLUMNS)
    torch.testing.assert_close(out, x.sum(1), rtol=1e-4, atol=1e-3)
    print(f"The result is right, with BLOCK={row_sums.best_config.kwargs['BLOCK']}.")
