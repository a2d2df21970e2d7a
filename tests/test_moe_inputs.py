"""What `tuner moe` reads: models' configs, file names and routings. These tests need no engine."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from commanding import Terminal
from safetensors.numpy import save_file

from tuner import ArgumentError
from tuner.cli.routing import read_routing
from tuner.recipes.moe.layer import draw_layer, draw_weights, group_by_expert
from tuner.recipes.moe.model import Model, file_name_in, model_of, model_of_file
from tuner.recipes.moe.schemes import FP8, Scheme

SIZES = {"hidden_size": 64, "moe_intermediate_size": 96}
SMALL = SIZES | {"num_experts": 4, "num_experts_per_tok": 2}
BF16 = Scheme("bf16")
FLOAT8 = {"type": "float", "num_bits": 8}


def quantised(**stated):
    return SMALL | {"quantization_config": stated}


def compressed(inputs=FLOAT8, **weights):
    attention = {"targets": ["re:.*self_attn.*"], "weights": {"type": "int", "num_bits": 4}}
    linear = {"targets": ["Linear"], "weights": FLOAT8 | weights, "input_activations": inputs}
    return quantised(quant_method="compressed-tensors", config_groups={"a": attention, "b": linear})


FAMILIES = {
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 96},
    "Qwen3-VL": {"text_config": SMALL | {"intermediate_size": 6144, "torch_dtype": None}},
    "Qwen3-Omni": {"thinker_config": {"text_config": SMALL}, "talker_config": {"text_config": {"num_experts": 9}}},
    "DeepSeek": SMALL | {"num_experts": None, "n_routed_experts": 4},
    "DBRX": {"d_model": 64, "ffn_config": {"moe_num_experts": 4, "moe_top_k": 2, "ffn_hidden_size": 96}},
    "Hunyuan": SIZES | {"num_experts": 4, "moe_topk": [1, 2, 2], "moe_intermediate_size": [96] * 3},
    "ERNIE-VL": SIZES | {"moe_num_experts": [4, 8], "moe_k": 2, "moe_intermediate_size": [96, 32]},
    "Kimi K3": {"text_config": SMALL | {"hidden_size": 256, "routed_expert_hidden_size": 64}},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_fields_are_read(family):
    assert model_of(FAMILIES[family], 2, None, None) == Model(4, 2, 64, 48, BF16, 4)


def test_nemotron_has_no_gate_and_longcat_has_experts_that_compute_nothing():
    nemotron = model_of(SMALL | {"model_type": "nemotron_h", "moe_latent_size": 32}, 1, None, None)
    assert [weights.values.shape for weights in draw_weights(nemotron, "cpu")] == [(4, 96, 32), (4, 32, 96)]
    longcat = {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 5, "hidden_size": 64}
    longcat |= {"expert_ffn_hidden_size": 96, "ffn_hidden_size": 512}
    assert model_of(longcat, 1, None, None) == Model(4, 5, 64, 96, BF16, 6)


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (SMALL | {"torch_dtype": "float16"}, Scheme("fp16")),
        (quantised(quant_method="fp8"), Scheme(FP8)),
        (quantised(quant_method="fp8", weight_block_size=[128, 128]), Scheme(FP8, (128, 128))),
        (compressed(strategy="tensor"), Scheme(FP8)),
        (compressed(strategy="channel"), Scheme(FP8, per_channel=True)),
        (compressed(strategy="block", block_structure=[128, 64]), Scheme(FP8, (128, 64))),
        (compressed(strategy="block", block_structure="128x128"), Scheme(FP8, (128, 128))),
        (quantised(quant_method="compressed-tensors", kv_cache_scheme=FLOAT8), BF16),
        (quantised(quant_method="modelopt", quant_algo="FP8"), Scheme(FP8)),
        (quantised(quantization={"quant_algo": None, "kv_cache_quant_algo": "FP8"}), BF16),
    ],
)
def test_each_scheme_is_read_and_the_options_override_it(config, scheme):
    assert model_of(config, 1, None, None).scheme == scheme
    assert model_of(config, 1, "bf16", None).scheme == BF16
    assert model_of(config, 1, FP8, None).scheme == (scheme if scheme.dtype == FP8 else Scheme(FP8))
    assert model_of(config, 1, FP8, [128, 64]).scheme == Scheme(FP8, (128, 64))


@pytest.mark.parametrize(
    "config",
    [
        quantised(quant_method="awq"),
        quantised(quant_method="mxfp4"),
        quantised(quant_method="fp8", weight_block_size=[128, 128]) | {"expert_dtype": "fp4"},
        compressed(type="int", num_bits=4, strategy="group"),
        compressed(inputs=None, strategy="channel"),
        quantised(quant_algo="MIXED_PRECISION", quantized_layers={"layers.1.mixer.experts": {"quant_algo": "NVFP4"}}),
    ],
)
@pytest.mark.parametrize("dtype", [None, "bf16", FP8])
def test_a_scheme_that_is_not_covered_is_refused_with_no_advice(config, dtype):
    with pytest.raises(ArgumentError, match=r"only bf16, fp16 and fp8_w8a8 are covered$"):
        model_of(config, 1, dtype, None)


def test_expert_parallelism_times_the_gpu_with_the_most_rows():
    assert model_of(SMALL, 4, None, None, ep=2) == Model(2, 2, 64, 48, BF16, 4, gpus=2)
    model = model_of(SMALL, 1, None, None, ep=2)
    layer = draw_layer(model, draw_weights(model, "cpu"), torch.tensor([[0, 3], [3, 2]]))
    assert (model.intermediate, layer.routing.tolist()) == (96, [[-1, 1], [1, 0]])


def test_a_files_name_settles_the_layer():
    name = "E=5,N=48,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128, 128].json"
    warning = f"Config file not found at /a/triton_3_6_0/{name.replace('.json', '_down.json')}, you can create them"
    assert file_name_in(warning) == name
    misread = quantised(quant_method="unknown")
    assert model_of_file(misread, name) == Model(4, 2, 64, 48, Scheme(FP8, (128, 128)), 4, shared=1)
    assert model_of_file(misread, "E=2,N=96,device_name=A.json") == Model(2, 2, 64, 96, BF16, 4, gpus=2)
    assert model_of_file(SIZES | {"moe_k": 2}, "E=9,N=8,device_name=A.json") == Model(9, 2, 64, 8, BF16, 9)
    by_channel = Scheme(FP8, per_channel=True)
    assert model_of_file(SMALL, "E=4,N=8,device_name=A,dtype=fp8_w8a8,per_channel_quant=True.json").scheme == by_channel
    assert (
        model_of_file(compressed(strategy="channel"), "E=4,N=8,device_name=A,dtype=fp8_w8a8.json").scheme == by_channel
    )


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(SMALL), "utf-8-sig")
    return Terminal(capsys)


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({"hidden_size": 8}, "", "has no num_local_experts or"),
        (SMALL | {"hidden_size": "64"}, "", "hidden_size: expected a whole number"),
        (SMALL | {"num_experts": 1}, "", "to 2 of only 1 experts"),
        (quantised(quant_method="awq"), "--dtype bf16", "its experts are 'awq'"),
        ([], "", "expected a JSON object"),
        (SMALL, "--tp 5", "--tp: expected a divisor"),
        (SMALL, "--tp 0", "--tp: expected a divisor"),
        (SMALL, "--ep 3", "--ep: expected a divisor of its 4 experts"),
        (SMALL, "--tp 3 --ep 2", "a divisor or a multiple of --tp 3"),
        (SMALL, "--tp 4 --ep 2", "vllm spreads the experts over all GPUs"),
        (SMALL, "--file config.json", "--file: expected a name such as"),
        (SMALL, "--file E=4,N=8,device_name=A,dtype=int4_w4a16.json", "it names int4_w4a16"),
        (SMALL, "--file E=4,N=8,device_name=A.json --tp 2", "leave out --tp"),
        (SMALL, "--tokens 1,536", "1,536 may be one count or two"),
        (SMALL, "--tokens 0", "--tokens: expected whole numbers"),
        (SMALL, "--block-shape 128,128", "needs --dtype fp8_w8a8"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, config, flags, words):
    Path("config.json").write_text(json.dumps(config))
    assert words in run.refuses(f"moe config.json --for vllm --out out {flags}") and os.listdir() == ["config.json"]


def test_a_quantisation_is_found_in_a_file_of_its_own(run):
    Path("hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert "its experts are 'NVFP4'" in run.refuses("moe . --for vllm --out out")


def test_a_missing_engine_gets_one_sentence(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    assert "sglang is not installed" in run.refuses("moe . --for sglang --out out")


def test_a_routing_is_read_in_each_form(tmp_path):
    ids, model = np.array([[0, 2], [2, 1]], np.int32), model_of(SMALL, 1, None, None)
    np.save(tmp_path / "a.npy", ids[None])
    np.savetxt(tmp_path / "a.txt", ids, header="layer 3")
    save_file({"ids": ids}, tmp_path / "a.safetensors")
    (tmp_path / "a.json").write_text("[[0, 2], [2, 1]]")
    (tmp_path / "a.CSV").write_text("Layer 3\r\nfirst;second\r\n0,0;2,0\r\n;\r\n2;1\r\n;\r\n", "utf-8-sig")
    (tmp_path / "a.csv").write_text("a heading\n" * 100_000 + '0.0, "2.0"\n2.0,1.0\n\n')
    assert [read_routing(path, model).tolist() for path in tmp_path.glob("a.*")] == [ids.tolist()] * 6


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "0,x\n2,1", "line 1: expected 2 whole numbers, got '0,x'"),
        ("a.csv", "x,2\n2,1", "line 1: expected 2 whole numbers"),
        ("a.csv", "0\n2,1", "line 1: expected 2 whole numbers"),
        ("a.csv", "-1,2\n2,1", "experts from 0 to 3, got -1 to 2"),
        ("a.csv", "0.5,2\n2,1", "2 whole numbers for each token"),
        ("a.csv", "first,second", "2 whole numbers for each token"),
        ("a.json", "{}", "2 whole numbers for each token"),
        ("a.pt", "", "expected a .npy"),
    ],
)
def test_a_bad_routing_is_refused(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(ArgumentError, match=words):
        read_routing(tmp_path / name, model_of(SMALL, 1, None, None))


def test_an_array_that_is_cut_short_or_pickled_is_refused(tmp_path):
    path, model = tmp_path / "a.npy", model_of(SMALL, 1, None, None)
    np.save(path, np.zeros((2, 2), object))
    pickled = path.read_bytes()
    np.save(path, np.zeros((2, 2), np.int8))
    whole = path.read_bytes()
    for content in (pickled, whole.replace(b"}", b" "), *(whole[:length] for length in range(len(whole)))):
        path.write_bytes(content)
        with pytest.raises(ArgumentError, match="is not a whole array"):
            read_routing(path, model)


def test_rows_are_sorted_by_expert_and_padded_to_whole_blocks():
    groups = group_by_expert(torch.tensor([[3, 0], [3, 1], [0, 3]]), 2, 4)
    assert groups.pairs.tolist() == [1, 4, 3, 6, 0, 2, 5, 6, 6, 6]
    assert (groups.experts.tolist(), groups.length.item()) == ([0, 1, 3, 3, 0], 8)
    left_out, kept = (group_by_expert(torch.tensor([[0, -1]]), 2, 1, keeps_elsewhere=keeps) for keeps in (False, True))
    assert (left_out.pairs.tolist(), left_out.length.item()) == ([0, 2, 2], 2)
    assert (kept.pairs.tolist(), kept.experts.tolist()) == ([1, 2, 0, 2], [-1, 0])
