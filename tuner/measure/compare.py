"""Whether an output agrees with its float64 reference."""

import torch

# What a long fp32 sum may lose, on top of the rounding of the output.
ACCUMULATION = 1e-4
# What an exact result may still lose, in a last division or square root: two units in fp32's last place.
_LAST_STEP = 2**-22
# Up to here a sum of small integers is exact in fp32 whatever its order, and a difference of 1 shows.
_EXACT_LIMIT = 2**21


def mismatch(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    exact: bool,
    tolerance: float | None = None,
    among: torch.Tensor | None = None,
) -> str | None:
    """What is wrong with `actual`, or None.

    Errors count relative to the reference's RMS: a fixed bound would pass zeros in place of small
    values. With `exact`, each value that the output's dtype can hold must also be met exactly.
    `among` masks the elements that the RMS is taken over, where the others may hold anything.
    """
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    rounded = expected.to(actual.dtype)
    differs = (actual != rounded) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return None
    if not actual.is_floating_point():
        return _describe(differs, actual, expected, "differ")

    limits = torch.finfo(actual.dtype)
    tolerance = limits.eps + ACCUMULATION if tolerance is None else tolerance
    size = expected.abs().nan_to_num(0, 0)
    count = size.numel() if among is None else among.sum()
    squares = size.square() if among is None else torch.where(among, size, 0).square()
    scale = (squares.sum() / count).sqrt().clamp(min=limits.smallest_normal)
    error = torch.where(differs, actual.double() - expected, 0).abs()
    if (far := ~(error <= 2 * tolerance * torch.maximum(size, scale))).any():
        return _describe(far, actual, expected, "are outside the error bound")
    if (rms := float((error.square().sum() / count).sqrt() / scale)) > tolerance:
        return f"has a relative RMS error of {rms:.2g}, over the bound of {tolerance:.2g}"
    if exact and (inexact := (error > _LAST_STEP * size) & (rounded == expected) & (size < _EXACT_LIMIT)).any():
        return _describe(inexact, actual, expected, "differ on inputs whose result is exact")
    return None


def _describe(wrong: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor, how: str) -> str:
    first = int(wrong.flatten().byte().argmax())
    got, wanted = actual.flatten()[first].item(), expected.flatten()[first].item()
    return (
        f"has {int(wrong.sum())} of {wrong.numel()} elements that {how}: [{first}] is {got:.7g}, expected {wanted:.7g}"
    )
