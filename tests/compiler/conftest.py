import pytest
import torch

from pyccr.compiler import convolutions


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.fixture(params=["weight", "feature map"])
def filtered_operand(request, monkeypatch):
    """Each form of the folded convolution, whichever the device would select."""
    monkeypatch.setattr(convolutions, "should_filter_weight", lambda *arguments: request.param == "weight")
    return request.param
