"""Trains a GAN with each regularizer, and compares FID, Inception Score and time. It also runs under torchrun."""

import contextlib
import functools
import statistics

import torch
import torch.distributed as dist

import pyccr
from examples.common import cli, data, gan_training, penalties, quality, report
from examples.common.runs import Run, rank, seed_with
from pyccr.gan.regularizer import PRESETS

CONSISTENCY = {
    "cr": (pyccr.CR, ["lambda_real"]),
    "bcr": (pyccr.BCR, ["lambda_real", "lambda_fake"]),
    "zcr": (pyccr.ZCR, ["sigma", "lambda_dis", "lambda_gen"]),
    "icr": (pyccr.ICR, ["lambda_real", "lambda_fake", "sigma", "lambda_dis", "lambda_gen"]),
}
# name: (the penalty, its default weight)
BASELINES = {
    "gp": (penalties.gradient_penalty, 10),
    "dragan": (penalties.dragan, 10),
    "js": (penalties.jensen_shannon, 0.1),
}
METHODS = ["none", *CONSISTENCY, *BASELINES]


def unused_by(method):
    """The options that only other methods read."""
    own = {name: {"preset", *weights} for name, (_, weights) in CONSISTENCY.items()}
    own |= {name: {f"lambda_{name}"} for name in BASELINES} | {"none": set()}
    for name in "cr", "bcr", "icr":
        own[name] |= {"flip", "shift", "cutout", "noise"}
    return set().union(*own.values()) - own[method]


def make_parser(description, methods):
    parser = cli.parser(description)
    cli.add_comparison(parser, METHODS, methods, seeds=1)
    gan_training.add_options(parser, ["sndcgan", "resnet", "biggan"])
    parser.add_argument("--cuda-graph", action="store_true", help="capture the whole step and replay it")
    group = parser.add_argument_group("regularizers")
    group.add_argument("--preset", choices=PRESETS, default="sndcgan", help="the published weights")
    for name in CONSISTENCY["icr"][1]:
        group.add_argument(f"--{name.replace('_', '-')}", type=cli.weight, help="replaces the preset's")
    for name, (_, weight) in BASELINES.items():
        group.add_argument(f"--lambda-{name}", type=cli.weight, default=float(weight), help=f"the weight of {name}")
    cli.add_augment(group)
    quality.add_options(parser)
    parser.add_argument("--evaluations", type=cli.positive, default=1, help="scores in a run; the last is reported")
    return parser


class Experiment:
    """The data and the judge that several runs share."""

    def __init__(self, options):
        if options.cuda_graph and (not torch.cuda.is_available() or dist.is_initialized()):
            raise SystemExit("--cuda-graph needs a GPU and a single process")
        self.options, self.dataset = options, data.load(options.data, options.side, cli.device(), options.test_data)
        self.images, self.conditional = self.dataset.train, options.network == "biggan"
        if self.conditional:
            self.dataset.require_classes("--network biggan")
            self.images = self.images.of_classes(range(len(self.dataset.classes)))
        self.extractor = quality.extractor(options, self.dataset) if rank() == 0 else None
        self.judge = self.extractor and quality.Judge(self.extractor, self.dataset.test.pixels, options.samples)

    @property
    def caption(self):
        seeds = f"Seeds: {self.options.seeds}."
        return f"{seeds} FID and IS use the features of {self.extractor.name}." if self.extractor else seeds

    def regularizer(self, method, **more):
        kind, names = CONSISTENCY.get(method, (pyccr.CR, []))
        weights = {name: getattr(self.options, name) for name in names if getattr(self.options, name) is not None}
        weights = weights if names else {"lambda_real": 0}
        return kind.preset(self.options.preset, augment=cli.augment(self.options), **weights, **more)

    def draw(self, count):
        batch = self.images.draw(count)
        return batch if self.conditional else [batch.pixels]

    @torch.no_grad()
    def generate(self, G, count):
        _, *labels = self.draw(count)
        return G(torch.randn(count, self.options.latent, device=self.images.pixels.device), *labels)

    def score(self, G):
        return self.judge(functools.partial(self.generate, G))

    def samples(self, G, count=64):
        seed_with("samples")
        return self.generate(G, count)

    def train(self, method, seed, fused=True):
        """The run and its generator. Without `fused`: separate calls, torch's spectral norm and no kernel of ours."""
        options, processes = self.options, dist.get_world_size() if dist.is_initialized() else 1
        name = f"{method}{'' if fused else '-reference'}-seed{seed}"
        settings = cli.settings(options, self.dataset, unused_by(method), processes=processes)
        run = Run(options.out, name, seed, settings, quality.scoring(options))
        G, D = gan_training.networks(options, self.images.pixels, len(self.dataset.classes), fused)
        regularizer = self.regularizer(method, pair=fused)
        penalty = (BASELINES[method][0], getattr(options, f"lambda_{method}")) if method in BASELINES else (None, 0)
        with contextlib.nullcontext() if fused else pyccr.backends.reference_only():
            training = gan_training.Training(options, G, D, regularizer, self.draw, penalty)
            training.run(run, options.steps, self.score if self.extractor else None, options.evaluations)
        if rank() == 0:
            report.save_grid(self.samples(G), run.folder / "samples.png", columns=8)
        return run, G

    def train_seeds(self, method, fused=True):
        """The runs, and their generators."""
        return zip(*(self.train(method, seed, fused) for seed in range(self.options.seeds)))

    def columns(self, runs):
        """A table's cells for the runs of one method."""
        cells = {}
        if self.extractor:
            cells["FID"] = report.spread(run.last_scores["FID"] for run in runs)
            cells["FID of each seed"] = ", ".join(f"{run.last_scores['FID']:.1f}" for run in runs)
            cells["IS"] = report.spread((run.last_scores["IS"] for run in runs), 2)
        return cells | {"ms a step": f"{statistics.median(run.milliseconds for run in runs):.3g}"}


def compare(options):
    experiment = Experiment(options)
    runs, grids = {}, {}
    for method in options.methods:
        runs[method], generators = experiment.train_seeds(method)
        grids[method] = experiment.samples(generators[0], 36)
    if rank() > 0:
        return
    report.save_grids(grids, options.out / "gan-samples.png", columns=6, across=4)
    if experiment.extractor:
        curves = {name: {key: report.mean_curve(own, name) for key, own in runs.items()} for name in ("FID", "IS")}
        report.save_curves(curves, options.out / "gan-curves.png")
    rows = [{"Method": method} | experiment.columns(own) for method, own in runs.items()]
    report.table(experiment.caption, rows, options.out / "gan.md")


def main():
    options = make_parser(__doc__, ["icr"]).parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if cli.device().type == "cuda" else "gloo")
    compare(options)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    cli.start(main)
