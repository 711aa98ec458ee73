"""A sequence of tasks, each a few classes, and the source GAN that comes before them."""

import functools

import torch

import pyccr
from examples.common import cli, data, gan_training, penalties
from examples.common.runs import Run

# For the digits' source and then each task: the colours of the strokes and of the ground.
PAINTS = [
    ((1, 1, 1), (-1, -1, -1)),
    ((-0.9, -0.7, 0.3), (0.9, 0.85, 0.6)),
    ((1, 0.1, 0.7), (-0.8, -0.9, -0.5)),
    ((0.9, 0.9, 0.3), (-0.7, -0.2, -0.5)),
]


def add_options(parser):
    gan_training.add_options(parser, ["sndcgan", "gpgan"])
    add = parser.add_argument_group("tasks").add_argument
    add("--tasks", type=cli.positive, default=3, help="they take the last classes, and the source the others")
    add("--classes-per-task", type=cli.positive, default=2, help="the generator is conditional on these")
    add("--steps", type=cli.positive, default=500, help="G's steps for each task")
    add("--source-steps", type=cli.positive, default=1250, help="steps for the source, which all seeds share")
    add("--lambda-r1", type=cli.weight, default=0.0, help="the weight of the R1 penalty")
    add("--frozen", nargs="+", help="names of G's layers that GAN Memory leaves alone")
    add("--modulate-d", action="store_true", help="GAN Memory trains D's head and AdaFM styles, not all of D")
    add("--energy", type=cli.fraction, default=0.8, help="the share of the singular values that compression keeps")
    add("--nuclear-weight", type=cli.weight, default=1.0, help="scales the authors' low-rank penalty")
    add("--replay-weight", type=cli.weight, default=100.0, help="the weight of MeRGAN's replay alignment")


class Sequence:
    """The tasks' images, and the source GAN, which it trains. Labels count from 0 across the tasks."""

    def __init__(self, options, dataset, unused=()):
        self.options, self.size = options, options.classes_per_task
        dataset.require_classes(f"a source and {options.tasks} tasks of {self.size}", options.tasks * self.size + 1)
        self.first_class = len(dataset.classes) - options.tasks * self.size
        self.dataset = dataset if options.data else self._painted(dataset)
        self.unused = {*unused, "frozen", "modulate_d", "energy", "nuclear_weight", "replay_weight"}
        self.tasks = range(options.tasks)
        self.names = [" + ".join(dataset.classes[self.first_class :][t * self.size :][: self.size]) for t in self.tasks]
        self.device = dataset.train.pixels.device

    def _painted(self, dataset):
        def paint(pixels, labels):
            groups = ((labels - self.first_class) // self.size + 1).clamp_min(0) % len(PAINTS)
            stroke, ground = pixels.new_tensor(PAINTS)[groups, :, :, None, None].unbind(1)
            return data.Images(torch.lerp(ground, stroke, (pixels + 1) / 2), labels).to(pixels.device)

        train, test = paint(*dataset.train), paint(*dataset.test)
        return dataset._replace(
            train=train, test=test, fingerprint=f"{dataset.fingerprint} {self.first_class} {self.size}"
        )

    def images(self, part, first, last=None):
        """The images of these tasks, from `dataset.train` or `dataset.test`."""
        start, stop = first * self.size, ((first if last is None else last) + 1) * self.size
        pixels, labels = part.of_classes(range(self.first_class + start, self.first_class + stop))
        return data.Images(pixels, labels - self.first_class)

    def latents(self, count):
        return torch.randn(count, self.options.latent, device=self.device)

    def new_run(self, name, seed, used=(), unused=()):
        settings = cli.settings(self.options, self.dataset, self.unused - set(used) | set(unused))
        return Run(self.options.out, name, seed, settings)

    def training(self, G, D, draw, **more):
        r1 = (penalties.r1 if self.options.lambda_r1 else None, self.options.lambda_r1)
        return gan_training.Training(self.options, G, D, pyccr.CR(lambda_real=0), draw, r1, **more)

    @functools.cached_property
    def source(self):
        """G and D, trained without labels on the classes before the tasks' and on images without a class."""
        images = self.dataset.train.at(self.dataset.train.labels < self.first_class)
        run = self.new_run("source", 0, unused=["steps"])
        G, D = gan_training.networks(self.options, images.pixels)
        training = self.training(G, D, lambda count: [images.draw(count).pixels])
        training.run(run, self.options.source_steps)
        return G, D
