"""Trains each method and a supervised baseline with few labels, and compares their test errors."""

import statistics

import torch
import torch.nn.functional as F

import pyccr
from examples.common import classifiers, cli, data, report
from examples.common.runs import Run
from pyccr.models import ConvLarge

WHITENING_FLOOR = 1e-5

# Each method returns a function from a batch to its logits and weighted penalty, and its module with state, if it has
# one. A batch starts with the len(y) labelled images.


def supervised(model, augment, options, shape):
    return lambda x, y, indices: (model(augment(x[: len(y)])), x.new_zeros(())), None


def adversarial(model, augment, options, shape):
    attack = pyccr.AdversarialTraining(options.eps)

    def step(x, y, indices):
        x = augment(x[: len(y)])
        return model(x), options.adversarial_weight * attack(model, x, y).penalty

    return step, None


def pi_model(model, augment, options, shape):
    pi = pyccr.PiModel(augment)

    def step(x, y, indices):
        out = pi(model, x)
        return out.logits, options.mse_weight * out.penalty

    return step, None


def temporal_ensembling(model, augment, options, shape):
    ensemble = pyccr.TemporalEnsemble(*shape, alpha=options.alpha).to(next(model.parameters()).device)

    def step(x, y, indices):
        logits = model(augment(x))
        return logits, options.mse_weight * ensemble(logits, indices).penalty

    return step, ensemble


def mean_teacher(model, augment, options, shape):
    pair = pyccr.MeanTeacher(model, decay=options.decay, augment=augment)

    def step(x, y, indices):
        out = pair(x)
        return out.logits, options.mse_weight * out.penalty

    return step, pair


def virtual_adversarial(model, augment, options, shape, entropy=0):
    vat = pyccr.VAT(options.eps, entropy=entropy)

    def step(x, y, indices):
        x = augment(x)
        logits = model(x)
        return logits, options.adversarial_weight * vat(model, x, logits=logits).penalty

    return step, None


def with_entropy(model, augment, options, shape):
    return virtual_adversarial(model, augment, options, shape, options.entropy_weight)


# name: (the method, the options that are its own)
METHODS = {
    "supervised": (supervised, []),
    "adversarial": (adversarial, ["eps", "adversarial_weight"]),
    "pi": (pi_model, ["mse_weight"]),
    "temporal-ensemble": (temporal_ensembling, ["mse_weight", "alpha"]),
    "mean-teacher": (mean_teacher, ["mse_weight", "decay"]),
    "vat": (virtual_adversarial, ["eps", "adversarial_weight"]),
    "vat-entmin": (with_entropy, ["eps", "adversarial_weight", "entropy_weight"]),
}


def parse():
    parser = cli.parser(__doc__)
    cli.add_comparison(parser, METHODS, METHODS, seeds=5)
    add = parser.add_argument
    add(
        "--labels",
        type=cli.positive,
        default=50,
        help="labelled images, as many of each class; each seed draws its own",
    )
    add("--network", choices=["small", "convlarge"], default="small", help="three layers, or the papers' network")
    add("--width", type=cli.positive, default=16, help="channels of the first layer")
    add("--whiten", action="store_true", help="ZCA-whiten the images")
    add("--steps", type=cli.positive, default=1000, help="training steps")
    add("--batch", type=cli.plural, nargs=2, default=[20, 60], help="labelled and unlabelled images a step")
    add("--rate", type=cli.weight, default=3e-3, help="Adam's learning rate")
    add("--ramp-up", type=cli.fraction, default=0.4, help="the share of the steps over which the penalty ramps up")
    add("--ramp-down", type=cli.fraction, default=0.25, help="the last share, over which the rate ramps down")
    add("--mse-weight", type=cli.weight, default=30.0, help="the top weight for pi, temporal-ensemble and mean-teacher")
    add("--alpha", type=cli.fraction, default=0.6, help="the decay of the temporal ensemble")
    add("--decay", type=cli.fraction, default=0.99, help="the decay of the teacher")
    add("--eps", type=cli.weight, default=3.0, help="the length of an adversarial perturbation")
    add("--adversarial-weight", type=cli.weight, default=1.0, help="the top weight for adversarial and vat")
    add("--entropy-weight", type=cli.weight, default=1.0, help="the entropy's weight within vat-entmin's penalty")
    add("--evaluations", type=cli.positive, default=10, help="points of the error's curve; the last is reported")
    cli.add_augment(parser)
    parser.set_defaults(noise=0.15)
    return parser.parse_args()


def whitened(dataset):
    """ZCA, with the statistics of the training images."""
    rows = dataset.train.pixels.flatten(1)
    mean = rows.mean(0)
    variances, axes = torch.linalg.eigh(rows.T.cov().double())
    matrix = ((axes * (variances.clamp_min(0) + WHITENING_FLOOR).rsqrt()) @ axes.T).float()
    train, test = (
        data.Images(((pixels.flatten(1) - mean) @ matrix).view(pixels.shape), labels).to(pixels.device)
        for pixels, labels in (dataset.train, dataset.test)
    )
    return dataset._replace(train=train, test=test)


def choose_labelled(dataset, count):
    """The places of the training images that keep their label."""
    each, left_over = divmod(count, len(dataset.classes))
    if left_over:
        raise SystemExit(f"--labels must be a multiple of the {len(dataset.classes)} classes, got {count}")
    labels, chosen = dataset.train.labels.cpu(), []
    for label, name in enumerate(dataset.classes):
        places = (labels == label).nonzero()[:, 0]
        if len(places) < each:
            raise SystemExit(f"--labels {count} needs {each} training images of each class; {name!r} has {len(places)}")
        chosen.append(places[torch.randperm(len(places))[:each]])
    return torch.cat(chosen)


def network(options, dataset):
    pixels, classes = dataset.train.pixels, len(dataset.classes)
    if options.network == "small":
        return classifiers.small_network(pixels, classes, options.width)
    model = ConvLarge(classes, pixels.shape[1], options.width, noise=0)  # the transform adds the noise
    return model.to(pixels.device, memory_format=torch.channels_last)


def train(name, seed, options, dataset):
    method, own = METHODS[name]
    unused = {option for _, others in METHODS.values() for option in others} - set(own)
    run = Run(options.out, f"{name}-seed{seed}", seed, cli.settings(options, dataset, unused))
    labelled, model, steps = choose_labelled(dataset, options.labels), network(options, dataset), options.steps
    samples = len(dataset.train.labels)
    forward, module = method(model, cli.augment(options), options, (samples, len(dataset.classes)))
    descent = classifiers.Descent(model, options.rate, steps, options.ramp_down)
    has_teacher = isinstance(module, pyccr.MeanTeacher)

    def step(t):
        chosen = labelled[torch.randperm(len(labelled))[: options.batch[0]]]
        indices = torch.cat([chosen, torch.randint(samples, options.batch[1:])])
        y = dataset.train.labels[chosen]
        logits, penalty = forward(dataset.train.pixels[indices], y, indices)
        loss = F.cross_entropy(logits[: len(y)], y)
        descent.step(t, loss + pyccr.ramp_up(t, options.ramp_up * steps) * penalty)
        if has_teacher:
            module.update()
        return {"loss": loss, "penalty": penalty}

    def score():
        return {"error in %": classifiers.error(module.teacher if has_teacher else model, dataset.test)}

    run.train(step, steps, [model, descent.optimizer, *([module] if module else [])], score, options.evaluations)
    return run


def main():
    options = parse()
    dataset = data.load(options.data, options.side, cli.device(), options.test_data)
    dataset.require_classes("a classifier")
    if options.whiten:
        dataset = whitened(dataset)
    rows, curves = [], {}
    for name in options.methods:
        runs = [train(name, seed, options, dataset) for seed in range(options.seeds)]
        errors = [run.last_scores["error in %"] for run in runs]
        curves[name] = report.mean_curve(runs, "error in %")
        rows.append(
            {
                "Method": name,
                "Error in %": report.spread(errors),
                "Each seed": ", ".join(f"{error:.1f}" for error in errors),
                "ms a step": f"{statistics.median(run.milliseconds for run in runs):.3g}",
            }
        )
        print(f"{name}: {rows[-1]['Error in %']}% error")
    report.save_curves({"test error in %": curves}, options.out / "semi-curves.png")
    caption = f"Test error after the last step, with {options.labels:,} labels. Seeds: {options.seeds}."
    report.table(caption, rows, options.out / "semi.md")


if __name__ == "__main__":
    cli.start(main)
