"""The keys of release 0.2 and earlier, which had the alignment of small index tensors too."""

import json
from collections.abc import Mapping

from tuner.core.problem import key_text
from tuner.core.tensors import WIDEST_ACCESS, TensorSpec, is_small_index


def key(todays: str, tensors: Mapping[str, TensorSpec]) -> str:
    """Return the key that a decorated target's call with these tensors had."""
    sliced = {name for name, spec in tensors.items() if spec.alignment < WIDEST_ACCESS and is_small_index(spec)}
    if not sliced:
        return todays
    fields = json.loads(todays)
    kinds = [kind + " unaligned" * (kind.partition(" ")[0] in sliced) for kind in fields["tensors"]]
    return key_text(fields | {"tensors": kinds})
