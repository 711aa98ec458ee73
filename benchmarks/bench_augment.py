import functools
import importlib.util

import pytest
import torch

import pyccr
from benchmarks import peers
from benchmarks import rand_augment_baselines as baselines
from benchmarks.cases import over


def kornia_flip_and_shift():
    import kornia.augmentation as K

    return torch.nn.Sequential(
        K.RandomHorizontalFlip(), K.RandomAffine(0, (1 / 8, 1 / 8), resample="nearest", padding_mode="reflection", p=1)
    )


@over((64, 3, 32, 32), (32, 3, 128, 128), (16, 3, 256, 256))
def test_paired_batch(compare, device, images):
    real, fake, augment = images.make(device), images.make(device), pyccr.Augment()
    best = peers.best_paired_batch
    others = {
        "usual": peers.paired_with(peers.usual_flip_and_shift),
        "best eager": best,
        "compile": torch.compile(best),
    }
    if importlib.util.find_spec("kornia") and real.dtype == torch.float32:
        others["Kornia"] = peers.paired_with(kornia_flip_and_shift())
    compare(
        "paired_batch",
        lambda: pyccr.ops.paired_batch(real, fake, augment),
        {name: functools.partial(peer, real, fake) for name, peer in others.items()},
        target=4,
        moved_bytes=6 * real.nbytes,
    )


@over((64, 3, 32, 32), (32, 3, 128, 128), (16, 3, 256, 256))
def test_diffaugment(compare, device, images):
    x = images.make(device).requires_grad_()
    best = peers.best_diffaugment
    others = {"usual": peers.usual_diffaugment, "best eager": best, "compile": torch.compile(best)}
    compare(
        "color,translation,cutout, with backward",
        peers.with_backward(pyccr.Augment.from_policy("color,translation,cutout"), x),
        {name: peers.with_backward(peer, x) for name, peer in others.items()},
        target=5,
        moved_bytes=4 * x.nbytes,
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=["uint8", "fp32"])
@pytest.mark.parametrize(
    ("shape", "target"), [((448, 3, 32, 32), 8), ((32, 3, 224, 224), 3)], ids=["448x3x32x32", "32x3x224x224"]
)
def test_rand_augment(compare, device, request, shape, target, dtype):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    pixels = torch.randint(256, shape, dtype=torch.uint8, device=device)
    x = pixels if dtype is torch.uint8 else pixels / 255
    compare(
        f"RandAugment at {shape[2]}x{shape[3]}, one core",
        functools.partial(pyccr.RandAugment(), x),
        {
            "Pillow": functools.partial(baselines.rand_augment_with_pillow, baselines.convert_to_pillow(pixels)),
            "torchvision": functools.partial(baselines.rand_augment_with_torchvision, x),
        },
        target=target,
        moved_bytes=2 * x.nbytes,
    )
