"""The routing of tokens to experts for `tuner moe`, drawn at random or read from a recording."""

import re
import tokenize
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
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d{1,2})?", re.ASCII)


def uniform_routing(model: Model, tokens: int) -> torch.Tensor:
    """Draw each token's experts uniformly. The seed is fixed, so that a later run resumes from the stored results."""
    scores = torch.rand(tokens, model.choices, generator=torch.Generator().manual_seed(tokens))
    return scores.topk(model.top_k).indices


def read_routing(path: Path, model: Model) -> torch.Tensor:
    """Read and validate a recorded routing, and return its expert numbers with the shape [tokens, top_k]."""
    try:
        ids = np.asarray(_read(path, model.top_k))
    except ArgumentError:
        raise
    except (OSError, ValueError, EOFError, TypeError, OverflowError, SafetensorError, tokenize.TokenError) as error:
        raise ArgumentError(f"--routing: {path} is not a whole array of expert numbers: {error}") from None
    is_whole = ids.dtype.kind in "iu" or (ids.dtype.kind == "f" and np.array_equal(ids, ids.round()))
    if not is_whole or ids.ndim < 2 or ids.shape[-1] != model.top_k or not ids.size:
        got = f"{ids.dtype} of shape {ids.shape}"
        raise ArgumentError(f"--routing: expected {path} to have {model.top_k} whole numbers for each token, got {got}")
    if ids.min() < 0 or ids.max() >= model.choices:
        got = f"{ids.min():.0f} to {ids.max():.0f}"
        raise ArgumentError(f"--routing: expected {path} to have experts from 0 to {model.choices - 1}, got {got}")
    return torch.from_numpy(ids.reshape(-1, model.top_k).astype(np.int64))


def _read(path: Path, top_k: int) -> Any:
    match path.suffix.lower():
        case ".npy":
            return np.lib.format.open_memmap(path, mode="r")
        case ".safetensors":
            if len(arrays := list(load_file(path).values())) != 1:
                raise ValueError(f"it has {len(arrays)} tensors")
            return arrays[0]
        case ".json":
            return read_json(path, "a routing", _MOST_BYTES)
        case ".csv" | ".tsv" | ".txt":
            return _rows(path, top_k)
    raise ArgumentError(f"--routing: expected a .npy, .safetensors, .json or .csv file, got {path}")


def _rows(path: Path, top_k: int) -> list[list[float]]:
    """Read a row of numbers for each token. Empty rows are skipped, and so are a title and a header before them."""
    text, rows = read_text(path, "a routing", _MOST_BYTES).rstrip(), list[list[float]]()
    last = text.rpartition("\n")[2]
    delimiter = next((mark for mark in ";\t," if mark in last), None)
    for number, line in enumerate(text.replace('"', "").splitlines(), 1):
        cells = [cell for cell in map(str.strip, line.split(delimiter)) if cell]
        if not cells or line.startswith("#") or (not rows and _is_heading(cells, top_k)):
            continue
        if len(cells) != top_k or not all(map(_NUMBER.fullmatch, cells)):
            raise ArgumentError(f"--routing: {path}, line {number}: expected {top_k} whole numbers, got {line!r:.60}")
        rows.append([float(cell.replace(",", ".")) for cell in cells])
    return rows


def _is_heading(cells: list[str], top_k: int) -> bool:
    """Return whether a line is a title or a header, and not a token's row with a fault in it."""
    is_number = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    return not any(is_number) or (not is_number[0] and len(cells) != top_k)
