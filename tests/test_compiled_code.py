"""With no GPU: the compiled code has the thread clusters and vector widths that an instance names."""

import ast
import re

import pytest
import torch
from support import (
    CONV,
    DISTANCE,
    H100,
    MI300,
    NORM,
    REDUCE,
    TRANSFER,
    compile_instance,
    covering_sample,
    in_compiling_worker,
    problem,
)

from tuner.core.space import ValidInstances
from tuner.instances.norm_bwd_gamma_beta.operation import NormProblem
from tuner.runtime.executable import plan_specs
from tuner.runtime.triton_api.binary import Binary


def compile_launch(target, each, instance, at=0):
    [kernel] = compile_instance(target, each, instance, launches=slice(at, at + 1))
    return kernel


def threads_by_dim(ttgir):
    """For each load, how many distinct threads its layout puts along each dim."""
    layouts = dict(re.findall(r"^(#\w+) = #ttg\.(.*)$", ttgir, re.MULTILINE))
    found = []
    for name in re.findall(r"tt\.load .*tensor<[\dx]+x!tt\.ptr<\w+>, (#\w+)>", ttgir):
        fields = {
            key: ast.literal_eval(value) for key, value in re.findall(r"(\w+) = (\[[\[\]\d, ]*\])", layouts[name])
        }
        if layouts[name].startswith("blocked"):
            found.append([a * b for a, b in zip(fields["threadsPerWarp"], fields["warpsPerCTA"], strict=True)])
        else:
            bases = fields["lane"] + fields["warp"]
            found.append([2 ** sum(basis[dim] > 0 for basis in bases) for dim in range(len(bases[0]))])
    return found


def access_bytes(ptx, kind):
    """The size of each global load (`ld`) or store (`st`), in program order."""
    accesses = re.findall(rf"\b{kind}\.global(?:\.\w+::\w+)*(?:\.v(\d))?\.b(\d+)", ptx)
    return [int(count or 1) * int(bits) // 8 for count, bits in accesses]


def cases():
    bf16 = {"dtype": torch.bfloat16}
    rows, planes = torch.empty(512, 256, **bf16), torch.empty(4, 8, 4, 256, **bf16)
    for name, each in {
        "layer_norm": NormProblem.from_call(rows, rows, *[torch.empty(512, 1)] * 2, 0),
        "mixed_axes": NormProblem.from_call(rows, torch.empty(256, 512).t(), *[torch.empty(1, 256, **bf16)] * 2, 0),
        "channels_first": NormProblem.from_call(planes, planes, *[torch.empty(4, 8, 1, 1)] * 2, (0, 3)),
    }.items():
        for number, instance in enumerate(covering_sample(ValidInstances(NORM, each, H100), 5)):
            # The second launch reads no input, so one layout is enough for it.
            yield pytest.param(each, instance, slice(2 if name == "layer_norm" else 1), id=f"{name}-{number}")


@pytest.mark.parametrize(("each", "instance", "launches"), list(cases()))
def test_clusters_and_widths_are_in_the_compiled_code(each, instance, launches):
    config = instance.config
    main, *second = compile_instance(NORM, each, instance, launches=launches)

    cluster = [config["m_cluster"], config["k_cluster"]][:: 1 if config["dy_axis"] == "k" else -1]
    assert threads_by_dim(main["ttgir"]) == [[1, 1, *cluster, 1]] * 4
    assert f'"ttg.num-warps" = {config["block"] // 32} ' in main["ttgir"]

    items = config["m_slice"] * config["k_slice"]
    dy, x = (
        [config[f"{n}_width"] * each.inputs[n].dtype.itemsize] * (items // config[f"{n}_width"]) for n in ("dy", "x")
    )
    loads = access_bytes(main["ptx"], "ld")
    assert loads[: len(dy + x)] == dy + x
    assert set(loads[len(dy + x) :]) == {config["stats_width"] * each.mean.dtype.itemsize}

    widths = [config["dgamma_width"], config["dbeta_width"]]
    stores = [size for width in widths for size in [width * each.out_dtype.itemsize] * (config["m_slice"] // width)]
    assert str(stores)[1:-1] in str(access_bytes(main["ptx"], "st"))
    for kernel in second:
        assert set(access_bytes(kernel["ptx"], "st")) == set(stores)
    # Between the first load and the last, nothing passes through shared memory.
    assert ".shared" not in main["ptx"][main["ptx"].index("ld.global") : main["ptx"].rindex("ld.global")]


def test_each_strategy_has_its_own_arithmetic():
    group_norm = problem(NORM, shape="4x1000x1x64", dims="0,1", stats_shape="4x1x1x1")
    base = {**NORM.default(group_norm, H100).config, "split": 4}
    counts = {}
    for strategy in ("divmod", "magic", "no_carry"):
        instance = NORM.families["tiled"].instance({**base, "strategy": strategy})
        ptx = compile_launch(NORM, group_norm, instance)["ptx"]
        counts[strategy] = (
            len(re.findall(r"\b(?:div|rem)\.[su]32", ptx)),
            len(re.findall(r"mul\.(?:hi|wide)\.u32", ptx)),
        )
    assert counts["divmod"][0] >= base["k_slice"]
    assert counts["magic"][0] == 0 and counts["magic"][1] >= base["k_slice"]
    assert counts["no_carry"][0] == 1


def sample(target, family, count, **flags):
    each = problem(target, **flags)
    instances = [instance for instance in ValidInstances(target, each, H100)[::7] if instance.family == family]
    return [
        pytest.param(each, instance, id=f"{family}-{at}")
        for at, instance in enumerate(covering_sample(instances, count))
    ]


@pytest.mark.parametrize(
    ("each", "instance"),
    [
        *sample(REDUCE, "rows", 4, shape="64x4096", dims="1", dtype="int8"),
        *sample(REDUCE, "columns", 4, shape="32x4096", dims="0", dtype="bf16"),
    ],
)
def test_a_reductions_width_and_reported_steps_are_in_the_compiled_code(each, instance):
    config, main = instance.config, compile_launch(REDUCE, each, instance)
    items = config["m_tile"] * config["k_tile"] // (32 * config["m_warps"] * config["k_warps"])
    assert access_bytes(main["ptx"], "ld") == [config["width"] * each.x.dtype.itemsize] * (items // config["width"])
    [threads] = threads_by_dim(main["ttgir"])
    k_lanes = threads[3 if instance.family == "rows" else 2] // config["k_warps"]
    assert instance.traits == {"cross_lane": k_lanes > 1, "cross_warp": main["shared"] > 0}


@pytest.mark.parametrize(
    ("each", "instance"), sample(TRANSFER, "tiles", 4, shape="4x64x128", permute="0,2,1", dtype="bf16")
)
def test_a_transfers_widths_are_in_the_compiled_code(each, instance):
    [kernel] = compile_instance(TRANSFER, each, instance)
    assert set(access_bytes(kernel["ptx"], "ld")) == {2 * instance.config["src_width"]}
    assert set(access_bytes(kernel["ptx"], "st")) == {2 * instance.config["out_width"]}


@pytest.mark.parametrize(
    ("each", "instance"),
    [
        *sample(TRANSFER, "lanes", 3, shape="8x1024x3", permute="0,2,1", dtype="bf16"),
        *sample(TRANSFER, "lanes", 2, shape="8x4x1024", permute="0,2,1"),
    ],
)
def test_lanes_shuffles_and_uses_no_shared_memory(each, instance):
    [kernel] = compile_instance(TRANSFER, each, instance)
    assert "shfl.sync" in kernel["ptx"] and kernel["shared"] == 0
    assert {*access_bytes(kernel["ptx"], "ld"), *access_bytes(kernel["ptx"], "st")} == {
        instance.config["width"] * each.src.dtype.itemsize
    }


@pytest.mark.parametrize(("each", "instance"), sample(DISTANCE, "gluon", 3, shape="256x256x64", dtype="bf16"))
def test_gluon_has_exactly_the_accumulators_and_lanes_named(each, instance):
    config, main = instance.config, compile_launch(DISTANCE, each, instance)
    lanes, warps = ([config[f"{side}_{kind}"] for side in "mn"] for kind in ("lanes", "warps"))
    [layout] = set(re.findall(r"scf\.yield .* : tensor<\d+x\d+xf32, (#\w+)>", main["ttgir"]))
    assert re.search(f"{layout} = .*" + re.escape(f"threadsPerWarp = {lanes}, warpsPerCTA = {warps}"), main["ttgir"])
    assert main["ptx"].count("abs.f32") == config["m_slice"] * config["n_slice"] * config["k_step"]
    assert set(access_bytes(main["ptx"], "ld")) == {2 * config["a_width"], 2 * config["b_width"]}


@pytest.mark.parametrize(("each", "instance"), sample(DISTANCE, "plain", 3, shape="256x256x64", layout="column_major"))
def test_plain_distances_have_a_register_tile_and_use_no_shared_memory(each, instance):
    config, main = instance.config, compile_launch(DISTANCE, each, instance)
    assert main["ptx"].count("abs.f32") == config["m_slice"] * config["n_slice"] * config["k_step"]
    assert set(access_bytes(main["ptx"], "ld")) == {4 * config["a_width"], 4 * config["b_width"]}
    assert main["shared"] == 0


@pytest.mark.parametrize(
    ("flags", "launch"),
    [
        ({"shape": "8x64x14x14", "weight_shape": "64x64x3x3", "padding": "1"}, 0),
        ({"shape": "8x3x64x64", "weight_shape": "64x3x7x7", "padding": "3", "stride": "2"}, 1),
    ],
    ids=["gemm", "packed"],
)
def test_the_product_is_pipelined_in_whole_vectors_on_the_tensor_cores(flags, launch):
    each = problem(CONV, layout="nhwc", dtype="bf16", **flags)
    ptx = compile_instance(CONV, each, CONV.default(each, H100))[launch]["ptx"]
    assert "wgmma.mma_async" in ptx and not access_bytes(ptx, "ld")
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global .*?\], (\w+),", ptx)) == {"0x10"}


def test_a_depthwise_window_is_loaded_once_and_stays_in_registers():
    each = problem(CONV, shape="8x32x16x16", weight_shape="32x1x3x3", groups="32", layout="nhwc", dtype="bf16")
    instance = CONV.resolve("depthwise:slice=4,patch_rows=2,patch_columns=2,block=64,channel_threads=8,waves=1")
    ptx = compile_launch(CONV, each, instance)["ptx"]
    assert access_bytes(ptx, "ld") == [8] * (2 * 2 + 4 * 4)
    assert ".shared" not in ptx[ptx.index("ld.global") : ptx.rindex("fma.rn")]


@pytest.mark.parametrize(
    ("target", "flags"), [(REDUCE, {"shape": "65536x64", "dims": "0"}), (DISTANCE, {"shape": "64x64x4096"})]
)
def test_the_launch_that_combines_splits_compiles(target, flags):
    each = problem(target, **flags)
    assert compile_launch(target, each, target.default(each, H100), 1)["cubin"]


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        (DISTANCE, {"shape": "512x512x64", "metric": "minkowski", "p": "3"}),
        (CONV, {"shape": "8x3x64x64", "weight_shape": "64x3x3x3", "padding": "1"}),
        (CONV, {"shape": "8x8x4x4", "weight_shape": "8x2x2x2", "groups": "4", "layout": "nhwc"}),
        (NORM, {"shape": "8192x1024"}),
        (REDUCE, {"shape": "16x50257", "dims": "1", "kind": "max", "return_index": "true"}),
        (TRANSFER, {"shape": "512x512", "permute": "1,0"}),
        (TRANSFER, {"shape": "512x3", "permute": "1,0"}),
    ],
)
def test_the_default_compiles_for_amd(target, flags):
    each = problem(target, dtype="bf16", **flags)
    kernels = compile_instance(target, each, target.default(each, MI300), MI300)
    assert kernels and all("gfx942" in kernel["amdgcn"] for kernel in kernels)


def test_splits_and_similar_shapes_share_a_binary_and_other_alignments_do_not():
    config = {**NORM.default(problem(NORM, shape="4096x768"), H100).config}
    launches = []
    for shape, split in (("4096x768", 1), ("4096x768", 32), ("12345x2048", 6), ("4096x772", 1)):
        each = problem(NORM, shape=shape)
        plan = NORM.families["tiled"].plan(each, config | {"split": split}, H100)
        launches.append((plan.launches[0], plan_specs(each, plan)))

    def distinct_binaries(state, launches):  # a local function, so that the worker need not import this module
        return len({Binary(launch, specs, H100).key for launch, specs in launches})

    assert [in_compiling_worker(distinct_binaries, part) for part in (launches[:3], launches)] == [1, 2]
