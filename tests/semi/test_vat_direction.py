import pytest
import torch

pytest.importorskip("torchvision")
from benchmarks.vat_direction import INPUTS, mean_cosine, trained


@pytest.fixture(scope="module")
def network_and_images():
    model, x = trained(width=8, steps=250)
    return model, x[:99]


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize(("dtype", "least"), [(None, 0.95), (torch.bfloat16, 0.85), (torch.float16, 0.85)], ids=str)
def test_cosine_with_the_float64_direction(network_and_images, inputs, dtype, least):
    assert mean_cosine(*network_and_images, inputs, dtype) >= least
