"""Check and time the training steps of ViT-B, GPT-2 and ConvNeXt-T, converted and as they are.

    python results/training.py results/training.csv

It needs torchvision and transformers, and downloads nothing. It exits 1 if a gradient differs from torch's.
With TUNER_RECORD set, it records the problems that results/workloads/training.jsonl holds.
"""

import argparse
import copy
import csv
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import tuner

WORKLOAD = Path(__file__).parent / "workloads/training.jsonl"
PRECISIONS = ("bf16", "autocast")  # bf16 parameters, or fp32 parameters under bf16 autocast
ROUNDS, STEPS = 9, 5
BOUND = 0.02  # on a gradient's relative error, beyond twice what separates two of torch's own runs

Loss = Callable[[nn.Module], Tensor]


def classifying(images: Tensor) -> Loss:
    labels = torch.randint(1000, images.shape[:1])
    return lambda model: cross_entropy(model(images).float(), labels)


def vit(dtype: torch.dtype, tiny: bool) -> tuple[nn.Module, Loss]:
    model = torchvision.models.VisionTransformer(32, 16, 1, 2, 16, 32) if tiny else torchvision.models.vit_b_16()
    nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts at zero, and so would every other gradient
    return model.to(dtype), classifying(torch.randn((2, 3, 32, 32) if tiny else (128, 3, 224, 224), dtype=dtype))


def gpt2(dtype: torch.dtype, tiny: bool) -> tuple[nn.Module, Loss]:
    config = transformers.GPT2Config(use_cache=False, **({"n_layer": 1, "n_embd": 16, "n_head": 2} if tiny else {}))
    tokens = torch.randint(config.vocab_size, (2, 8) if tiny else (8, 1024))
    return transformers.GPT2LMHeadModel(config).to(dtype), lambda model: model(tokens, labels=tokens).loss


def convnext(dtype: torch.dtype, tiny: bool) -> tuple[nn.Module, Loss]:
    stages = [torchvision.models.convnext.CNBlockConfig(*each) for each in ((8, 16, 1), (16, None, 1))]
    model = torchvision.models.ConvNeXt(stages) if tiny else torchvision.models.convnext_tiny()
    images = torch.randn((2, 3, 16, 16) if tiny else (128, 3, 224, 224), dtype=dtype)
    layout = {"memory_format": torch.channels_last}
    return model.to(dtype, **layout), classifying(images.contiguous(**layout))


MODELS = {"ViT-B": vit, "GPT-2": gpt2, "ConvNeXt-T": convnext}


class Trainer:
    def __init__(self, model: nn.Module, loss: Loss, precision: str, device: str) -> None:
        self._model, self._loss, self._device, self._autocast = model.train(), loss, device, precision == "autocast"
        self._optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def _backward(self) -> None:
        self._optimiser.zero_grad()
        with torch.autocast(self._device, torch.bfloat16, enabled=self._autocast):
            loss = self._loss(self._model)
        loss.backward()

    def gradients(self) -> dict[str, Tensor]:
        torch.manual_seed(1)  # the same dropout each time
        self._backward()
        return {name: each.grad.float() for name, each in self._model.named_parameters()}

    def step(self) -> None:
        self._backward()
        self._optimiser.step()

    def _finish(self) -> float:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def time(self) -> tuple[float, float]:
        """The milliseconds of a step, and those until the host has launched all of one."""
        start = self._finish()
        self.step()
        launched = time.perf_counter()
        for _ in range(STEPS - 1):
            self.step()
        return 1e3 * (self._finish() - start) / STEPS, 1e3 * (launched - start)

    def kernels(self) -> Counter[str]:
        """The microseconds of each kernel in one step. On a CPU, those of each operator."""
        kind = "CUDA" if self._device == "cuda" else "CPU"
        with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
            self.step()
            self._finish()
        times: Counter[str] = Counter()
        for event in profile.events():
            if event.device_type.name == kind:
                times[event.name] += event.time_range.elapsed_us()
        return times


def compare(theirs: Trainer, ours: Trainer) -> dict[str, Any]:
    """The parameter whose gradient is nearest to failing. One that is zero or not finite fails."""
    theirs.gradients()  # cuDNN chooses its algorithms
    expected, again, actual = theirs.gradients(), theirs.gradients(), ours.gradients()
    errors, noise = (
        torch.stack([(other[name] - each).norm() / each.norm() for name, each in expected.items()])
        for other in (actual, again)
    )
    excess = (errors - 2 * noise).nan_to_num(torch.inf)
    at = int(excess.argmax())
    return {
        "matches": bool(excess[at] <= BOUND),
        "parameter": list(expected)[at],
        "error": round(float(errors[at]), 5),
        "torch_noise": round(float(noise[at]), 5),
    }


def time_steps(trainers: dict[str, Trainer], rounds: int) -> dict[str, Any]:
    samples: dict[str, list[tuple[float, float]]] = {side: [] for side in trainers}
    for turn in range(rounds + 1):
        for side in sorted(trainers, reverse=bool(turn % 2)):
            samples[side].append(trainers[side].time())
    row = {}
    for side, (_, *timed) in samples.items():
        steps, hosts = zip(*timed, strict=True)
        low, middle, high = statistics.quantiles(steps)
        row |= {f"{side}_ms": middle, f"{side}_spread_ms": high - low, f"{side}_host_ms": statistics.median(hosts)}
    return {name: round(value, 3) for name, value in (row | {"speed_up": row["torch_ms"] / row["tuner_ms"]}).items()}


def print_difference(title: str, theirs: Counter[str], ours: Counter[str]) -> None:
    print(f"{title}: kernels take {theirs.total():.0f} us in torch's step and {ours.total():.0f} us in ours")
    changes = sorted({*theirs, *ours}, key=lambda name: -abs(ours[name] - theirs[name]))
    for name in changes[:12]:
        short = name.replace("void ", "").replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"  {theirs[name]:7.0f} -> {ours[name]:7.0f}  {short[:90]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the CSV file to write")
    parser.add_argument("--only", choices=MODELS, action="append", help="a model to run; repeatable")
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="(default: both)")
    parser.add_argument("--profile", action="store_true", help="print the kernels whose times differ most")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script with no GPU")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.tiny:
        parser.error("the full sizes need a GPU; try --tiny")
    if not arguments.tiny:
        tuner.warmup(WORKLOAD)
    torch.backends.cudnn.benchmark = True
    hardware = torch.cuda.get_device_name() if device == "cuda" else "cpu"

    rows, raced = [], {}
    for name in arguments.only or MODELS:
        for precision in arguments.precision or PRECISIONS:
            torch.manual_seed(0)
            with torch.device(device):
                model, loss = MODELS[name](torch.bfloat16 if precision == "bf16" else torch.float32, arguments.tiny)
            models = {"torch": model, "tuner": tuner.nn.convert(copy.deepcopy(model))}
            trainers = raced[f"{name} {precision}"] = {
                side: Trainer(each, loss, precision, device) for side, each in models.items()
            }
            about = {"model": name, "precision": precision, "device": hardware, "torch": torch.__version__}
            rows.append(about | compare(*trainers.values()) | time_steps(trainers, 2 if arguments.tiny else ROUNDS))
            with arguments.out.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0], lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
    # Last, since the profiler can leave launches slower than it found them.
    for title, trainers in raced.items() if arguments.profile else ():
        print_difference(title, *(each.kernels() for each in trainers.values()))

    print(f"{'':20} torch ms (host)  tuner ms (host)  speed-up  gradients")
    for row in rows:
        print(
            "{model:10} {precision:9} {torch_ms:7.2f} ({torch_host_ms:5.1f})  {tuner_ms:7.2f} ({tuner_host_ms:5.1f})"
            "  {speed_up:7.3f}x  {verdict}: {error} in {parameter}, torch's own {torch_noise}".format(
                **row, verdict="match" if row["matches"] else "DIFFER"
            )
        )
    return int(not all(row["matches"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
