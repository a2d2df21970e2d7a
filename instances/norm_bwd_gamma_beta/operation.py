"""The gradients of a layer or group norm's scale and shift, after CK's `DeviceNormalizationBwdGammaBetaImpl`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, Self

import torch

from tuner import ArgumentError, Buffer, Config, Device, Family, IndexMap, Launch, Operation, Plan, Rule, TensorSpec
from tuner.instances import common, split_k
from tuner.instances.common import FLOATS, cdiv, power_of_two, powers_of_two
from tuner.instances.split_k import SplitProblem
from tuner.kernels.norm_bwd_gamma_beta import add_splits, sum_tiles
from tuner.kernels.tiles import Access, Tile

WIDTHS = powers_of_two(8)
CLUSTERS = powers_of_two(256)
# The tensors that each pair of `_axis` and `_width` parameters applies to. Outputs always run along M.
READS = {"dy": ("dy",), "x": ("x",), "stats": ("mean", "inv_std")}
WRITES = ("dgamma", "dbeta")


@dataclass(frozen=True, kw_only=True)
class NormProblem(SplitProblem):
    """A call of `norm_bwd_gamma_beta`. `mean` and `inv_std` are described as broadcast to x's shape."""

    dy: TensorSpec
    mean: TensorSpec
    inv_std: TensorSpec
    out_dtype: torch.dtype

    @classmethod
    def from_call(
        cls,
        dy: torch.Tensor,
        x: torch.Tensor,
        mean: torch.Tensor,
        inv_std: torch.Tensor,
        dims: int | Sequence[int],
        *,
        out_dtype: torch.dtype | None = None,
    ) -> Self:
        """Return dgamma = sum(dy * (x - mean) * inv_std) and dbeta = sum(dy), both over `dims`.

        `mean` and `inv_std` broadcast to x. The outputs have the other dims' shape, and x's dtype
        unless `out_dtype` is given.
        """
        tensors = {"dy": dy, "x": x, "mean": mean, "inv_std": inv_std}
        return cls._checked({name: common.spec_of(name, tensor) for name, tensor in tensors.items()}, dims, out_dtype)

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Annotated[tuple[int, ...], "the shape of dy and x, such as 8192x4096"],
        dims: Annotated[tuple[int, ...] | None, "the reduced dims, such as 0,1,2 (default: all but the last)"] = None,
        stats_shape: Annotated[
            tuple[int, ...] | None, "the shape of mean and inv_std (default: a layer norm's)"
        ] = None,
        dtype: Annotated[torch.dtype, "the dtype of dy and x"] = torch.float32,
        stats_dtype: Annotated[torch.dtype, "the dtype of mean and inv_std"] = torch.float32,
        out_dtype: Annotated[torch.dtype | None, "the dtype of the outputs (default: x's)"] = None,
    ) -> Self:
        common.check_shape(shape, 2, 6)
        dims = split_k.sorted_dims(range(len(shape) - 1) if dims is None else dims, len(shape))
        if stats_shape is None:
            stats_shape = tuple(n if dim in dims else 1 for dim, n in enumerate(shape))
        x = TensorSpec.dense(shape, dtype)
        stats = TensorSpec.dense(stats_shape, stats_dtype).broadcast_to(shape, name="stats_shape")
        common.check_dtypes({"dtype": dtype, "stats_dtype": stats_dtype}, FLOATS)
        return cls._checked({"dy": x, "x": x, "mean": stats, "inv_std": stats}, dims, out_dtype)

    @classmethod
    def _checked(cls, specs: Mapping[str, TensorSpec], dims: Any, out_dtype: torch.dtype | None) -> Self:
        x = specs["x"]
        out_dtype = x.dtype if out_dtype is None else out_dtype
        common.check_dtypes({name: spec.dtype for name, spec in specs.items()} | {"out_dtype": out_dtype}, FLOATS)
        if not 2 <= len(x.shape) <= 6:
            raise ArgumentError(f"x: expected rank 2 to 6, got shape {x.shape}")
        if specs["dy"].shape != x.shape:
            raise ArgumentError(f"dy: expected the shape of x, {x.shape}, got {specs['dy'].shape}")
        broadcast = {name: spec.broadcast_to(x.shape, name=name) for name, spec in specs.items()}
        return cls(**broadcast, dims=split_k.sorted_dims(dims, len(x.shape)), out_dtype=out_dtype)

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {"dy": self.dy, "x": self.x, "mean": self.mean, "inv_std": self.inv_std}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return dict.fromkeys(WRITES, TensorSpec.dense([self.x.shape[dim] for dim in self.kept_dims], self.out_dtype))

    @property
    def flops(self) -> int:
        return 5 * math.prod(self.x.shape)

    @property
    def label(self) -> str:
        layer_norm = self.kept_dims == (len(self.x.shape) - 1,)
        return super().label + ("" if layer_norm else f" dims {','.join(map(str, self.dims))}")

    def fill_random(self, inputs: Mapping[str, torch.Tensor]) -> None:
        # The small bias keeps a single sum away from 0, where any rounding error would look large.
        inputs["dy"].normal_(4 / math.sqrt(max(self.k.length, 1)))
        inputs["x"].normal_(2)
        inputs["mean"].uniform_(-0.5, 0.5)
        inputs["inv_std"].uniform_(0.5, 1.5)

    def exact_fills(self) -> Sequence[Any]:
        return self._fill_signs, self._fill_edges

    def _fill_signs(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Fill the inputs with small integers for which no term is 0, so that every element affects the result."""
        for name in ("dy", "x"):
            split_k.fill_signs(inputs[name])
        inputs["mean"].copy_(torch.randint_like(inputs["mean"], -1, 2).mul_(2))
        inputs["inv_std"].random_(1, 3)

    def _fill_edges(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Zero all terms but the first and last of each split, so that each shows even in a bf16 total."""
        self._fill_signs(inputs)
        inputs["dy"].masked_fill_(~self.at_positions(self.edges(), inputs["dy"]), 0)


# What is computed


def _sums(problem: NormProblem, dtype: torch.dtype, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dy, x, mean, inv_std = (tensor.to(dtype) for tensor in inputs)
    return (dy * (x - mean) * inv_std).sum(problem.dims), dy.sum(problem.dims)


def reference(problem: NormProblem, **inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # Work in chunks, since float64 temporaries of a whole input may not fit in memory beside it.
    shape = problem.x.shape
    dim = shape.index(max(shape))
    chunks = [inputs[name].expand(shape).chunk(math.prod(shape) // 2**26 + 1, dim) for name in problem.inputs]
    gammas, betas = zip(*(_sums(problem, torch.float64, *piece) for piece in zip(*chunks, strict=True)), strict=True)
    if dim in problem.dims:
        return torch.stack(gammas).sum(0), torch.stack(betas).sum(0)
    return torch.cat(gammas, problem.kept_dims.index(dim)), torch.cat(betas, problem.kept_dims.index(dim))


def eager(
    problem: NormProblem, dy: torch.Tensor, x: torch.Tensor, mean: torch.Tensor, inv_std: torch.Tensor
) -> Sequence[torch.Tensor]:
    """Compute the gradients with torch's fused kernels where they support the call, or else the plain expression."""
    shape, rank, columns = problem.x.shape, x.dim(), problem.m.length
    fused = x.is_cuda and x.numel() and x.is_contiguous() and dy.is_contiguous()
    fused = fused and dy.dtype == x.dtype == problem.out_dtype and type(x) is type(dy) is torch.Tensor

    def stats_span(leading: int, dtype: torch.dtype) -> bool:
        dense = TensorSpec.dense(shape[:leading] + (1,) * (rank - leading), dtype).broadcast_to(shape, name="mean")
        return problem.mean == problem.inv_std == dense

    wanted = [False, True, True]
    if fused and problem.dims == tuple(range(len(problem.dims))) and stats_span(len(problem.dims), torch.float32):
        rows, weight = problem.k.length, x.new_empty(columns)
        stats = (tensor.as_strided((rows, 1), (1, 1)) for tensor in (mean, inv_std))
        _, *sums = torch.ops.aten.native_layer_norm_backward(
            dy.view(rows, columns), x.view(rows, columns), [columns], *stats, weight, weight, wanted
        )
    elif fused and problem.kept_dims == (1, 2) and stats_span(2, x.dtype):
        batch, groups, area = shape[0], shape[1], math.prod(shape[3:])
        stats = (tensor.as_strided((batch, groups), (groups, 1)) for tensor in (mean, inv_std))
        planes = (tensor.view(batch, columns, area) for tensor in (dy, x))
        _, *sums = torch.ops.aten.native_group_norm_backward(
            *planes, *stats, x.new_empty(columns), batch, columns, area, groups, wanted
        )
    else:
        sums = list(_sums(problem, torch.float32, dy, x, mean, inv_std))
    return [total.to(problem.out_dtype).reshape(problem.outputs["dbeta"].shape).contiguous() for total in sums]


# Rules


def _axis(config: Config, group: str) -> str:
    return "m" if group in WRITES else config[f"{group}_axis"]


def _block_is_the_clusters(problem: NormProblem, config: Config, device: Device) -> str | None:
    block, m, k = config["block"], config["m_cluster"], config["k_cluster"]
    return None if block == m * k else f"block: {block} threads are not m_cluster x k_cluster = {m} x {k}"


def _slice_holds_vectors(group: str, problem: NormProblem, config: Config, device: Device) -> str | None:
    width, name = config[f"{group}_width"], f"{_axis(config, group)}_slice"
    if config[name] % width:
        return f"{group}: vector width {width} needs {name} to be a multiple of {width}, got {config[name]}"
    return None


def _layout_holds_vectors(group: str, problem: NormProblem, config: Config, device: Device) -> str | None:
    axis, width = _axis(config, group), config[f"{group}_width"]
    return None if width <= _widest_in_layout(problem)[group, axis] else _vector_refusal(problem, group, axis, width)


def _vector_refusal(problem: NormProblem, group: str, axis: str, width: int) -> str | None:
    refusals = (problem.vector_refusal(name, axis, width) for name in READS.get(group, (group,)))
    return next(filter(None, refusals), None)


@lru_cache(maxsize=64)
def _widest_in_layout(problem: NormProblem) -> dict[tuple[str, str], int]:
    """Return the widest valid vector for each group of tensors and each axis. Every narrower one is valid too."""
    widest = {}
    for group, axis in (*itertools.product(READS, "mk"), *itertools.product(WRITES, "m")):
        adjacent = group in WRITES or all(getattr(problem, axis).strides[name][-1] == 1 for name in READS[group])
        valid = (width for width in WIDTHS[:0:-1] if adjacent and not _vector_refusal(problem, group, axis, width))
        widest[group, axis] = next(valid, 1)
    return widest


def _axis_matters(group: str, problem: NormProblem, config: Config, device: Device) -> str | None:
    if config[f"{group}_width"] == 1 and config[f"{group}_axis"] != config["dy_axis"]:
        return f"{group}: at vector width 1 it is read in the order of dy, so {group}_axis must be {config['dy_axis']}"
    return None


def _grid_fits(problem: NormProblem, config: Config, device: Device) -> str | None:
    # Read the tile's parameters only for a huge M, so that otherwise the search space can enumerate clusters and slices
    # separately.
    return common.grid_refusal("m_cluster", _m_tiles(problem, config)) if problem.m.length >= 2**31 else None


RULES = (
    Rule(name="block", check=_block_is_the_clusters),
    *(
        Rule(name=f"{group}_{kind}", check=partial(check, group))
        for group in (*READS, *WRITES)
        for kind, check in (("vector", _layout_holds_vectors), ("slice", _slice_holds_vectors))
    ),
    *(Rule(name=f"{group}_axis", check=partial(_axis_matters, group)) for group in ("x", "stats")),
    *split_k.SPLIT_RULES,
    Rule(name="grid", check=_grid_fits),
)


# Where to search, and what to run without searching


def _m_tiles(problem: NormProblem, config: Config) -> int:
    return cdiv(problem.m.length, config["m_cluster"] * config["m_slice"])


@lru_cache(maxsize=64)
def _widest_vectors(problem: NormProblem, m_slice: int, k_slice: int) -> Config:
    fastest, slices = problem.fastest_axis("dy", "x"), {"m": m_slice, "k": k_slice}
    widest = _widest_in_layout(problem)
    config: dict[str, Any] = {}
    for group in (*READS, *WRITES):
        axes = ("m",) if group in WRITES else (fastest,) if group == "dy" else ("m", "k")
        width, axis = max((min(widest[group, along], slices[along]), along) for along in axes)
        config[f"{group}_width"] = width
        if group in READS:
            config[f"{group}_axis"] = axis if width > 1 else fastest
    return config


def _vectors_are_widest(problem: NormProblem, config: Config, device: Device) -> str | None:
    widest = _widest_vectors(problem, config["m_slice"], config["k_slice"])
    return None if all(config[name] == value for name, value in widest.items()) else "a wider vector is valid"


def _reads_are_long(problem: NormProblem, config: Config, device: Device) -> str | None:
    axis = problem.fastest_axis("dy", "x")
    length, size = getattr(problem, axis).length, problem.dy.dtype.itemsize
    if config[f"{axis}_slice"] * size < 8 and config[f"{axis}_slice"] < length:
        return "a thread reads under 8 bytes along the fastest dim"
    if config[f"{axis}_cluster"] * config["dy_width"] < min(64 // size, length):
        return "a warp reads under 64 adjacent bytes"
    return None


def _threads_have_work(problem: NormProblem, config: Config, device: Device) -> str | None:
    return None if 8 <= config["m_slice"] * config["k_slice"] <= 64 else "a thread has too few loads in flight"


def _tile_fits(problem: NormProblem, config: Config, device: Device) -> str | None:
    return None if config["m_cluster"] * config["m_slice"] < 2 * problem.m.length else "half of the tile is idle"


def _sizes(config: Config) -> dict[str, int]:
    return {
        "block": config["block"],
        **{f"{axis}_tile": config[f"{axis}_cluster"] * config[f"{axis}_slice"] for axis in "mk"},
    }


def _device_is_filled(problem: NormProblem, config: Config, device: Device) -> str | None:
    return split_k.filling_preference(problem, device, split=config["split"], **_sizes(config))


PREFERENCES = (
    Rule(name="widest_vectors", check=_vectors_are_widest),
    split_k.ONE_STRATEGY,
    Rule(name="long_reads", check=_reads_are_long),
    Rule(name="busy_threads", check=_threads_have_work),
    Rule(name="tile_fits", check=_tile_fits),
    Rule(name="device_filled", check=_device_is_filled),
)


def default(problem: NormProblem, device: Device) -> Config:
    """Return the default config.

    On an H100, small blocks that keep many loads in flight, with up to 512 threads per SM, are near the best.
    """
    if problem.fastest_axis("dy", "x") == "m":
        block, m_slice = 128, min(4, power_of_two(problem.m.length))
        vectors = _widest_vectors(problem, m_slice, 8)["dy_width"] > 1
        k_slice = 8 if vectors else 4
        m_cluster = min(16 if vectors else 32, power_of_two(cdiv(problem.m.length, m_slice)))
    else:
        block, m_slice, k_slice = 256, 1, 8
        m_cluster = block // min(64, power_of_two(cdiv(problem.k.length, k_slice)))
    config = {
        "block": block,
        "m_cluster": m_cluster,
        "k_cluster": block // m_cluster,
        "m_slice": m_slice,
        "k_slice": k_slice,
        "strategy": common.default_strategy(problem.k),
        **_widest_vectors(problem, m_slice, k_slice),
    }
    return config | {"split": split_k.default_split(problem, device, threads=512, **_sizes(config))}


# The plan


def plan(problem: NormProblem, config: Config, device: Device) -> Plan:
    m, k, split = problem.m, problem.k, config["split"]
    runs = {
        axis: max([config[f"{group}_width"] for group in (*READS, *WRITES) if _axis(config, group) == axis], default=1)
        for axis in "mk"
    }
    tile = Tile(
        **{name: config[name] for name in ("m_cluster", "k_cluster", "m_slice", "k_slice")},
        m_run=runs["m"],
        k_run=runs["k"],
        k_fastest=config["dy_axis"] == "k",
    )
    accesses = {
        name.upper(): Access(
            width=config[f"{group}_width"],
            along_k=config[f"{group}_axis"] == "k",
            m_share=config["m_slice"] if not any(m.strides[name]) else 1 if m.strides[name][-1] else runs["m"],
            k_share=1 if k.strides[name][-1] else runs["k"],
        )
        for group, names in READS.items()
        for name in names
    }
    row = cdiv(m.length, max(WIDTHS)) * max(WIDTHS)
    partials = TensorSpec.dense((split, 2, row) if split > 1 else (0,), torch.float32)
    spans = (spec.span for spec in (partials, *problem.inputs.values()))
    shared = {
        **{name: Buffer(name=name) for name in (*WRITES, "partials")},
        **{f"{name.upper()}_WIDTH": config[f"{name}_width"] for name in WRITES},
        "m_length": m.length,
        "row": row,
        "OVERLAP": common.can_overlap(device),
    }
    first = Launch(
        kernel=sum_tiles,
        grid=(_m_tiles(problem, config), split),
        args={
            **shared,
            **accesses,
            **{name: Buffer(name=name) for name in problem.inputs},
            "k_length": k.length,
            "k_walk": problem.walk(split),
            "m_divisors": m.divisors("divmod"),
            "k_divisors": k.divisors(config["strategy"]),
            "strides": tuple((m.strides[name], k.strides[name]) for name in problem.inputs),
            "TILE": tile,
            "STRATEGY": config["strategy"],
            "WIDE": common.needs_wide_indices(m.length, k.length, *spans),
        },
        options=common.launch_options(config["block"], device),
    )
    widths = {name: config[f"{name}_width"] for name in WRITES}
    second = [adding_splits(widths, m.length, row, split, device)] if split > 1 else []
    return Plan(launches=[first, *second], workspace={"partials": partials})


def adding_splits(widths: Mapping[str, int], length: int, row: int, split: int, device: Device) -> Launch:
    """Return the launch that adds up `partials`, which is [split, 2, row], into one or two outputs.

    `widths` maps each output's name to its vector width.
    """
    k_cluster = split_k.threads_over_splits(split)
    m_cluster, m_slice = max(device.warp_size // k_cluster, 1), max(4, *widths.values())
    outputs = dict(zip(WRITES, itertools.cycle(widths)))
    return Launch(
        kernel=add_splits,
        grid=(cdiv(length, m_cluster * m_slice), len(widths)),
        args={
            "partials": Buffer(name="partials"),
            **{name: Buffer(name=output) for name, output in outputs.items()},
            **{f"{name.upper()}_WIDTH": widths[output] for name, output in outputs.items()},
            "m_length": length,
            "splits": split,
            "row": row,
            "TILE": Tile(
                m_cluster, k_cluster, m_slice, split_k.SPLITS_PER_THREAD, m_run=m_slice, k_run=1, k_fastest=False
            ),
            "ACCESS": Access(width=4, along_k=False),
            "OVERLAP": common.can_overlap(device),
        },
        options=common.launch_options(m_cluster * k_cluster, device),
    )


TILED = Family(
    name="tiled",
    parameters={
        "block": (64, 128, 256, 512),
        "m_cluster": CLUSTERS,
        "k_cluster": CLUSTERS,
        "m_slice": WIDTHS,
        "k_slice": WIDTHS,
        **{f"{group}_{kind}": values for group in READS for kind, values in (("axis", ("m", "k")), ("width", WIDTHS))},
        **{f"{name}_width": WIDTHS for name in WRITES},
        "split": split_k.SPLITS,
        "strategy": IndexMap.STRATEGIES,
    },
    rules=RULES,
    preferences=PREFERENCES,
    default=default,
    plan=plan,
)

OPERATION = Operation(
    name="norm_bwd_gamma_beta", problem=NormProblem, reference=reference, eager=eager, families=[TILED]
)
