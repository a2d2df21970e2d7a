"""What the tests that run on an operation, a kernel and a function share."""

import pytest
from both_targets import AsFunction, AsKernel, AsOperation, block_of
from support import DEVICE

import tuner
from tuner.workers.worker import Failure


@pytest.fixture(params=[AsOperation, AsKernel, AsFunction], ids=["operation", "kernel", "function"])
def target(request):
    tuner.configure(on_miss="tune")
    return request.param


def with_largest_block_fastest(simulator):
    """Put a simulator on this machine's device, and time plans by their block. Its `failures` make a block fail."""

    def time(problem, plan, device):
        if failure := simulator.failures.get(block := block_of(plan)):
            raise Failure(failure, "planted")
        return 1000 / block

    simulator.devices, simulator.time, simulator.failures = [DEVICE], time, {}
    return simulator
