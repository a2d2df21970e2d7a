"""One kernel as an operation, under the decorator and in a decorated function, behind the same few calls."""

from dataclasses import dataclass

import torch
import triton
from user_kernels import RIGHT, add_one, launch, over, vector

import tuner
from tuner import Buffer, Launch, TensorSpec


@dataclass(frozen=True, kw_only=True)
class Vector(tuner.Problem):
    x: TensorSpec

    @classmethod
    def from_call(cls, x):
        return cls(x=TensorSpec.of(x))

    @classmethod
    def from_flags(cls, n: int):
        return cls(x=TensorSpec.dense((n,), torch.float32))

    @property
    def outputs(self):
        return {"y": self.x}

    @property
    def flops(self):
        return 0


def plus_one(x):
    return x + 1


def keyed(key, prunes):
    """With `prunes`, all lengths share one key, and a call has only the blocks that are no longer than it."""

    def prune(configs, arguments, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= len(arguments["x"])]

    return {"key": [], "prune_configs_by": {"early_config_prune": prune}} if prunes else {"key": key}


class AsOperation:
    """`faults` gives some blocks a fault of `add_one`. The first block is the default."""

    def __init__(self, blocks, faults=None, kernel=add_one, expected=plus_one, prunes=False, name="add", **options):
        def plan(problem, config, device):
            block, n = config["BLOCK"], problem.x.span
            args = {"x": Buffer(name="x"), "y": Buffer(name="y"), "n": n, "BLOCK": block}
            args["FAULT"] = (faults or {}).get(block, RIGHT)
            return tuner.Plan(launches=[Launch(kernel=kernel, grid=(triton.cdiv(n, block),), args=args)])

        fits = tuner.Rule(name="fits", check=lambda problem, config, _: "too long" * (config["BLOCK"] > problem.x.span))
        family = tuner.Family(
            name="f",
            parameters={"BLOCK": blocks},
            default=lambda *_: {"BLOCK": blocks[0]},
            plan=plan,
            rules=[fits] * prunes,
        )
        self.function = tuner.Dispatcher(
            tuner.Operation(
                name=name, problem=Vector, reference=lambda _, x: expected(x.double()), families=[family], **options
            )
        )

    def pin(self, block):
        return self.function.pin(f"f:BLOCK={block}")

    def run(self, x):
        return self.function(x)

    def select(self, n=100):
        selection = self.function.select(vector(n))
        return selection.instance.config["BLOCK"], selection.source, selection.stale

    def tune(self, n=100, **options):
        return self.function.tune(vector(n), quiet=True, **options)

    def call(self, n=100):
        assert torch.equal(self.run(vector(n)), vector(n) + 1)


class AsKernel:
    def __init__(self, blocks, faults=None, kernel=add_one, expected=plus_one, prunes=False, name="add", **options):
        configs = [triton.Config({"BLOCK": each, "FAULT": (faults or {}).get(each, RIGHT)}) for each in blocks]
        checked = tuner.autotune(
            configs, **keyed(["n"], prunes), reference=lambda a: {"y": expected(a["x"])}, name=name, **options
        )
        self.kernel = checked(kernel)

    def pin(self, block):
        return self.kernel.pin(triton.Config({"BLOCK": block}))

    def run(self, x):
        self.kernel[over(len(x))](x, y := torch.empty_like(x), len(x))
        return y

    def select(self, n=100):
        selection = self.kernel.select(vector(n), vector(n), n, grid=over(n))
        return selection.config.kwargs["BLOCK"], selection.source, selection.stale

    def tune(self, n=100, **options):
        x, y = vector(n), vector(n)
        tuned = self.kernel.tune(x, y, n, grid=over(n), **options)
        assert torch.equal(y, x) and tuned.config.kwargs["BLOCK"] == tuned.instance.config["BLOCK"]
        return tuned

    def call(self, n=100):
        launch(self.kernel, vector(n))


class AsFunction:
    def __init__(self, blocks, faults=None, kernel=add_one, expected=plus_one, prunes=False, name="add", **options):
        configs = [triton.Config({"BLOCK": each, "FAULT": (faults or {}).get(each, RIGHT)}) for each in blocks]

        @tuner.autotune(configs, **keyed(["x"], prunes), reference=lambda a: expected(a["x"]), name=name, **options)
        def function(x, BLOCK, FAULT):
            y = torch.empty_like(x)
            kernel[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), BLOCK, FAULT)
            return y

        self.run = function

    def pin(self, block):
        return self.run.pin({"BLOCK": block, "FAULT": RIGHT})

    def select(self, n=100):
        selection = self.run.select(vector(n))
        return selection.config.kwargs["BLOCK"], selection.source, selection.stale

    def tune(self, n=100, **options):
        return self.run.tune(vector(n), **options)

    call = AsOperation.call


def block_of(plan):
    return (plan.launches[0].args if plan.launches else plan.values)["BLOCK"]
