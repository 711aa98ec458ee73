"""Runs the code in the recipes and the README."""

import re

import pytest
import torch
import torch.nn.functional as F

import pyccr
from pyccr import models
from tests.commands import ROOT
from tests.gan import hosts
from tests.gan.separate import calls_made


def blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def recipe(heading, **names):
    section = (ROOT / "docs" / "recipes.md").read_text().split(f"\n## {heading}\n")[1]
    names |= {"pyccr": pyccr, "torch": torch, "F": F}
    exec(blocks(section)[0], names)
    return names


def assert_trains(loss, trained):
    trained.zero_grad()
    loss.backward()
    assert all(p.grad.isfinite().all() for p in trained.parameters())
    assert sum(p.grad.abs().sum() for p in trained.parameters()) > 0


def test_dcgan():
    names, D, G = recipe("DCGAN"), hosts.DCGAN(), hosts.dcgan_generator()
    assert_trains(names["discriminator_loss"](D, G, torch.randn(4, 3, 8, 8)), D)
    assert calls_made(names["bcr"]) == 1 and G[0].weight.grad is None


def test_stylegan2():
    names, G, real = recipe("StyleGAN2"), hosts.StyleGenerator(side=16), torch.randn(4, 3, 16, 16)
    D = torch.nn.Sequential(torch.nn.AvgPool2d(2), hosts.DISCRIMINATORS["minibatch deviation"][0]())
    for step, calls in (0, 2), (1, 1):
        assert_trains(names["discriminator_loss"](D, G, real, step), D)
        assert calls_made(names["icr"]) == calls
    assert_trains(names["generator_loss"](D, G, real), G)


def test_conditional():
    names, D, G = recipe("Conditional GANs"), models.BigGANDiscriminator(width=8), models.BigGANGenerator(width=8)
    assert_trains(names["discriminator_loss"](D, G, torch.randn(2, 3, 32, 32), torch.tensor([3, 9])), D)
    assert calls_made(names["icr"]) == 1


def test_one_side_at_a_time():
    names, D = recipe("One side at a time"), hosts.critic()
    names["accumulate_discriminator_gradients"](D, *torch.randn(3, 4, 3, 8, 8))
    assert calls_made(names["icr"]) == 1 and all(parameter.grad.any() for parameter in D.parameters())


def test_pix2pix():
    names, layer = recipe("pix2pix"), torch.nn.Conv2d(6, 1, 3)
    loss = names["discriminator_loss"](lambda *images: layer(torch.cat(images, 1))[:, 0], *torch.randn(3, 4, 3, 8, 8))
    assert_trains(loss, layer)
    assert calls_made(names["bcr"]) == 1


@pytest.mark.filterwarnings("ignore")
def test_lightning():
    lightning = pytest.importorskip("lightning")
    gan = recipe("Lightning", lightning=lightning)["GAN"](
        models.SNDCGANDiscriminator(4, 8), models.SNDCGANGenerator(128, 4, 8)
    )
    before = [next(net.parameters()).clone() for net in (gan.D, gan.G)]
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(gan, torch.utils.data.DataLoader(torch.randn(8, 3, 8, 8), 4))
    assert not any(torch.equal(next(net.parameters()), old) for net, old in zip((gan.D, gan.G), before))
    assert set(trainer.callback_metrics) == {"real", "fake", "dis", "gen"} and calls_made(gan.icr) == 1


def test_the_readmes_first_example():
    names = {}
    exec(blocks((ROOT / "README.md").read_text())[0], names)
    assert calls_made(names["bcr"]) == 1 and all(p.grad.isfinite().all() for p in names["D"].parameters())


def test_the_gan_pages_example():
    G, D, y = models.BigGANGenerator(width=4), models.BigGANDiscriminator(width=4), torch.tensor([1, 2])
    names = {"G": G, "D": D, "y": y, "y_fake": y, "z": torch.randn(2, 128), "real": torch.randn(2, 3, 32, 32)}
    exec(blocks((ROOT / "docs" / "gan.md").read_text())[0], names | {"pyccr": pyccr, "torch": torch, "F": F})
    assert all(p.grad is not None for p in [*G.parameters(), *D.parameters()])


def test_every_public_name_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [name for module in (pyccr, pyccr.ops, models) for name in module.__all__ if name not in manual] == []
