import pytest
import torch

from benchmarks.peers import usual_spectral_norm
from pyccr import models, ops


def contest(compare, weights):
    layers = [(w.requires_grad_(), *(torch.rand(n).to(w) for n in w.flatten(1).shape)) for w in weights]
    upstream = [torch.randn_like(weight) for weight in weights]

    def with_backward(function):
        return lambda: torch.autograd.grad(function(layers), weights, upstream)

    compare(
        "spectral_norm, with backward",
        with_backward(lambda layers: ops.spectral_norm(layers).weights),
        {"eager": with_backward(usual_spectral_norm), "compile": with_backward(torch.compile(usual_spectral_norm))},
        target=2,
        moved_bytes=5 * sum(weight.nbytes for weight in weights),
    )


@pytest.mark.parametrize("network", ["SNDCGAN", "ResNet"])
def test_spectral_norm(compare, device, network):
    D = getattr(models, f"{network}Discriminator")().to(device)
    contest(compare, [weight.detach() for name, weight in D.named_parameters() if name.endswith("weight_orig")])
