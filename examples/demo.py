"""Trains a small GAN with ICR on half of the classes, then adapts its frozen generator to the rest with mAdaFM."""

import copy

import torch
from torch import nn

import pyccr
from benchmarks.glance import speeds
from examples.common import cli, data, gan_training, report
from examples.common.runs import Run, seed_with


def halves(images, labels):
    """The first and the second half of the classes or, without classes, of the images."""
    if len(images) < 2:
        raise SystemExit("the demo needs at least two images")
    classes = int(labels.max()) + 1
    first = labels < classes // 2 if classes > 1 else torch.arange(len(images), device=labels.device) % 2 == 0
    return data.Images(images, labels).at(first), data.Images(images, labels).at(~first)


def with_styles(G):
    """A copy of G with frozen weights, in which only mAdaFM's styles and BatchNorm's few values train."""
    wrappers = {nn.Linear: pyccr.MFiLM, nn.Conv2d: pyccr.MAdaFM, nn.ConvTranspose2d: pyccr.MAdaFM}
    return nn.Sequential(*(wrappers.get(type(layer), copy.deepcopy)(layer) for layer in G))


def count(net):
    return sum(parameter.numel() for parameter in net.parameters() if parameter.requires_grad)


def main():
    parser = cli.parser(__doc__)
    gan_training.add_options(parser, ["sndcgan"])
    cli.add_augment(parser)
    options, device = parser.parse_args(), cli.device()
    dataset = data.load(options.data, options.side, device, options.test_data)
    source, target = halves(*dataset.train)
    icr = pyccr.ICR(augment=cli.augment(options))

    def train(G, run, images):
        training = gan_training.Training(options, G, D, icr, lambda count: [images.draw(count).pixels])
        training.run(run, options.steps)

    run = Run(options.out, "icr", 0, cli.settings(options, dataset))
    G, D = gan_training.networks(options, source.pixels)
    train(G, run, source)
    adapted = with_styles(G)
    train(adapted, Run(options.out, "madafm", 1, cli.settings(options, dataset)), target)

    seed_with("samples")
    with torch.no_grad():
        z = torch.randn(48, options.latent, device=device)
        rows = source.draw(16).pixels, G(z), target.draw(16).pixels, adapted(z)
    report.save_grid(torch.cat(rows), options.out / "demo.png", columns=16)
    print(f"\nWrote {options.out / 'demo.png'}: for each stage, one row of real images and three of generated ones.")
    print(f"The second stage trained {count(adapted):,} values; the generator has {count(G):,}.")
    print(speeds(device))


if __name__ == "__main__":
    cli.start(main)
