import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pyccr import AdaFM, FiLM, MAdaFM, MFiLM


class DoubledConv(nn.Conv2d):
    def forward(self, x, gain=2):
        return super().forward(x) * gain


CASES = {
    "conv1d": (MAdaFM, lambda: nn.Conv1d(4, 6, 3), (2, 4, 7), (6, 4)),
    "conv2d": (MAdaFM, lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 5, 5), (6, 4)),
    "conv3d": (MAdaFM, lambda: nn.Conv3d(4, 1, 2, bias=False), (2, 4, 3, 3, 3), (1, 4)),
    "transposed": (MAdaFM, lambda: nn.ConvTranspose2d(4, 6, 4, 2, 1), (2, 4, 5, 5), (4, 6)),
    "grouped": (MAdaFM, lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), (6, 2)),
    "1x1": (MAdaFM, lambda: nn.Conv2d(4, 6, 1), (2, 4, 5, 5), (6,)),
    "subclass": (MAdaFM, lambda: DoubledConv(4, 6, 3), (2, 4, 5, 5), (6, 4)),
    "hook": (MAdaFM, lambda: nn.utils.spectral_norm(nn.Conv2d(4, 6, 3)), (2, 4, 5, 5), (6, 4)),
    "parametrized": (MFiLM, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6)), (2, 4), (6,)),
    "linear": (MFiLM, lambda: nn.Linear(4, 6), (2, 4), (6,)),
    "plain": (AdaFM, lambda: nn.Conv2d(4, 6, 3), (2, 4, 5, 5), (6, 4)),
}


@pytest.mark.parametrize("case", CASES)
def test_starts_at_the_source_and_trains_only_the_style(case, device):
    layer_class, create_layer, shape, style_shape = CASES[case]
    source, x = create_layer().to(device), torch.randn(shape, device=device)
    source(x)
    layer = layer_class(source.eval())
    assert layer.scale.shape == layer.shift.shape == style_shape
    expected, start = source(x), copy.deepcopy(layer.state_dict())
    assert_close(layer(x), expected)

    optimizer = torch.optim.AdamW(layer.requires_grad_(True).parameters(), lr=0.1)
    layer(x).square().sum().backward()
    optimizer.step()
    changed_keys = {key for key, value in layer.state_dict().items() if not torch.equal(value, start[key])}
    assert changed_keys == set(dict(layer.named_parameters()))
    assert len(changed_keys) == (2 if source.bias is None else 3)
    assert torch.equal(source(x), expected)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


@pytest.mark.parametrize("layer_class", [MAdaFM, AdaFM])
def test_weight_follows_the_formula_after_an_edit(layer_class):
    conv, x = nn.Conv2d(3, 5, 3, stride=2), torch.randn(2, 3, 7, 7)
    layer = layer_class(conv)
    layer(x)
    for parameter in layer.parameters():
        parameter.data.normal_()
    weight = conv.weight
    if layer_class is MAdaFM:
        weight = (weight - weight.mean((2, 3), keepdim=True)) / weight.std((2, 3), keepdim=True)
    assert_close(layer.weight, weight * layer.scale[..., None, None] + layer.shift[..., None, None])
    assert_close(layer(x), F.conv2d(x, layer.weight, conv.bias + layer.bias_shift, layer.stride))


def test_a_subclass_keeps_its_arguments_through_pickle_and_compile(compiler):
    source, x = DoubledConv(2, 3, 3), torch.randn(1, 2, 4, 4)
    layer = pickle.loads(pickle.dumps(MAdaFM(source)))
    assert_close(layer(x, gain=5), source(x, gain=5))
    layer.scale.data.mul_(3)
    assert_close(compiler(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


def test_zero_filters_stay_finite_and_trainable():
    conv = nn.Conv2d(2, 3, 3)
    nn.init.zeros_(conv.weight)
    layer = MAdaFM(conv)
    layer(torch.randn(1, 2, 4, 4)).sum().backward()
    assert not layer.weight.any() and layer.scale.grad.isfinite().all() and layer.shift.grad.all()


def test_film_scales_and_shifts_channels():
    film, x = FiLM(3), torch.randn(2, 3, 4)
    assert torch.equal(film(x), x)
    film.scale.data, film.shift.data = torch.tensor([1.0, 2, 3]), torch.tensor([0.0, 0, 1])
    assert_close(film(x)[:, 2], 3 * x[:, 2] + 1)
    with pytest.raises(ValueError, match=r"\[N, 3, ...\], got \[2, 1\]"):
        film(torch.ones(2, 1))


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        ("conv", TypeError, "must be an nn.Module"),
        (nn.ReLU(), ValueError, "no single weight"),
        (nn.BatchNorm2d(3), ValueError, "no filters"),
        (nn.Linear(1, 4), ValueError, "no deviation"),
        (nn.LazyLinear(4), ValueError, "not initialized"),
        (MFiLM(nn.Linear(2, 2)), ValueError, "already modulated"),
    ],
)
def test_unsupported_layers_are_refused(layer, error, message):
    with pytest.raises(error, match=message):
        MAdaFM(layer)
