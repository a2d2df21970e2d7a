"""`tuner moe`. TUNER_TEST_ENGINES names a folder with vllm and sglang, as `.ci/run` makes it."""

import ast
import functools
import itertools
import json
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import triton
from commanding import Terminal
from safetensors.numpy import save_file
from support import DEVICE, LOCATION, ON_GPU
from user_kernels import trials

from tuner import ArgumentError
from tuner.cli.routing import read_routing
from tuner.recipes.moe import engines
from tuner.recipes.moe.launching import multiply
from tuner.recipes.moe.layer import draw_layer, draw_weights, expected, group_by_expert
from tuner.recipes.moe.model import Model, model_of
from tuner.recipes.moe.tuning import NAMES
from tuner.runtime.triton_api.interpreter import corrected_interpreter

ENGINES = os.environ.get("TUNER_TEST_ENGINES")
SMALL = {"num_experts": 3, "num_experts_per_tok": 2, "hidden_size": 64, "moe_intermediate_size": 64}
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}

needs_engines = pytest.mark.skipif(not ENGINES, reason="needs the engines' wheels: see .ci/run")


@pytest.mark.parametrize(
    ("config", "tp", "model"),
    [
        (
            {"num_local_experts": 8, "num_experts_per_tok": 2, "hidden_size": 4096, "intermediate_size": 14336},
            2,
            Model(8, 2, 4096, 7168, "bf16", None),
        ),
        (
            {"torch_dtype": "float16", "text_config": SMALL | {"intermediate_size": 6144, "torch_dtype": None}},
            4,
            Model(3, 2, 64, 16, "fp16", None),
        ),
        (
            SMALL | BLOCKS | {"num_experts": None, "n_routed_experts": 256},
            1,
            Model(256, 2, 64, 64, "fp8_w8a8", (32, 32)),
        ),
    ],
    ids=["Mixtral", "a multimodal Qwen", "DeepSeek"],
)
def test_each_familys_fields_are_read(config, tp, model):
    assert model_of(config, tp, None, None) == model
    assert model_of(config, tp, "bf16", None).block is None
    assert model_of(config, tp, "fp8_w8a8", [128, 64]).block == (128, 64)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, *filter(None, [ENGINES])])
    Path("config.json").write_text(json.dumps(SMALL), "utf-8-sig")
    return Terminal(capsys)


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({"hidden_size": 8}, "", "has no num_local_experts or"),
        (SMALL | {"hidden_size": "64"}, "", "hidden_size: expected a whole number"),
        (SMALL | {"num_experts": 1}, "", "to 2 of only 1 experts"),
        (SMALL | {"quantization_config": {"quant_method": "awq"}}, "", "are 'awq', so choose with --dtype"),
        ([], "", "expected a JSON object"),
        (SMALL, "--tp 3", "--tp: expected a divisor"),
        (SMALL, "--tokens 1,536", "1,536 may be one count or two"),
        (SMALL, "--tokens 0", "--tokens: expected whole numbers"),
        (SMALL, "--block-shape 128,128", "needs --dtype fp8_w8a8"),
        (SMALL, "--routing config.json", "2 whole numbers for each token"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, config, flags, words):
    Path("config.json").write_text(json.dumps(config))
    assert words in run.refuses(f"moe config.json --for vllm --out out {flags}") and os.listdir() == ["config.json"]


def test_a_missing_engine_gets_one_sentence(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    assert "sglang is not installed" in run.refuses("moe . --for sglang --out out")


def test_a_routing_is_read_in_each_form(tmp_path):
    ids, model = np.array([[0, 2], [2, 1]], np.int32), model_of(SMALL, 1, None, None)
    np.save(tmp_path / "a.npy", ids[None])
    save_file({"ids": ids}, tmp_path / "a.safetensors")
    (tmp_path / "a.json").write_text("[[0, 2], [2, 1]]")
    (tmp_path / "a.CSV").write_text("Layer 3\r\nfirst;second\r\n0;2\r\n;\r\n2;1\r\n", "utf-8-sig")
    assert [read_routing(each, model).tolist() for each in tmp_path.glob("a.*")] == [ids.tolist()] * 4
    np.save(tmp_path / "b.npy", ids + 1)
    np.save(tmp_path / "c.npy", ids.astype(object))
    for name, words in (
        ("b.npy", "experts from 0 to 2, got 1 to 3"),
        ("c.npy", "allow_pickle"),
        ("d.pt", "expected a .npy"),
    ):
        with pytest.raises(ArgumentError, match=words):
            read_routing(tmp_path / name, model)


def test_rows_are_sorted_by_expert_and_padded_to_whole_blocks():
    groups = group_by_expert(torch.tensor([[3, 0], [3, 1], [0, 3]]), 4, 2)
    assert groups.pairs.tolist() == [1, 4, 3, 6, 0, 2, 5, 6, 6, 6]
    assert (groups.experts.tolist(), groups.length.item()) == ([0, 1, 3, 3, 0], 8)


def engines_lookup(engine, folder):
    """Its `get_moe_configs`, with the functions of its own file, and mocks for the rest of the engine."""
    [path] = Path(ENGINES, engine).rglob("fused_moe/fused_moe.py" if engine == "vllm" else "fused_moe_triton_config.py")
    names = ("get_config_file_name", "get_moe_configs")
    own = [each for each in ast.parse(path.read_text()).body if getattr(each, "name", "") in names]
    scope = {"os": os, "json": json, "functools": functools, "triton": triton, "logger": Mock(), "__file__": str(path)}
    scope |= {"get_device_name": lambda: DEVICE.name, "current_platform": Mock(get_device_name=lambda: DEVICE.name)}
    scope["envs"] = Mock(VLLM_TUNED_CONFIG_FOLDER=folder, VLLM_BATCH_INVARIANT=False)
    scope["get_exec"] = lambda: Mock(deterministic=Mock(enable_deterministic_inference=False))
    exec("from __future__ import annotations\n" + ast.unparse(ast.Module(own, [])), scope)
    return scope["get_moe_configs"]


each_kind_of_layer = pytest.mark.parametrize(
    ("engine", "dtype", "config"),
    [("vllm", "bf16", {}), ("vllm", "fp8_w8a8", BLOCKS), ("sglang", "fp8_w8a8", {}), ("sglang", "fp8_w8a8", BLOCKS)],
)


@needs_engines
@each_kind_of_layer
def test_the_engines_own_kernel_matches_the_reference(run, engine, dtype, config):
    model = model_of(SMALL | config, 2, dtype, None)
    own, routing = engines.ENGINES[engine](model), torch.tensor([[0, 2], [2, 1], [2, 0]], device=LOCATION)
    layer = draw_layer(model, draw_weights(model, str(LOCATION)), routing.int(), (16, 64))
    for product, (m, n) in itertools.product((0, 1), ((16, 64), (64, 32))):
        settings = dict(zip(NAMES, (m, n, 32, 1, 4, 3), strict=True))
        with nullcontext() if ON_GPU else corrected_interpreter():
            found = multiply(own.kernel, layer, product, settings, own.swaps_operands(m, n))
        torch.testing.assert_close(found.float(), expected(layer, product), rtol=0.02, atol=0.02)


@needs_engines
@each_kind_of_layer
def test_the_engines_own_lookup_finds_our_configs(run, db, monkeypatch, request, engine, dtype, config):
    """The interpreter is slow, so it tunes only the case with the most parts: two files, and scales by block."""
    if not (ON_GPU or (engine == "sglang" and config)):
        simulator = request.getfixturevalue("simulator")
        simulator.devices, simulator.time = [DEVICE], lambda *_: 1
    Path("config.json").write_text(json.dumps(SMALL | config))
    result = run.json(f"moe config.json --for {engine} --tp 2 --dtype {dtype} --tokens 3 --trials 1 --out out")
    assert [each.reason for each in trials(db) if each.reason] == [] and engine not in sys.modules
    monkeypatch.setenv(*result["setting"].split("="))
    lookup, [row] = engines_lookup(engine, os.path.abspath("out")), result["tokens"]
    asked = 3, 32, None if dtype == "bf16" else dtype, *([32, 32] if config else [0, 0])
    found = [lookup(*asked), *([lookup(*asked, down_moe=True)] if engine == "sglang" else [])]
    assert found == [{3: each} for each in row["configs"]] and all(map(os.path.exists, result["files"]))
    assert row["default_us"] and row["gain"] >= 1


@needs_engines
def test_baselines_compete_other_counts_are_kept_and_a_second_run_searches_nothing(run, simulator, db):
    def time(problem, plan, device):
        first = plan.values.get("FIRST") or (plan.values["BLOCK_SIZE_M"], plan.values["BLOCK_SIZE_N"])
        return 1 if first[:2] == (64, 256) and "tokens=4 " in problem.label else 2 if first[:2] == (16, 128) else 4

    simulator.devices, simulator.time = [DEVICE], time
    command = "moe config.json --for vllm --out out --trials 40 --tokens"
    [path] = map(Path, run.json(f"{command} 2")["files"])
    mine = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}
    path.write_text(json.dumps({"triton_version": "3", "5": mine, "999": mine}))
    searched = sum("BLOCK_SIZE_M" in each.instance for each in trials(db))
    rows = run.json(f"{command} 2,4")["tokens"]
    assert [(each["winner"], each["gain"], each["default_us"]) for each in rows] == [("tuned", 2, 4), ("folder", 1, 4)]
    table = json.loads(path.read_text())
    assert list(table) == ["2", "4", "5", "999"] and (table["2"]["BLOCK_SIZE_N"], table["4"]) == (128, mine)
    out, err = run(f"{command} 2 4")
    assert "export VLLM_TUNED_CONFIG_FOLDER=" in out and "geometric mean" in out and "[2/2] 4 tokens" in err
    assert sum("BLOCK_SIZE_M" in each.instance for each in trials(db)) == 2 * searched
    Path("skewed.json").write_text("[[0, 1]]")
    run(f"{command} 4 --routing skewed.json")
    assert sum("BLOCK_SIZE_M" in each.instance for each in trials(db)) == 3 * searched
    path.write_text('{"1": {"BLOCK_SIZE_M": "16"}}')
    assert "does not give BLOCK_SIZE_M" in run.refuses(f"{command} 2") and '"16"' in path.read_text()


@needs_engines
def test_an_edited_kernel_is_tuned_again_and_one_with_a_new_parameter_is_refused(
    run, simulator, db, tmp_path, monkeypatch
):
    (tmp_path / "site/vllm").mkdir(parents=True)
    path = Path(shutil.copy(next(Path(ENGINES, "vllm").rglob("fused_moe/fused_moe.py")), tmp_path / "site/vllm"))
    (tmp_path / "site/vllm/__init__.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path / "site")
    simulator.devices, simulator.time, command = (
        [DEVICE],
        lambda *_: 1,
        "moe . --for vllm --out out --tokens 1 --trials 2",
    )
    run(command)
    path.write_text(path.read_text().replace("tl.program_id(axis=0)", "tl.program_id(axis=0) + 0"))
    run(command)
    assert len({each.fingerprint.split(":")[0] for each in trials(db) if "BLOCK_SIZE_M" in each.instance}) == 2
    path.write_text(path.read_text().replace("    HAS_BIAS: tl.constexpr,", "    HAS_BIAS: tl.constexpr, NEW,"))
    assert "a parameter that we do not know, NEW" in run.refuses(command)
