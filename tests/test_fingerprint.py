"""Code decides a fingerprint, and nothing else does."""

import importlib.util
import itertools

import pytest
from support import NORM, ON_GPU, output_of, python

from tuner.core.fingerprint import fingerprint
from tuner.registry import targets

SOURCE = '''
import dataclasses
import functools

import triton
import triton.language as tl

SCALE = tl.constexpr(2)
WARPS = {"small": 4, "names": {"a", "b", "c"}}
UNUSED = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    """Lengths."""

    rows: int = 3

    @functools.cached_property
    def tiles(self):
        return [n for n in range(self.rows) if n != 7]


@triton.jit
def helper(x):
    return x * SCALE  # a comment


@triton.jit(do_not_specialize=["n"])
def kernel(pointer, n):
    """A docstring."""
    tl.store(pointer, helper(tl.load(pointer)) + 1)


@functools.cache
def grid(shape, step=5):
    return len(shape.tiles) // step, f"{shape!r:>{step}} and {step}"


def make(offset):
    return lambda: (kernel, grid(Shape()), WARPS["small"] + offset)


plan = make(11)
'''

numbers = itertools.count()


def fingerprint_of(source, folder):
    path = folder / f"module_{next(numbers)}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return fingerprint(module.plan)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another"),
        ("A docstring.", "Other words."),
        ("Lengths.", "Other words."),
        ("import dataclasses", "\n\n# lines move\nimport dataclasses"),
        ("x * SCALE", "(x\n        *   SCALE)"),
        ("UNUSED = 1", "UNUSED = 2"),
    ],
)
def test_comments_layout_and_unrelated_code_change_nothing(tmp_path, old, new):
    assert old in SOURCE
    assert fingerprint_of(SOURCE.replace(old, new), tmp_path) == fingerprint_of(SOURCE, tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ 1)", "+ 1.0)"),
        ("x * SCALE", "x + SCALE"),
        ("constexpr(2)", "constexpr(3)"),
        ('["n"]', "[]"),
        ('"small": 4', '"small": 8'),
        ('"c"}', '"d"}'),
        ("rows: int = 3", "rows: int = 4"),
        ("n != 7", "n != 8"),
        ("step=5", "step=6"),
        ("// step", "% step"),
        ("make(11)", "make(12)"),
    ],
)
def test_an_edit_to_a_kernel_helper_constant_or_plan_changes_it(tmp_path, old, new):
    assert old in SOURCE
    assert fingerprint_of(SOURCE.replace(old, new), tmp_path) != fingerprint_of(SOURCE, tmp_path)


def test_it_is_the_same_on_every_python_and_in_every_release(tmp_path):
    # Stored entries depend on this value.
    assert fingerprint_of(SOURCE, tmp_path) == "a10f8f37bf403869"


def test_the_built_in_families_keep_theirs():
    """A change here makes users tune again, so it should come with a faster or a corrected kernel."""
    found = {name: " ".join(each[:6] for each in one.fingerprints.values()) for name, one in targets().items()}
    assert found == {
        "conv2d_bwd_weight": "17d5ed 7b2c34 e4b5c0 5c3e38 1bade3",
        "norm_bwd_gamma_beta": "45c822 c39b06",
        "pairwise_distance": "dc8856 3d6dcc 07cf31",
        "pairwise_distance_bwd": "5d3613 f0d766",
        "reduce": "188cc0 719312 b4d7c5",
        "transfer": "575f5b 3758e6 47bb66",
    }


def test_it_is_the_same_compiled_and_interpreted_and_after_use():
    script = "from tuner.registry import *; print(target_named('norm_bwd_gamma_beta').fingerprints)"
    other = output_of(python("-c", script, TRITON_INTERPRET=str(int(ON_GPU)), PYTHONHASHSEED="7"))
    assert other.strip() == str(type(NORM)(NORM.operation).fingerprints)
