"""The same calls through `triton.autotune` and `tuner.autotune`. What a program can observe must be equal."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from support import H100, LOCATION, in_compiling_worker
from torch.library import wrap_triton
from triton.runtime.jit import JITFunction
from user_kernels import REFUSES, RIGHT, add_one, blocks, launch, listed, over, scaled, total, tuned, vector

import tuner
from tuner import Buffer, Launch, TensorSpec
from tuner.runtime.triton_api.binary import Binary

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HAS_STAR_ARGS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)
HAS_LISTENER = hasattr(triton.knobs.autotuning, "listener")
SCENARIOS = []


def scenario(*marks):
    return lambda function: SCENARIOS.append(pytest.param(function, marks=marks, id=function.__name__))


def once(call, quantiles):
    call()
    return [1.0] * len(quantiles)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error)


def filled(value):
    return torch.full((1,), value, device=LOCATION)


@scenario()
def reset_to_zero_clears_on_the_first_call_of_each_key(autotune):
    kernel, out, seen = autotune(blocks(32, 64), ["n"], reset_to_zero=["out"])(total), filled(7.0), []
    for x in (vector(), vector(), vector(101)[1:], vector(50), vector(), vector(50, torch.float64).float()):
        kernel[over(len(x))](x, out, len(x))
        seen.append(out.item())
    return seen


@scenario()
def a_single_config_clears_nothing(autotune):
    autotune(blocks(32), ["n"], reset_to_zero=["out"])(total)[over(100)](vector(), out := filled(7.0), 100)
    return out.item()


@scenario()
def the_decorators_pre_hook_resets_once_and_sees_the_call(autotune):
    def hook(args, reset_only=False):
        assert args["grid"](args) and args["warmup"] is False
        if reset_only:
            seen.append(sorted(args))
        args["out"].zero_()

    seen, out = [], filled(7.0)
    kernel = autotune(blocks(32, 64), ["n"], pre_hook=hook)(total)
    for _ in range(2):
        kernel[over(100)](vector(), out, n=100)
    return seen, out.item()


@scenario()
def restore_value_and_none(autotune):
    kernel = autotune(blocks(32, 64), ["n"], restore_value=["x"])(scaled)
    kernel[over(100)](x := vector(), x, 100, None, 3.0)
    return x.tolist()


@scenario()
def a_heuristic_and_a_configs_hook_read_the_grid(autotune):
    def hook(args):
        assert args["grid"] == (4,)

    below = triton.heuristics({"scale": lambda args: float(args["grid"][0] + args["warmup"])})(scaled)
    kernel, seen = autotune(blocks(32, 64, pre_hook=hook), ["n"])(below), []
    for _ in range(3):
        kernel[(4,)](vector(), y := vector(), 100)
        seen.append(y.tolist())
    return seen


@scenario()
def the_grid_sees_defaults_keywords_and_the_config(autotune):
    def grid(meta):
        seen.append(("n" in meta, meta["HAS_BIAS"], meta["BLOCK"] in (32, 64)))
        return (4,)

    kernel, seen = autotune(blocks(32, 64), ["n"])(scaled), []
    for _ in range(3):
        kernel[grid](vector(), y=vector(), n=100)
    return set(seen)


@scenario()
def pruning_decides_among_the_configs(autotune):
    pruning = {"early_config_prune": lambda c, *_, **__: c[1:], "perf_model": lambda BLOCK, **_: BLOCK, "top_k": 0.25}
    launch(kernel := autotune(blocks(16, 128, 32, 64), ["n"], prune_configs_by=pruning)(add_one))
    return kernel.best_config.kwargs


@scenario()
def a_conflict_and_a_direct_call_are_errors(autotune):
    kernel = autotune(blocks(32, 64), ["n"])(add_one)
    return issubclass(outcome(lambda: kernel[(1,)](vector(), vector(), 3, BLOCK=8)), ValueError), outcome(kernel)


@scenario()
def a_configs_keyword_is_an_error_after_the_tuning_too(autotune):
    kernel, seen = autotune(blocks(32, 64), ["n"])(add_one), []
    for _ in range(3):
        launch(kernel)
    for args, kwargs in (((), {"BLOCK": 8}), ((), {"num_warps": 8}), ((8,), {})):
        error = outcome(functools.partial(kernel[over(100)], vector(), vector(), 100, *args, **kwargs))
        seen.append(issubclass(error, TypeError))
    return seen


def ran(kernel, *lengths):
    """The block that runs for each of these lengths, on its third call."""
    seen = []
    for n in lengths:
        for _ in range(3):
            launch(kernel, vector(n))
        seen.append(kernel.best_config.kwargs["BLOCK"])
    return seen


def only(*sizes):
    return {"early_config_prune": lambda configs, *_, **__: [each for each in configs if each.kwargs["BLOCK"] in sizes]}


@scenario()
def a_library_finds_the_autotuner_and_reads_its_settings(autotune):
    kernel = triton.heuristics({})(autotune(blocks(32, 64), ["n"], only(64), restore_value=["y"])(add_one)).fn
    kernel.nargs = {}
    found = isinstance(kernel, triton.runtime.Autotuner), isinstance(kernel, triton.runtime.Heuristics)
    pruned = [config.kwargs for config in kernel.prune_configs({})]
    return found, pruned, kernel.keys, kernel.restore_value, kernel.reset_to_zero, kernel.perf_model, kernel.do_bench


@scenario()
def a_library_changes_the_pruning_and_the_key(autotune):
    kernel = autotune(blocks(32, 64, 128), ["n"], only(32))(add_one)
    seen = ran(kernel, 100)
    kernel.early_config_prune, kernel.keys = only(64)["early_config_prune"], []
    return seen + ran(kernel, 100, 50), list(kernel.cache)[-1]


@scenario()
def a_library_fills_clears_and_replaces_the_cache(autotune):
    kernel, [given] = autotune(blocks(32, 64), ["n"], only(32))(add_one), blocks(128)
    seen, cache = ran(kernel, 100), kernel.cache
    [key] = cache
    for change in (cache.copy, lambda: cache.update({key: given}), cache.clear):
        change()
        seen += ran(kernel, 100)
    kernel.cache = other = {(50, *key[1:]): given}
    seen += ran(kernel, 100, 50)
    other[key] = given
    return key, seen + ran(kernel, 100), sorted(other)


@scenario()
def a_cleared_cache_has_reset_to_zero_clear_again(autotune):
    kernel, out, seen = autotune(blocks(32, 64), ["n"], reset_to_zero=["out"])(total), filled(7.0), []
    for clears in (False, False, True, False):
        if clears:
            kernel.cache.clear()
        kernel[over(100)](vector(), out, 100)
        seen.append(out.item())
    return seen


@scenario()
def a_cache_that_answers_every_key_with_its_first_config_stops_further_tunings(autotune):
    class FirstForAll(dict):
        def __contains__(self, key):
            return bool(self)

        def __missing__(self, key):
            return next(iter(self.values()))

    kernel = autotune(blocks(32, 64), ["n"])(add_one)
    kernel.cache = FirstForAll()
    return len(set(ran(kernel, 100, 51, 52))), len(kernel.cache)


@scenario(pytest.mark.gpu, pytest.mark.skipif(not HAS_LISTENER, reason="this Triton has no listener"))
def a_listener_hears_of_each_key_once(autotune):
    def listener(fn, key, best_config, configs_timings, duration, cache_hit):
        heard.append((fn, key, len(configs_timings), best_config in configs_timings, cache_hit == (duration is None)))

    heard = []
    with triton.knobs.autotuning.scope():
        triton.knobs.autotuning.listener = listener
        ran(autotune(blocks(32, 64), ["n"])(add_one), 100, 50)
    return heard


@scenario(pytest.mark.gpu)
def wrap_triton_outside_a_graph_is_a_plain_launch(autotune):
    kernel = autotune(blocks(32, 64), ["n"])(add_one)
    launch(wrap_triton(kernel))
    wrap_triton(kernel).run(vector(), y := vector(), 100, grid=over(100))
    return len(kernel.cache), y.tolist()


@scenario()
def a_clock_that_gives_no_number_for_some_configs_or_all(autotune):
    def hook(args, reset_only=False):
        seen.append(args["BLOCK"])

    def do_bench(call, quantiles):
        call()
        return [times[seen[-1]]] * 3

    winners, seen, inf = [], [], float("inf")
    for n, times in enumerate([{32: inf, 64: 2.0, 128: float("nan")}, {32: inf, 64: inf, 128: inf}], 10):  # noqa: B007
        launch(kernel := autotune(blocks(32, 64, 128), ["n"], pre_hook=hook, do_bench=do_bench)(add_one), vector(n))
        winners.append(kernel.best_config.kwargs)
    return winners


@scenario(pytest.mark.gpu)
def a_config_that_does_not_compile_is_passed_over(autotune):
    launch(kernel := autotune(listed(REFUSES, RIGHT), ["n"])(add_one))
    return kernel.best_config.kwargs


@scenario(pytest.mark.gpu)
def launch_hooks_hear_of_every_later_call(autotune):
    launch(kernel := autotune(blocks(32, 64), ["n"])(add_one))
    heard = []
    for chain in (triton.knobs.runtime.launch_exit_hook, triton.knobs.runtime.launch_enter_hook):
        chain.add(heard.append)
        try:
            launch(kernel)
        finally:
            chain.remove(heard.append)
    return [each.get()["name"] for each in heard]


@scenario(pytest.mark.gpu)
def debug_is_turned_on_and_off_after_the_first_call(autotune):
    kernel, seen = autotune(blocks(32, 64), ["n"])(add_one), []
    for debug in (False, False, True, True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "debug", debug)
            seen.append(bool(kernel[over(100)](vector(), vector(), 100).metadata.debug))
    return seen


@scenario(pytest.mark.gpu)
def a_tensor_on_another_device_is_refused_after_a_hit(autotune):
    launch(kernel := autotune(blocks(32, 64), ["n"])(add_one))
    places = ["cpu", "cuda:1"][: torch.cuda.device_count()] * 2
    return [outcome(lambda x: kernel[over(100)](x, vector(), 100) and None, vector().to(each)) for each in places]


@triton.jit
def product(a, c, n, BLOCK: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 512 + tl.arange(0, 512)[None, :]
    sums = tl.zeros((64, 64), tl.float32)
    for step in range(n):
        sums += tl.dot(tl.load(a + at + step * BLOCK), tl.load(a + at + step * 2 * BLOCK).T)
    tl.store(c + tl.arange(0, 64), tl.sum(sums, 0))


@scenario(pytest.mark.gpu)
def a_config_that_is_too_large_loses_for_every_key_and_raises_alone(autotune):
    a, c = torch.randn(128, 512, device="cuda").half(), vector(64)
    configs = [triton.Config({"BLOCK": 512}, num_stages=stages) for stages in (5, 1)]
    kernel, alone, seen = autotune(configs, ["n"])(product), autotune(configs[:1], ["n"])(product), []
    for n in (3, 5):
        kernel[(1,)](a, c, n)
        seen += [kernel.best_config.num_stages, outcome(alone[(1,)], a, c, n)]
    return seen


def _sum_all(y, n, *xs):
    at = tl.arange(0, 128)
    tl.store(y + at, tl.load(xs[0] + at, at < n) + tl.load(xs[1] + at, at < n) * xs[2], at < n)


@scenario(pytest.mark.gpu, pytest.mark.skipif(not HAS_STAR_ARGS, reason="this Triton takes no *args"))
def a_kernel_takes_star_args(autotune):
    kernel, seen = autotune(tuner.configs(num_warps=[1, 4]), ["n"])(triton.jit(_sum_all)), []
    for factor in (2, 3, 1, 2.5):
        kernel[lambda meta: (len(meta["xs"]) - 2,)](y := vector(), 100, vector(), vector(), factor)
        seen.append(y.tolist())
    return seen


@pytest.mark.parametrize("calls", SCENARIOS)
def test_it_does_what_tritons_does_when_it_tunes_and_with_a_stored_winner(calls):
    expected = calls(functools.partial(triton.autotune, do_bench=once))
    for policy in ("tune", "error"):
        tuner.configure(on_miss=policy)
        assert calls(functools.partial(tuner.autotune, do_bench=once)) == expected


@pytest.mark.parametrize("policy", ["predict", "default"])
def test_reset_to_zero_clears_once_where_nothing_is_tuned(policy):
    tuner.configure(on_miss=policy)
    kernel, out = tuned(blocks(32, 64), total, reset_to_zero=["out"]), filled(7.0)
    for expected in (5050, 10100):
        kernel[over(100)](vector(), out, 100)
        kernel.tune(vector(), out, 100, grid=over(100))
        assert out.item() == expected


def test_a_listener_hears_whether_the_winner_was_stored(monkeypatch):
    heard = []
    monkeypatch.setattr(triton.knobs.autotuning, "listener", lambda **event: heard.append(event), raising=False)
    kernels = [tuned(blocks(32, 64)) for _ in range(2)]
    for kernel in kernels:
        ran(kernel, 100)
    assert [(event["cache_hit"], event["duration"]) for event in heard] == [
        (False, kernels[0].bench_time),
        (True, None),
    ]
    assert heard[1]["fn"] is add_one and heard[1]["configs_timings"] == kernels[1].configs_timings


def _signature(state, launch, specs):
    return list(Binary(launch, specs, H100).compile().src.signature.values())


def test_a_call_has_the_same_launch_key_before_and_after_the_describers_steps_are_inlined():
    kernel, x = tuned(tuner.configs(BLOCK=[32, 64])), vector()
    calls, code = [(x, x[1:], 99), (x, None, 1), (x, 2.5, 2**40), (x, (x, 16), 16)], kernel._describe.__code__
    keys = [[kernel._describe(*call)[0] for call in calls] for _ in range(50)]
    assert kernel._describe.__code__ is not code and keys[0] == keys[-1] and len(set(keys[0])) == len(calls)


@pytest.mark.skipif(not HAS_STAR_ARGS, reason="this Triton takes no *args")
def test_star_args_reach_the_compiler_and_the_launch_key():
    kernel, x = tuned(tuner.configs(num_warps=[1, 4]), JITFunction(_sum_all)), vector()
    arguments = kernel._target.arguments((1,), (x, 100, x, x, 3), {})
    assert list(arguments.tensors) == ["y", "xs[0]", "xs[1]"]
    planned = Launch(kernel=kernel.fn, grid=(1,), args=arguments.portable(arguments.arguments))
    assert planned.args["xs"] == (Buffer(name="xs[0]"), Buffer(name="xs[1]"), 3)
    specs = dict.fromkeys(arguments.tensors, TensorSpec.of(x))
    assert in_compiling_worker(_signature, planned, specs) == ["*fp32", "i32", ("*fp32", "*fp32", "i32")]
    assert len({kernel._describe(x, 100, x, x, factor)[0] for factor in (2, 3, 1, 2.5)}) == 3


# Where Triton raises an internal error, or says nothing


def test_a_share_of_the_configs_is_at_least_one_and_none_is_an_error():
    def pruned(top_k):
        return tuned(blocks(64, 32), prune_configs_by={"perf_model": lambda BLOCK, **_: BLOCK, "top_k": top_k})

    launch(kernel := pruned(0.3))
    assert kernel.best_config.kwargs == {"BLOCK": 32}
    with pytest.raises(tuner.ArgumentError, match=r"prune_configs_by: it leaves .*add_one no config"):
        launch(pruned(0))


@pytest.mark.parametrize("option", ["key", "reset_to_zero", "restore_value"])
def test_an_unknown_name_gets_one_warning(option):
    tuner.configure(on_miss="default")
    kernel = tuned(blocks(32, 64), **{option: ["N"]})
    with pytest.warns(UserWarning, match=f"add_one: {option} names 'N', but it has no such parameter"):
        launch(kernel)
    launch(kernel, vector(50))
