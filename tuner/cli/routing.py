"""The routing of tokens to experts for `tuner moe`, drawn at random or read from a recording."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tuner.errors import ArgumentError
from tuner.files import read_json, read_text
from tuner.recipes.moe.model import Model

_MOST_BYTES = 64 * 2**20  # the size limit for the text formats


def uniform_routing(model: Model, tokens: int) -> torch.Tensor:
    """Draw each token's experts uniformly. The seed is fixed, so that a later run resumes from the stored results."""
    scores = torch.rand(tokens, model.experts, generator=torch.Generator().manual_seed(tokens))
    return scores.topk(model.top_k).indices


def read_routing(path: Path, model: Model) -> torch.Tensor:
    """Read and validate a recorded routing, and return its expert numbers with the shape [tokens, top_k]."""
    try:
        ids = np.asarray(_read(path))
    except ArgumentError:
        raise
    except (OSError, ValueError, EOFError, TypeError, SafetensorError) as error:
        raise ArgumentError(f"--routing: {path} is not an array of expert numbers: {error}") from None
    if ids.dtype.kind not in "iu" or ids.ndim < 2 or ids.shape[-1] != model.top_k or not ids.size:
        got = f"{ids.dtype} of shape {ids.shape}"
        raise ArgumentError(f"--routing: expected {path} to have {model.top_k} whole numbers for each token, got {got}")
    if ids.min() < 0 or ids.max() >= model.experts:
        got = f"{ids.min()} to {ids.max()}"
        raise ArgumentError(f"--routing: expected {path} to have experts from 0 to {model.experts - 1}, got {got}")
    return torch.from_numpy(ids.reshape(-1, model.top_k).astype(np.int64))


def _read(path: Path) -> Any:
    match path.suffix.lower():
        case ".npy":
            return np.load(path, allow_pickle=False)
        case ".safetensors":
            if len(arrays := list(load_file(path).values())) != 1:
                raise ValueError(f"it has {len(arrays)} tensors")
            return arrays[0]
        case ".json":
            return read_json(path, "a routing", _MOST_BYTES)
        case ".csv" | ".tsv" | ".txt":
            lines = read_text(path, "a routing", _MOST_BYTES).splitlines()
            rows = [re.findall(r'[^\s,;"]+', line) for line in lines]
            while rows and not (rows[0] and all(map(str.isdecimal, rows[0]))):  # a title, or a header
                del rows[0]
            return [list(map(int, row)) for row in rows if row]
    raise ArgumentError(f"--routing: expected a .npy, .safetensors, .json or .csv file, got {path}")
