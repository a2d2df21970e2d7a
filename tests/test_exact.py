"""Exact mode on real sums, whose bits depend on the order in which a config adds."""

import pytest
import torch
import triton
import triton.language as tl
from support import LOCATION, ON_GPU

import tuner
from tuner import ops


@triton.jit
def row_sums(x, out, rows, n, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + row[:, None] * n + at, (row[:, None] < rows) & (at < n), 0)
    tl.store(out + row, tl.sum(sums, 1), row < rows)


def ranked_by(key):
    """Return the options by which the config with the least `key` is the fastest."""
    seen = []

    def do_bench(call, quantiles):
        call()
        return [seen[-1]] * 3

    return {"do_bench": do_bench, "pre_hook": lambda args, reset_only=False: reset_only or seen.append(key(args))}


def as_kernel(configs, **options):
    kernel = tuner.autotune(configs, ["n"], **options)(row_sums)

    def run(x, dtype=torch.float32):
        out = x.new_empty(len(x), dtype=dtype)
        kernel[lambda meta: (triton.cdiv(len(x), meta["ROWS"]),)](x, out, *x.shape)
        return out, kernel.best_config

    return run


def as_function(configs, **options):
    @tuner.autotune(configs, ["x"], **options)
    def function(x, dtype, BLOCK, ROWS):
        row_sums[(triton.cdiv(len(x), ROWS),)](x, out := x.new_empty(len(x), dtype=dtype), *x.shape, BLOCK, ROWS)
        return out

    return lambda x, dtype=torch.float32: (function(x, dtype), function.best_config)


NAMES = ("BLOCK", "ROWS", "num_warps", "num_stages")
CONFIGS = [triton.Config({"BLOCK": block, "ROWS": rows}) for block, rows in ((32, 32), (32, 64), (64, 64))]


@pytest.mark.skipif(ON_GPU, reason="on a GPU, the rows of a tile change the order of a sum too")
@pytest.mark.parametrize("target", [as_kernel, as_function])
def test_a_call_on_which_all_configs_agree_does_not_admit_one_with_another_order(target):
    tuner.configure(exact=True)
    run = target(CONFIGS, **ranked_by(lambda args: 1 / (args["BLOCK"] * args["ROWS"])))
    assert run(torch.randint(-9, 9, (64, 256)).float())[1] is CONFIGS[1]
    tuner.configure(exact=False)
    assert run(torch.randn(64, 256))[1] is CONFIGS[2]


def test_a_few_16_bit_results_cannot_show_the_order_so_the_first_config_runs():
    tuner.configure(exact=True)
    run = as_kernel(CONFIGS, **ranked_by(lambda args: 1 / (args["BLOCK"] * args["ROWS"])))
    assert run(torch.randn(8, 128, device=LOCATION), torch.bfloat16)[1] is CONFIGS[0]


def test_an_operation_keeps_its_bits_after_a_tuning():
    x = torch.randn(64, 3000 if ON_GPU else 300, device=LOCATION)
    tuner.configure(exact=True)
    before = ops.reduce(x, "sum", dims=1)
    ops.reduce.tune(x, "sum", dims=1, trials=24 if ON_GPU else 4, quiet=True)
    assert torch.equal(ops.reduce(x, "sum", dims=1), before)


@pytest.mark.gpu
def test_ten_fresh_databases_give_the_same_bits_under_torchs_deterministic_mode(tmp_path):
    """Each database ranks the configs in another way, so without exact mode their results differ."""
    configs = tuner.configs(BLOCK=[256, 1024], ROWS=[1, 4], num_warps=[4, 8], num_stages=[3, 2])
    x, results, used = torch.randn(4096, 5000, device="cuda"), {True: [], False: []}, set()
    for seed in range(10):
        tuner.configure(db=tmp_path / f"{seed}.db")
        run = as_kernel(configs, **ranked_by(lambda args, seed=seed: 1 + hash((seed, *map(args.get, NAMES))) % 97))
        for is_deterministic, found in results.items():
            torch.use_deterministic_algorithms(is_deterministic)
            out, config = [run(x) for _ in range(3)][-1]
            found.append(tuple(out.tolist()))
            used |= {str(config)} if is_deterministic else set()
    print(f"distinct results: {len(set(results[True]))} exact, {len(set(results[False]))} not; {len(used)} configs ran")
    assert len(set(results[True])) == 1 < len(set(results[False])) and len(used) > 1
