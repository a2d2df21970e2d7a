"""A copy between any two layouts, with an element operation and a cast, after CK's threadwise slice transfers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple, Self

import torch
import triton
from torch.nn import functional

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
from tuner.instances import common
from tuner.instances.common import ALL_DTYPES, cdiv, power_of_two, powers_of_two
from tuner.kernels.transfer import apply_function, copy_lanes, copy_tiles

EXACT_FUNCTIONS = {"relu": torch.relu, "abs": torch.abs, "neg": torch.neg, "square": torch.square}
FLOAT_FUNCTIONS = {"exp": torch.exp, "sigmoid": torch.sigmoid, "silu": functional.silu, "gelu": functional.gelu}
FUNCTIONS: dict[str, Any] = {**EXACT_FUNCTIONS, **FLOAT_FUNCTIONS}
SIDES = ("src", "out")
WIDTHS = powers_of_two(16)
MOST_ITEMS = 128  # elements per thread; more would not stay in registers
MOST_CHANNELS = 8


class Packing(NamedTuple):
    """A copy between packed pixels and planes.

    A short dim, the channels, is the fastest on one side, and the dim just outside it is the fastest on the other.
    """

    side: str  # the side on which the channels of a pixel are adjacent
    channels: int
    channel_strides: Mapping[str, int]
    pixels: IndexMap


@dataclass(frozen=True, kw_only=True)
class TransferProblem(Problem):
    src: TensorSpec
    out: TensorSpec
    fn: Any = None  # a name, or a @triton.jit function

    @classmethod
    def from_call(
        cls, src: torch.Tensor, *, out: torch.Tensor | None = None, out_dtype: torch.dtype | None = None, fn: Any = None
    ) -> Self:
        """Copy any view to a dense tensor, or into `out`, applying `fn` and casting on the way.

        `fn` is relu, abs, neg, square, exp, sigmoid, silu, gelu, or an element-wise `@triton.jit`
        function of one argument, which gets 16-bit floats as fp32.
        """
        spec = common.spec_of("src", src)
        common.check_dtypes({"src": spec.dtype}, ALL_DTYPES)
        if out is None:
            return cls._checked(spec, out_dtype, fn)
        given = common.spec_of("out", out)
        common.check_dtypes({"out": given.dtype}, ALL_DTYPES)
        if given.shape != spec.shape:
            raise ArgumentError(f"out: expected the shape of src, {spec.shape}, got {given.shape}")
        if out_dtype not in (None, given.dtype):
            raise ArgumentError(f"out_dtype: {out_dtype!r} is not the dtype of out, {given.dtype}")
        return replace(cls._checked(spec, given.dtype, fn), out=given)

    @classmethod
    def from_flags(
        cls,
        *,
        shape: Annotated[tuple[int, ...], "the shape of the dense source, before it is permuted"],
        permute: Annotated[tuple[int, ...] | None, "the order of its dims in the result, such as 0,2,3,1"] = None,
        dtype: Annotated[torch.dtype, "the dtype of the source"] = torch.float32,
        out_dtype: Annotated[torch.dtype | None, "the dtype of the result (default: the source's)"] = None,
        fn: Annotated[str | None, f"an element operation: {', '.join(FUNCTIONS)}"] = None,
    ) -> Self:
        common.check_shape(shape, 1, 16)
        common.check_dtypes({"dtype": dtype}, ALL_DTYPES)
        rank = len(shape)
        order = [dim + rank if dim < 0 else dim for dim in (range(rank) if permute is None else permute)]
        if sorted(order) != list(range(rank)):
            raise ArgumentError(f"permute: expected each of the {rank} dims once, got {permute}")
        strides = TensorSpec.dense(shape, dtype).strides
        src = TensorSpec(
            shape=tuple(shape[dim] for dim in order), strides=tuple(strides[dim] for dim in order), dtype=dtype
        )
        return cls._checked(src, out_dtype, fn)

    @classmethod
    def _checked(cls, src: TensorSpec, out_dtype: torch.dtype | None, fn: Any) -> Self:
        out_dtype = src.dtype if out_dtype is None else out_dtype
        common.check_dtypes({"out_dtype": out_dtype}, ALL_DTYPES)
        if isinstance(fn, str) and fn in FUNCTIONS:
            if src.dtype == torch.bool or (fn in FLOAT_FUNCTIONS and not src.dtype.is_floating_point):
                raise ArgumentError(f"fn: {fn} is not defined on {src.dtype}")
        elif fn is not None and not (isinstance(fn, triton.KernelInterface) and len(getattr(fn, "arg_names", ())) == 1):
            expected = f"{', '.join(FUNCTIONS)} or a @triton.jit function of one argument"
            raise ArgumentError(f"fn: expected {expected}, got {fn!r}")
        return cls(src=src, out=TensorSpec.dense(src.shape, out_dtype), fn=fn)

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {"out": self.out}

    @property
    def flops(self) -> int:
        return math.prod(self.src.shape) if self.fn else 0

    @property
    def label(self) -> str:
        """The problem's label, with the shape and the permutation as the flags would give them."""
        stored = sorted(range(len(self.src.shape)), key=lambda dim: -(self.src.strides[dim] or math.inf))
        shape, strides = (tuple(values[dim] for dim in stored) for values in (self.src.shape, self.src.strides))
        words = [replace(self.src, shape=shape, strides=strides).label]
        if stored != sorted(stored):
            words.append(f"permute {','.join(str(stored.index(dim)) for dim in range(len(stored)))}")
        if self.fn:
            words.append(getattr(self.fn, "__name__", self.fn))
        if self.out != TensorSpec.dense(self.src.shape, self.src.dtype):
            words.append(f"to {self.out.label}")
        return " ".join(words)

    def spec(self, side: str) -> TensorSpec:
        return self.src if side == "src" else self.out

    def _merge(self, dims: Sequence[int]) -> IndexMap:
        return IndexMap.merge(
            shape=self.src.shape, dims=dims, strides={side: self.spec(side).strides for side in SIDES}
        )

    @cached_property
    def _runs(self) -> list[list[int]]:
        """The dims in the order of out's memory, grouped into runs that collapse to one dim."""
        runs: list[list[int]] = []
        dims = [dim for dim, n in enumerate(self.src.shape) if n != 1]
        for dim in sorted(dims, key=lambda dim: -self.out.strides[dim]):
            if runs and len(self._merge([*runs[-1], dim]).lengths) == 1:
                runs[-1].append(dim)
            else:
                runs.append([dim])
        return runs or [[]]

    @cached_property
    def _fastest_read(self) -> int:
        """The index of the run with src's smallest stride, or of the last such run in a tie."""
        strides = [self._merge(run).strides["src"][0] or math.inf for run in self._runs]
        return min(reversed(range(len(strides))), key=strides.__getitem__)

    @property
    def transposes(self) -> bool:
        return self._fastest_read < len(self._runs) - 1

    @cached_property
    def dims(self) -> dict[str, list[int]]:
        """The dims that form the rows and the columns when the copy is seen as a matrix.

        out is fastest along a row. If the copy transposes, src is fastest along a column.
        """
        cut = self._fastest_read + self.transposes
        parts = {"rows": self._runs[:cut], "columns": self._runs[cut:]}
        return {axis: [dim for run in runs for dim in run] for axis, runs in parts.items()}

    @cached_property
    def maps(self) -> dict[str, IndexMap]:
        return {axis: self._merge(dims) for axis, dims in self.dims.items()}

    @cached_property
    def packing(self) -> Packing | None:
        if not self.transposes:
            return None
        read, written = self._runs[self._fastest_read], self._runs[-1]
        others = [dim for run in self._runs if run not in (read, written) for dim in run]
        packings = []
        for side, planar, inner, outer in (("src", "out", read, written), ("out", "src", written, read)):
            channel, pixels = self._merge(inner), self._merge([*others, *outer])
            strides = channel.strides[side][0], pixels.strides[side][-1], pixels.strides[planar][-1]
            if strides == (1, channel.length, 1) and channel.length <= MOST_CHANNELS:
                packings.append(
                    Packing(side, channel.length, {name: channel.strides[name][0] for name in SIDES}, pixels)
                )
        return min(packings, key=lambda packing: packing.channels, default=None)

    def fill_random(self, inputs: Mapping[str, torch.Tensor]) -> None:
        if self.src.dtype.is_floating_point and self.out.dtype.is_floating_point:
            inputs["src"].normal_()
        else:  # small whole numbers, whose casts to an integer are defined and do not depend on rounding
            inputs["src"].random_(0, 2 if self.src.dtype == torch.bool else 100 if self.fn is None else 5)

    def exact_fills(self) -> Sequence[Any]:
        exact = (
            self.src.dtype.is_floating_point
            and self.out.dtype.is_floating_point
            and self.fn in (None, *EXACT_FUNCTIONS)
        )
        return [lambda inputs: inputs["src"].random_(-100, 100)] if exact else []


# What is computed


def _widened(src: torch.Tensor) -> torch.Tensor:
    return src.float() if src.dtype in (torch.float16, torch.bfloat16) else src


def reference(problem: TransferProblem, src: torch.Tensor) -> torch.Tensor:
    dtype = torch.float64 if problem.out.dtype.is_floating_point else problem.out.dtype
    if problem.fn is None:
        return src.to(dtype, copy=True)
    if isinstance(problem.fn, str):
        return FUNCTIONS[problem.fn](src.double() if src.is_floating_point() else src).to(dtype)
    results, block = torch.empty(src.shape, dtype=dtype, device=src.device), 1024
    apply_function[(cdiv(src.numel(), block),)](_widened(src).contiguous(), results, src.numel(), problem.fn, block)
    return results


def eager(problem: TransferProblem, src: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    if problem.fn is not None:
        src = FUNCTIONS[problem.fn](src if src.dtype == out.dtype else _widened(src))
    return out.copy_(src)


def _torch_has_the_function(problem: TransferProblem, config: Config, device: Device) -> str | None:
    return None if isinstance(problem.fn, str | None) else "fn: torch cannot run a @triton.jit function"


def _shared_arguments(problem: TransferProblem, config: Config, device: Device) -> dict[str, Any]:
    named = isinstance(problem.fn, str)
    return {
        **{side: Buffer(name=side) for side in SIDES},
        "NAME": problem.fn if named else None,
        "FN": None if named else problem.fn,
        "STRATEGY": config["strategy"],
        "WIDE": common.needs_wide_indices(problem.src.span, problem.out.span),
        "OVERLAP": common.can_overlap(device),
    }


def _threads(config: Config, device: Device) -> int:
    return config["warps"] * device.warp_size


# The `tiles` family


def _tile_counts(problem: TransferProblem, config: Config) -> dict[str, int]:
    return {axis: cdiv(index_map.length, config[axis]) for axis, index_map in problem.maps.items()}


def _tile_vector_refusal(problem: TransferProblem, side: str, axis: str, width: int) -> str | None:
    along, across = (problem.maps[name] for name in sorted(problem.maps, key=lambda name: name != axis))
    return common.vector_refusal(
        side,
        problem.spec(side),
        width,
        length=along.lengths[-1],
        strides=(*across.strides[side], *along.strides[side]),
        where=common.last_dim_name(problem.src.shape, problem.dims[axis], f"the {axis}"),
    )


def _layout_holds_vectors(side: str, problem: TransferProblem, config: Config, device: Device) -> str | None:
    return _tile_vector_refusal(problem, side, config[f"{side}_axis"], config[f"{side}_width"])


def _slice_holds_vectors(side: str, problem: TransferProblem, config: Config, device: Device) -> str | None:
    axis, width = config[f"{side}_axis"], config[f"{side}_width"]
    if config[axis] % width:
        return f"{side}: vector width {width} needs a slice whose {axis} are a multiple of {width}, got {config[axis]}"
    return None


def _slice_fits_threads(problem: TransferProblem, config: Config, device: Device) -> str | None:
    elements, threads = config["rows"] * config["columns"], _threads(config, device)
    least = max(config["src_width"], config["out_width"])
    if not least * threads <= elements <= MOST_ITEMS * threads:
        return f"warps: each of {threads} threads needs {least} to {MOST_ITEMS} elements, and the slice has {elements}"
    return None


def _tile_strategy_is_valid(problem: TransferProblem, config: Config, device: Device) -> str | None:
    refusals = (index_map.refusal(config["strategy"], walk=config[axis]) for axis, index_map in problem.maps.items())
    return next(filter(None, refusals), None)


def _tile_grid_fits(problem: TransferProblem, config: Config, device: Device) -> str | None:
    return common.grid_refusal("columns", math.prod(_tile_counts(problem, config).values()))


def _widest_vectors(problem: TransferProblem) -> dict[str, Any]:
    config: dict[str, Any] = {"src_axis": "rows" if problem.transposes else "columns", "out_axis": "columns"}
    for side in SIDES:
        valid = (w for w in WIDTHS if not _tile_vector_refusal(problem, side, config[f"{side}_axis"], w))
        config[f"{side}_width"] = max(valid)
    return config


def _vectors_are_widest(problem: TransferProblem, config: Config, device: Device) -> str | None:
    return (
        None
        if all(config[name] == value for name, value in _widest_vectors(problem).items())
        else "a wider one is valid"
    )


def _tile_strategy_matters(problem: TransferProblem, config: Config, device: Device) -> str | None:
    return common.strategy_preference(config["strategy"], *problem.maps.values())


def _accesses_are_long(problem: TransferProblem, config: Config, device: Device) -> str | None:
    for side in SIDES:
        axis = config[f"{side}_axis"]
        run = (64 if problem.transposes else 1024) // problem.spec(side).dtype.itemsize
        if config[axis] < min(run, problem.maps[axis].lengths[-1] // 2 + 1):
            return "it reads or writes in short runs"
    if any(config[axis] >= 2 * index_map.length for axis, index_map in problem.maps.items()):
        return "half of the slice is idle"
    return None


def _threads_are_busy(problem: TransferProblem, config: Config, device: Device) -> str | None:
    items = config["rows"] * config["columns"] // _threads(config, device)
    return None if 4 <= items <= 64 and config["warps"] > 1 else "a thread has too little or too much to do"


def _order_matters(problem: TransferProblem, config: Config, device: Device) -> str | None:
    alike = min(_tile_counts(problem, config).values()) == 1 or not problem.transposes
    return "the other order is as good" if alike and config["order"] == "rows" else None


def _tiles_default(problem: TransferProblem, device: Device) -> Config:
    config = _widest_vectors(problem)
    width, threads = max(config["src_width"], config["out_width"]), 4 * device.warp_size
    lengths = {axis: power_of_two(index_map.length) for axis, index_map in problem.maps.items()}
    elements = 4096 if problem.transposes else threads * max(width, 8)
    elements = max(min(elements, math.prod(lengths.values())), threads * width)
    columns = min(lengths["columns"], max(64, elements // lengths["rows"]) if problem.transposes else elements)
    rows = max(elements // columns, config["src_width"] if problem.transposes else 1)
    shape = {"rows": rows, "columns": columns, "warps": 4, "order": "columns"}
    return config | shape | {"strategy": common.default_strategy(*problem.maps.values())}


def _tiles_plan(problem: TransferProblem, config: Config, device: Device) -> Plan:
    (rows, columns), counts = problem.maps.values(), _tile_counts(problem, config)
    arguments = {
        **_shared_arguments(problem, config, device),
        "row_count": rows.length,
        "column_count": columns.length,
        "fast_tiles": counts[config["order"]],
        "row_divisors": rows.divisors(config["strategy"]),
        "column_divisors": columns.divisors(config["strategy"]),
        "ROWS": config["rows"],
        "COLUMNS": config["columns"],
        "ROWS_FIRST": config["order"] == "rows",
    }
    for side in SIDES:
        arguments[f"{side}_strides"] = rows.strides[side], columns.strides[side]
        arguments[f"{side.upper()}_ALONG_ROWS"] = config[f"{side}_axis"] == "rows"
        arguments[f"{side.upper()}_WIDTH"] = config[f"{side}_width"]
    options = common.launch_options(_threads(config, device), device)
    return Plan(
        launches=[Launch(kernel=copy_tiles, grid=(math.prod(counts.values()),), args=arguments, options=options)]
    )


AXES = ("rows", "columns")
TILES = Family(
    name="tiles",
    parameters={
        "rows": powers_of_two(4096),
        "columns": powers_of_two(4096),
        "warps": powers_of_two(16),
        "order": AXES,
        **{f"{side}_{kind}": values for side in SIDES for kind, values in (("axis", AXES), ("width", WIDTHS))},
        "strategy": IndexMap.STRATEGIES,
    },
    rules=[
        *(Rule(name=f"{side}_vector", check=partial(_layout_holds_vectors, side)) for side in SIDES),
        *(Rule(name=f"{side}_slice", check=partial(_slice_holds_vectors, side)) for side in SIDES),
        Rule(name="threads", check=_slice_fits_threads),
        Rule(name="strategy", check=_tile_strategy_is_valid),
        Rule(name="grid", check=_tile_grid_fits),
    ],
    preferences=[
        Rule(name="widest_vectors", check=_vectors_are_widest),
        Rule(name="one_strategy", check=_tile_strategy_matters),
        Rule(name="one_order", check=_order_matters),
        Rule(name="busy_threads", check=_threads_are_busy),
        Rule(name="long_accesses", check=_accesses_are_long),
    ],
    default=_tiles_default,
    plan=_tiles_plan,
)


# The `lanes` family


def _packing(problem: TransferProblem) -> Packing:
    assert problem.packing is not None  # the `layout` rule, which runs first, has checked this
    return problem.packing


def _pixels_per_program(config: Config) -> int:
    return config["warps"] * config["repeats"] * 32 * config["width"]


def _is_packed(problem: TransferProblem, config: Config, device: Device) -> str | None:
    if problem.packing is None:
        return f"src: lanes needs a dense inner dim of 2 to {MOST_CHANNELS} that changes places with the one outside it"
    return None


def _lane_vectors_fit(problem: TransferProblem, config: Config, device: Device) -> str | None:
    packing, refusals = _packing(problem), []
    for side in SIDES:
        outer = packing.pixels.strides[side][:-1] + (() if side == packing.side else (packing.channel_strides[side],))
        length, where = packing.pixels.lengths[-1], "the dim outside the short one"
        refusals.append(
            common.vector_refusal(
                side, problem.spec(side), config["width"], length=length, strides=(*outer, 1), where=where
            )
        )
    return next(filter(None, refusals), None)


def _lane_items_fit(problem: TransferProblem, config: Config, device: Device) -> str | None:
    items = _packing(problem).channels * config["width"] * config["repeats"]
    if items > MOST_ITEMS // 2:
        return f"repeats: it gives a thread {items} elements, and registers hold {MOST_ITEMS // 2} twice over"
    return None


def _lane_strategy_is_valid(problem: TransferProblem, config: Config, device: Device) -> str | None:
    return _packing(problem).pixels.refusal(config["strategy"], walk=_pixels_per_program(config))


def _lane_grid_fits(problem: TransferProblem, config: Config, device: Device) -> str | None:
    return common.grid_refusal("repeats", cdiv(_packing(problem).pixels.length, _pixels_per_program(config)))


def _widest_lane(problem: TransferProblem, device: Device) -> int:
    rules = _lane_vectors_fit, _lane_items_fit
    return max(w for w in WIDTHS if not any(rule(problem, {"width": w, "repeats": 1}, device) for rule in rules))


def _lanes_are_wide(problem: TransferProblem, config: Config, device: Device) -> str | None:
    return None if 2 * config["width"] >= _widest_lane(problem, device) else "a far wider vector is valid"


def _lane_strategy_matters(problem: TransferProblem, config: Config, device: Device) -> str | None:
    return common.strategy_preference(config["strategy"], _packing(problem).pixels)


def _lanes_default(problem: TransferProblem, device: Device) -> Config:
    if problem.packing is None:
        return {"warps": 4, "repeats": 1, "width": 1, "strategy": "divmod"}
    strategy = common.default_strategy(problem.packing.pixels)
    return {"warps": 4, "repeats": 1, "width": _widest_lane(problem, device), "strategy": strategy}


def _lanes_plan(problem: TransferProblem, config: Config, device: Device) -> Plan:
    packing = _packing(problem)
    arguments = {
        **_shared_arguments(problem, config, device),
        **{f"{side}_side": (packing.pixels.strides[side], packing.channel_strides[side]) for side in SIDES},
        "pixel_count": packing.pixels.length,
        "divisors": packing.pixels.divisors(config["strategy"]),
        "CHANNELS": packing.channels,
        "SRC_PACKED": packing.side == "src",
        "GROUPS": config["warps"] * config["repeats"],
        "WIDTH": config["width"],
    }
    grid = (cdiv(packing.pixels.length, _pixels_per_program(config)),)
    options = common.launch_options(_threads(config, device), device)
    return Plan(launches=[Launch(kernel=copy_lanes, grid=grid, args=arguments, options=options)])


LANES = Family(
    name="lanes",
    parameters={
        "warps": powers_of_two(8),
        "repeats": powers_of_two(4),
        "width": WIDTHS,
        "strategy": IndexMap.STRATEGIES,
    },
    rules=[
        Rule(name="layout", check=_is_packed),
        Rule(name="vector", check=_lane_vectors_fit),
        Rule(name="registers", check=_lane_items_fit),
        Rule(name="strategy", check=_lane_strategy_is_valid),
        Rule(name="grid", check=_lane_grid_fits),
    ],
    preferences=[
        Rule(name="wide_vectors", check=_lanes_are_wide),
        Rule(name="one_strategy", check=_lane_strategy_matters),
    ],
    default=_lanes_default,
    plan=_lanes_plan,
)

OPERATION = Operation(
    name="transfer",
    problem=TransferProblem,
    reference=reference,
    eager=eager,
    eager_rules=[Rule(name="named_function", check=_torch_has_the_function)],
    families=[LANES, TILES],
)
