"""Reductions over any dims, after ck_tile's `Reduce2dProblem`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, NamedTuple, Self

import torch

from tuner import ArgumentError, Buffer, Config, Device, Family, IndexMap, Launch, Operation, Plan, Rule, TensorSpec
from tuner.instances import common, split_k
from tuner.instances.common import ALL_DTYPES, VECTOR_BYTES, cdiv, power_of_two, powers_of_two
from tuner.instances.split_k import SplitProblem
from tuner.kernels.reduce import reduce_tiles
from tuner.kernels.tiles import Access, Tile


class Kind(NamedTuple):
    pre: str | None
    combine: str
    post: str | None


KINDS = {
    "sum": Kind(None, "sum", None),
    "mean": Kind(None, "sum", "divide"),
    "prod": Kind(None, "prod", None),
    "min": Kind("flip", "max", "flip"),
    "max": Kind(None, "max", None),
    "absmax": Kind("abs", "max", None),
    "sumsq": Kind("square", "sum", None),
    "norm1": Kind("abs", "sum", None),
    "norm2": Kind("square", "sum", "root"),
}
COMPUTE_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
LANES = 32  # the lanes of a warp as the parameters count them, on any GPU
WIDTHS = powers_of_two(16)
MOST_ITEMS = 128  # elements per thread; more would not stay in registers


@dataclass(frozen=True, kw_only=True)
class ReduceProblem(SplitProblem):
    kind: str
    compute_dtype: torch.dtype
    out_dtype: torch.dtype
    return_index: bool = False
    keepdim: bool = field(default=False, compare=False)

    @classmethod
    def from_call(
        cls,
        x: torch.Tensor,
        kind: str,
        dims: int | Sequence[int] | None = None,
        *,
        keepdim: bool = False,
        return_index: bool = False,
        compute_dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Self:
        """Reduce x over `dims`, or over all its dims.

        `kind` is sum, mean, prod, min, max, absmax, sumsq, norm1 or norm2. With `return_index`, min,
        max and absmax also return the first such element's row-major position among the reduced dims.
        """
        problem = cls._checked(common.spec_of("x", x), kind, dims, bool(return_index), compute_dtype, out_dtype)
        return replace(problem, keepdim=bool(keepdim))

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Annotated[tuple[int, ...], "the shape of x, such as 8192x4096"],
        dims: Annotated[tuple[int, ...] | None, "the reduced dims, such as 0,2 (default: all)"] = None,
        kind: Annotated[str, ", ".join(KINDS)] = "sum",
        dtype: Annotated[torch.dtype, "the dtype of x"] = torch.float32,
        return_index: Annotated[bool, "also find the position, for min, max and absmax"] = False,
        compute_dtype: Annotated[torch.dtype | None, "the dtype to accumulate in"] = None,
        out_dtype: Annotated[torch.dtype | None, "the dtype of the result"] = None,
    ) -> Self:
        common.check_shape(shape, 1, 6)
        common.check_dtypes({"dtype": dtype}, ALL_DTYPES)
        return cls._checked(TensorSpec.dense(shape, dtype), kind, dims, return_index, compute_dtype, out_dtype)

    @classmethod
    def _checked(
        cls, x: TensorSpec, kind: Any, dims: Any, index: bool, compute: torch.dtype | None, out: torch.dtype | None
    ) -> Self:
        common.check_dtypes({"x": x.dtype}, ALL_DTYPES)
        if not 1 <= len(x.shape) <= 6:
            raise ArgumentError(f"x: expected rank 1 to 6, got shape {x.shape}")
        if not isinstance(kind, str) or kind not in KINDS:
            raise ArgumentError(f"kind: expected one of {', '.join(KINDS)}, got {kind!r}")
        dims = split_k.sorted_dims(range(len(x.shape)) if dims is None else dims, len(x.shape))
        selects = KINDS[kind].combine == "max"
        if index and not selects:
            raise ArgumentError(f"return_index: only min, max and absmax have an index, not {kind}")
        if selects and any(x.shape[dim] == 0 for dim in dims):
            raise ArgumentError(f"dims: there is no {kind} of no elements, and x has shape {x.shape}")
        compute, out = _dtypes(x.dtype, kind, compute, out)
        return cls(x=x, dims=dims, kind=kind, compute_dtype=compute, out_dtype=out, return_index=index)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        lengths = enumerate(self.x.shape)
        shape = [1 if dim in self.dims else n for dim, n in lengths if self.keepdim or dim not in self.dims]
        index = {"index": TensorSpec.dense(shape, torch.int64)} if self.return_index else {}
        return {"y": TensorSpec.dense(shape, self.out_dtype), **index}

    @property
    def flops(self) -> int:
        return math.prod(self.x.shape) * (2 if KINDS[self.kind].pre else 1)

    @property
    def label(self) -> str:
        return f"{'arg' * self.return_index}{self.kind} {super().label} dims {','.join(map(str, self.dims))}"

    def fill_random(self, inputs: Mapping[str, torch.Tensor]) -> None:
        x, length = inputs["x"], max(self.k.length, 1)
        whole = not all(dtype.is_floating_point for dtype in (x.dtype, self.compute_dtype, self.out_dtype))
        if self.kind == "prod":  # a few factors other than 1, or it would overflow
            self._fill_signs(inputs)
            x.copy_(torch.where(_chance(x, (2 if whole else 16) / length), x * (3 if whole else 1.1), x))
        elif whole:
            x.copy_(torch.randint_like(x, 0 if self._unsigned else -3, 4, dtype=torch.int8))
        else:  # the small bias keeps a single sum away from 0, where any rounding error would look large
            x.normal_(4 / math.sqrt(length))

    def exact_fills(self) -> Sequence[Any]:
        if KINDS[self.kind].combine == "max":
            return self._fill_ties, partial(self._fill_peaks, last=False), partial(self._fill_peaks, last=True)
        return self._fill_signs, self._fill_edges

    @property
    def _unsigned(self) -> bool:
        return self.x.dtype in (torch.bool, torch.uint8) or self.out_dtype == torch.uint8

    def _fill_signs(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Fill x with 1 and -1, or only 1 if it is unsigned, so that every element affects the result."""
        if self._unsigned:
            inputs["x"].fill_(1)
        else:
            split_k.fill_signs(inputs["x"])

    def _fill_edges(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """Fill x with the neutral value, except at both ends of K and at some edges of the splits.

        So few elements are marked that each one shows even in a bf16 result.
        """
        x, edges = inputs["x"], self.edges()
        chosen = self.at_positions(edges, x) & _chance(x, 64 / max(len(edges), 1))
        chosen |= self.at_positions(edges[:1] + edges[-1:], x)
        neutral, marked = (1, 1 if self._unsigned else -1) if self.kind == "prod" else (0, 1)
        x.fill_(neutral).masked_fill_(chosen, marked)

    def _fill_ties(self, inputs: Mapping[str, torch.Tensor]) -> None:
        x = inputs["x"]
        x.copy_(torch.randint_like(x, 0 if self._unsigned else -1, 2, dtype=torch.int8))
        if x.is_floating_point() and self.out_dtype.is_floating_point:
            for special in (math.inf, -math.inf, math.nan):
                x.masked_fill_(_chance(x, 0.5 / self.k.length), special)

    def _fill_peaks(self, inputs: Mapping[str, torch.Tensor], *, last: bool) -> None:
        """Put the extreme value at the last element of K if `last`, or else at a few edges of the splits."""
        x, edges = inputs["x"], self.edges()[-1:] if last else self.edges()
        plain, peak = (1, 0) if self.kind == "min" else (0, 1)
        x.fill_(plain).masked_fill_(self.at_positions(edges, x) & _chance(x, 3 / len(edges)), peak)


def _chance(like: torch.Tensor, probability: float) -> torch.Tensor:
    return torch.empty(like.shape, dtype=torch.bool, device=like.device).bernoulli_(min(probability, 1))


def _dtypes(
    x: torch.dtype, kind: str, compute: torch.dtype | None, out: torch.dtype | None
) -> tuple[torch.dtype, torch.dtype]:
    """Check and return the compute and output dtypes, with torch's defaults."""
    selects, fractional = KINDS[kind].combine == "max", kind in ("mean", "norm2")
    if compute is not None:
        common.check_dtypes({"compute_dtype": compute}, COMPUTE_DTYPES)
    if out is None and (x.is_floating_point or selects):
        out = x
    elif out is None:
        out = compute if compute and compute.is_floating_point else torch.float32 if fractional else torch.int64
    common.check_dtypes({"out_dtype": out}, ALL_DTYPES)
    if compute is None:
        involved = (x,) if selects else (x, out)
        if any(dtype.is_floating_point for dtype in involved):
            compute = torch.float64 if torch.float64 in involved else torch.float32
        else:
            compute = torch.int32 if selects and x.itemsize < 4 else torch.int64
    for name, dtype in (("out_dtype", out), ("compute_dtype", compute)):
        if fractional and not dtype.is_floating_point:
            raise ArgumentError(f"{name}: {kind} needs a floating-point dtype, got {dtype}")
    if selects and not compute.is_floating_point and (x.is_floating_point or x.itemsize > compute.itemsize):
        raise ArgumentError(f"compute_dtype: {compute} would not keep the order of x's {x} values")
    return compute, out


# What is computed


def _in_torch(problem: ReduceProblem, x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Reduce x in torch, accumulating in `dtype`. The outputs keep no reduced dim."""
    (pre, combine, post), dims = KINDS[problem.kind], problem.dims
    if pre in ("abs", "square"):
        x = x if pre == "abs" and x.is_floating_point() else x.to(dtype)
        x = x.abs() if pre == "abs" else x * x
    if combine == "sum":
        total = x.sum(dims, dtype=dtype)
        return (total / problem.k.length if post == "divide" else total.sqrt() if post == "root" else total,)
    if combine == "max" and not problem.return_index:
        return (x.amin(dims) if problem.kind == "min" else x.amax(dims),)
    merged = x.permute(*problem.kept_dims, *dims).flatten(len(problem.kept_dims))
    if combine == "prod":
        return (merged.prod(-1, dtype=dtype),)
    return tuple(merged.min(-1) if problem.kind == "min" else merged.max(-1))


def _shaped(problem: ReduceProblem, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [output.reshape(problem.outputs["y"].shape).contiguous() for output in outputs]


def reference(problem: ReduceProblem, x: torch.Tensor) -> list[torch.Tensor]:
    compute = problem.compute_dtype
    exact = torch.float64 if compute.is_floating_point else compute  # integers wrap alike in any order
    y, *index = _in_torch(problem, x.to(compute).to(exact), exact)
    return _shaped(problem, [y.to(torch.float64 if problem.out_dtype.is_floating_point else problem.out_dtype), *index])


def eager(problem: ReduceProblem, x: torch.Tensor) -> list[torch.Tensor]:
    compute, out = problem.compute_dtype, problem.out_dtype
    # torch's own calls accumulate 16-bit floats in fp32, and need no cast afterwards.
    if x.dtype == out and out.is_floating_point and compute == torch.promote_types(out, torch.float32):
        if problem.kind in ("sum", "mean"):
            return _shaped(problem, [getattr(x, problem.kind)(problem.dims)])
        if problem.kind in ("norm1", "norm2"):
            return _shaped(problem, [torch.linalg.vector_norm(x, int(problem.kind[-1]), problem.dims)])
    y, *index = _in_torch(problem, x if torch.promote_types(x.dtype, compute) == compute else x.to(compute), compute)
    return _shaped(problem, [y.to(out), *index])


# Families. `rows` reads vectors along K and `columns` along M; that axis is called `fast` here.


def _other(axis: str) -> str:
    return "m" if axis == "k" else "k"


def _lanes(fast: str, config: Config) -> dict[str, int]:
    """Return a warp's lanes along each axis: as many along `fast` as the tile has vectors, and the rest across."""
    along = max(min(LANES, config[f"{fast}_tile"] // (config["width"] * config[f"{fast}_warps"])), 1)
    return {fast: along, _other(fast): LANES // along}


def _tile(fast: str, config: Config) -> Tile:
    clusters = {axis: lanes * config[f"{axis}_warps"] for axis, lanes in _lanes(fast, config).items()}
    runs = {fast: config["width"], _other(fast): 1}
    slices = {axis: config[f"{axis}_tile"] // clusters[axis] for axis in "mk"}
    return Tile(clusters["m"], clusters["k"], slices["m"], slices["k"], runs["m"], runs["k"], k_fastest=fast == "k")


def _block(config: Config) -> int:
    return LANES * config["m_warps"] * config["k_warps"]


def _items(config: Config) -> int:
    return config["m_tile"] * config["k_tile"] // _block(config)


def _traits(fast: str, config: Config) -> dict[str, bool]:
    return {"cross_lane": _lanes(fast, config)["k"] > 1, "cross_warp": config["k_warps"] > 1}


def _has_loose_ends(problem: ReduceProblem, width: int) -> bool:
    """Return whether K is one run of adjacent elements that aligned vectors do not fully cover."""
    return problem.k.strides["x"] == (1,) and bool(problem.vector_refusal("x", "k", width))


def _vectors_fit(fast: str, problem: ReduceProblem, config: Config, device: Device) -> str | None:
    width = config["width"]
    if fast == "k" and width * problem.x.dtype.itemsize <= VECTOR_BYTES and _has_loose_ends(problem, width):
        return None
    return problem.vector_refusal("x", fast, width)


def _m_is_fastest(problem: ReduceProblem, config: Config, device: Device) -> str | None:
    if problem.fastest_axis("x") == "k":
        return f"x: columns needs its smallest stride along a kept dim, got strides {problem.x.strides}"
    return None


def _block_fits(problem: ReduceProblem, config: Config, device: Device) -> str | None:
    if not device.warp_size <= _block(config) <= 512:
        return f"m_warps: with k_warps it gives {_block(config)} threads, and a block has {device.warp_size} to 512"
    return None


def _tile_covers_threads(fast: str, problem: ReduceProblem, config: Config, device: Device) -> str | None:
    slow, warps = _other(fast), config[f"{fast}_warps"]
    least = {fast: config["width"] * (LANES * warps if warps > 1 else 1)}
    least[slow] = _lanes(fast, config)[slow] * config[f"{slow}_warps"]
    for axis, elements in least.items():
        if config[f"{axis}_tile"] < elements:
            return f"{axis}_tile: its threads and vectors need at least {elements}, got {config[f'{axis}_tile']}"
    return None


def _items_fit(problem: ReduceProblem, config: Config, device: Device) -> str | None:
    if _items(config) > MOST_ITEMS:
        return f"k_tile: with m_tile it gives a thread {_items(config)} elements, and registers hold {MOST_ITEMS}"
    return None


def _grid_fits(problem: ReduceProblem, config: Config, device: Device) -> str | None:
    return common.grid_refusal("m_tile", cdiv(problem.m.length, config["m_tile"]))


def _widest(fast: str, problem: ReduceProblem, device: Device) -> int:
    # Unaligned ends take an extra pass, which pays off only for a long row.
    allowed = (w for w in WIDTHS if not _vectors_fit(fast, problem, {"width": w}, device))
    return max(w for w in allowed if fast == "m" or not _has_loose_ends(problem, w) or problem.k.length >= 32 * w)


def _vectors_are_widest(fast: str, problem: ReduceProblem, config: Config, device: Device) -> str | None:
    return None if config["width"] == _widest(fast, problem, device) else "a wider vector is valid"


def _threads_are_busy(problem: ReduceProblem, config: Config, device: Device) -> str | None:
    loads = _items(config) // config["width"]
    good = 2 <= loads <= 16 and 8 <= _items(config) <= 64 and 64 <= _block(config) <= 256
    return None if good else "a thread has too few loads in flight, or too many registers"


def _reads_are_long(fast: str, problem: ReduceProblem, config: Config, device: Device) -> str | None:
    # Rows gain nothing from sharing a block, unless they are too short to fill it.
    run = (2048 if fast == "k" else 64) // problem.x.dtype.itemsize
    if config[f"{fast}_tile"] < min(run, power_of_two(getattr(problem, fast).length) // 2):
        return "it reads in short runs"
    if fast == "m" and config["m_warps"] > 1 and problem.k.length >= LANES:
        return "warps along M leave more partial results"
    return None if config["m_tile"] < 2 * problem.m.length else "half of the tile is idle"


def _device_is_filled(problem: ReduceProblem, config: Config, device: Device) -> str | None:
    sizes = {name: config[name] for name in ("split", "m_tile", "k_tile")}
    return split_k.filling_preference(problem, device, block=_block(config), **sizes)


def _default(fast: str, problem: ReduceProblem, device: Device) -> Config:
    """Return a config that is near the best on an H100, with a tile no larger than the problem needs."""
    slow, width = _other(fast), _widest(fast, problem, device)
    lengths = {axis: power_of_two(getattr(problem, axis).length) for axis in "mk"}
    if fast == "k":
        block, loads, per_processor = 4 * LANES, 4 if width > 1 else 8, 768
        vectors = block * loads
    else:
        block, loads, per_processor = 2 * LANES, 8, 512
        vectors = 8 if width > 1 else LANES
    along = max(min(lengths[fast], vectors * width), width)
    warps = block // LANES if along >= block * width else 1
    threads_across = block // min(along // width, warps * LANES)
    across = max(min(block * loads * width // along, lengths[slow]), threads_across)
    sizes = {f"{fast}_tile": along, f"{slow}_tile": across}
    return sizes | {
        f"{fast}_warps": warps,
        f"{slow}_warps": block // LANES // warps,
        "width": width,
        "split": split_k.default_split(problem, device, threads=per_processor, block=block, **sizes),
        "strategy": common.default_strategy(problem.k),
    }


def _lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else 0 if dtype == torch.bool else torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> float:
    return math.inf if dtype.is_floating_point else 1 if dtype == torch.bool else torch.iinfo(dtype).max


def _plan(fast: str, problem: ReduceProblem, config: Config, device: Device) -> Plan:
    m, k, split, width = problem.m, problem.k, config["split"], config["width"]
    pre, combine, post = KINDS[problem.kind]
    identity = {"sum": 0, "prod": 1, "max": _lowest(problem.compute_dtype)}[combine]
    paddings = {"prod": 1, "min": _highest(problem.x.dtype), "max": _lowest(problem.x.dtype)}
    wide = common.needs_wide_indices(m.length * split, k.length, problem.x.span)
    partials = (split * m.length if split > 1 else 0,)
    workspace = {"partials": TensorSpec.dense(partials, problem.compute_dtype)}
    if problem.return_index:
        workspace["partial_index"] = TensorSpec.dense(partials, torch.int64 if wide else torch.int32)

    tile, ends = _tile(fast, config), None
    if fast == "k" and _has_loose_ends(problem, width):
        k_cluster = _lanes(fast, config)["k"] * config["k_warps"]
        ends = replace(tile, k_slice=cdiv(2 * width, k_cluster), k_run=1)
    arguments = {
        **dict.fromkeys(("x_index", "index", "partial_index")),
        **{name: Buffer(name=name) for name in ("x", *problem.outputs, *workspace)},
        "m_length": m.length,
        "k_length": k.length,
        "k_walk": problem.walk(split),
        "count": k.length,
        "m_divisors": m.divisors("divmod"),
        "k_divisors": k.divisors(config["strategy"]),
        "m_strides": m.strides["x"],
        "k_strides": k.strides["x"],
        "TILE": tile,
        "ACCESS": Access(width, along_k=fast == "k"),
        "ENDS": ends,
        "SCALAR": Access(1, along_k=True),
        "PRE": pre,
        "COMBINE": combine,
        "POST": post,
        "PADDING": paddings.get(problem.kind, 0),
        "IDENTITY": identity,
        "STRATEGY": config["strategy"],
        "WIDE": wide,
        "OVERLAP": common.can_overlap(device),
    }
    options = common.launch_options(_block(config), device)
    if device.backend == "cuda":
        options["maxnreg"] = 128  # given no budget, ptxas saves registers by waiting for one load before the next
    launches = [
        Launch(kernel=reduce_tiles, grid=(cdiv(m.length, config["m_tile"]), split), args=arguments, options=options)
    ]
    if split > 1:
        launches.append(_second_launch(problem, arguments, split, device))
    return Plan(launches=launches, workspace=workspace)


def _second_launch(problem: ReduceProblem, first: Mapping[str, Any], split: int, device: Device) -> Launch:
    """Return the launch that combines the partial results: the same kernel, reducing the columns of [split, M]."""
    k_cluster = split_k.threads_over_splits(split)
    m_cluster = max(128 // k_cluster, 1)
    changes = {
        "x": first["partials"],
        "x_index": first["partial_index"],
        "k_length": split,
        "k_walk": split,
        "m_divisors": (),
        "k_divisors": (),
        "m_strides": (1,),
        "k_strides": (problem.m.length,),
        "TILE": Tile(m_cluster, k_cluster, 1, split_k.SPLITS_PER_THREAD, m_run=1, k_run=1, k_fastest=False),
        "ACCESS": Access(1, along_k=False),
        "ENDS": None,
        "PRE": None,
        "PADDING": first["IDENTITY"],
        "STRATEGY": "divmod",
    }
    options = common.launch_options(m_cluster * k_cluster, device)
    return Launch(
        kernel=reduce_tiles, grid=(cdiv(problem.m.length, m_cluster),), args={**first, **changes}, options=options
    )


def _family(name: str, fast: str, *layout_rules: Rule) -> Family:
    return Family(
        name=name,
        parameters={
            "m_warps": powers_of_two(8),
            "k_warps": powers_of_two(8),
            "m_tile": powers_of_two(2048),
            "k_tile": powers_of_two(16384),
            "width": WIDTHS,
            "split": split_k.SPLITS,
            "strategy": IndexMap.STRATEGIES,
        },
        rules=[
            *layout_rules,
            Rule(name="vector", check=partial(_vectors_fit, fast)),
            Rule(name="block", check=_block_fits),
            Rule(name="tile", check=partial(_tile_covers_threads, fast)),
            Rule(name="registers", check=_items_fit),
            Rule(name="grid", check=_grid_fits),
            *split_k.SPLIT_RULES,
        ],
        preferences=[
            Rule(name="widest_vectors", check=partial(_vectors_are_widest, fast)),
            split_k.ONE_STRATEGY,
            Rule(name="busy_threads", check=_threads_are_busy),
            Rule(name="long_reads", check=partial(_reads_are_long, fast)),
            Rule(name="device_filled", check=_device_is_filled),
        ],
        default=partial(_default, fast),
        plan=partial(_plan, fast),
        traits=partial(_traits, fast),
    )


OPERATION = Operation(
    name="reduce",
    problem=ReduceProblem,
    reference=reference,
    eager=eager,
    families=[_family("columns", "m", Rule(name="layout", check=_m_is_fastest)), _family("rows", "k")],
)
