"""A sample of FlagGems' operators, for packages.py. Each case runs torch's functions with FlagGems behind them."""

import torch
from torch.nn import functional

DEVICE = "cuda"


def random(*shape):
    return torch.randn(shape, device=DEVICE)


# Each operator's function, and the shapes of its arguments.
OPERATORS = {
    "softmax": (lambda x: x.softmax(1), (256, 4096)),
    "softmax of columns": (lambda x: x.softmax(0), (256, 512)),
    "log_softmax": (lambda x: x.log_softmax(1), (256, 1000)),
    "layer_norm": (lambda x, w, b: functional.layer_norm(x, w.shape, w, b), (256, 2048), (2048,), (2048,)),
    "group_norm": (lambda x, w, b: functional.group_norm(x, 4, w, b), (8, 16, 256), (16,), (16,)),
    "var_mean": (lambda x: torch.var_mean(x, 1), (256, 2048)),
    "std": (lambda x: x.std(1), (256, 2048)),
    "vector_norm": (lambda x: torch.linalg.vector_norm(x, dim=1), (256, 2048)),
    "count_nonzero": (lambda x: (x > 0).count_nonzero(1), (256, 2048)),
    "argmin": (lambda x: x.argmin(1), (256, 2048)),
    "triu": (torch.triu, (512, 512)),
    "triu of a batch": (torch.triu, (8, 128, 128)),
    "kron": (torch.kron, (16, 16), (32, 32)),
    "vstack": (lambda a, b: torch.vstack([a, b]), (256, 512), (128, 512)),
    "upsample_nearest1d": (lambda x: functional.interpolate(x, scale_factor=2), (4, 16, 512)),
    "upsample_nearest2d": (lambda x: functional.interpolate(x, scale_factor=2), (4, 16, 32, 32)),
    "upsample_nearest3d": (lambda x: functional.interpolate(x, scale_factor=2), (2, 8, 8, 16, 16)),
    "amax": (lambda x: x.amax(1), (256, 2048)),
    "sum": (lambda x: x.sum(1), (256, 2048)),
    "cumsum": (lambda x: x.cumsum(1), (256, 2048)),
    "gelu": (functional.gelu, (256, 2048)),
    "silu": (functional.silu, (256, 2048)),
    "mul": (torch.mul, (256, 2048), (2048,)),
    "topk": (lambda x: x.topk(4), (64, 256)),
}


def case(name):
    def run():
        """Call the operator twice, since FlagGems launches the second time from what it read of the first."""
        import flag_gems

        function, *shapes = OPERATORS[name]
        calls = [[random(*shape) for shape in shapes] for _ in range(2)]
        with flag_gems.use_gems():
            results = [function(*arguments) for arguments in calls]
        return [tensor for result in results for tensor in (result if isinstance(result, tuple) else [result])]

    run.__name__ = name
    return run


CASES = list(map(case, OPERATORS))
