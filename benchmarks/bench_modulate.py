import pytest
import torch

import pyccr
from benchmarks import peers


def normalized(weight):
    return (weight - weight.mean((2, 3), keepdim=True)) / weight.std((2, 3), keepdim=True)


def usual_modulate(normalized, scale, shift):
    return normalized * scale.unsqueeze(2).unsqueeze(3) + shift.unsqueeze(2).unsqueeze(3)


def styles_for(weight):
    return [torch.randn(weight.shape[:2], device=weight.device, requires_grad=True) for _ in range(2)]


def least_bytes(weight):
    """Forward: the weight, two styles and the result. Backward: the weight, its gradient and two style gradients."""
    return 4 * (weight.nbytes + weight[..., 0, 0].nbytes)


@pytest.mark.parametrize("channels", [64, 128, 256, 512, 1024], ids=lambda channels: f"{channels}x{channels}x3x3")
def test_modulate(compare, device, channels):
    weight = torch.randn(channels, channels, 3, 3, device=device)
    styles = styles_for(weight)
    others = {"usual": usual_modulate, "best eager": peers.best_modulate, "compile": torch.compile(peers.best_modulate)}
    compare(
        "mAdaFM weight, with backward",
        peers.with_backward(pyccr.ops.modulate, weight, *styles),
        {name: peers.with_backward(peer, normalized(weight), *styles) for name, peer in others.items()},
        target=2,
        moved_bytes=least_bytes(weight),
    )
