"""Trains GANs whose transform cuts out a square, and measures how often their samples show one."""

import torch
import torch.nn.functional as F

import pyccr
from examples import gan
from examples.common import cli, report
from examples.common.runs import seed_with

FALSE_ALARMS = 0.01
BATCH = 250


def greyest(images, cutout):
    """For each image, the least mean |value| in a square of half the cutout's side: what a corner leaves of it."""
    window = max(1, min(cutout // 2, *images.shape[2:]))
    return F.avg_pool2d(images.abs().mean(1, keepdim=True), window, stride=1).amin((1, 2, 3))


class Detector:
    """Flags an image whose greyest square is nearer to zero than those of 99% of the real images."""

    def __init__(self, real, cutout):
        self.cutout = cutout
        values = torch.cat([greyest(part, cutout) for part in real.split(BATCH)])
        self.threshold = values.quantile(FALSE_ALARMS).clamp_min(1e-6)  # an exact square always counts

    def percent(self, batches):
        flags = torch.cat([greyest(images, self.cutout) < self.threshold for images in batches])
        return 100 * flags.float().mean().item()


def main():
    parser = gan.make_parser(__doc__, ["none", "cr", "bcr"])
    parser.add_argument("--cutout", type=cli.positive, default=8, help="the side of the square")
    options = parser.parse_args()
    experiment = gan.Experiment(options)
    real, detector = experiment.images.pixels, Detector(experiment.images.pixels, options.cutout)
    sizes = [len(part) for part in torch.arange(options.samples).split(BATCH)]
    rows, grids = [], {}
    for method in options.methods:
        runs, generators = experiment.train_seeds(method)
        seed_with("marks")
        shares = [detector.percent(experiment.generate(G, size) for size in sizes) for G in generators]
        each = ", ".join(f"{share:.1f}" for share in shares)
        rows.append({"Method": method, "% marked": report.spread(shares), "Each seed": each} | experiment.columns(runs))
        grids[method] = experiment.samples(generators[0])
    report.save_grids(grids, options.out / "cutout-samples.png", columns=8, across=3)
    cut = pyccr.Augment(flip=0, shift=0, cutout=options.cutout)
    check = (
        f"The detector flags {detector.percent(real.split(BATCH)):.1f}% of the training images, "
        f"and {detector.percent(map(cut, real.split(BATCH))):.1f}% after a cutout."
    )
    report.table(f"{experiment.caption} {check}", rows, options.out / "cutout.md")


if __name__ == "__main__":
    cli.start(main)
