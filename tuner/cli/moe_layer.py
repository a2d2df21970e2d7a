"""`tuner moe`: find the layer and the engine that the command's options describe."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from tuner.errors import ArgumentError
from tuner.files import read_json
from tuner.recipes.moe.engine import Engine
from tuner.recipes.moe.model import file_name_in, model_of, model_of_file, text_fields
from tuner.recipes.moe.schemes import quantisation_of
from tuner.recipes.moe.sglang import Sglang
from tuner.recipes.moe.vllm import Vllm
from tuner.runtime.devices import default_location, running_device
from tuner.runtime.triton_api.kernels import interpreting

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Vllm, Sglang)}
_MOST_TOKENS = 2**16
_MOST_BYTES = 16 * 2**20  # the size limit for a model's config
_SETTLED_BY_FILE = ("tp", "ep", "dtype", "block_shape")


def engine_of(arguments: Namespace) -> Engine:
    """Return the installed engine, with the layer that it runs for the model."""
    given = [option for option in _SETTLED_BY_FILE if getattr(arguments, option) is not None]
    if arguments.file and given:
        raise ArgumentError(f"--file: its name settles the layer, so leave out --{given[0].replace('_', '-')}")
    name, path = arguments.file and file_name_in(arguments.file), Path(arguments.config).expanduser()
    path = path / "config.json" if path.is_dir() else path
    config, block = _config(path), numbers("--block-shape", arguments.block_shape)
    tp, ep = (1 if size is None else size for size in (arguments.tp, arguments.ep))
    try:
        model = model_of_file(config, name) if name else model_of(config, tp, arguments.dtype, block, ep)
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    if arguments.engine == Vllm.name and 1 < ep < tp:
        raise ArgumentError(f"--ep: vllm spreads the experts over all GPUs, so expected a multiple of --tp {tp}")
    if torch.cuda.is_available() == interpreting():
        raise ArgumentError(
            "moe needs a GPU; to try it on a machine without one, give TRITON_INTERPRET=1 and a small model"
        )
    engine = ENGINES[arguments.engine](model, running_device(default_location()))
    if not name:
        engine.model = engine.model_as_run(text_fields(config), max(tp // ep, 1))
    elif (own := engine.files(Path())[0].name) != name:
        raise ArgumentError(f"--file: on this GPU, {engine.name} calls that layer's file {own}, and not {name}")
    return engine


def numbers(option: str, texts: list[str] | None) -> list[int]:
    words = re.split(r"[\s,x]+", " ".join(texts).strip("[] ")) if texts else []
    if not all(re.fullmatch(r"[1-9]\d{0,5}", word) and int(word) <= _MOST_TOKENS for word in words):
        raise ArgumentError(f"{option}: expected whole numbers from 1 to {_MOST_TOKENS}, got {' '.join(words)!r:.60}")
    return list(map(int, words))


def _config(path: Path) -> Any:
    """Read a model's config. One that states no quantisation gets that of the `hf_quant_config.json` beside it."""
    config, beside = read_json(path, "a model's config", _MOST_BYTES), path.with_name("hf_quant_config.json")
    if isinstance(config, dict) and not quantisation_of(text_fields(config)) and beside.exists():
        config["quantization_config"] = read_json(beside, "a model's config", _MOST_BYTES)
    return config
