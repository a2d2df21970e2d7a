"""Measure the split-K example beside `torch.matmul`, and a function's hit: `python results/functions.py OUT.csv`."""

import csv
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton

import tuner

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from split_k import matmul

SHAPES = [
    (16, 32, 32768),
    (16, 128, 65536),
    (64, 64, 131072),
    (64, 256, 16384),
    (16, 4096, 4096),
    (16, 4096, 14336),
    (1024, 1024, 1024),
]


def beside_torch(m, n, k):
    """Each side as a CUDA graph: the median of 7 turns of Triton's `do_bench`."""
    a, b = torch.randn(m, k, device="cuda").bfloat16(), torch.randn(k, n, device="cuda").bfloat16()
    matmul(a, b)
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, function in zip(graphs, (matmul, torch.matmul), strict=True):
        function(a, b)
        with torch.cuda.graph(graph):
            function(a, b)
    turns = [[triton.testing.do_bench(each.replay, 1, 10, return_mode="median") for each in graphs] for _ in range(7)]
    times = [f"{1000 * statistics.median(each):.2f}" for each in zip(*turns, strict=True)]
    return "us (peer: torch.matmul)", f"{m}x{n}x{k}", matmul.best_config.kwargs["USE"], *times


def host():
    """A function of three tensors and a number that does nothing: the median of 41 interleaved loops of 1,000."""

    def plain(a, b, c, n, BLOCK=1):
        return n

    tuned, x = tuner.autotune(tuner.configs(BLOCK=[1, 2]), ["a", "n"])(plain), torch.ones(8, 8, device="cuda")
    samples = {tuned: [], plain: []}
    for _ in range(42):
        for function, own in samples.items():
            start = time.perf_counter()
            for _ in range(1000):
                function(x, x, x, 8)
            own.append(1000 * (time.perf_counter() - start))
    return "host us (peer: undecorated)", "", "", *(f"{statistics.median(own[1:]):.2f}" for own in samples.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tuner.configure(db=f"{folder}/functions.db")
        rows = [("measure", "case", "winner", "ours", "peer"), *(beside_torch(*each) for each in SHAPES), host()]
    with Path(sys.argv[1]).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    print(Path(sys.argv[1]).read_text())
