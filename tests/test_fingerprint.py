"""Code decides a fingerprint, and nothing else does."""

import importlib.util
import itertools
import sys

import pytest
from support import H100, ON_GPU, output_of, python
from test_families import problems

from tuner.compat import fingerprint as released
from tuner.compat import release_0_1
from tuner.core.code import code_digest, device_code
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


def module_of(source, folder, name="module"):
    path = folder / f"{name}_{next(numbers)}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fingerprint_of(source, folder):
    return code_digest(module_of(source, folder).plan)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another"),
        ("A docstring.", "Other words."),
        ("Lengths.", "Other words."),
        ("import dataclasses", "\n\n# lines move\nimport dataclasses"),
        ("x * SCALE", "(x\n        *   SCALE)"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("helper", "scaled"),
        ("grid", "programs"),
        ("Shape", "Extent"),
        ("WARPS", "TABLE"),
        ("n for n in range(self.rows) if n", "each for each in range(self.rows) if each"),
    ],
)
def test_comments_layout_names_and_unrelated_code_change_nothing(tmp_path, old, new):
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
    # Stored entries depend on these values.
    plan = module_of(SOURCE, tmp_path).plan
    assert (code_digest(plan), released.fingerprint(plan)) == ("be52d310e54955e3", "a10f8f37bf403869")


HIDDEN = {
    "an import inside the function": "def root(x):\n    from {helpers} import helper\n    return helper(x)",
    "a module imported inside it": "def root(x):\n    import {helpers} as own\n    return own.helper(x)",
    "an inner parameter": "from {helpers} import helper\nroot = lambda x: (lambda helper: helper)(helper(x))",
    "a comprehension's variable": "from {helpers} import helper\nroot = lambda x: [helper for helper in helper(x)]",
    "a helper that wraps a library's": "from {helpers} import like_sin\nroot = lambda x: like_sin(x)",
    "a callable object": "from {helpers} import Scale\nroot = Scale(2)",
    "a kernel's variable of that name": """
import triton
from {helpers} import on_device
@triton.jit
def root(x):
    on_device = on_device(x)
    return on_device""",
}
HELPERS = """
import functools, math, triton
def helper(x): return x + {0}
@functools.wraps(math.sin)
def like_sin(x): return x + {0}
class Scale:
    def __init__(self, by): self.by = by + {0}
    def __call__(self, x): return self.by * x
@triton.jit
def on_device(x): return x + {0}
"""


@pytest.mark.parametrize("source", HIDDEN.values(), ids=HIDDEN)
def test_a_helper_counts_however_it_is_reached(tmp_path, monkeypatch, source):
    digests = []
    for amount in (1, 1, 2):
        helpers = module_of(HELPERS.format(amount), tmp_path, "helpers")
        monkeypatch.setitem(sys.modules, helpers.__name__, helpers)
        digests.append(code_digest(module_of(source.format(helpers=helpers.__name__), tmp_path).root))
    assert digests[0] == digests[1] != digests[2]


def test_a_module_with_the_name_of_a_standard_one_counts(tmp_path):
    modules = [module_of(f"__name__ = 'statistics'\ndef root(x): return x + {amount}", tmp_path) for amount in (1, 2)]
    assert len({code_digest(each.root) for each in modules}) == 2


STATE = {
    "a dict": "MEMO = {}\ndef root(x):\n    if x not in MEMO: MEMO[x] = 2 * x\n    return MEMO[x]",
    "a dict that a helper fills": "MEMO = {}\ndef put(x): MEMO.setdefault(x, 2)\ndef root(x): return len(MEMO), put(x)",
    "a default": "def root(x, seen=[]):\n    seen.append(x)",
    "a global": "LAST = None\ndef root(x):\n    global LAST\n    LAST = LAST or x",
    "a closure": "def make(n=0):\n    def root(x):\n        nonlocal n\n        n += x\n    return root\nroot = make()",
    "a class's": "class A:\n    memo = {}\n    def __call__(self, x): self.memo[x] = self.last = x\nroot = A()",
    "functools": "import functools\n@functools.cache\ndef root(x): return x",
}


@pytest.mark.parametrize("source", STATE.values(), ids=STATE)
def test_state_that_the_code_fills_changes_nothing(tmp_path, source):
    root = module_of(source, tmp_path).root
    before = code_digest(root)
    root(3)
    assert code_digest(root) == before


ENDINGS = {
    "code that cannot run": "def root(x):\n    return x\n\n# a comment\n    x += {}\nlater = 1",
    "a string at the margin": "def root(x):\n    return x\n    x = '''\n{}'''\nlater = 1",
    "a bracket at the margin": "def root(x):\n    return x\n    x = (\n{}\n)",
    "a method": "class A:\n    @staticmethod\n    def f(\n  x\n    ):\n        return\n        x = {}\nroot = A.f",
}


@pytest.mark.parametrize("source", ENDINGS.values(), ids=ENDINGS)
def test_a_function_is_read_to_its_last_line(tmp_path, source):
    digests = [code_digest(module_of(source.format(value), tmp_path).root) for value in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2]


def test_lambdas_on_one_line_are_told_apart(tmp_path):
    first, second = (module_of(f"pair = lambda x: x + 1, lambda x: lambda: x + {n}", tmp_path).pair for n in (1, 2))
    assert code_digest(first[0]) == code_digest(second[0]) and code_digest(first[1]) != code_digest(second[1])
    assert code_digest(first[1](0)) != code_digest(second[1](0))


def test_a_dot_is_found_by_what_a_name_refers_to(tmp_path):
    start = (
        "import triton, triton.language as tl\nfrom triton.language import dot as times\n@triton.jit\ndef root(a):\n"
    )
    bodies = {"tl.dot(a, a)": True, "times(a, a)": True, "a.dot_product": False}
    for body, expected in bodies.items():
        assert ("dot" in device_code(module_of(f"{start}    return {body}", tmp_path).root).triton_names) == expected


def built_in_digests():
    """Of what each family launches, for some of its instances."""
    found = {}
    for name, target in targets().items():
        for each in problems(target):
            for instance in target.family_defaults(each, H100):
                own = target.fingerprint(each, instance, H100)
                found.setdefault(f"{name} {instance.family}", []).append((own.code, own.launches))
    return {name: code_digest(own)[:6] for name, own in found.items() if not name.endswith("torch")}


def test_the_built_in_families_launch_what_they_did():
    """A change here makes users tune again. Take the family out of compat/release_0_1.py, and ship a new table."""
    assert built_in_digests() == {
        "conv2d_bwd_weight gemm": "c0eadf",
        "conv2d_bwd_weight packed": "76d43e",
        "conv2d_bwd_weight depthwise": "a77232",
        "conv2d_bwd_weight grouped": "07fd6a",
        "group_norm rows": "11fce6",
        "group_norm split": "a86db7",
        "group_norm loops": "c8f41e",
        "group_norm exchange": "99fdad",
        "layer_norm rows": "78e111",
        "layer_norm split": "35025e",
        "layer_norm loops": "77abc2",
        "layer_norm exchange": "adc846",
        "rms_norm rows": "4514ec",
        "rms_norm split": "c0d674",
        "rms_norm loops": "b328f3",
        "rms_norm exchange": "be21cd",
        "norm_bwd rows": "fa8323",
        "norm_bwd split": "152ec3",
        "norm_bwd_gamma_beta tiled": "071c36",
        "pairwise_distance gluon": "f4a989",
        "pairwise_distance plain": "5cc229",
        "pairwise_distance_bwd plain": "ef8a79",
        "reduce rows": "ee3a65",
        "reduce columns": "eebcb7",
        "transfer tiles": "74f3c8",
        "transfer lanes": "bbfe46",
    }
    assert all(len(release_0_1.fingerprints(each)) == len(each.families) for each in targets().values())


def test_it_is_the_same_compiled_and_interpreted_and_after_use():
    script = "from test_fingerprint import *; print(built_in_digests())"
    other = output_of(python("-c", script, TRITON_INTERPRET=str(int(ON_GPU)), PYTHONHASHSEED="7"))
    assert other.strip() == str(built_in_digests())
