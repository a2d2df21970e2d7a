"""Recognises a kernel that may wait for other ranks, and so cannot run alone in a worker."""

import ast
import re
from collections.abc import Iterable
from types import FunctionType

from tuner.core.function_trees import tree_of

_OTHER_RANKS = re.compile(r"multimem|nvshmem|\.sys\b|scope='sys'")


def talks_to_other_ranks(functions: Iterable[FunctionType]) -> bool:
    return any(_OTHER_RANKS.search(ast.unparse(tree)) for tree in filter(None, map(tree_of, functions)))
