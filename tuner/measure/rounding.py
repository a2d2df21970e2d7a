"""Measures how far a rounding of a call's inputs moves a result, which tells a rounding error from a fault."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from tuner.measure.compare import DRAWS, largest_moves, norm, perturb, scale_randomly
from tuner.measure.outcomes import Runs

_CONFIGS = 3  # whose median is taken, so that one with a fault cannot excuse itself
_MOST_TRIED = 8
_MOST_NOISE = 0.05  # of the moves: what two runs of a config may differ by, if it is to count as repeating its result
_NUDGE = 2**-6  # of a value: more than bf16's rounding, and little beside one step of an 8-bit integer
_MOST_STEP, _SMALL_STEPS = 2, 0.75  # this share of a rounded integer's moves is at most this large


class Rounding:
    """Measures on the first plans of a sample. `change` is the share by which rounding may change an input."""

    def __init__(self, runs: Runs, sample: Sequence[Any], change: float) -> None:
        self._runs, self._sample, self._change = runs, sample[:_MOST_TRIED], change
        self._moves: dict[tuple[str, int, bool], torch.Tensor] = {}
        self._rounded: dict[tuple[str, int], torch.Tensor] = {}

    def moves(self, name: str, like: torch.Tensor, tolerance: float, *, of_change: bool = False) -> torch.Tensor:
        """Return how far each element moves. With `of_change`, it is the element's change in place that moves."""
        if (key := (name, len(like), of_change)) not in self._moves:
            found = list(islice(self._repeatable_moves(name, len(like), tolerance, of_change), _CONFIGS))
            self._moves[key] = _median(found) if found else like.new_zeros(len(like)).float()
        return self._moves[key]

    def is_rounded_from_float(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """Return a mask of the elements of an integer tensor that a small change of the floating inputs steps.

        An index does not move, or it jumps.
        """
        if (key := (name, len(like))) not in self._rounded:
            steps = [self._steps(name, plan) for plan in self._sample[:_CONFIGS]]
            rounded = [
                step > 0
                for step in steps
                if len(step) == len(like) and (step[step > 0] <= _MOST_STEP).float().mean() >= _SMALL_STEPS
            ]
            self._rounded[key] = torch.stack([torch.zeros_like(like, dtype=torch.bool), *rounded]).any(0)
        return self._rounded[key]

    def _repeatable_moves(self, name: str, length: int, tolerance: float, of_change: bool) -> Iterator[torch.Tensor]:
        """Yield the moves of each config that repeats its own result. A race would pass its noise off as rounding."""

        def result(plan: Any, draw: int | None) -> torch.Tensor:
            change = _keep if draw is None else partial(perturb, change=self._change, seed=draw)
            values = self._runs.values_after(plan, name, change)
            return values[-1] - values[0] if of_change else values[-1]

        for plan in self._sample:
            if len(plain := result(plan, None)) != length:  # this config returns something else
                continue
            moves = largest_moves(lambda draw, plan=plan, plain=plain: result(plan, draw) - plain)  # type: ignore[misc]
            noise = max(norm(result(plan, None) - plain) for _ in range(DRAWS))
            if noise <= max(_MOST_NOISE * norm(moves), tolerance * norm(plain)):
                yield moves

    def _steps(self, name: str, plan: Any) -> torch.Tensor:
        """Return how far each element moves at most when the inputs are nudged, each time both ways."""

        def result(sign: int, draw: int) -> torch.Tensor:
            def factors(noise: torch.Tensor, _: torch.dtype) -> torch.Tensor:
                return 1 + sign * _NUDGE * (noise + noise.sign()) / 2

            return self._runs.values_after(plan, name, partial(scale_randomly, factors=factors, seed=draw))[-1]

        plain = self._runs.values_after(plan, name, _keep)[-1]
        return torch.stack([(result(sign, draw) - plain).abs() for draw in range(DRAWS) for sign in (1, -1)]).amax(0)


def _keep(tensors: Any) -> None:
    """Leave the inputs as they are."""


def _median(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the lower median of up to three tensors. torch's own gives each element a thread block."""
    low, high = tensors[0].minimum(tensors[:2][-1]), tensors[0].maximum(tensors[:2][-1])
    return low.maximum(high.minimum(tensors[2])) if len(tensors) == 3 else low
