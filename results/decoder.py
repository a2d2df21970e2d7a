"""Serve a decoder in a spawned worker, and print its tokens per second: `python results/decoder.py MODE ...`.

It has eight layers of Llama-3-8B's size, made of vLLM's Triton kernels: attention, the cache's update, quantisation and
the block-fp8 product. A MODE is `eager`, or `graphs` to replay the steps that only decode as CUDA graphs.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from contextlib import nullcontext
from typing import NamedTuple

LAYERS, HIDDEN, INNER, VOCABULARY, HEADS, KV_HEADS, HEAD = 8, 4096, 14336, 32000, 32, 8, 128
PAGE, PAGES, STEP_TOKENS = 16, 264, 2048  # tokens in a page, pages of a request, and the most tokens in a step
REQUESTS = [(512 + 55 * (27 * at % 64), 96 + at) for at in range(64)]  # the lengths of the prompt and of the answer
GRAPH_SIZES = (8, 16, 32, 64)


class Batch(NamedTuple):
    tokens: object
    slots: object  # each token's place in the cache, or -1
    starts: object
    lengths: object
    table: object
    longest_query: int


def schedule():
    """Yield each step as (request, tokens that it has, new tokens). Decodes come first, and prompts fill the rest."""
    done = [0] * len(REQUESTS)
    while live := [at for at, sizes in enumerate(REQUESTS) if done[at] < sum(sizes)]:
        step, left = [], STEP_TOKENS
        for at in sorted(live, key=lambda at: done[at] < REQUESTS[at][0]):
            if new := min(max(REQUESTS[at][0] - done[at], 1), left):
                step.append((at, done[at], new))
                done[at], left = done[at] + new, left - new
        yield step


def serve(modes, passes, profile, answers):
    import engine_files  # noqa: F401
    import torch

    activities = [torch.profiler.ProfilerActivity.CUDA]
    with (
        torch.inference_mode(),
        torch.profiler.profile(activities=activities) if profile else nullcontext() as profiler,
    ):
        engine = Engine(torch)
        found = {mode: engine.measure(mode == "graphs", passes) for mode in modes}
    if profile:
        events = profiler.profiler.kineto_results.events()
        for event in (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA):
            times = found.setdefault("kernels", {})
            times[event.name()] = times.get(event.name(), 0) + event.duration_ns()
    answers.put(found)


class Engine:
    def __init__(self, torch, device="cuda"):
        from vllm.model_executor.layers.quantization.utils.fp8_utils import (
            per_token_group_quant_fp8,
            w8a8_triton_block_scaled_mm,
        )
        from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
        from vllm.v1.attention.ops.triton_unified_attention import unified_attention

        def weight(rows, columns):
            scales = (1 + torch.rand(rows // 128, columns // 128, device=device)) / (1.5 * columns**0.5)
            return torch.randn(rows, columns, device=device).to(torch.float8_e4m3fn), scales

        torch.manual_seed(0)
        self.torch, self.device = torch, device
        self.quantise, self.multiply = per_token_group_quant_fp8, w8a8_triton_block_scaled_mm
        self.attend, self.store = unified_attention, triton_reshape_and_cache_flash
        shapes = ((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN), (HIDDEN, HEADS * HEAD), (2 * INNER, HIDDEN), (HIDDEN, INNER)
        self.weights = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.embedding = torch.randn(VOCABULARY, HIDDEN, device=device, dtype=torch.bfloat16)
        cache = (len(REQUESTS) * PAGES, 2, PAGE, KV_HEADS, HEAD)
        self.caches = [torch.zeros(cache, device=device, dtype=torch.bfloat16) for _ in range(LAYERS)]
        self.table, self.one = torch.randperm(cache[0], dtype=torch.int32).view(-1, PAGES), torch.ones(1, device=device)

    def linear(self, x, weight, scales):
        quantised, x_scales = self.quantise(x, 128, use_ue8m0=False)
        return self.multiply(quantised, weight, x_scales, scales, [128, 128], x.dtype)

    def forward(self, batch):
        """Return the next token of each request."""
        functional, x = self.torch.nn.functional, self.embedding[batch.tokens]
        sizes = batch.starts, batch.longest_query, batch.lengths, PAGE * PAGES
        for (qkv, projection, gate_up, down), cache in zip(self.weights, self.caches, strict=True):
            heads = self.linear(functional.rms_norm(x, (HIDDEN,)), *qkv).view(len(x), -1, HEAD)
            (q, k, v), (keys, values) = heads.split([HEADS, KV_HEADS, KV_HEADS], 1), cache.unbind(1)
            self.store(k, v, keys, values, batch.slots, "auto", self.one, self.one)
            out = q.new_empty(q.shape)
            self.attend(q, keys, values, out, *sizes, HEAD**-0.5, True, (-1, -1), batch.table, 0, None, None, None)
            x = x + self.linear(out.flatten(1), *projection)
            gate, up = self.linear(functional.rms_norm(x, (HIDDEN,)), *gate_up).chunk(2, 1)
            x = x + self.linear(functional.silu(gate) * up, *down)
        return (functional.rms_norm(x[batch.starts[1:] - 1], (HIDDEN,)) @ self.embedding.T).argmax(1)

    def batch(self, step, size):
        """Make a step's batch, with requests of one dummy token up to this size."""
        torch, padding = self.torch, size - len(step)
        places = [(self.table[at], torch.arange(done, done + new)) for at, done, new in step]
        slots = [pages[positions // PAGE].long() * PAGE + positions % PAGE for pages, positions in places]
        queries = [new for _, _, new in step] + [1] * padding
        fields = (
            torch.randint(VOCABULARY, (sum(queries),)),
            torch.cat([*slots, torch.full((padding,), -1)]),
            torch.tensor([0, *queries]).cumsum(0, dtype=torch.int32),
            torch.tensor([done + new for _, done, new in step] + [1] * padding, dtype=torch.int32),
            self.table[[at for at, _, _ in step] + [0] * padding],
        )
        return Batch(*(field.to(self.device) for field in fields), max(queries))

    def graph(self, size):
        """Capture a decode step on dummy values, as an engine does at its start."""
        torch, batch = self.torch, self.batch([], size)
        self.forward(batch)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tokens = self.forward(batch)

        def replay(given):
            torch._foreach_copy_(batch[:-1], given[:-1])
            graph.replay()
            return tokens

        return replay

    def measure(self, uses_graphs, passes):
        """Serve all requests several times, and return the median rate after the first pass, which compiles."""
        graphs, steps, seconds = {size: self.graph(size) for size in GRAPH_SIZES if uses_graphs}, [], []
        for step in schedule():
            is_replayed = uses_graphs and all(new == 1 for _, _, new in step)
            size = next(size for size in graphs if size >= len(step)) if is_replayed else len(step)
            steps.append((graphs[size] if is_replayed else self.forward, self.batch(step, size)))
        for _ in range(passes):
            start = time.perf_counter()
            for run, batch in steps:
                run(batch).tolist()  # an engine reads each step's tokens
            seconds.append(time.perf_counter() - start)
        return sum(map(sum, REQUESTS)) / statistics.median(seconds[1:] or seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="+", choices=("eager", "graphs"))
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time by torch's profiler")
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    answers = context.SimpleQueue()
    worker = context.Process(target=serve, args=(arguments.modes, arguments.passes, arguments.profile, answers))
    worker.start()
    while answers.empty() and worker.is_alive():
        time.sleep(0.05)
    print("failed" if answers.empty() else json.dumps(answers.get()))
    worker.join()


if __name__ == "__main__":
    main()
