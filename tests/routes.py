"""For tests of what surrounds a launch, which need neither the interpreter's time nor a compile."""

import pytest
import torch

from tuner.runtime import devices


@pytest.fixture
def on_torch(monkeypatch):
    """CPU tensors run the operations' torch instances, as they do without the interpreter."""
    monkeypatch.setattr(devices, "interpreting", lambda: False)


in_torch = pytest.mark.usefixtures("on_torch")


@pytest.fixture
def on_a_gpu_or_torch(request):
    if not torch.cuda.is_available():
        request.getfixturevalue("on_torch")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()
