"""Tune one token count: run a search, then a final between its winner and the configs that the engine already has."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton

import tuner
from tuner.recipes.moe.engines import Engine, Settings
from tuner.recipes.moe.launching import arguments, multiply
from tuner.recipes.moe.layer import Layer, draw_layer, draw_weights, expected
from tuner.recipes.moe.model import FP8, Model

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
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._weights = draw_weights(self._model, self._device)
        self._space = _space(self._model)
        self._refuse_unknown_parameters()
        swapped = {(m, n) for m in _BLOCKS for n in _BLOCKS if engine.swaps_operands(m, n)}
        kernel = engine.kernel

        def run(layer: Layer, product: int, settings: Mapping[str, int]) -> torch.Tensor:
            return multiply(
                kernel, layer, product, settings, (settings["BLOCK_SIZE_M"], settings["BLOCK_SIZE_N"]) in swapped
            )

        def with_one_config(layer: Layer, products: Sequence[int], key: Any, **settings: int) -> list[torch.Tensor]:
            return [run(layer, product, settings) for product in products]

        def with_one_each(
            layer: Layer, products: Sequence[int], key: Any, FIRST: Any, SECOND: Any
        ) -> list[torch.Tensor]:
            return [
                run(layer, product, dict(zip(NAMES, (FIRST, SECOND)[product], strict=True))) for product in products
            ]

        self._with_one_each = with_one_each
        self._search = self._decorated(with_one_config, self._space, "search", {"early_config_prune": _prune})

    def tune(self, routing: torch.Tensor, baselines: Mapping[str, Choice], files: int) -> Result:
        """Search for this routing's best configs, then time them against the baselines.

        The first baseline is the one that the engine runs today.
        """
        numbers = {name: [self._numbers(settings) for settings in choice] for name, choice in baselines.items()}
        blocks = {*_BLOCKS, *(launches[0][0] for launches in numbers.values())}
        layer = draw_layer(self._model, self._weights, routing.to(self._device, torch.int32), blocks)
        key = {"tokens": len(routing), **vars(self._model), "routing": f"r{zlib.crc32(routing.numpy().tobytes()):08x}"}
        best = [self._best(layer, (0, 1), key)]
        if files == 2:  # both products read the rows in one order, and so need one BLOCK_SIZE_M
            best.append(self._best(layer, (1,), key | {"BLOCK_SIZE_M": best[0][0]}))
        numbers["tuned"] = best
        pairs = {name: (launches[0], (launches[0][0], *launches[-1][1:])) for name, launches in numbers.items()}
        configs = {pair: triton.Config({"FIRST": pair[0], "SECOND": pair[1]}) for pair in pairs.values()}
        final = self._decorated(self._with_one_each, list(configs.values()), "final")
        chosen = final.tune(layer, (0, 1), key).config
        times = {
            config: 1000 * timings[0] for config, timings in final.configs_timings.items() if timings[0] < float("inf")
        }
        winner = next(name for name, pair in pairs.items() if configs[pair] is chosen)
        choice = baselines.get(winner) or tuple(dict(zip(NAMES, values, strict=True)) for values in best)
        return Result(winner, choice, {name: times.get(configs[pair]) for name, pair in pairs.items()})

    def _best(self, layer: Layer, products: Sequence[int], key: dict[str, Any]) -> tuple[int, ...]:
        """Return the best config's values. A finished search is not repeated, and an interrupted one is resumed."""
        found = self._search.select(layer, products, key)
        if found.source != "tuned" or found.stale:
            found = self._search.tune(layer, products, key, trials=self._trials)
        return self._numbers(found.config.all_kwargs())

    def _numbers(self, settings: Settings) -> tuple[int, ...]:
        """Return a config's values as launched, in `NAMES` order, with BLOCK_SIZE_K capped at one scale block."""
        launched = triton.Config({}).all_kwargs() | settings
        launched["BLOCK_SIZE_K"] = min(launched["BLOCK_SIZE_K"], *self._model.block or [launched["BLOCK_SIZE_K"]])
        return tuple(launched[name] for name in NAMES)

    def _decorated(self, function: Any, configs: list[triton.Config], step: str, pruning: Any = None) -> Any:
        return tuner.autotune(
            configs,
            lambda args: args["key"],
            pruning,
            reference=lambda args: [expected(args["layer"], product) for product in args["products"]],
            tolerance=_FP8_TOLERANCE if self._model.dtype == FP8 else None,
            name=f"moe.{self._engine.name}.{step}",
        )(function)

    def _refuse_unknown_parameters(self) -> None:
        routing = torch.arange(self._model.top_k, dtype=torch.int32, device=self._device)[None]
        layer = draw_layer(self._model, self._weights, routing, _BLOCKS)
        known = arguments(layer, 0, self._space[0].all_kwargs(), False)
        if unknown := [name for name in self._engine.kernel.arg_names if name not in known]:
            text = f"the kernel of the installed {self._engine.name} has a parameter that we do not know, {unknown[0]}"
            raise tuner.ArgumentError(f"--for: {text}")


def _space(model: Model) -> list[triton.Config]:
    def fits(config: Mapping[str, int]) -> bool:
        m, n, k, _, warps, stages = (config[name] for name in NAMES)
        shared = (m + n) * k * stages * (1 if model.dtype == FP8 else 2)
        return shared <= _SHARED_BYTES and 4 <= m * n // (32 * warps) <= 128 and k <= min(model.block or [k])

    return tuner.configs(
        BLOCK_SIZE_M=_BLOCKS,
        BLOCK_SIZE_N=[64, 32, 128, 256],
        BLOCK_SIZE_K=[64, 128, 256] if min(model.block or [64]) >= 64 else [32],
        GROUP_SIZE_M=[1, 16],
        num_warps=[4, 8],
        num_stages=[3, 2, 4, 5],
        where=fits,
    )


def _prune(configs: list[triton.Config], named: Mapping[str, Any], **_: Any) -> list[triton.Config]:
    """Keep the configs whose BLOCK_SIZE_M suits an expert's row count, or equals the one that the key fixes.

    A far taller block is mostly padding, and a far shorter one reads the weights many times.
    """
    if fixed := named["key"].get("BLOCK_SIZE_M"):
        return [config for config in configs if config.kwargs["BLOCK_SIZE_M"] == fixed]
    counts = named["layer"].routing.flatten().bincount()
    rows = float(counts.square().sum() / counts.sum())  # the mean, over pairs, of the row count of the pair's expert
    heights = [height for height in _BLOCKS if min(rows / 4, 64) <= height <= max(4 * rows, 16)]
    return [
        config
        for config in configs
        if config.kwargs["BLOCK_SIZE_M"] in heights and (rows > 16 or config.kwargs["GROUP_SIZE_M"] == 1)
    ]
