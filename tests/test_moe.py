"""`tuner moe` on the engines' source. TUNER_TEST_ENGINES names a folder of releases, as `.ci/run` makes it."""

import ast
import functools
import itertools
import json
import os
import re
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import triton
from commanding import Terminal
from support import DEVICE, ON_GPU
from user_kernels import trials

from tuner import Device
from tuner.cli.moe_layer import ENGINES
from tuner.recipes.moe.layer import expected
from tuner.recipes.moe.model import model_of
from tuner.recipes.moe.sglang import FUSED_SHARED_EXPERT
from tuner.recipes.moe.tuning import NAMES, MoeTuner
from tuner.runtime.triton_api.interpreter import corrected_interpreter
from tuner.runtime.triton_api.launching import watching_launches

RELEASES = os.environ.get("TUNER_TEST_ENGINES")
H200 = Device(name="NVIDIA H200", backend="cuda", arch=90)
SMALL = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 64, "moe_intermediate_size": 64}
FLOAT8 = {"type": "float", "num_bits": 8}
CHANNELS = {"weights": FLOAT8 | {"strategy": "channel"}, "input_activations": FLOAT8}
SCHEMES = {
    "bf16": {},
    "tensor": {"quantization_config": {"quant_method": "fp8"}},
    "channel": {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"all": CHANNELS}}},
    "block": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}},
}
DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"], "n_routed_experts": 256, "n_shared_experts": 1}
DEEPSEEK |= {"num_experts_per_tok": 8, "hidden_size": 7168, "moe_intermediate_size": 2048}
DEEPSEEK["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}

pytestmark = pytest.mark.skipif(not RELEASES, reason="needs the engines' wheels: see .ci/run")
each_release = pytest.mark.parametrize("release", ["oldest", "newest"])
each_engine = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture
def release():
    return "newest"


@pytest.fixture(autouse=True)
def run(capsys, tmp_path, monkeypatch, release):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, f"{RELEASES}/{release}"])
    Path("config.json").write_text(json.dumps(SMALL))
    return Terminal(capsys)


@pytest.fixture
def simulated(simulator):
    simulator.devices, simulator.time = [DEVICE], lambda *_: 1
    return simulator


def engine_for(name, config, device=DEVICE, tp=1, ep=1):
    engine = ENGINES[name](model_of(config, tp, None, None, ep), device)
    engine.model = engine.model_as_run(config, tp)
    return engine


def launches_of(engine, routed, *choice):
    """Run both products, compare them with the reference, and return each launch's keywords."""
    moe, seen = MoeTuner(engine, None), []
    layer = moe.layer(torch.tensor(routed), [choice])
    for product, settings in enumerate(moe.launched(layer, choice)):
        watching = watching_launches(lambda kernel, args, kwargs: seen.append(kwargs))
        with watching, nullcontext() if ON_GPU else corrected_interpreter():
            found = moe.launcher(layer, product, settings)
        right = expected(layer, product, engine.elsewhere)
        torch.testing.assert_close(found.float().where(~right.isnan(), 0), right.nan_to_num(), rtol=0.02, atol=0.02)
    return seen


def settings(m, n, **more):
    return dict(zip(NAMES, (m, n, 32, 1, 4, 3), strict=True)) | more


@each_release
@each_engine
def test_the_engines_own_launcher_matches_the_reference(engine):
    layers = [(SMALL | config, 1) for config in SCHEMES.values()]
    layers += [(SMALL, 2), (SMALL | {"model_type": "nemotron_h"}, 1)]
    layers += [(SMALL | {"architectures": ["Glm4MoeForCausalLM"], "n_shared_experts": 1}, 1)]
    for (config, ep), (m, n) in zip(layers, itertools.cycle([(16, 64), (64, 32)])):
        assert len(launches_of(engine_for(engine, config, ep=ep), [[0, 2], [2, 1], [2, 0]], settings(m, n))) == 2


def test_vllm_skips_the_sort_for_few_tokens_and_swaps_fp8_operands_on_hopper():
    engine = engine_for("vllm", SMALL | SCHEMES["block"] | {"num_experts": 8}, H200)
    [few, _], [more, _] = (
        launches_of(engine, [[5, 2]], settings(16, 64)),
        launches_of(engine, [[5, 2]] * 2, settings(64, 64)),
    )
    assert (few["naive_block_assignment"], few["SWAP_AB"], few["USE_TMA_B"]) == (True, True, ON_GPU)
    assert (more["naive_block_assignment"], more["SWAP_AB"]) == (False, False)


@each_release
def test_sglangs_entries_with_tma_run(release):
    engine, tma = engine_for("sglang", SMALL | SCHEMES["block"]), settings(16, 32, USE_TMA=True)
    assert len(launches_of(engine, [[0, 2], [2, 1]], tma, tma | {"BLOCK_SIZE_M": 64})) == 2


def test_vllms_own_second_file_decides_the_second_product():
    engine = engine_for("vllm", DEEPSEEK, H200, tp=8)
    few, many = (Mock(routing=torch.zeros(tokens, 8, dtype=torch.int32)) for tokens in (1, 1024))
    assert engine.fixed_second(few) is None and engine.fixed_second(many)["USE_TMA"]


def engines_lookup(release, engine, folder):
    """Return its `get_moe_configs`, with the functions that name the file and mocks for the rest of the engine."""
    root = Path(RELEASES, release, engine)
    [path] = root.rglob("fused_moe/fused_moe.py" if engine == "vllm" else "fused_moe_triton_config.py")
    source = "\n".join(file.read_text() for file in (path, *root.glob("utils/platform_utils.py")))
    names = ("get_config_file_name", "get_moe_configs", "get_device_name_as_file_name")
    own = [node for node in ast.parse(source).body if getattr(node, "name", "") in names]
    scope = {"os": os, "json": json, "functools": functools, "triton": triton, "logger": Mock(), "__file__": str(path)}
    scope |= {"get_device_name": lambda: DEVICE.name, "current_platform": Mock(get_device_name=lambda *_: DEVICE.name)}
    scope |= {
        "envs": Mock(VLLM_TUNED_CONFIG_FOLDER=folder, VLLM_BATCH_INVARIANT=False),
        "re": re,
        "cache": functools.cache,
    }
    scope["get_exec"] = lambda: Mock(deterministic=Mock(enable_deterministic_inference=False))
    text = re.sub("from vllm.* import .*", "pass", ast.unparse(ast.Module(own, [])))
    exec(f"from __future__ import annotations\n{text}", scope)
    return scope["get_moe_configs"]


@each_release
@each_engine
@pytest.mark.parametrize("scheme", ["bf16", "channel", "block"])
def test_the_engines_own_lookup_finds_our_configs(run, db, monkeypatch, request, release, engine, scheme):
    """The interpreter is slow, so it really tunes one layer for each engine, with experts on another GPU."""
    if not ON_GPU and (release, scheme) != ("newest", "bf16"):
        request.getfixturevalue("simulated")
    Path("config.json").write_text(json.dumps(SMALL | SCHEMES[scheme]))
    result = run.json(f"moe config.json --for {engine} --tp 2 --ep 2 --tokens 3 --trials 1 --out out")
    assert [trial.reason for trial in trials(db) if trial.reason] == [] and engine not in sys.modules
    monkeypatch.setenv(*result["setting"].split("="))
    lookup, [row] = engines_lookup(release, engine, os.path.abspath("out")), result["tokens"]
    asked = 2, 64, None if scheme == "bf16" else "fp8_w8a8", *([32, 32] if scheme == "block" else [0, 0])
    found = (
        [lookup(*asked, scheme == "channel", down) for down in (False, True)]
        if engine == "sglang"
        else [lookup(*asked)]
    )
    assert found == [{3: config} for config in row["configs"]] and all(map(os.path.exists, result["files"]))
    assert row["default_us"] and row["gain"] >= 1


@each_release
def test_sglangs_file_counts_the_shared_expert_that_it_fuses(release):
    def experts(engine="sglang", ep=1, **fields):
        return engine_for(engine, DEEPSEEK | fields, H200, tp=8, ep=ep).files(Path())[0].name.partition(",")[0]

    apart = DEEPSEEK["quantization_config"] | {"ignore": ["re:.*shared_experts.*"]}
    assert [experts(), experts("vllm"), experts(ep=8)] == ["E=257", "E=256", "E=32"]
    assert [experts(n_routed_experts=384), experts(quantization_config=apart)] == ["E=384", "E=256"]


def test_the_models_that_we_list_can_still_fuse_their_shared_expert():
    sources = [path.read_text() for path in Path(RELEASES, "newest/sglang/srt/models").rglob("*.py")]
    fusing = "".join(text for text in sources if "def shared_experts_fusion_disable_reason" in text)
    assert [name for name in FUSED_SHARED_EXPERT if f"class {name}(" not in fusing] == []


def test_vllm_splits_blocks_that_do_not_divide_a_gpus_share():
    [path] = engine_for("vllm", DEEPSEEK | {"moe_intermediate_size": 768}, H200, tp=4).files(Path())
    assert path.name == "E=256,N=192,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[64,64].json"


@each_release
def test_the_user_is_told_when_the_engine_would_take_another_kernel(release):
    assert "--moe-backend triton" in engine_for("vllm", SMALL, H200).backend_advice()
    assert "--moe-backend triton" in engine_for("vllm", DEEPSEEK, H200, ep=8).backend_advice()
    assert [engine_for(engine, DEEPSEEK, H200).backend_advice() for engine in ENGINES] == ["", ""]
    assert "--moe-runner-backend triton" in engine_for("sglang", SMALL, replace(H200, arch=100)).backend_advice()


def test_a_file_from_the_engines_warning_is_written_under_that_name(run, simulated):
    name = f"E=2,N=32,device_name={DEVICE.name.replace(' ', '_').replace('_H200_NVL', '_H200')},dtype=fp8_w8a8.json"
    command = "moe . --for vllm --out out --tokens 1 --trials 1 --file"
    err = run(f"{command} /opt/vllm/configs/{name}").err
    assert os.listdir("out") == [name] and err.index(f"tuning {name}") < err.index("--moe-backend") < err.index("[1/1]")
    assert f"vllm calls that layer's file {name}" in run.refuses(f"{command} {name.replace('name=', 'name=Other_')}")


def test_baselines_compete_other_counts_are_kept_and_a_second_run_searches_nothing(run, simulated, db):
    def time(problem, plan, device):
        first = dict(plan.values.get("FIRST") or plan.values)
        blocks = first["BLOCK_SIZE_M"], first["BLOCK_SIZE_N"]
        return 1 if blocks == (64, 256) and "tokens=4 " in problem.label else 2 if blocks == (16, 128) else 4

    def searched():
        return sum("FIRST" not in trial.instance for trial in trials(db))

    simulated.time = time
    command = "moe config.json --for vllm --out out --trials 40 --tokens"
    [path] = map(Path, run.json(f"{command} 2")["files"])
    mine = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}
    path.write_text(json.dumps({"triton_version": "3", "5": mine, "999": mine}))
    first = searched()
    rows = run.json(f"{command} 2,4")["tokens"]
    assert [(row["winner"], row["gain"], row["default_us"]) for row in rows] == [("tuned", 2, 4), ("folder", 1, 4)]
    table = json.loads(path.read_text())
    assert list(table) == ["2", "4", "5", "999"] and (table["2"]["BLOCK_SIZE_N"], table["4"]) == (128, mine)
    out, err = run(f"{command} 2 4")
    assert "export VLLM_TUNED_CONFIG_FOLDER=" in out and "geometric mean" in out and "[2/2] 4 tokens" in err
    assert searched() == 2 * first > 0
    Path("skewed.json").write_text("[[0, 1]]")
    run(f"{command} 4 --routing skewed.json")
    assert searched() == 3 * first
    path.write_text('{"1": {"BLOCK_SIZE_M": "16"}}')
    assert "does not give BLOCK_SIZE_M" in run.refuses(f"{command} 2") and '"16"' in path.read_text()


@pytest.mark.filterwarnings("ignore:.*has changed since it was imported")
def test_a_changed_engine_is_followed_as_far_as_it_can_be_known(run, simulated, db, tmp_path, monkeypatch):
    (site := tmp_path / "site/vllm").mkdir(parents=True)
    path = Path(shutil.copy(next(Path(RELEASES, "oldest/vllm").rglob("fused_moe/fused_moe.py")), site))
    (site / "__init__.py").write_text("raise ImportError")
    (site / "names.py").write_text(
        "import missing\nEND = '-2' + '.json'\ndef end(): return END\ndef flag(): return missing.x"
    )
    (site / "platforms.py").write_text("")
    (site / "triton_utils.py").write_text("")
    (site / "envs.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path / "site")
    command = "moe . --for vllm --out out --tokens 1 --trials 2"

    def edit(old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    run(command)
    edit("tl.program_id(axis=0)", "tl.program_id(axis=0) + 0")
    edit("    B_bias: torch.Tensor | None = None,", "    B_bias: torch.Tensor | None = None, new=1,")
    edit('{block_shape_selector}.json"', '{block_shape_selector}{end()}"')
    edit("import functools", "import functools\nfrom .names import end, flag")
    assert run.json(command)["files"][0].endswith("-2.json")
    assert len({trial.fingerprint.split(":")[0] for trial in trials(db) if "FIRST" not in trial.instance}) == 2
    edit("    use_int4_w4a16: bool,", "    use_int4_w4a16: bool, needed,")
    assert "that has no default, needed" in run(command, code=2).err
    edit("{end()}", "{flag()}")
    assert "a value that only the running engine has" in run.refuses(command)
