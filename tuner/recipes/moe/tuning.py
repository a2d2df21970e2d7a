"""Tune one token count: run a search, then a final between its winner and the configs that the engine already has."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton

import tuner
from tuner.recipes.moe.engine import Engine
from tuner.recipes.moe.launching import TMA, Settings
from tuner.recipes.moe.layer import ELSEWHERE, Layer, draw_layer, draw_weights, expected, in_order_of
from tuner.recipes.moe.model import Model
from tuner.recipes.moe.schemes import FP8

NAMES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")

_BLOCKS = (16, 32, 64, 128, 256)
_SHARED_BYTES = 227 * 1024  # the most shared memory of any GPU. Tuning skips configs too large for the actual GPU
_FP8_TOLERANCE = 0.02  # tensor cores add fp8 products with fewer bits than fp32 has

Choice = tuple[Settings, ...]  # one config for each of the engine's config files


class Result(NamedTuple):
    winner: str  # "tuned", or a baseline's name
    choice: Choice
    times_us: dict[str, float | None]  # by candidate name; None if that candidate failed


class MoeTuner:
    def __init__(self, engine: Engine, trials: int | None) -> None:
        self._engine, self._model, self._trials = engine, engine.model, trials
        self._weights = draw_weights(self._model, "cuda" if torch.cuda.is_available() else "cpu")
        space, layer = _space(self._model), self.layer(torch.arange(self._model.top_k)[None], [])
        self.launcher = launch = engine.launcher(layer, space[0].all_kwargs())

        def with_one_config(layer: Layer, products: Sequence[int], key: Any, fixed: Any, **config: int) -> list[Any]:
            first = {name: config[name] for name in NAMES}
            both = first, (fixed or first) | {"BLOCK_SIZE_M": first["BLOCK_SIZE_M"]}
            return [launch(layer, product, both[product]) for product in products]

        def with_one_each(layer: Layer, products: Sequence[int], key: Any, FIRST: Any, SECOND: Any) -> list[Any]:
            return [launch(layer, product, dict((FIRST, SECOND)[product])) for product in products]

        self._with_one_each = with_one_each
        self._search = self._decorated(with_one_config, space, "search", {"early_config_prune": _prune})

    def tune(self, routed: torch.Tensor, baselines: Mapping[str, Choice], files: int) -> Result:
        """Search for the best configs for the router's choices, then time them against the baselines.

        The first baseline is the one that the engine runs today.
        """
        layer = self.layer(routed, baselines.values())
        key = {"tokens": len(routed), **vars(self._model), "scheme": tuple(self._model.scheme)}
        key["routing"] = f"r{zlib.crc32(routed.numpy().tobytes()):08x}"
        best = [self._best(layer, (0, 1), key)]
        if files == 2:
            best.append(self._best(layer, (1,), key | {"BLOCK_SIZE_M": best[0]["BLOCK_SIZE_M"]}))
        choices = {**baselines, "tuned": tuple(best)}
        pairs = {name: tuple(map(_frozen, self.launched(layer, choice))) for name, choice in choices.items()}
        configs = {pair: triton.Config({"FIRST": pair[0], "SECOND": pair[1]}) for pair in pairs.values()}
        final = self._decorated(self._with_one_each, list(configs.values()), "final")
        chosen = final.tune(layer, (0, 1), key).config
        times = {config: 1000 * ms[0] for config, ms in final.configs_timings.items() if ms[0] < float("inf")}
        winner = next(name for name, pair in pairs.items() if configs[pair] is chosen)
        return Result(winner, choices[winner], {name: times.get(configs[pair]) for name, pair in pairs.items()})

    def layer(self, routed: torch.Tensor, choices: Iterable[Choice]) -> Layer:
        """Draw a layer that any config of the search can run, and so can these choices."""
        layer = draw_layer(self._model, self._weights, routed)
        seconds = [self.launched(layer, choice)[1] for choice in choices]
        seconds += [self.launched(layer, ({"BLOCK_SIZE_M": block},))[1] for block in _BLOCKS]
        for block in sorted({second["BLOCK_SIZE_M"] for second in seconds}):
            layer.groups[block] = self._engine.groups(layer.routing, block)
        for block in sorted({second["BLOCK_SIZE_M"] for second in seconds if second.get(TMA)}):
            layer.sorted_rows[block] = in_order_of(layer.groups[block], layer.rows[1])
        return layer

    def launched(self, layer: Layer, choice: Choice) -> tuple[Settings, Settings]:
        """Return the configs that the two products run. Both read the rows in one order, and so in equal blocks."""
        second = self._engine.fixed_second(layer) or self._engine.as_launched(choice[-1])
        return self._engine.as_launched(choice[0]), second | {"BLOCK_SIZE_M": choice[0]["BLOCK_SIZE_M"]}

    def _best(self, layer: Layer, products: Sequence[int], key: dict[str, Any]) -> Settings:
        """Return the best config. A finished search is not repeated, and an interrupted one is resumed."""
        fixed = self._engine.fixed_second(layer)
        call = layer, products, key | {"fixed": _frozen(fixed or {})}, fixed
        found = self._search.select(*call)
        if found.source != "tuned" or found.stale:
            found = self._search.tune(*call, trials=self._trials)
        return {name: found.config.all_kwargs()[name] for name in NAMES}

    def _decorated(self, function: Any, configs: list[triton.Config], step: str, pruning: Any = None) -> Any:
        elsewhere = self._engine.elsewhere
        return tuner.autotune(
            configs,
            lambda args: args["key"],
            pruning,
            reference=lambda args: [expected(args["layer"], product, elsewhere) for product in args["products"]],
            tolerance=_FP8_TOLERANCE if self._model.scheme.dtype == FP8 else None,
            name=f"moe.{self._engine.name}.{step}",
        )(function)


def _frozen(settings: Settings) -> tuple[tuple[str, Any], ...]:
    """Return a config as a value that can be hashed. vLLM's launcher overwrites SPLIT_K, so that is left out."""
    return tuple(sorted(item for item in settings.items() if item[0] != "SPLIT_K"))


def _space(model: Model) -> list[triton.Config]:
    dtype, block, _ = model.scheme

    def fits(config: Mapping[str, int]) -> bool:
        m, n, k, _, warps, stages = (config[name] for name in NAMES)
        shared = (m + n) * k * stages * (1 if dtype == FP8 else 2)
        return shared <= _SHARED_BYTES and 4 <= m * n // (32 * warps) <= 128 and k <= min(block or [k])

    return tuner.configs(
        BLOCK_SIZE_M=_BLOCKS,
        BLOCK_SIZE_N=[64, 32, 128, 256],
        BLOCK_SIZE_K=[64, 128, 256] if min(block or [64]) >= 64 else [32],
        GROUP_SIZE_M=[1, 16],
        num_warps=[4, 8],
        num_stages=[3, 2, 4, 5],
        where=fits,
    )


def _prune(configs: list[triton.Config], named: Mapping[str, Any], **_: Any) -> list[triton.Config]:
    """Keep the configs whose BLOCK_SIZE_M suits a routed expert's row count, or equals the one that the key fixes.

    A far taller block is mostly padding, and a far shorter one reads the weights many times.
    """
    if fixed := named["key"].get("BLOCK_SIZE_M"):
        return [config for config in configs if config.kwargs["BLOCK_SIZE_M"] == fixed]
    routed = named["layer"].routing[:, : named["layer"].model.top_k]
    counts = routed[routed != ELSEWHERE].bincount()
    rows = float(counts.square().sum() / counts.sum().clamp(min=1))  # the mean, over pairs, of their expert's rows
    heights = [height for height in _BLOCKS if min(rows / 4, 64) <= height <= max(4 * rows, 16)]
    return [
        config
        for config in configs
        if config.kwargs["BLOCK_SIZE_M"] in heights and (rows > 16 or config.kwargs["GROUP_SIZE_M"] == 1)
    ]
