"""The launch in C. With no GPU, a stand-in for the driver records what it is given."""

import ctypes
import gc
import struct
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from support import assert_norm, layer_norm_arguments

import tuner
from tuner.runtime import native
from tuner.runtime.executable import CompiledLaunches
from tuner.targets.hard_coded import launching
from tuner.targets.kernel import autotuned, launcher


@triton.jit
def scaled(x, y, n, bias=None, scale=1.0, flip=False, BLOCK: tl.constexpr = 16, EVEN: tl.constexpr = False):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n) * scale
    if bias is not None:
        value += tl.load(bias + at, at < n)
    tl.store(y + at, tl.where(flip, -value, value), at < n)


class CudaLauncher:
    launch_cooperative_grid, launch_pdl, num_ctas = False, True, 1

    def __init__(self, seen):
        self.launch = lambda *arguments: seen.append("python")

    def __call__(self, *arguments):
        self.launch(*arguments)


class Driver:
    """`seen` has, for each launch, the path that it took, or for the native one all that it was given."""

    def __init__(self):
        self.seen, self.status = [], 0
        self.function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(self._launch)
        self.module = native.connected(ctypes.cast(self.function, ctypes.c_void_p).value, int, lambda index: 9)

    def _launch(self, config, function, parameters, extra):
        *numbers, stream, _, attributes = struct.unpack("7IPPI", ctypes.string_at(config, struct.calcsize("7IPPI")))
        forms, addresses = "PPif?PP", ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
        values = [struct.unpack_from(form, ctypes.string_at(addresses[at], 8))[0] for at, form in enumerate(forms)]
        self.seen.append((function, *numbers, stream, attributes, *values))
        return self.status

    def through_triton(self, *_):
        self.seen.append("triton")
        types = {"x": "*fp32", "y": "*fp32", "n": "i32", "bias": "constexpr", "scale": "fp32", "flip": "u1"}
        parts = {"src": SimpleNamespace(signature=types), "metadata": SimpleNamespace(num_warps=2, shared=64)}
        return SimpleNamespace(run=CudaLauncher(self.seen), function=7, packed_metadata=8, **parts)

    def paths(self):
        seen, self.seen[:] = [each if isinstance(each, str) else "native" for each in self.seen], []
        return seen


@pytest.fixture
def driver(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the module is connected to the real driver")
    driver = Driver()
    monkeypatch.setattr(scaled, "debug", None, raising=False)  # an interpreted kernel has none
    monkeypatch.setattr(autotuned, "native_module", lambda: driver.module)
    for module in (launcher, autotuned):
        monkeypatch.setattr(module, "through_triton", driver.through_triton)
    for name, stand_in in {"leaves": lambda _: {}, "current_device": int, "current_stream": lambda _: 9}.items():
        monkeypatch.setattr(launcher, name, stand_in)
    return driver


def tuned(key=(), **heuristics):
    below = triton.heuristics(heuristics)(scaled) if heuristics else scaled
    return tuner.autotune([triton.Config({"BLOCK": 32})], key)(below)


def floats(*shape):
    return torch.zeros(2**20)[: torch.Size(shape).numel()].view(shape)  # a small allocation may have a low address


def blocks(meta):
    return triton.cdiv(meta["n"], meta["BLOCK"]), 1 + meta["EVEN"]


def test_the_driver_gets_each_calls_own_values(driver):
    kernel, x = tuned(EVEN=lambda args: args["n"] % 2 == 0), floats(200)
    for n in (34, 70, 98, 35, 37, 99):
        compiled = kernel[blocks](x, x[4:], n, flip=n > 40)
    assert driver.seen[2] == (7, 4, 2, 1, 64, 1, 1, 64, 9, 1, x.data_ptr(), x.data_ptr() + 16, 98, 1.0, True, 0, 0)
    assert driver.seen[5][1:3] == (4, 1) and compiled.function == 7 and kernel.best_config is kernel.configs[0]
    assert driver.paths() == ["triton", "python", "native"] * 2
    for scale in (2.0, 3.0, -0.5):
        kernel[[5]](x, x, n=35, scale=scale)
    assert driver.seen[-1][1:4] == (5, 1, 1) and driver.seen[-1][12:15] == (35, -0.5, False)


def test_a_changed_cache_takes_a_call_off_the_native_path(driver):
    tuner.configure(on_miss="default")
    kernel, x = tuner.autotune(tuner.configs(BLOCK=[32, 64]), [])(scaled), floats(200)
    cache = kernel.cache
    for _ in range(2):
        for _ in range(3):
            kernel[(1,)](x, x, 34)
        assert driver.paths() == ["triton", "python", "native"] and [kernel.best_config] == [*cache.values()]
        cache.update(dict.fromkeys(cache, kernel.configs[1]))
    assert kernel.best_config is kernel.configs[1]


def test_a_key_with_no_hash_is_launched_in_python_with_no_ignored_exception(driver, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", driver.seen.append)
    kernel, x = tuned(), floats(200)
    for even in (False, False, False, []):
        kernel[(1,)](x, x, 34, EVEN=even)
    assert driver.paths() == ["triton", "python", "native", "triton"]


CHANGES = {
    "a multiple of 16": lambda x: {"n": 48},
    "one": lambda x: {"n": 1},
    "64 bits": lambda x: {"n": 2**31 + 1},
    "alignment": lambda x: {"x": floats(33)[1:].view(4, 8)},
    "dtype": lambda x: {"x": x.view(torch.int32)},
    "order": lambda x: {"x": x.t()},
    "gaps": lambda x: {"x": x[:, ::2]},
    "a keyed shape": lambda x: {"y": x[:2]},
    "a keyed number": lambda x: {"scale": 3.0},
    "a tensor for None": lambda x: {"bias": x},
    "a constant": lambda x: {"EVEN": True},
    "an option": lambda x: {"enable_fp_fusion": False},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_call_that_may_need_another_binary_or_config_is_a_miss(driver, change):
    kernel, x = tuned(["y", "scale"]), floats(4, 8)
    usual = {"x": x, "y": x, "n": 35, "bias": None, "scale": 2.0, "EVEN": False, "enable_fp_fusion": True}
    for arguments in (usual, usual, usual | {"n": 37, "x": floats(6, 9)}, usual | change(x)):
        kernel[(1,)](**arguments)
    assert driver.paths() == ["triton", "python", "native", "triton"]


@pytest.mark.parametrize("tile", [32, 24])
def test_a_length_that_a_winners_tile_cuts_otherwise_is_a_miss(driver, tile):
    kernel = tuned()
    kernel._classes.add([tile], set())
    usual = 96, floats(2, 96)
    for n, x in (usual, usual, (192, floats(4, 192)), (80, usual[1]), (96, floats(2, 80)), (0, usual[1])):
        kernel[(1,)](x, usual[1], n)
    assert driver.paths() == ["triton", "python", "native", "triton", "triton", "triton"]


def test_buckets_tell_calls_apart(driver):
    kernel, x = tuned(lambda args: {"n": args["n"] // 100, "scale": args["scale"]}), floats(8)
    for n in (35, 37, 99, 101):
        kernel[(1,)](x, x, n)
    assert driver.paths() == ["triton", "python", "native", "triton"]


def test_hooks_errors_and_settings_reach_the_python_path(driver, monkeypatch):
    kernel, x = tuned(), floats(8)
    for grid in ((1,), (1,), (1,), (0,)):
        kernel[grid](x, x, 35)
    assert driver.paths() == ["triton", "python", "native"]
    with pytest.raises(ZeroDivisionError):
        kernel[lambda meta: 1 / 0](x, x, 35)
    with pytest.raises(TypeError, match="multiple values"):
        kernel[(1,)](x, x, 35, x=x)
    with monkeypatch.context() as patched:
        patched.setattr(triton.knobs.runtime, "launch_enter_hook", print)
        kernel[(1,)](x, x, 35)
    driver.status = 1
    kernel[(1,)](x, x, 35)
    tuner.configure()
    kernel[(1,)](x, x, 35)
    assert driver.paths() == ["triton", "native", "python", "triton"]


def test_it_keeps_no_reference(driver):
    kernel, x = tuned(lambda args: {"n": args["n"]}, EVEN=lambda args: args["x"] is None), floats(8)

    def counts():
        for _ in range(20):
            compiled = kernel[blocks](x, x, 35)
        assert driver.paths()[-1] == "native"
        gc.collect()
        return [*map(sys.getrefcount, (x, compiled, blocks, kernel.configs[0]))], sys.getallocatedblocks()

    counts()
    (before, allocated), (after, later) = counts(), counts()
    assert before == after and later < allocated + 20


def test_a_constant_tuple_is_passed_item_by_item(driver):
    compiled = driver.through_triton()
    compiled.src.signature = {"x": "*fp32", "pairs": (("i32", "constexpr"), (), ("i64",)), "rest": "*fp32"}
    values = {"x": native.CallArgument(2, torch.Tensor), "pairs": ((5, 1), (), (-(2**40),)), "rest": 0}
    words = struct.unpack("16q", native.native_launch(compiled, values, (3, 4)))
    assert words == (7, 64, 64, 1, 3, 4, 1, 4, 2, 0, -1, 5, -1, -(2**40), -1, 0)
    assert native.native_launch(compiled, values | {"pairs": native.CallArgument(1, tuple)}) is None


def test_an_operations_key_holds_all_that_can_change_its_problem(driver):
    x, found = floats(4, 8), []

    def key(*args, instance=None, **kwargs):
        found.clear()
        return driver.module.call_key(args, kwargs, instance, None, found)

    assert key(x, (0,), out=x) == key(floats(4, 8), (0,), out=x) and len(found) == 2
    others = x[:2], x.t(), x.view(torch.int32), x.view(-1)[1:25].view(3, 8), x[:3]
    keys = [key(x, 1), key(x, 2), key(x, True), key(x, dim=1), key(x, 1, instance="a"), *(key(y, 1) for y in others)]
    assert None not in keys and len(set(keys)) == len(keys)
    for unusual in (x.to_sparse(), torch._neg_view(x), x.to("meta"), x.as_subclass(type("Own", (torch.Tensor,), {}))):
        assert key(x, unusual) is None and not found


@pytest.mark.gpu
def test_on_a_gpu_hits_are_native_in_any_thread_stream_and_graph(monkeypatch):
    kernel, x = tuned(EVEN=lambda args: args["n"] % 2 == 0), torch.randn(1000, device="cuda")
    y = torch.zeros_like(x)

    def check(n, scale, flip):
        kernel[blocks](x, y.zero_(), n, x, scale, flip)
        return (x[:n] * scale + x[:n]) * (-1 if flip else 1)

    for n in (35, 37):
        check(n, 1.0, False)
    with monkeypatch.context() as patched:
        patched.setattr(kernel, "_describe", None)
        torch.testing.assert_close(check(999, 2.0, True), y[:999])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            expected = check(501, 0.5, False)
    graph.replay()
    torch.testing.assert_close(expected, y[:501])
    (thread := threading.Thread(target=kernel[blocks], args=(x, y, 35, x, 3.0, False))).start()
    thread.join()
    torch.testing.assert_close(y[:35], 4 * x[:35])


@pytest.mark.gpu
def test_on_a_gpu_an_operation_launches_natively():
    function, arguments = tuner.ops.norm_bwd_gamma_beta, layer_norm_arguments(4096, 64)
    assert_norm(function(*arguments), *arguments)
    [(key, run)] = function._launches.items()
    assert isinstance(key[0], bytes) and isinstance(run, CompiledLaunches)
    run._steps = [None] * len(run._steps)
    assert_norm(function(*arguments), *arguments)
    tuner.configure()


def test_a_hard_coded_launch_is_cached_by_the_buckets_of_its_integers_and_its_grid(driver, monkeypatch):
    monkeypatch.setattr(launching, "native_module", lambda: driver.module)
    monkeypatch.setattr(launching, "through_triton", driver.through_triton)
    monkeypatch.setattr(launching, "stored_changes", lambda target: {"another key": {}})
    launches, x = launching.ChangedLaunches(scaled), floats(200)

    def paths(*calls):
        for grid, n, flip in calls:
            launches.launch(grid, x, floats(n % 50 + 1), n, flip=flip, num_warps=2)
        return driver.paths()

    assert paths((blocks, 65, False), (blocks, 66, False), ((5, 1), 127, False)) == ["triton", "python", "native"]
    launches.launch(blocks, x, x, 99, flip=False, num_warps=2)
    assert driver.seen.pop()[1:4] == (7, 1, 1)
    assert paths((blocks, 129, False), ((9, 1), 65, False), (blocks, 65, True), (blocks, 80, False)) == ["triton"] * 4
    assert paths(*[((1,), 2**25 + at, False) for at in (1, 2**20 + 1, 2**29 + 1)]) == ["triton", "python", "native"]
    launches.forget()
