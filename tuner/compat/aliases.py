"""The fingerprints and keys that release 0.1 would give to the code that is loaded now."""

from collections.abc import Sequence
from typing import Any

from tuner.compat.fingerprint import fingerprint, shallow_fingerprint
from tuner.core import problem as problems
from tuner.core.case import Checks
from tuner.core.code import digest, read_code
from tuner.core.operation import Operation
from tuner.core.target import TORCH

# The built-in operations' host code may be rewritten, so their fingerprints are listed and not computed. Each holds
# while the family's kernels have the digest beside it. Remove it when the family plans other launches than it did.
_BUILT_IN: dict[tuple[str, str], tuple[str, str]] = {
    ("conv2d_bwd_weight", "depthwise"): ("17d5ed4b32439eb6", "6748a739a8c66b60"),
    ("conv2d_bwd_weight", "grouped"): ("7b2c34c9765327bb", "6748a739a8c66b60"),
    ("conv2d_bwd_weight", "packed"): ("e4b5c0dea72f12b1", "043827639eaab308"),
    ("conv2d_bwd_weight", "gemm"): ("5c3e389cc1953e44", "cb09147614dba7e8"),
    ("conv2d_bwd_weight", "torch"): ("1bade366827cd535", "e3b0c44298fc1c14"),
    ("norm_bwd_gamma_beta", "tiled"): ("45c822b55c200d2e", "2acd63dd72570aa8"),
    ("norm_bwd_gamma_beta", "torch"): ("c39b067a9d407c8a", "e3b0c44298fc1c14"),
    ("pairwise_distance", "gluon"): ("dc885609e8ad6d11", "c5445183c50761bc"),
    ("pairwise_distance", "plain"): ("3d6dccb46ced7692", "91f95802aabc1d7b"),
    ("pairwise_distance", "torch"): ("07cf310ea111024e", "dec6abfe48571ab9"),
    ("pairwise_distance_bwd", "plain"): ("5d3613933b1025e0", "1704acb2031c2139"),
    ("pairwise_distance_bwd", "torch"): ("f0d7663fc17c1209", "e3b0c44298fc1c14"),
    ("reduce", "columns"): ("188cc0499548a0d4", "d0c9f477695e553f"),
    ("reduce", "rows"): ("719312c513bb69a3", "d0c9f477695e553f"),
    ("reduce", "torch"): ("b4d7c51874a2edc6", "e3b0c44298fc1c14"),
    ("transfer", "lanes"): ("575f5b20d7dfdbcf", "d86e187dc0392020"),
    ("transfer", "tiles"): ("3758e676754b713c", "c8325581feb187ed"),
    ("transfer", "torch"): ("47bb66a632bdd117", "e3b0c44298fc1c14"),
}


def kernels_digest(plan: Any) -> str:
    """Of the kernels that a family's `plan` function refers to."""
    return digest(" ".join(sorted(read_code(plan).kernels)))


def operation_fingerprints(operation: Operation) -> set[str]:
    roots = {family.name: family.plan for family in operation.families}
    roots[TORCH.family] = operation.eager or operation.reference
    is_built_in = operation.problem.__module__.startswith("tuner.instances.")
    if is_built_in and (operation.name, TORCH.family) in _BUILT_IN:
        listed = ((_BUILT_IN.get((operation.name, name)), root) for name, root in roots.items())
        return {alias[0] for alias, root in listed if alias and alias[1] == kernels_digest(root)}
    return {fingerprint(name, root, operation.problem) for name, root in roots.items()}


def kernel_fingerprint(jit: Any, heuristics: Sequence[tuple[str, Any]], checks: Checks) -> str:
    asked = {"reference": checks.reference, "tolerance": checks.tolerance, "verify": checks.verify}
    return fingerprint(
        jit, shallow_fingerprint(heuristics, asked, [checks.pre_hook, checks.post_hook, checks.reset_to_zero])
    )


def problem_key(problem: problems.Problem) -> str:
    return problems.key_text(problem, fingerprint)


def function_key(function: Any) -> str:
    return problems.function_key(function, fingerprint)


def config_value_digest(*values: Any) -> str:
    """Of a function or an object among a config's values, or in a decorated kernel's key."""
    return shallow_fingerprint(*values)
