"""A normalisation's tensors as (M, K) matrices, and the tile and the vectors with which a kernel reads them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tuner import Buffer, Config, Device, Launch, TensorSpec
from tuner.instances import common
from tuner.instances.common import cdiv, powers_of_two
from tuner.instances.normalization.problem import Normalization
from tuner.instances.split_k import SplitProblem
from tuner.kernels.normalization.forward import normalize_rows
from tuner.kernels.tiles import Access, Tile

WIDTHS = powers_of_two(8)
_FULL = ("x", "y", "dy", "dx")  # the tensors of x's shape, in the order of the kernels' `strides`
_AFFINE = ("weight", "bias")


@dataclass(frozen=True, kw_only=True)
class View(SplitProblem):
    """A normalisation's tensors, broadcast to one shape. Each run of `group` indices of M shares its statistics."""

    tensors: tuple[tuple[str, TensorSpec], ...]
    group: int

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return dict(self.tensors)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {}

    @property
    def flops(self) -> int:
        return 0

    def vector_refusal(self, name: str, axis: str, width: int) -> str | None:
        along, across = (self.m, self.k) if axis == "m" else (self.k, self.m)
        strides, where = (*across.strides[name], *along.strides[name]), axis.upper()
        return common.vector_refusal(
            name, self.inputs[name], width, length=along.lengths[-1], strides=strides, where=where
        )

    def widest(self, axis: str, most: int = WIDTHS[-1], names: Sequence[str] = ("x",)) -> int:
        valid = (width for width in WIDTHS if not any(self.vector_refusal(name, axis, width) for name in names))
        return min(max(valid), most)

    @property
    def row(self) -> int:
        """The length of a row of partial results, one for each index of M."""
        return cdiv(self.m.length, WIDTHS[-1]) * WIDTHS[-1]


@lru_cache(maxsize=256)
def view_of(problem: Normalization, by_channel: bool = False) -> View:
    """Return the problem as (M, K) matrices, where K is all the elements that one mean covers.

    For a group norm with `by_channel`, K is one channel, and M is the batch and the channels.
    """
    specs, shape = problem.inputs | problem.outputs, problem.x.shape
    # The first dim of x that the weight and bias run along.
    weight_dim = 1 if problem.num_groups else len(shape) - len(problem.normalized_shape)
    tensors = {name: specs[name] for name in _FULL if name in specs}
    for name, spec in problem.affine.items():
        tensors[name] = replace(
            spec, shape=shape, strides=(*[0] * weight_dim, *spec.strides, *[0] * len(shape))[: len(shape)]
        )
    if not problem.num_groups:
        return _view(tensors, range(weight_dim, len(shape)), 1)
    channels = shape[1] // problem.num_groups
    if by_channel:
        return _view(tensors, range(2, len(shape)), channels)
    for name, spec in tensors.items():
        strides = (spec.strides[0], channels * spec.strides[1], *spec.strides[1:])
        tensors[name] = replace(spec, shape=(shape[0], problem.num_groups, channels, *shape[2:]), strides=strides)
    return _view(tensors, [*range(3, len(shape) + 1), 2] if problem.channels_last else range(2, len(shape) + 1), 1)


def _view(tensors: dict[str, TensorSpec], dims: Sequence[int], group: int) -> View:
    return View(x=tensors["x"], dims=tuple(dims), tensors=tuple(tensors.items()), group=group)


def tile_length(config: Config, axis: str) -> int:
    return int(config[f"{axis}_cluster"] * config[f"{axis}_slice"])


def block_of(config: Config) -> int:
    return int(config["m_cluster"] * config["k_cluster"])


class Tiling:
    """The builder of a config's kernel launches, which holds the arguments that they share.

    x is read as the config says. Each other tensor gets its widest valid vectors, but none wider than x's.
    """

    def __init__(self, problem: Normalization, view: View, config: Config, device: Device) -> None:
        self.view, self._device, self._config = view, device, config
        axis, width, affine = config.get("axis", "k"), config["width"], list(problem.affine)

        def vectors(names: Sequence[str]) -> tuple[int, str]:
            axes = sorted("mk", key=lambda each: each != axis)
            widths = {along: view.widest(along, min(width, config[f"{along}_slice"]), names) for along in axes}
            return max(widths.values()), max(widths, key=widths.__getitem__)

        full = [name for name in _FULL if name in view.inputs]
        chosen = {name.upper(): vectors([name]) for name in full} | {"X": (width, axis)}
        chosen["AFFINE"] = vectors(affine) if affine else (1, axis)
        runs = {run_axis: max((n for n, along in chosen.values() if along == run_axis), default=1) for run_axis in "mk"}

        def share(each: str) -> int:
            strides = [getattr(view, each).strides[name] for name in affine]
            if not any(map(any, strides)):
                return int(config[f"{each}_slice"])
            return 1 if any(affine_strides[-1] for affine_strides in strides) else runs[each]

        accesses = {name: Access(n, along == "k") for name, (n, along) in chosen.items()}
        accesses["AFFINE"] = Access(chosen["AFFINE"][0], chosen["AFFINE"][1] == "k", share("m"), share("k"))
        sizes = {name: config[name] for name in ("m_cluster", "k_cluster", "m_slice", "k_slice")}
        strategy, spans = common.default_strategy(view.k), (spec.span for spec in view.inputs.values())
        self._arguments: dict[str, Any] = {
            **dict.fromkeys((*_AFFINE, "dgamma", "dbeta")),
            **{name: Buffer(name=name) for name in problem.inputs | problem.outputs},
            **accesses,
            "m_length": view.m.length,
            "k_length": view.k.length,
            "walk": view.walk(config.get("split", 1)),
            "row": view.row,
            "group": view.group,
            "divisors": (view.m.divisors("divmod"), view.k.divisors(strategy)),
            "strides": tuple(
                (view.m.strides.get(name, ()), view.k.strides.get(name, ())) for name in (*_AFFINE, *full)
            ),
            "TILE": Tile(**sizes, m_run=runs["m"], k_run=runs["k"], k_fastest=axis == "k"),
            "CENTERED": problem.centered,
            "SILU": problem.activation == "silu",
            "PER_CHANNEL": bool(problem.num_groups),
            "EVICT": bool(config.get("evict")),
            "STRATEGY": strategy,
            "WIDE": common.needs_wide_indices(view.m.length, view.k.length, *spans),
            "OVERLAP": common.can_overlap(device),
        }

    def launch(self, kernel: Any, **more: Any) -> Launch:
        """Return a launch with one program for each M tile and each split."""
        grid = cdiv(self.view.m.length, tile_length(self._config, "m")), self._config.get("split", 1)
        return self.launch_on(grid, block_of(self._config), kernel, more)

    def merging(self, kernel: Any, groups: int, further_programs: int, /, **more: Any) -> Launch:
        """Return the launch that merges each group's partial results. Five binaries cover all splits."""
        splits = self._config["split"]
        tile = {"SPLITS": next((size for size in (1, 4, 16, 64) if splits <= size), 256)}
        tile["CHANNELS"] = min(common.power_of_two(self.view.group), 32, 4096 // tile["SPLITS"])
        tile["GROUPS"] = max(256 // math.prod(tile.values()), 1)
        grid, threads = (
            (cdiv(groups, tile["GROUPS"]) + further_programs,),
            512 if math.prod(tile.values()) > 1024 else 256,
        )
        return self.launch_on(grid, threads, kernel, more | tile | {"groups": groups, "splits": splits})

    def launch_on(
        self, grid: tuple[int, ...], threads: int, kernel: Any, more: Mapping[str, Any], registers: int = 128
    ) -> Launch:
        """Return a launch on this grid, passing the kernel only the arguments that it has parameters for."""
        known = {**self._arguments, **more}
        args = {name: known[name] for name in kernel.arg_names}
        options = common.launch_options(threads, self._device)
        # `normalize_rows` has no loop, and gains more from occupancy.
        if threads <= 512 and kernel is not normalize_rows:
            options |= common.loads_first(self._device, registers)
        return Launch(kernel=kernel, grid=grid, args=args, options=options)
