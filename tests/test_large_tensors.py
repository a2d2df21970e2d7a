"""Kernels over a KV cache or a pool, which are shared with the worker or copied once."""

import pytest
import torch
import triton
import triton.language as tl
from support import DEVICE, H100, in_compiling_worker
from triton.runtime import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import DOUBLED, ILLEGAL, LAZY, LOCATION, RIGHT, SCRIBBLES, faults, listed, trials, tuned, vector

import tuner
from tuner import Buffer, Launch, TensorSpec
from tuner.cli.main import main
from tuner.measure.large import LargeRegion, ReadOnly, WriteToOriginal
from tuner.measure.snapshot import CallTensors, large_bytes
from tuner.runtime.arguments import map_leaves
from tuner.runtime.stores import written_tensors

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*configs were refused")

ROW = 64
ROWS = large_bytes(DEVICE) // 4 // ROW + 9


@triton.jit
def update(pool, rows, x, BLOCK: tl.constexpr, FAULT: tl.constexpr, ADD: tl.constexpr = True):
    columns = tl.arange(0, BLOCK)
    at = tl.load(rows + tl.program_id(0)) * BLOCK + columns
    values = tl.load(x + tl.program_id(0) * BLOCK + columns) * (1 + (FAULT == 1))
    if ADD:
        values += tl.load(pool + at)
    if FAULT == 4:
        values += tl.load(x + (columns.to(tl.int64) + 2**44))
    if FAULT == 6:
        tl.store(pool + 100_000, 7.0)
    tl.store(pool + at, values, columns < BLOCK - (FAULT == 2))


def pool_and_rows():
    """A view at an odd offset, whose first and last rows are among those that change."""
    pool = torch.randn(ROWS * ROW + 3, device=LOCATION)[3:].view(ROWS, ROW)
    return pool, torch.tensor([0, 77, ROWS // 2, ROWS - 1], device=LOCATION)


def added(args):
    return {"pool": args["pool"].index_add_(0, args["rows"], args["x"])}


@pytest.mark.parametrize(("reference", "x"), [(None, torch.randn), (added, torch.randn), (None, torch.zeros)])
def test_a_pool_changes_exactly_once_and_wrong_configs_are_refused(db, reference, x):
    (pool, rows), x = pool_and_rows(), x(4, ROW, device=LOCATION)
    expected, wrong = pool.index_add(0, rows, x), [DOUBLED, LAZY, SCRIBBLES, ILLEGAL]
    tuned(listed(*wrong, *[RIGHT] * 4), update, key=(), reference=reference)[(4,)](pool, rows, x)
    assert torch.equal(pool, expected) and sorted(faults(db)) == sorted(wrong)


def test_a_dropped_element_shows_though_the_pool_holds_the_result_already(db):
    (pool, rows), x = pool_and_rows(), torch.randn(4, ROW, device=LOCATION)
    pool[rows] = x
    tuned(listed(LAZY, RIGHT, RIGHT), update, key=())[(4,)](pool, rows, x, ADD=False)
    assert "left unwritten" in faults(db)[LAZY][1]


@triton.jit
def fill(y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    at = tl.program_id(0) * 2**16 + tl.arange(0, 2**16)
    tl.store(y + at, 1.0 + (FAULT == 1), at < n - (FAULT == 2))


def test_of_a_large_output_that_is_written_whole_the_ends_and_a_sample_are_compared(db):
    y = torch.zeros(ROWS * ROW // 2, dtype=torch.float64, device=LOCATION)
    tuned(listed(LAZY, DOUBLED, RIGHT, RIGHT, RIGHT), fill)[(triton.cdiv(len(y), 2**16),)](y, len(y))
    assert sorted(faults(db)) == [DOUBLED, LAZY] and y.min() == y.max() == 1


def test_a_recorded_pool_is_drawn_in_the_worker(db, tmp_path):
    tuner.configure(record=tmp_path / "calls.jsonl", on_miss="default")
    kernel = tuned(listed(RIGHT, DOUBLED, RIGHT), update, key=(), name="recorded pool")
    kernel[(4,)](*pool_and_rows(), torch.randn(4, ROW, device=LOCATION))
    tuner.configure(record="")
    assert main(["tune", "--workload", str(tmp_path / "calls.jsonl")]) == 0 and list(faults(db)) == [DOUBLED]


def test_a_hook_or_reference_is_stopped_before_it_changes_a_shared_tensor():
    shared, own = vector(), vector()
    with ReadOnly([LargeRegion(shared.view(torch.uint8), 0)]):
        own.add_(shared)
        for change in (lambda: shared[3:].zero_(), lambda: torch.add(own, 1, out=shared)):
            with pytest.raises(WriteToOriginal):
                change()
    assert torch.equal(shared, vector()) and torch.equal(own, 2 * shared)


@triton.jit
def read_rows(cache, rows, y, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    if FAULT == 6:
        tl.store(cache, 7.0)
    values = tl.load(cache + tl.load(rows + tl.program_id(0)) * BLOCK + columns)
    tl.store(y + tl.program_id(0) * BLOCK + columns + (2**44 if FAULT == 4 else 0), values * (1 + (FAULT == 1)))


@pytest.mark.gpu
def test_a_cache_that_is_only_read_is_shared_and_a_config_that_writes_it_gets_a_copy(db):
    (cache, rows), y = pool_and_rows(), torch.zeros(4, ROW, device=LOCATION)
    before, wrong = cache.clone(), [DOUBLED, ILLEGAL, SCRIBBLES]
    tuned(listed(*[RIGHT] * 3, *wrong), read_rows, key=())[(4,)](cache, rows, y)
    assert torch.equal(cache, before) and torch.equal(y, cache[rows]) and sorted(faults(db)) == wrong
    assert all(each.registers and each.shared_bytes is not None for each in trials(db) if each.time_us)


@pytest.mark.gpu
def test_a_shared_tensor_that_has_changed_is_an_error():
    cache, _ = pool_and_rows()
    with pytest.raises(tuner.TuningError, match="cache was shared"), CallTensors({"cache": cache}, {}).snapshot([0]):
        cache[5, 5] += 1


# Which pointers a binary stores through


def _loops(a, b, c, d, n):
    at = tl.arange(0, 16)
    source, target, unused = a + at, b + at, c + at
    for _ in range(n):
        tl.store(target, tl.load(source) + tl.load(unused))
        source, target, unused = source + 16, target + 16, unused + 16
    while n > 0:
        n -= tl.load(a).to(tl.int32)
        a, d = a + 1, d + 1
    tl.atomic_add(d, 1.0)


def _swaps(a, b, c, d, n):
    for _ in range(n):
        tl.store(a, tl.load(c + tl.load(d).to(tl.int32)))
        a, b = b, a


def _branches(a, b, c, d, n):
    if n > 5:
        source, target = a, b
    else:
        tl.store(b, 0)
        source, target = d, c
    if n > 9:
        return
    tl.store((target.to(tl.int64) + 4).to(tl.pointer_type(tl.float32)), tl.load(source))


def _descriptors(a, b, c, d, n):
    made = tl.make_tensor_descriptor(d, [n, 16], [16, 1], [16, 16])
    b.store([0, 0], a.load([0, 0]))
    made.store([0, 0], tl.load(c + tl.arange(0, 256)).reshape(16, 16))


def _tuples(a, b, c, d, n):
    tl.store(a[2], tl.load(a[0]) + tl.load(c))


def _assembly(a, b, c, d, n):
    tl.inline_asm_elementwise("mov.b32 $0, 0;", "=r,l", [b], tl.int32, is_pure=False, pack=1)
    tl.store(c, tl.load(a))


def _addresses(a, b, c, d, n):
    for address in range(b.to(tl.int64), d.to(tl.int64), 4):
        tl.store(address.to(tl.pointer_type(tl.float32)), tl.load(a))


def _written(state, function, args, specs):
    launch = Launch(kernel=JITFunction(function), grid=(1,), args=args)
    return sorted(written_tensors(launch, specs, H100))


@pytest.mark.parametrize(
    ("function", "written"),
    [
        (_loops, "bd"),
        (_swaps, "ab"),
        (_branches, "bc"),
        (_descriptors, "bd"),
        (_tuples, ["a[2]"]),
        (_assembly, "bc"),
        (_addresses, "bd"),
    ],
)
def test_stores_are_followed_back_to_their_arguments(function, written):
    x = torch.zeros(16, 16)
    args, specs = {"a": x, "b": x, "c": x, "d": x, "n": 3}, {}
    if function is _descriptors:
        args |= dict.fromkeys("ab", TensorDescriptor.from_tensor(x, [16, 16]))
    if function is _tuples:
        args |= {"a": (x, 1, x), "b": None}

    def buffer(name, leaf):
        return Buffer(name=name) if leaf is x and specs.setdefault(name, TensorSpec.of(x)) else leaf

    assert in_compiling_worker(_written, function, map_leaves(args, buffer), specs) == list(written)
