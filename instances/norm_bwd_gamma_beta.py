"""The gradients of a layer or group norm's scale and shift, after CK's `DeviceNormalizationBwdGammaBetaImpl`.

The kept dims merge to M and the reduced dims to K.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any, Self

import torch

from tuner import (
    ArgumentError,
    Buffer,
    Config,
    Device,
    Family,
    IndexMap,
    Launch,
    Operation,
    Plan,
    Problem,
    Rule,
    TensorSpec,
)
from tuner.kernels.norm_bwd_gamma_beta import add_splits, sum_tiles
from tuner.kernels.tiles import Access, Tile

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
WIDTHS = (1, 2, 4, 8)
CLUSTERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# The tensors that each pair of `_axis` and `_width` parameters applies to. Outputs always run along M.
READS = {"dy": ("dy",), "x": ("x",), "stats": ("mean", "inv_std")}
WRITES = ("dgamma", "dbeta")


@dataclass(frozen=True, kw_only=True)
class NormProblem(Problem):
    """The statistics are described as broadcast to x's shape."""

    dy: TensorSpec
    x: TensorSpec
    mean: TensorSpec
    inv_std: TensorSpec
    dims: tuple[int, ...]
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
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise ArgumentError(f"{name}: expected a tensor, got {type(tensor).__name__}")
        return cls._checked({name: TensorSpec.of(tensor) for name, tensor in tensors.items()}, dims, out_dtype)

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
        if not 2 <= len(shape) <= 6 or min(shape) < 0:
            raise ArgumentError(f"shape: expected 2 to 6 lengths, none negative, got {shape}")
        dims = _sorted_dims(range(len(shape) - 1) if dims is None else dims, len(shape))
        if stats_shape is None:
            stats_shape = tuple(n if dim in dims else 1 for dim, n in enumerate(shape))
        x = TensorSpec.dense(shape, dtype)
        stats = TensorSpec.dense(stats_shape, stats_dtype).broadcast_to(shape, name="stats_shape")
        _check_dtypes({"dtype": dtype, "stats_dtype": stats_dtype})
        return cls._checked({"dy": x, "x": x, "mean": stats, "inv_std": stats}, dims, out_dtype)

    @classmethod
    def _checked(cls, specs: Mapping[str, TensorSpec], dims: Any, out_dtype: torch.dtype | None) -> Self:
        x = specs["x"]
        out_dtype = x.dtype if out_dtype is None else out_dtype
        _check_dtypes({name: spec.dtype for name, spec in specs.items()} | {"out_dtype": out_dtype})
        if not 2 <= len(x.shape) <= 6:
            raise ArgumentError(f"x: expected rank 2 to 6, got shape {x.shape}")
        if specs["dy"].shape != x.shape:
            raise ArgumentError(f"dy: expected the shape of x, {x.shape}, got {specs['dy'].shape}")
        broadcast = {name: spec.broadcast_to(x.shape, name=name) for name, spec in specs.items()}
        return cls(**broadcast, dims=_sorted_dims(dims, len(x.shape)), out_dtype=out_dtype)

    @property
    def kept_dims(self) -> tuple[int, ...]:
        return tuple(dim for dim in range(len(self.x.shape)) if dim not in self.dims)

    @cached_property
    def m(self) -> IndexMap:
        return self._merge(self.kept_dims)

    @cached_property
    def k(self) -> IndexMap:
        return self._merge(self.dims)

    def _merge(self, dims: tuple[int, ...]) -> IndexMap:
        strides = {name: spec.strides for name, spec in self.inputs.items()}
        return IndexMap.merge(shape=self.x.shape, dims=dims, strides=strides)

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

    def walk(self, split: int) -> int:
        """How much of K each of `split` programs sums. No vector along K straddles two of them."""
        granule = math.gcd(self.k.lengths[-1], max(WIDTHS))
        return max(_cdiv(self.k.length, split * granule), 1) * granule

    def fill_random(self, inputs: Mapping[str, torch.Tensor]) -> None:
        # The small bias keeps a lone sum away from 0, next to which any rounding would look large.
        inputs["dy"].normal_(4 / math.sqrt(max(self.k.length, 1)))
        inputs["x"].normal_(2)
        inputs["mean"].uniform_(-0.5, 0.5)
        inputs["inv_std"].uniform_(0.5, 1.5)

    def exact_fills(self) -> Sequence[Any]:
        return self._fill_signs, self._fill_edges

    def _fill_signs(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """No term is 0, so every element counts."""
        for name in ("dy", "x"):
            inputs[name].copy_(torch.randint_like(inputs[name], 0, 2).mul_(2).sub_(1))
        inputs["mean"].copy_(torch.randint_like(inputs["mean"], -1, 2).mul_(2))
        inputs["inv_std"].random_(1, 3)

    def _fill_edges(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Only the first and last terms of any split count, so even a bf16 total shows each one."""
        self._fill_signs(inputs)
        dy, length = inputs["dy"], self.k.length
        starts = {start for split in SPLITS for start in range(0, length, self.walk(split))}
        edges = torch.zeros(length, dtype=torch.bool, device=dy.device)
        edges[[*starts, *(start - 1 for start in starts)]] = True
        edges = edges.view([n if dim in self.dims else 1 for dim, n in enumerate(self.x.shape)])
        dy.masked_fill_(~edges[tuple(slice(n) for n in dy.shape)], 0)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _check_dtypes(dtypes: Mapping[str, torch.dtype]) -> None:
    for name, dtype in dtypes.items():
        if dtype not in DTYPES:
            raise ArgumentError(f"{name}: expected dtype float16, bfloat16 or float32, got {dtype!r}")


def _sorted_dims(dims: Any, rank: int) -> tuple[int, ...]:
    try:
        given = [operator.index(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    except TypeError:
        raise ArgumentError(f"dims: expected an int or a sequence of ints, got {dims!r}") from None
    unique = {dim % rank for dim in given if -rank <= dim < rank}
    if not given or len(unique) < len(given):
        raise ArgumentError(f"dims: expected one or more distinct dims of a rank-{rank} tensor, got {tuple(given)}")
    return tuple(sorted(unique))


# What is computed


def _sums(problem: NormProblem, dtype: torch.dtype, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dy, x, mean, inv_std = (tensor.to(dtype) for tensor in inputs)
    return (dy * (x - mean) * inv_std).sum(problem.dims), dy.sum(problem.dims)


def reference(problem: NormProblem, **inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # In pieces, since float64 temporaries of a whole input may not fit beside it.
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
    """torch's fused kernels where the call is one of theirs, and the plain expression elsewhere."""
    shape, rank, columns = problem.x.shape, x.dim(), problem.m.length
    fused = x.is_cuda and x.numel() and x.is_contiguous() and dy.is_contiguous()
    fused = fused and dy.dtype == x.dtype == problem.out_dtype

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
    return _vector_refusal(problem, group, _axis(config, group), config[f"{group}_width"])


def _vector_refusal(problem: NormProblem, group: str, axis: str, width: int) -> str | None:
    if width == 1:
        return None
    along, across, dims = (
        (problem.m, problem.k, problem.kept_dims) if axis == "m" else (problem.k, problem.m, problem.dims)
    )
    dim = max((dim for dim in dims if problem.x.shape[dim] > 1), default=None)
    where = f"along {axis.upper()}" if dim is None else f"along dim {dim}"
    for name in READS.get(group, (group,)):
        spec = (problem.outputs if name in WRITES else problem.inputs)[name]
        size, needs = width * spec.dtype.itemsize, f"{name}: vector width {width} needs"
        *outer, stride = (1,) if name in WRITES else (*across.strides[name], *along.strides[name])
        if size > 16:
            return f"{needs} {size} bytes of {spec.dtype}, and a vector is at most 16"
        if along.lengths[-1] % width:
            return f"{needs} a length divisible by {width} {where}, got {along.lengths[-1]}"
        if stride != 1:
            return f"{needs} stride 1 {where}, got {stride}"
        if spec.alignment % size:
            return f"{needs} a pointer aligned to {size} bytes, got {spec.alignment}"
        if any(each % width for each in outer):
            return f"{needs} its other strides to be multiples of {width}, got strides {spec.strides}"
    return None


def _axis_matters(group: str, problem: NormProblem, config: Config, device: Device) -> str | None:
    if config[f"{group}_width"] == 1 and config[f"{group}_axis"] != config["dy_axis"]:
        return f"{group}: at vector width 1 it is read in the order of dy, so {group}_axis must be {config['dy_axis']}"
    return None


def _splits_have_work(problem: NormProblem, config: Config, device: Device) -> str | None:
    split = config["split"]
    if (split - 1) * problem.walk(split) >= max(problem.k.length, 1):
        return f"split: {split} parts of {problem.walk(split)} leave some of them none of K = {problem.k.length}"
    return None


def _strategy_is_valid(problem: NormProblem, config: Config, device: Device) -> str | None:
    return problem.k.refusal(config["strategy"], walk=problem.walk(config["split"]))


def _grid_fits(problem: NormProblem, config: Config, device: Device) -> str | None:
    if problem.m.length >= 2**31 and _m_tiles(problem, config) >= 2**31:
        return (
            f"m_cluster: M = {problem.m.length} needs {_m_tiles(problem, config)} programs, and a grid has under 2^31"
        )
    return None


RULES = (
    Rule(name="block", check=_block_is_the_clusters),
    *(
        Rule(name=f"{group}_{kind}", check=partial(check, group))
        for group in (*READS, *WRITES)
        for kind, check in (("vector", _layout_holds_vectors), ("slice", _slice_holds_vectors))
    ),
    *(Rule(name=f"{group}_axis", check=partial(_axis_matters, group)) for group in ("x", "stats")),
    Rule(name="split", check=_splits_have_work),
    Rule(name="strategy", check=_strategy_is_valid),
    Rule(name="grid", check=_grid_fits),
)


# Where to search, and what to run without searching


def _m_tiles(problem: NormProblem, config: Config) -> int:
    return _cdiv(problem.m.length, config["m_cluster"] * config["m_slice"])


def _fastest_axis(problem: NormProblem) -> str:
    m_stride, k_stride = (each.strides["dy"][-1] or math.inf for each in (problem.m, problem.k))
    if m_stride == k_stride:  # dy is one broadcast value
        m_stride, k_stride = (each.strides["x"][-1] or math.inf for each in (problem.m, problem.k))
    return "k" if k_stride < m_stride else "m"


@lru_cache(maxsize=64)
def _widest_vectors(problem: NormProblem, m_slice: int, k_slice: int) -> Config:
    fastest, slices = _fastest_axis(problem), {"m": m_slice, "k": k_slice}
    config: dict[str, Any] = {}
    for group in (*READS, *WRITES):
        axes = ("m",) if group in WRITES else (fastest,) if group == "dy" else ("m", "k")
        valid = [(w, a) for a in axes for w in WIDTHS if w <= slices[a] and not _vector_refusal(problem, group, a, w)]
        width, axis = max(valid)
        config[f"{group}_width"] = width
        if group in READS:
            config[f"{group}_axis"] = axis if width > 1 else fastest
    return config


def _vectors_are_widest(problem: NormProblem, config: Config, device: Device) -> str | None:
    widest = _widest_vectors(problem, config["m_slice"], config["k_slice"])
    return None if all(config[name] == value for name, value in widest.items()) else "a wider vector is valid"


def _reads_are_long(problem: NormProblem, config: Config, device: Device) -> str | None:
    axis = _fastest_axis(problem)
    length, size = getattr(problem, axis).length, problem.dy.dtype.itemsize
    if config[f"{axis}_slice"] * size < 8 and config[f"{axis}_slice"] < length:
        return "a thread reads under 8 bytes along the fastest dim"
    if config[f"{axis}_cluster"] * config["dy_width"] < min(64 // size, length):
        return "a warp reads under 64 adjacent bytes"
    return None


def _threads_have_work(problem: NormProblem, config: Config, device: Device) -> str | None:
    return None if 8 <= config["m_slice"] * config["k_slice"] <= 64 else "a thread has too few loads in flight"


def _tile_fits(axis: str, problem: NormProblem, config: Config, device: Device) -> str | None:
    length = problem.m.length if axis == "m" else problem.walk(config["split"])
    return None if config[f"{axis}_cluster"] * config[f"{axis}_slice"] < 2 * length else "half of the tile is idle"


def _device_is_filled(problem: NormProblem, config: Config, device: Device) -> str | None:
    programs = _m_tiles(problem, config) * config["split"]
    threads = programs * config["block"] / device.processors
    if threads > 1536 and config["split"] > 1:
        return "it is split further than fills the device"
    larger = (
        config["split"] < SPLITS[-1] and problem.walk(config["split"]) >= 2 * config["k_cluster"] * config["k_slice"]
    )
    if larger and (threads < 192 or programs < 0.7 * device.processors):
        return "it leaves the device idle"
    return None


def _strategy_matters(problem: NormProblem, config: Config, device: Device) -> str | None:
    return (
        "K is one dim, with nothing to unravel"
        if len(problem.k.lengths) == 1 and config["strategy"] != "divmod"
        else None
    )


PREFERENCES = (
    Rule(name="widest_vectors", check=_vectors_are_widest),
    Rule(name="one_strategy", check=_strategy_matters),
    Rule(name="long_reads", check=_reads_are_long),
    Rule(name="busy_threads", check=_threads_have_work),
    Rule(name="m_tile_fits", check=partial(_tile_fits, "m")),
    Rule(name="k_tile_fits", check=partial(_tile_fits, "k")),
    Rule(name="device_filled", check=_device_is_filled),
)


def default(problem: NormProblem, device: Device) -> Config:
    """On an H100, small blocks that keep many loads in flight, at up to 512 threads an SM, are near the best."""
    if _fastest_axis(problem) == "m":
        block, m_slice = 128, min(4, _power_of_two(problem.m.length))
        vectors = _widest_vectors(problem, m_slice, 8)["dy_width"] > 1
        k_slice = 8 if vectors else 4
        m_cluster = min(16 if vectors else 32, _power_of_two(_cdiv(problem.m.length, m_slice)))
    else:
        block, m_slice, k_slice = 256, 1, 8
        m_cluster = block // min(64, _power_of_two(_cdiv(problem.k.length, k_slice)))
    config = {
        "block": block,
        "m_cluster": m_cluster,
        "k_cluster": block // m_cluster,
        "m_slice": m_slice,
        "k_slice": k_slice,
        "strategy": "magic" if len(problem.k.lengths) > 1 and problem.k.length <= 2**31 else "divmod",
        **_widest_vectors(problem, m_slice, k_slice),
    }
    to_fill = 512 * device.processors // (block * max(_m_tiles(problem, config), 1))
    k_tiles = problem.k.length // (block // m_cluster * k_slice)
    # Under a few tiles, a second launch costs more than it saves.
    most = max(min(to_fill, k_tiles), 1) if k_tiles > 4 else 1
    return config | {
        "split": max(s for s in SPLITS if s <= most and not _splits_have_work(problem, {"split": s}, device))
    }


def _power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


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
    row = _cdiv(m.length, max(WIDTHS)) * max(WIDTHS)
    partials = TensorSpec.dense((split, 2, row) if split > 1 else (0,), torch.float32)
    # Positions run past the end by up to a tile before they are masked.
    reach = max(m.length, k.length, partials.span, *(spec.span for spec in problem.inputs.values())) + 2**12
    overlap = device.backend == "cuda" and int(device.arch) >= 90
    shared = {
        **{name: Buffer(name=name) for name in (*WRITES, "partials")},
        **{f"{name.upper()}_WIDTH": config[f"{name}_width"] for name in WRITES},
        "m_length": m.length,
        "row": row,
        "OVERLAP": overlap,
    }
    options = {"launch_pdl": True} if overlap else {}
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
            "WIDE": reach >= 2**31,
        },
        options={"num_warps": config["block"] // device.warp_size, **options},
    )
    if split == 1:
        return Plan(launches=[first], workspace={"partials": partials})

    # Four tile shapes cover all splits, so a new split rarely needs a new binary.
    k_cluster = next(threads for threads in (2, 8, 32, 128) if 4 * threads >= split)
    m_cluster = max(device.warp_size // k_cluster, 1)
    m_slice = max(4, *(config[f"{name}_width"] for name in WRITES))
    second = Launch(
        kernel=add_splits,
        grid=(_cdiv(m.length, m_cluster * m_slice), len(WRITES)),
        args={
            **shared,
            "splits": split,
            "TILE": Tile(m_cluster, k_cluster, m_slice, k_slice=4, m_run=m_slice, k_run=1, k_fastest=False),
            "ACCESS": Access(width=4, along_k=False),
        },
        options={"num_warps": m_cluster * k_cluster // device.warp_size, **options},
    )
    return Plan(launches=[first, second], workspace={"partials": partials})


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
        "split": SPLITS,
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
