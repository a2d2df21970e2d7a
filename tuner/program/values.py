"""Reads the tensors of a sampled call before and after its launch, and recognises those of a warm-up."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

import torch

from tuner.measure.dummy_values import dummy_level, is_uniform
from tuner.measure.guarded import bits
from tuner.measure.outcomes import is_constant
from tuner.targets.decorated.argument_json import CannotSave
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.saved_values import (
    add_ranges,
    float_samples,
    host_copies,
    integer_tensors,
    small_floats,
    values_data,
)
from tuner.targets.kernel.target import KernelTarget


class SeenValues:
    """A call's integer tensors, its small floating ones, and a few elements of the rest, as the call found them.

    `digest` is equal for calls with the same integers and the same dummy floats.
    """

    def __init__(self, target: KernelTarget, arguments: Arguments) -> None:
        self._target, self._arguments, tensors = target, arguments, arguments.tensors
        try:
            self._integers = host_copies(integer_tensors(tensors))
        except CannotSave as error:
            raise CannotSave(f"its integer tensors are not recorded, since {error}") from None
        self._floats, self.has_integers = float_samples(tensors), bool(self._integers)
        self._uniform = [name for name, sample in self._floats.items() if sample.numel() > 1 and is_uniform(sample)]
        hashed = hashlib.sha256(repr(self._uniform).encode())
        for values in self._integers.values():
            hashed.update(values.numpy().tobytes())
        self.digest = hashed.hexdigest()

    @property
    def integer_means(self) -> float:
        """The sum of the means of the integer tensors with one dim, among which are a call's lengths."""
        return sum(float(values.double().mean()) for values in self._integers.values() if values.dim() < 2)

    def add_ranges(self, call: dict[str, Any]) -> None:
        add_ranges(call, self._floats)

    def data(self) -> bytes | None:
        """Return the contents of the call's file of values. It must be called before the launch."""
        copies = self._integers | host_copies(small_floats(self._arguments.tensors))
        return values_data(copies) if copies else None

    def dummy_inputs(self) -> tuple[Sequence[str], Sequence[str]]:
        """Return the integer inputs and the floating ones that look like a warm-up's. The launch must have run."""
        tensors = self._arguments.tensors
        levels = {name: dummy_level(values) for name, values in self._integers.items()}
        constant = [name for name, level in levels.items() if level in (0, 1) and tensors[name].dtype != torch.bool]
        if len(constant) < len(levels):  # beside real integers, a single 0 or 1 is a flag or an offset
            constant = [name for name in constant if tensors[name].numel() > 1]
        if not constant and not self._uniform:
            return (), ()
        after = float_samples(tensors) | host_copies(integer_tensors(tensors))
        before = self._floats | self._integers
        changed = {name for name in before if not torch.equal(bits(before[name]), bits(after[name]))}
        written = changed | set(self._may_be_written())
        return [name for name in constant if name not in written], self._dummy_floats(after, written)

    def _may_be_written(self) -> Collection[str]:
        """Return the tensors that the kernel's code stores to, if that is known. A sample can miss a sparse write."""
        target, arguments = self._target, self._arguments
        problem = target.problem(arguments, target.candidates(target.pruned(arguments)[:1]))
        names = target.written_tensors(problem, target.place()[0])
        return names if len(names) < len(arguments.tensors) else ()

    def _dummy_floats(self, after: dict[str, torch.Tensor], written: set[str]) -> list[str]:
        """Return the uniform inputs, if the outputs are uniform too. A real call may have a weight of ones."""
        for name in written & after.keys():
            new = after[name][bits(after[name]) != bits((self._floats | self._integers)[name])]
            if dummy_level(after[name]) is None and not (new.numel() > 1 and is_constant(new)):
                return []
        inputs = [name for name, sample in self._floats.items() if name not in written and sample.numel() > 1]
        return [name for name in self._uniform if name in inputs or not inputs]
