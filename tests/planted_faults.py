"""A kernel and a function with several kinds of result, and with faults that only some calls show."""

import torch
import triton
import triton.language as tl

KINDS = OUTPUT, IN_PLACE, SCRATCH, PARTIAL_SUMS = range(4)
FAULTS = ONE_ELEMENT, DROPS_TAIL, IGNORES_FLAG, FIRST_TILE_ONLY, IGNORES_COUNT = range(1, 6)
RATE = 1e-4  # of the update in place
LATEST = {}


def note_fault(args):
    LATEST["fault"] = args["FAULT"]


def faulty_is_fastest(call, quantiles):
    call()
    return 0.001 if LATEST["fault"] else 0.01


@triton.jit
def kernel(x, y, spare, count, n, KIND: tl.constexpr, FLAG: tl.constexpr, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    tile, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    at, live = tile * BLOCK + lanes, tl.load(count)
    mask = at < (n if FAULT == 5 else live)
    if FAULT == 2:
        mask &= at < n // BLOCK * BLOCK
    if FAULT == 4:
        mask &= tile == 0
    values = tl.load(x + at, mask, 0.0) * (3 if FLAG and FAULT != 3 else 2)
    if FAULT == 1:
        values += mask & (at == live // 2)
    if KIND == 2:
        tl.store(spare + tile * BLOCK + BLOCK - 1 - lanes, values)
        tl.debug_barrier()
        values = tl.load(spare + tile * BLOCK + BLOCK - 1 - lanes)
    if KIND == 1:
        values = tl.load(y + at, mask) + 1e-4 * values
    if KIND == 3:
        tl.store(y + tile, tl.sum(values))
    else:
        tl.store(y + at, values, mask)


def function(x, y, spare, count, n, KIND, FLAG, *, BLOCK, FAULT, num_stages):
    live = int(count)
    end = {IGNORES_COUNT: n, DROPS_TAIL: min(live, n // BLOCK * BLOCK), FIRST_TILE_ONLY: min(live, BLOCK)}.get(
        FAULT, live
    )
    values = x.new_zeros(triton.cdiv(n, BLOCK) * BLOCK)
    values[:end] = x[:end] * (3 if FLAG and FAULT != IGNORES_FLAG else 2)
    values[live // 2] += FAULT == ONE_ELEMENT and live > 0
    tiles = values.view(-1, BLOCK)
    if KIND == SCRATCH:
        spare[: len(values)] = tiles.flip(1).flatten()
        values = spare[: len(values)].view(-1, BLOCK).flip(1).flatten()
    if KIND == PARTIAL_SUMS:
        y[: len(tiles)] = tiles.sum(1)
    elif KIND == IN_PLACE:
        y[:end] += RATE * values[:end]
    else:
        y[:end] = values[:end]


def is_right(kind, flag, x, before, after, live, tiles):
    values, expected = x[:live] * (3 if flag else 2), before.clone()
    if kind == PARTIAL_SUMS:
        return torch.allclose(after[:tiles].sum(), values.sum())
    expected[:live] = before[:live] + RATE * values if kind == IN_PLACE else values
    return torch.allclose(after, expected, rtol=1e-6, atol=0)
