"""Recognises the launches that other options could break or hang, and that a replay in one process would not show."""

import ast
import functools
import re
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from tuner.core.code import Code
from tuner.core.function_trees import tree_of
from tuner.runtime.triton_api.kernels import is_gluon
from tuner.targets.kernel.other_ranks import talks_to_other_ranks

_LAUNCH_OPTIONS = {
    "launch_cooperative_grid": "it is a cooperative launch, whose programs must all fit the GPU at once",
    "launch_pdl": "it is a dependent launch, which overlaps the kernel before it",
    "extern_libs": "it links a library of its own, which may talk to other ranks",
}
_THREAD_LAYOUT = re.compile(r"%(tid|ntid|laneid|warpid)|\bbra\b|\bbar\.|\bshfl\.")
_FRESH_READ = re.compile(r"atomic_|volatile=True|'\.cv'|inline_asm")


def hazard(kernel: Any, code: Code, options: Mapping[str, Any]) -> str | None:
    """Return why a launch with these keywords must stay as its author wrote it, or None."""
    if is_gluon(kernel):
        return "it is a Gluon kernel, whose layouts are written for its number of warps"
    found = (reason for name, reason in _LAUNCH_OPTIONS.items() if options.get(name))
    return next(found, None) or _source_hazard(frozenset(code.functions))


@functools.lru_cache(maxsize=1024)
def _source_hazard(functions: frozenset[FunctionType]) -> str | None:
    trees = list(map(tree_of, functions))
    if None in trees:
        return "its source cannot be read, or has been edited since it was imported"
    source = "\n".join(map(ast.unparse, trees))
    if talks_to_other_ranks(functions):
        return "it talks to other ranks"
    if "inline_asm" in source and _THREAD_LAYOUT.search(source):
        return "its inline assembly branches, or depends on its threads"
    conditions = [ast.unparse(node.test) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.While)]
    if conditions and (_FRESH_READ.search(source) or any("load(" in condition for condition in conditions)):
        return "it may spin on memory that another program writes"
    return None
