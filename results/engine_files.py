"""Makes the kernel files of vLLM and SGLang importable with no engine: `import engine_files` before them.

The files in `KERNEL_FILES` are loaded as they are, from a folder on `sys.path`. Every other module of the two packages
is a stand-in, which answers as the engine would on an NVIDIA GPU that it ships no configs for.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl

KERNEL_FILES = (
    *(f"vllm.v1.attention.ops.triton_{name}" for name in ("unified_attention", "attention_helpers")),
    *(f"vllm.v1.attention.ops.triton_{name}" for name in ("merge_attn_states", "reshape_and_cache_flash")),
    "vllm.model_executor.layers.quantization.utils.fp8_utils",
    *(f"sglang.kernels.ops.attention.{name}_attention" for name in ("decode", "extend", "prefill")),
    "sglang.kernels.ops.attention.score_mod",
)


def never(*args, **kwargs):
    return False


PLATFORM = MagicMock(
    is_cuda=never,  # or vLLM would call its compiled operators in place of some Triton kernels
    is_rocm=never,
    is_xpu=never,
    fp8_dtype=lambda: torch.float8_e4m3fn,
    get_device_name=lambda: "untuned",
)
ANSWERS = {
    "triton": triton,
    "tl": tl,
    "HAS_TRITON": True,
    "VLLM_BATCH_INVARIANT": False,
    "current_platform": PLATFORM,
    "KVQuantMode": SimpleNamespace(NONE=0, FP8_PER_TENSOR=1, INT8_PER_TOKEN_HEAD=2, FP8_PER_TOKEN_HEAD=3),
    "get_fp8_min_max": lambda: (-448.0, 448.0),
    "is_cuda": torch.cuda.is_available,
    **dict.fromkeys(("is_hip", "is_gfx95_supported", "is_gfx1250_supported", "is_quantized_kv_cache"), never),
}


def answer(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return ANSWERS.get(name, MagicMock())


class Finder:
    def find_spec(self, name, path=None, target=None):
        if name in KERNEL_FILES:
            files = (Path(folder, *name.split(".")).with_suffix(".py") for folder in sys.path)
            return next((spec_from_file_location(name, file) for file in files if file.is_file()), None)
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ("vllm", "sglang") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = answer


sys.meta_path.insert(0, Finder())
