"""The decorator takes Triton's arguments, keeps its winners, and launches them."""

import gc
import sqlite3
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from commanding import alter
from support import LOCATION, ON_GPU
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import (
    DOUBLED,
    RIGHT,
    add_one,
    blocks,
    launch,
    listed,
    over,
    plus_one,
    scaled,
    shifted,
    total,
    trials,
    tuned,
    vector,
)

import tuner
from tuner import settings
from tuner.cli.main import main
from tuner.targets.kernel import autotuned, launcher
from tuner.workers.executor import LocalExecutor, local_executor, using_executor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LAST_TUNED = "select label from problems join trials on problem_id = problems.id order by trials.id desc"


def favouring(size):
    """A hook and a `do_bench` by which the block of this size is the fastest."""
    seen = []

    def do_bench(call, quantiles):
        call()
        return [1 + abs(seen[-1] - size)] * len(quantiles)

    return {"pre_hook": lambda args, reset_only=False: reset_only or seen.append(args["BLOCK"]), "do_bench": do_bench}


@pytest.fixture
def tunings():
    """The label of each case that is tuned."""
    labels, trial_counts = [], [None]

    class Counting(LocalExecutor):
        @contextmanager
        def pool(self, targets):
            with local_executor.pool(targets) as pool:
                yield pool
            database = sqlite3.connect(settings.database())
            if trial_counts[-1] != (count := database.execute("select count(*) from trials").fetchone()):
                labels.append(database.execute(LAST_TUNED).fetchone()[0])
            trial_counts.append(count)

    with using_executor(Counting()):
        yield labels


@pytest.mark.parametrize("cache_results", [False, True])
def test_the_winner_is_stored_and_a_new_process_only_reads_it(db, tunings, cache_results):
    for _ in range(2):
        kernel = tuned(blocks(32, 64, 128), cache_results=cache_results, **favouring(64))
        launch(kernel)
        launch(kernel)
        assert kernel.best_config is kernel.configs[1] and list(kernel.cache.values()) == [kernel.best_config]
        tuner.configure(on_miss="error")
    assert tunings == ["n=100 fp32"] and kernel.fn is add_one and kernel.arg_names == add_one.arg_names
    assert sorted(trial.time_us for trial in trials(db)) == [1000, 33000, 65000]


def test_the_key_adds_dtypes_layout_and_alignment_and_nothing_else(db, tunings):
    kernel = tuned(blocks(64, 128), key=["FAULT"])
    for x in (vector(), vector(48), vector(1), vector(dtype=torch.float16), vector(101)[1:]):
        launch(kernel, x, torch.zeros(len(x), dtype=x.dtype, device=LOCATION))
    for x in (vector().view(10, 10), vector().view(10, 10).T):
        kernel[(2,)](x, vector(), 100)
    assert tunings == ["FAULT=0 fp32", "FAULT=0 fp16", "FAULT=0 fp32 unaligned/fp32", "FAULT=0 fp32 order 1,0/fp32"]


def test_adding_a_config_keeps_the_trials_and_removing_the_winner_needs_none(db):
    def winner(configs):
        kernel = tuned(configs, **favouring(64))
        launch(kernel)
        return kernel.best_config.kwargs["BLOCK"]

    assert winner(blocks(32, 128)) == 32
    before = trials(db)
    assert winner([*blocks(64, maxnreg=64), *blocks(128, 32)]) == 64
    assert trials(db)[:2] == before and [trial.instance for trial in trials(db)[2:]] == [
        "config:BLOCK=64,maxnreg=64,num_stages=3,num_warps=4"
    ]
    assert winner(blocks(128, 32)) == 32 and len(trials(db)) == 3


def test_a_long_list_is_searched_in_part_and_what_is_added_to_it_is_tried(db, tunings):
    def long(*sizes):
        return tuner.configs(BLOCK=sizes, num_warps=[1, 2, 4, 8], num_stages=range(1, 6))

    for configs in (long(128, 256), long(128, 256), long(128, 256) + blocks(64)):
        kernel = tuned(configs, trials=6, **favouring(64))
        launch(kernel)
    assert len(tunings) == 2 and len(trials(db)) == 7 and kernel.best_config is configs[-1]


def test_configs_builds_the_list_from_ranges_and_a_predicate():
    made = tuner.configs(A=range(3), B=[4, 8], num_warps=[2, 4], where=lambda c: c["A"] * c["num_warps"] == c["B"])
    assert [(each.kwargs, each.num_warps) for each in made] == [
        ({"A": 1, "B": 4}, 4),
        ({"A": 2, "B": 4}, 2),
        ({"A": 2, "B": 8}, 4),
    ]
    assert tuner.configs(A=[1], pre_hook=print)[0].pre_hook is print


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: tuner.configs(A=4), "A: expected its values"),
        (lambda: tuner.configs(A=[]), "A: expected at least one"),
        (lambda: tuner.configs(A=range(10**5), B=range(10**5)), "over 2,000,000"),
        (lambda: tuner.configs(A=[1], where=lambda config: False), "where: it accepts no"),
        (lambda: tuned(blocks(32), trials=0), "trials"),
        (lambda: tuned(blocks(32), timeout=-1), "timeout"),
        (lambda: tuned(blocks(32), name=""), "name"),
        (lambda: tuned(blocks(32), name="two\nlines"), "name"),
        (lambda: tuned(blocks(32, 64)).tune(vector(), vector(), 0, grid=(0,)), "grid"),
        (lambda: tuned(blocks(32), tolerance="loose"), "tolerance"),
        (lambda: tuned(blocks(32), reference={}), "reference"),
        (lambda: tuned(blocks(32), reference=plus_one, verify=False), "verify"),
        (lambda: tuned(blocks(32), print), "expected @triton.jit"),
        (lambda: tuned(blocks(32, 64))[(1,)](vector(), vector(), 1, BLOCK=8), "BLOCK: given by the call"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(tuner.ArgumentError, match=cause):
        mistake()


def test_a_missing_argument_and_a_failing_grid_raise_before_any_tuning(db):
    kernel = tuned(blocks(32, 64))
    with pytest.raises(TypeError, match="needs a value for y"):
        kernel[(1,)](vector(), n=3)
    with pytest.raises(KeyError, match="BLOKC"):
        kernel[lambda meta: (meta["BLOKC"],)](vector(), vector(), 3)
    assert not db.exists()


def test_a_single_config_and_an_empty_launch_tune_nothing(db):
    launch(tuned(blocks(32)))
    kernel = tuned(blocks(32, 64), key=[])
    launch(kernel, vector(0))
    assert not db.exists()
    launch(kernel)
    assert len(trials(db)) == 2


def test_pruning_gets_what_triton_gives_it_and_may_make_configs(db):
    def prune(configs, named_args, **kwargs):
        seen.append((sorted(named_args), sorted(kwargs)))
        return [*configs[1:], *blocks(256)]

    seen = []
    pruning = {"early_config_prune": prune, "perf_model": lambda BLOCK, n, **_: -BLOCK, "top_k": 2}
    kernel = tuned(blocks(512, 32, 64, 128), prune_configs_by=pruning)
    for _ in range(2):
        kernel[over(100)](vector(), vector(), n=100)
    assert seen == [(["x", "y"], ["grid", "n", "warmup"])]
    assert sorted(trial.instance[7:16] for trial in trials(db)) == ["BLOCK=128", "BLOCK=256"]


def test_reset_to_zero_clears_the_tensor_after_tuning_and_not_on_a_hit(db):
    out = torch.full((1,), 7.0, device=LOCATION)
    kernel = tuned(
        blocks(32, 64), total, reset_to_zero=["out"], reference=lambda args: {"out": args["x"].sum(0, keepdim=True)}
    )
    for expected in (5050, 10100):
        kernel[over(100)](vector(), out, 100)
        assert out.item() == expected
    x = vector()
    launch(tuned(blocks(32, 64), restore_value=["x"]), x, x)


def test_the_decorators_hooks_surround_each_tuning_run_and_a_configs_hook_precedes_every_launch(tmp_path):
    def note(text):
        with open(tmp_path / "log", "a") as log:
            log.write(text)

    def clear(args):
        args["out"].zero_()
        note("c" if args["BLOCK"] and args["num_warps"] else "?")

    kernel = tuned(
        blocks(32, 64, pre_hook=clear),
        total,
        pre_hook=lambda args, reset_only=False: note("R" if reset_only else "<"),
        post_hook=lambda args, exception: note(">" if exception is None else "!"),
    )
    out = torch.full((1,), 7.0, device=LOCATION)
    for _ in range(3):
        kernel[over(100)](vector(), out, 100)
        assert out.item() == 5050
    runs, rest = (tmp_path / "log").read_text().split("R")
    assert runs and not runs.replace("c<>", "") and rest == "ccc"


def test_heuristics_above_and_below_keywords_defaults_and_none_hold_on_hits(tunings):
    below = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})(scaled)
    inner = tuned(blocks(32, 64), below, key=["HAS_BIAS"])
    kernel = triton.heuristics({"HAS_BIAS": lambda args: args.get("bias") is not None})(inner)
    for n, options in [(128, {}), (100, {"bias": None}), (100, {"scale": 3.0}), (64, {"bias": vector(64)})] * 2:
        x, y = vector(n), torch.zeros(n + 1, device=LOCATION)
        kernel[over(n)](x, n=n, y=y, **options)
        bias = options.get("bias")
        assert torch.equal(y[:n], x * options.get("scale", 1) + (0 if bias is None else bias)) and y[n] == 0
    assert tunings == ["HAS_BIAS=False fp32", "HAS_BIAS=True fp32"] and inner.fn is below


def test_a_heuristic_may_give_a_variable_and_an_option():
    rules = {"scale": lambda args: args["n"] - 29, "num_warps": lambda args: 1 + args["n"] % 2}
    kernel = tuned(blocks(64, 128), triton.heuristics(rules)(scaled), key=[])
    for n in (30, 31, 33, 34, 45) * 2:
        y = vector(n)
        compiled = kernel[over(n)](vector(n), y, n)
        assert torch.equal(y, vector(n) * (n - 29)) and (not ON_GPU or compiled.metadata.num_warps == 1 + n % 2)


def test_hits_follow_what_triton_specialises_on():
    @triton.jit
    def fill(y, value, shift, n, BLOCK: tl.constexpr, SCALE: tl.constexpr = 1):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.zeros((BLOCK,), tl.int64) + value * SCALE + shift, at < n)

    kernel = tuned([triton.Config({"BLOCK": size, "shift": 2}) for size in (64, 128)], fill, key=[])
    for value, n, scale in [(1, 16, 1), (16, 1, 1), (17, 17, 1), (-(2**40), 33, 1), (2**31, 16, 1), (5, 17, 3)] * 2:
        y = torch.zeros(64, dtype=torch.int64, device=LOCATION)
        compiled = kernel[(1,)](y, value, n=n, SCALE=scale)
        assert y.tolist() == [value * scale + 2] * n + [0] * (64 - n)
        assert not ON_GPU or compiled.metadata.num_warps == 4


def test_tuples_reinterpreted_tensors_functions_and_dtypes_travel(db):
    @triton.jit
    def mixed(pair, y, n, FN: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, FN(tl.load(pair[0] + at, at < n), 2).to(TYPE) * pair[1], at < n)

    configs = [triton.Config({"BLOCK": 128, "FN": shifted, "TYPE": each}) for each in (tl.float32, tl.float64)]
    kernel, y = tuned(configs, mixed), torch.zeros(100, dtype=torch.int32, device=LOCATION)
    for factor in (3, 5):
        kernel[(1,)]((vector(), factor), triton.reinterpret(y, tl.float32), 100)
        assert torch.equal(y.view(torch.float32), (vector() + 2) * factor)
    assert len(trials(db)) == 2 and not any(trial.reason for trial in trials(db))


def test_a_hook_sets_the_blocks_of_tensor_descriptors(db):
    def set_blocks(args):
        args["source"].block_shape = args["target"].block_shape = [args["BLOCK"], 32]

    @triton.jit
    def copy(source, target, n, BLOCK: tl.constexpr):
        target.store([tl.program_id(0) * BLOCK, 0], source.load([tl.program_id(0) * BLOCK, 0]) + 1)

    kernel = tuned(blocks(8, 16, 32, pre_hook=set_blocks), copy)
    for _ in range(2):
        x = torch.randn(40, 32, device=LOCATION)
        expected = x + 1
        kernel[over(40)](*(TensorDescriptor.from_tensor(x, [1, 4]) for _ in range(2)), 40)
        assert torch.equal(x, expected)
    assert [trial.reason for trial in trials(db)] == [None] * 3


@pytest.mark.gpu
def test_a_kernel_may_make_its_own_descriptors(db):
    @triton.jit
    def copy(x, y, n, BLOCK: tl.constexpr):
        source = tl.make_tensor_descriptor(x, [n], [1], [BLOCK])
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, source.load([tl.program_id(0) * BLOCK]) + 1, at < n)

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    kernel = tuned(blocks(32, 64), copy)
    launch(kernel)
    launch(kernel)
    assert [trial.reason for trial in trials(db)] == [None] * 2


def test_warmup_compiles_what_pruning_leaves_and_launches_nothing(db):
    kernel, y = tuned(blocks(32, 64, 128), prune_configs_by={"early_config_prune": lambda c, *_, **__: c[1:]}), vector()
    compiled = kernel.warmup(torch.float32, y, 100, grid=(1,))
    assert len(compiled) == 2 and torch.equal(y, vector()) and not db.exists()
    assert not ON_GPU or all(each.asm["cubin"] for each in compiled)


@pytest.mark.gpu
def test_the_caller_compiles_nothing_and_a_hit_skips_triton_unless_a_profiler_listens(monkeypatch):
    compiles, runs, heard = [], [], []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: compiles.append(cache_hit))
    kernel = tuned(blocks(2048, 4096, num_warps=2))
    launch(kernel)
    run = add_one.run
    monkeypatch.setattr(add_one, "run", lambda *args, **kwargs: runs.append(1) or run(*args, **kwargs))
    with torch.cuda.stream(torch.cuda.Stream()):
        launch(kernel)
    assert compiles == [True] and not runs
    with pytest.raises(ValueError, match="cpu tensor"):
        launch(kernel, vector().cpu())
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", heard.append)
    launch(kernel)
    assert len(heard) == 1


def test_the_other_miss_policies_never_tune(db, tunings):
    options = favouring(128)
    launch(tuned(blocks(32, 64, 128), **options))
    for policy, block in (("predict", 128), ("default", 32)):
        tuner.configure(on_miss=policy)
        kernel = tuned(blocks(32, 64, 128), **options)
        for n, expected in ((90, block), (3000, 32)):  # near and far
            launch(kernel, vector(n))
            assert kernel.best_config.kwargs["BLOCK"] == expected
    tuner.configure(on_miss="error")
    with pytest.raises(tuner.NotTunedError, match="add_one is not tuned for n=90 fp32"):
        launch(kernel, vector(90))
    assert len(tunings) == 1


def test_a_config_that_was_wrong_on_one_key_is_not_predicted_for_another():
    with pytest.warns(UserWarning, match="refused"):
        launch(tuned(listed(DOUBLED, RIGHT, RIGHT)))
    for policy in ("predict", "default"):
        tuner.configure(on_miss=policy)
        launch(tuned(listed(DOUBLED, RIGHT, RIGHT)), vector(7, torch.float16))


def test_assigning_configs_takes_effect():
    kernel = tuned(blocks(32, 64))
    launch(kernel)
    kernel.configs = blocks(256)
    launch(kernel)
    assert kernel.best_config.kwargs == {"BLOCK": 256}
    kernel.configs = blocks(32, 128, maxnreg=64)
    launch(kernel)
    assert kernel.best_config.maxnreg == 64


def test_tuning_keeps_none_of_the_callers_tensors_and_prints_only_when_triton_would(capsys, monkeypatch):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    kernel, x = tuned(blocks(32, 64)), vector()
    gc.disable()
    try:
        kernel[lambda meta, x=x: (4,)](x, x, 100)
        alive, x = weakref.ref(x), None
        assert alive() is None or not ON_GPU  # the interpreter has cycles of its own
    finally:
        gc.enable()
    assert "tuned user_kernels.add_one for n=100 fp32" in capsys.readouterr().out


def test_16_threads_tune_once_and_all_use_that_winner(db, tunings):
    kernels, barrier = [tuned(blocks(32, 64, 128)) for _ in range(2)], threading.Barrier(16)

    def work(number):
        x, kernel = vector(), kernels[number % 2]
        barrier.wait()
        launch(kernel, x, x)
        return str(kernel.best_config)

    with ThreadPoolExecutor(16) as threads:
        assert len(set(threads.map(work, range(16)))) == 1
    assert len(tunings) == 1 and len(trials(db)) == 3


def test_a_hook_may_refer_to_values_that_contain_themselves():
    def hook(args, reset_only=False):
        return loop, hooks

    loop, hooks = [], {hook}
    loop.append(loop)
    launch(tuned(blocks(32, 64), pre_hook=hook))
    assert tuned(blocks(32, 64)).select(vector(), vector(), 100, grid=over(100)).stale


@pytest.mark.parametrize(
    "heuristics", [{}, {"EVEN": lambda args: args["n"] % 2 == 0, "scale": lambda args: args["n"] / 2}]
)
def test_a_direct_launch_passes_what_triton_would(heuristics, monkeypatch):
    """With no GPU, a stand-in for the compiled kernel records it."""
    slow, direct = [], []
    monkeypatch.setattr(scaled, "debug", None, raising=False)  # an interpreted kernel has none
    compiled = SimpleNamespace(run=lambda *arguments: direct.append(arguments), function=7, packed_metadata=8)
    for module in (launcher, autotuned):
        monkeypatch.setattr(module, "through_triton", lambda *arguments: slow.append(arguments) or compiled)
    monkeypatch.setattr(launcher, "leaves", lambda named: {})
    monkeypatch.setattr(launcher, "current_device", int)
    monkeypatch.setattr(launcher, "current_stream", lambda index: 9)
    kernel, x = tuned(blocks(32), triton.heuristics(heuristics)(scaled) if heuristics else scaled, key=[]), vector()
    for n in (34, 70, 35, 99):
        kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]), 1 + meta["HAS_BIAS"])](x, x[4:], n=n)
    assert len(slow) == 1 + bool(heuristics) and direct[-1][:9] == (4, 1, 1, 9, 7, 8, None, None, None)
    assert direct[-1][9:14] == (x.data_ptr(), x.data_ptr() + 16, 99, None, 49.5 if heuristics else 1.0)
    assert len(direct[-1]) == 9 + len(scaled.arg_names)


def test_winners_are_exported_and_served_from_a_table(db, tmp_path, tunings, capsys):
    options, table = favouring(128), tmp_path / "table.json"
    launch(tuned(blocks(32, 64, 128), **options))
    assert main(["export", str(table)]) == main(["show"]) == 0 and "user_kernels.add_one" in capsys.readouterr().out
    tuner.configure(db=table)
    kernel = tuned(blocks(32, 64, 128), **options)
    launch(kernel)
    with pytest.warns(UserWarning, match="predicted and not tuned.*is a table"):
        launch(kernel, vector(90))
    assert [config.kwargs["BLOCK"] for config in kernel.cache.values()] == [128, 128] and len(tunings) == 1


def test_a_name_keeps_the_winner_when_the_kernel_moves_and_is_renamed(db):
    @triton.jit
    def before(x, y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, tl.load(x + at, at < n) + 1, at < n)

    @triton.jit
    def after(x, y, n, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + offsets, tl.load(x + offsets, offsets < n) + 1, offsets < n)

    launch(tuned(blocks(32, 64), before, name="mine.add"))
    tuner.configure(on_miss="error")
    launch(tuned(blocks(32, 64), after, name="mine.add"))
    with pytest.raises(tuner.NotTunedError):
        launch(tuned(blocks(32, 64), after))


def test_after_an_upgrade_the_configs_that_were_added_are_tried_with_the_finalists(db):
    launch(tuned(blocks(32, 128), **favouring(64)))
    alter(db, "update problems set toolchain = 'triton 2'")
    kernel = tuned(blocks(32, 128, 64), **favouring(64))
    launch(kernel)
    assert kernel.best_config.kwargs["BLOCK"] == 64 and len(trials(db)) == 3


def test_a_stale_winner_that_cannot_be_rechecked_runs_with_one_warning(db):
    launch(tuned(blocks(32, 128)))
    alter(db, "update problems set toolchain = 'triton 2'")
    tuner.configure(on_miss="error")
    kernel = tuned(blocks(32, 128))
    with pytest.warns(UserWarning, match="add_one: a stale winner runs.*under triton 2"):
        launch(kernel)
    tuner.configure()
    launch(kernel)


def test_another_clock_times_the_configs_again(db):
    for size in (32, 128):
        kernel = tuned(blocks(32, 128), **favouring(size))
        launch(kernel)
        assert kernel.best_config.kwargs["BLOCK"] == size


@pytest.mark.skipif(ON_GPU, reason="the file is not real IR, and the interpreter reads none")
def test_a_file_that_a_config_names_counts_by_its_contents(db, tmp_path):
    counts = []
    for name, text in (("a.ptx", "one"), ("b.ptx", "one"), ("b.ptx", "two")):
        (tmp_path / name).write_text(text)
        launch(tuned([*blocks(32), *blocks(64, ir_override=str(tmp_path / name))]))
        counts.append(len({trial.instance for trial in trials(db)}))
    assert counts == [2, 2, 3]
