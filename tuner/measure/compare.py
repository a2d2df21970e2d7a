"""Compares an output with its expected values, and finds the tolerance that would admit a mismatch."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

# What a long fp32 sum may lose, on top of the rounding of the output.
ACCUMULATION = 1e-4
ELEMENT_FACTOR = 2.0  # one element may be off by this many times the tolerance
# What an exact result may still lose, in a last division or square root: two units in fp32's last place.
_LAST_STEP = 2**-22
# Up to here a sum of small integers is exact in fp32 whatever its order, and a difference of 1 shows.
_EXACT_LIMIT = 2**21
_FLUSHED = 2**-100  # a smaller value may come from intermediates that a GPU flushes to zero
_LEAST_QUICK_NORM = 1e-10

SAMPLED_FROM, _SAMPLE, _MANY = 2**18, 2**13, 8  # elements
_FEW = 1 / 32  # of a sample's elements
_WINDOW = 64  # elements of a row, which share one typical size
_SHORT_ROW = 8
_REPEATED = 1 + 2**-7  # the ratio of two sizes that count as one value
_SCALE_RANGE = 0.75, 4.0  # times the typical size
_SENSITIVITY_FACTOR = 4.0
_MARGIN = 1.25  # multiplies a suggested tolerance, since atomics and other inputs give other errors
_MOST_SUGGESTED = 2**-4  # no rounding makes a larger error, so no tolerance is suggested for one
DRAWS = 3  # perturbations from which a sensitivity is taken
_MOST_CHANGE = 0.25  # the largest share by which a perturbation changes a value

Sensitivity = Callable[[], torch.Tensor]
_Known = tuple[torch.Tensor, float, float]


@dataclass(frozen=True)
class Difference:
    text: str
    tolerance: float = math.inf  # the least tolerance that admits this difference

    def of(self, name: str) -> Self:
        return replace(self, text=f"{name} {self.text}")

    @property
    def suggests_tolerance(self) -> bool:
        return 0 < self.tolerance <= _MOST_SUGGESTED

    def __str__(self) -> str:
        if not self.suggests_tolerance:
            return self.text
        return f"{self.text}; tolerance={_MARGIN * self.tolerance:.2g} would admit it"


def largest(differences: Iterable[Difference | None]) -> Difference | None:
    """Return the difference that needs the largest tolerance, or None if there is none."""
    return max(filter(None, differences), key=lambda difference: difference.tolerance, default=None)


def row_length(shape: Sequence[int]) -> int:
    """Return the length of the last dim, merged with earlier dims while it is as short as a filter's width."""
    lengths = [n for n in shape if n > 1] or [1]
    while len(lengths) > 2 and lengths[-1] < _SHORT_ROW:
        lengths[-2:] = [lengths[-2] * lengths[-1]]
    return lengths[-1]


def mismatch(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    exact: bool = False,
    whole_numbers: bool = False,
    tolerance: float | None = None,
    element_factor: float = ELEMENT_FACTOR,
    among: torch.Tensor | None = None,
    sensitivity: Sensitivity | None = None,
) -> Difference | None:
    """Return how `actual` differs from `expected`, or None if they agree.

    An element's error counts relative to its own size, or to the output's RMS if that is larger, since a sum may
    cancel. The RMS is held near the typical size in the element's part of its row, so that neither a mask's value
    nor a larger row hides an error. Where a whole row has cancelled, `sensitivity` admits it: it gives how far each
    element moves when the inputs are rounded otherwise.

    `whole_numbers` repeat too often to have a typical size, so the RMS stays as it is. With `exact`, each value that
    the output's dtype can hold must be met exactly. `among` masks the elements that sizes are taken from, where the
    others may hold anything.
    """
    if actual.shape != expected.shape:
        return Difference(f"has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    row, actual, expected = row_length(actual.shape), actual.reshape(-1), expected.reshape(-1)
    differs = actual != expected.to(actual.dtype)
    if not actual.is_floating_point():
        return Difference(_describe(at, actual, expected, "differ")) if len(at := differs.nonzero()[:, 0]) else None

    limits = torch.finfo(actual.dtype)
    tolerance = limits.eps + ACCUMULATION if tolerance is None else tolerance
    least, bound = max(limits.smallest_normal, _FLUSHED), element_factor * tolerance
    among = None if among is None else among.reshape(-1)
    known_values = functools.cache(functools.partial(_known_values, expected, among, least))
    plain = _plain_errors(actual, expected, differs, known_values, bound) if len(actual) >= SAMPLED_FROM else None
    if plain is not None and len(plain) >= _MANY:
        return Difference(f"has many elements that are far outside the error bound{_example(plain, actual, expected)}")
    # Most elements agree, so all else looks only at those that do not.
    if not len(at := differs.nonzero()[:, 0]):
        return None
    if not exact and _are_close(actual, expected, at, tolerance, among):
        return None
    if not len(at := at[~(actual[at].isnan() & expected[at].isnan())]):
        return None
    wanted, (known, root, rms) = expected[at].double(), known_values()
    size, error = _sizes(wanted), (actual[at].double() - wanted).abs().nan_to_num(math.inf, math.inf)
    rms_error = float(torch.linalg.vector_norm(error)) / root / rms
    needed = max(rms_error, bound / ELEMENT_FACTOR)
    if len(over := (error > bound * size).nonzero()[:, 0]):
        windows, off = _Windows(at[over], row), error[over]
        scale = torch.full_like(off, rms) if whole_numbers else windows.scale(known, rms).clamp(min=least)
        relative = off / torch.maximum(size[over], scale)
        needed, far = max(needed, float(relative.max()) / ELEMENT_FACTOR), relative > bound
        is_small, is_cancelled = off <= bound * (scale * _SCALE_RANGE[1]).clamp(min=rms), size[over] <= off
        if sensitivity and far.any() and (is_small | is_cancelled | ~far).all():
            moves = sensitivity().reshape(-1)
            admitted = far & (off <= _SENSITIVITY_FACTOR * windows.typical(moves).maximum(moves[at[over]]))
            far, error[over[admitted & ~is_small]] = far & ~admitted, 0
            rms_error = float(torch.linalg.vector_norm(error)) / root / rms
        if far.any():
            return Difference(_describe(at[over[far]], actual, expected, "are outside the error bound"), needed)
    if rms_error > tolerance:
        return Difference(f"has a relative RMS error of {rms_error:.2g}, over the bound of {tolerance:.2g}", needed)
    if (
        exact
        and (inexact := (error > _LAST_STEP * size) & (wanted.to(actual.dtype) == wanted) & (size < _EXACT_LIMIT)).any()
    ):
        return Difference(_describe(at[inexact], actual, expected, "differ on inputs whose result is exact"))
    return None


def differs_by_few_roundings(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float, among: torch.Tensor
) -> bool:
    """Return whether few elements of two flat tensors differ, and so little that `mismatch` accepts any part of them.

    That is the usual case between two right configs, and it takes one pass and little memory.
    """
    differs = actual != expected.to(actual.dtype)
    if int(differs[:: _sample_step(differs)].count_nonzero()) > _FEW * _SAMPLE:
        return False
    return _are_close(actual, expected, differs.nonzero()[:, 0], tolerance, among)


def _sample_step(values: torch.Tensor) -> int:
    """Return the distance between sampled elements. It is odd, so that they do not all fall into one column."""
    return len(values) // _SAMPLE | 1


def _are_close(
    actual: torch.Tensor, expected: torch.Tensor, at: torch.Tensor, tolerance: float, among: torch.Tensor | None
) -> bool:
    """Return whether each of these elements is within the tolerance of its own size. Then so is their RMS."""
    wanted = expected[at].double()
    is_close = (actual[at].double() - wanted).abs() <= tolerance * _sizes(wanted)
    return bool((is_close if among is None else is_close & among[at]).all())


def _known_values(expected: torch.Tensor, among: torch.Tensor | None, least: float) -> _Known:
    """Return the values that sizes are taken from, with 0 for the others, the root of their number, and their RMS."""
    count = len(expected) if among is None else true_count(among)
    known = expected if among is None or count == len(expected) else torch.where(among, expected, 0)
    root = math.sqrt(max(count, 1))
    return known, root, max(norm(known) / root, least)


def _plain_errors(
    actual: torch.Tensor,
    expected: torch.Tensor,
    differs: torch.Tensor,
    known_values: Callable[[], _Known],
    bound: float,
) -> torch.Tensor:
    """Return the positions, among a sample, of errors that no window's scale and no cancelled sum could admit.

    That tells a result which is plainly another one at a small part of the cost of comparing it all.
    """
    step = _sample_step(differs)
    if len(at := differs[::step].nonzero()[:, 0]) < _MANY:
        return at[:0]
    at, (known, _, rms) = at * step, known_values()
    around = (at[:, None] + torch.arange(-_WINDOW, _WINDOW, device=at.device)).clamp(0, len(actual) - 1)
    size, error = _sizes(expected[at]), (actual[at].double() - expected[at].double()).abs()
    most = _sizes(known[around]).amax(1).maximum(size).clamp(min=rms)
    return at[(error > max(_SCALE_RANGE[1] * bound, ELEMENT_FACTOR * _MOST_SUGGESTED) * most) & (size > error)]


def true_count(mask: torch.Tensor) -> int:
    """Count a mask's elements. torch first widens it to 64 bits, so the usual two answers are tried before that."""
    return mask.numel() if mask.all() else int(mask.count_nonzero()) if mask.any() else 0


def _sizes(values: torch.Tensor) -> torch.Tensor:
    return values.double().abs().nan_to_num(0, 0)


class _Windows:
    """The windows of their rows in which some elements lie. `at` has those elements' flat positions, in order."""

    def __init__(self, at: torch.Tensor, row: int) -> None:
        width, column = min(row, _WINDOW), at % row
        starts = at - column + (column // width * width).clamp(max=row - width)
        starts, self._of_element = starts.unique_consecutive(return_inverse=True)
        self._members = starts[:, None] + torch.arange(width, device=at.device)

    def typical(self, values: torch.Tensor) -> torch.Tensor:
        """Return for each element the upper quartile of the sizes in its window, ignoring zeros and repeated sizes."""
        ordered = _sizes(values[self._members]).sort(1).values
        alike = ordered[:, 1:] <= _REPEATED * ordered[:, :-1]
        counted = ordered > 0
        counted[:, 1:] &= ~alike
        counted[:, :-1] &= ~alike
        rank = counted.cumsum(1)
        quartile = counted & (rank - 1 == (rank[:, -1:] - 1) * 3 // 4)
        return torch.where(quartile, ordered, 0).sum(1)[self._of_element]

    def scale(self, values: torch.Tensor, rms: float) -> torch.Tensor:
        """Return the RMS, clamped near each element's typical size. In a window of zeros it is not clamped."""
        typical, (low, high) = self.typical(values), _SCALE_RANGE
        has_values = _sizes(values[self._members]).any(1)[self._of_element]
        return torch.where(has_values, (low * typical).clamp(min=rms).minimum(high * typical), rms)


def _describe(wrong: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor, how: str) -> str:
    """Say how many elements are wrong, and show the first. `wrong` has their flat positions."""
    return f"has {len(wrong)} of {len(actual)} elements that {how}{_example(wrong, actual, expected)}"


def _example(wrong: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> str:
    first = int(wrong[0])
    return f": [{first}] is {actual[first].item():.7g}, expected {expected[first].item():.7g}"


def without_values(text: str) -> str:
    """Remove the values that the description of a difference gives as an example."""
    return re.sub(r": \[\d+\] is \S+, expected [^\s;,]+", "", text)


def norm(values: torch.Tensor) -> float:
    """Return the Euclidean norm of the finite values."""
    if values.is_cuda and values.itemsize in (2, 4):  # one pass with no copy, unless the squares leave fp32's range
        quick = float(torch.linalg.vector_norm(values, dtype=torch.float32))
        if _LEAST_QUICK_NORM < quick < math.inf:
            return quick
    return float(torch.linalg.vector_norm(values.nan_to_num(0, 0, 0), dtype=torch.float64))


def largest_moves(move: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Measure how far a rounding of the inputs moves each element. `move` gives the differences for one draw."""
    return functools.reduce(torch.maximum, (move(draw).abs().nan_to_num(0, 0) for draw in range(DRAWS)))


def perturb(tensors: Iterable[torch.Tensor], change: float, seed: int) -> None:
    """Change each floating-point value by up to this share of it, or by up to its dtype's epsilon if that is more."""

    def factors(noise: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return 1 + noise * min(max(change, torch.finfo(dtype).eps), _MOST_CHANGE)

    scale_randomly(tensors, factors, seed)


def scale_randomly(
    tensors: Iterable[torch.Tensor], factors: Callable[[torch.Tensor, torch.dtype], torch.Tensor], seed: int
) -> None:
    """Multiply each floating-point tensor by `factors` of a noise between -1 and 1. fp8 is too coarse, and stays."""
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.itemsize > 1:
            random = torch.Generator(tensor.device).manual_seed(seed := seed * 31 + 1 & 2**31 - 1)
            noise = torch.empty(tensor.shape, device=tensor.device).uniform_(-1, 1, generator=random)
            tensor.mul_(factors(noise, tensor.dtype))
