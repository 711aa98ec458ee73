"""What RandAugment draws, and where it runs. tests/ops checks the kernels against the reference and torchvision."""

import copy
import pickle
import re

import pytest
import torch

import pyccr
from pyccr import RandAugment
from tests.commands import ROOT
from tests.ops.compare import KernelCalls


def create_images(*shape, device="cpu"):
    return torch.randint(256, shape, dtype=torch.uint8, device=device)


def test_each_sample_has_its_own_draw_from_torchs_generator(device):
    augment, x = RandAugment().eval(), create_images(1, 3, 16, 16, device=device).expand(32, -1, -1, -1)
    torch.manual_seed(5)
    first, second = augment(x), augment(x)
    torch.manual_seed(5)
    assert torch.equal(augment(x, augment.draw(x)), first) and not torch.equal(first, second)
    assert len(first.unique(dim=0)) == 32


def test_cutout_is_gray_and_half_the_side():
    output = RandAugment(0)(torch.zeros(2000, 3, 8, 12, dtype=torch.uint8))
    assert output.unique().tolist() == [0, 127]
    assert output[:, 0].any(2).sum(1).unique().tolist() == [2, 3, 4]
    assert output[:, 0].any(1).sum(1).unique().tolist() == [3, 4, 5, 6]


def test_single_image_keeps_its_subclass_and_takes_the_kernel():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    augment, x = RandAugment(), create_images(3, 9, 9)
    draw = augment.draw(x)
    with KernelCalls() as kernels:
        output = augment(tv_tensors.Image(x), draw)
    assert type(output) is tv_tensors.Image and kernels.names == ["rand_augment"]
    assert torch.equal(output, augment(x[None], draw)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_output_has_no_gradient(dtype):
    output = RandAugment()(torch.rand(2, 3, 8, 8, dtype=dtype, requires_grad=True))
    assert output.dtype == dtype and not output.requires_grad


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(device, compiler, dynamic):
    augment = RandAugment()
    compiled = compiler(augment, fullgraph=True, dynamic=dynamic, backend="aot_eager" if dynamic else "inductor")
    for x in create_images(8, 3, 9, 10, device=device), torch.rand(5, 7, 12, 3, device=device).permute(0, 3, 1, 2):
        draw = augment.draw(x)
        assert torch.equal(compiled(x, draw), augment(x, draw))


def test_compiled_calls_draw_anew(compiler):
    compiled, x = compiler(RandAugment(), fullgraph=True, backend="aot_eager"), torch.rand(8, 3, 9, 10)
    assert not torch.equal(compiled(x), compiled(x))


def test_meta_tensors_and_vmap():
    augment, x, draw = RandAugment(), create_images(4, 3, 8, 8), torch.rand(4, 1, 6)
    assert augment(torch.empty(2, 3, 8, 8, device="meta")).shape == (2, 3, 8, 8)
    assert torch.equal(torch.vmap(augment)(x, draw), augment(x, draw[:, 0]))


def test_pickles_and_copies_after_a_call(device):
    augment, x = RandAugment(3, cutout=2), torch.rand(4, 3, 8, 8, device=device)
    draw = augment.draw(x)
    expected = augment(x, draw)
    for other in pickle.loads(pickle.dumps(augment)), copy.deepcopy(augment):
        assert torch.equal(other(x, draw), expected)


@pytest.mark.parametrize(("scale", "offset"), [(2, -1), (255, 0), (float("nan"), 0)])
def test_floats_of_another_range_are_an_error(device, scale, offset):
    augment, x = RandAugment(), torch.rand(4, 3, 8, 8, device=device)
    with pytest.raises(ValueError, match=r"values between 0 and 1, got .* normalize after the transform"):
        for _ in range(2):  # a GPU's second call reports the first one's values
            augment(x * scale + offset).cpu()
    assert augment(x).shape == x.shape


@pytest.mark.gpu
@pytest.mark.parametrize("side", [32, 224])
def test_no_host_sync_and_graph_replays_draw_anew(side):
    augment, x, graph = RandAugment(), torch.rand(16, 3, side, side, device="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        augment(x), augment(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        draw = augment.draw(x)
        output = augment(x, draw)
    draws = []
    for _ in range(2):
        x.uniform_()
        graph.replay()
        assert torch.equal(output, augment(x, draw))
        draws.append(draw.clone())
    assert not torch.equal(*draws)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RandAugment(-1), ValueError, "num_ops must be at least 0, got -1"),
        (lambda: RandAugment(2.0), TypeError, "num_ops must be an integer, got 2.0"),
        (lambda: RandAugment(cutout=16.0), ValueError, r"cutout \(a float is a fraction of the side\) .* got 16.0"),
        (lambda: RandAugment()([1.0]), TypeError, "x must be a tensor, got list"),
        (lambda: RandAugment()(torch.zeros(2, 3, 8, 8).long()), TypeError, "x must have one of .* got torch.int64"),
        (lambda: RandAugment()(torch.zeros(2, 8, 8, 3)), ValueError, r"1 or 3 channels .* got \[2, 8, 8, 3\]"),
        (lambda: RandAugment()(torch.zeros(2, 3, 0, 8)), ValueError, r"1 to 2\^30 pixels, got \[2, 3, 0, 8\]"),
        (lambda: RandAugment()(torch.zeros(2, 3, 4, 8, 8)), ValueError, r"x must be images \[N, C, H, W\]"),
        (lambda: RandAugment()(torch.zeros(2, 3, 8, 8), torch.zeros(2, 10)), ValueError, r"draw must be \[2, 6\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_manuals_example():
    names = {"pyccr": pyccr, "torch": torch}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "augment.md").read_text(), re.DOTALL)[1], names)
    assert names["inputs"].abs().max() <= 1 and names["moved_labels"].shape == names["labels"].shape
