"""The fingerprints, keys and names that release 0.1 would give to the code that is loaded now."""

import weakref
from collections.abc import Iterable
from typing import Any

from tuner.compat.fingerprint import fingerprint, shallow_fingerprint
from tuner.core import problem as problems
from tuner.core.code import digest, read_code
from tuner.core.family import Instance
from tuner.core.names import Namer
from tuner.core.operation import Operation
from tuner.core.target import TORCH, Target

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


_fingerprints: weakref.WeakKeyDictionary[Target, set[str]] = weakref.WeakKeyDictionary()


def fingerprints(target: Any) -> set[str]:
    """Return the 0.1 fingerprints of an operation's families or of a kernel. Release 0.1 tuned no functions."""
    if target not in _fingerprints:
        if isinstance(target.definition, Operation):
            _fingerprints[target] = operation_fingerprints(target.definition)
        else:
            _fingerprints[target] = {_kernel_fingerprint(target)} if hasattr(target, "jit") else set()
    return _fingerprints[target]


def kernels_digest(plan: Any) -> str:
    """Return a digest of the kernels that a family's `plan` function refers to."""
    return digest(" ".join(sorted(read_code(plan).kernels)))


def operation_fingerprints(operation: Operation) -> set[str]:
    roots = {family.name: family.plan for family in operation.families}
    roots[TORCH.family] = operation.eager or operation.reference
    is_built_in = operation.problem.__module__.startswith("tuner.instances.")
    if is_built_in and (operation.name, TORCH.family) in _BUILT_IN:
        listed = ((_BUILT_IN.get((operation.name, name)), root) for name, root in roots.items())
        return {alias[0] for alias, root in listed if alias and alias[1] == kernels_digest(root)}
    return {fingerprint(name, root, operation.problem) for name, root in roots.items()}


def _kernel_fingerprint(target: Any) -> str:
    checks = target.checks
    asked = {"reference": checks.reference, "tolerance": checks.tolerance, "verify": checks.verify}
    hooks = [checks.pre_hook, checks.post_hook, checks.reset_to_zero]
    return fingerprint(target.jit, shallow_fingerprint(list(target.heuristics), asked, hooks))


def has_code_in_key(problem: Any) -> bool:
    """Return whether a problem's key has the digest of a function or object, which release 0.1 computed differently."""
    if hasattr(problem, "key_values"):
        return any(callable(value) or " at 0x" in str(value) for value in problem.key_values.values())
    return any(map(callable, problems.key_fields(problem).values()))


def key(target: Target, problem: Any) -> str:
    if not hasattr(problem, "key_values"):
        return problems.key_text(problem, fingerprint)
    namer = Namer(shallow_fingerprint, files=False)
    values = {f"key_{name}": namer.plain(value) for name, value in problem.key_values.items()}
    return problems.key_text(target.key_fields(problem) | values)


def function_key(function: Any) -> str:
    return problems.function_key(function, fingerprint)


def todays_names(instances: Iterable[Instance]) -> dict[str, str]:
    """Map the 0.1 names of listed configs to today's, for configs that name a function, an object or a file."""
    namer = Namer(shallow_fingerprint, files=False)
    return {namer.named(instance.user_config).name: instance.name for instance in instances if "@" in instance.name}
