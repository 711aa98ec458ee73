"""Teaches a classifier the lifelong example's tasks in a row, and compares ways to keep the earlier classes."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from examples.common import classifiers, cli, data, report
from examples.common.learners import Memory
from examples.common.runs import seed_with
from examples.common.sequence import Sequence, add_options

METHODS = ["nothing", "ewc", "rehearsal", "joint"]


class Growing(nn.Module):
    """A classifier that chooses among the classes seen so far, without being told the task."""

    def __init__(self, net):
        super().__init__()
        self.net, self.seen = net, 0

    def forward(self, images):
        return self.net(images)[:, : self.seen]


class EWC:
    """Elastic weight consolidation (Kirkpatrick et al., 2017), with one diagonal Fisher matrix for each task."""

    used = frozenset({"ewc_weight", "fisher_samples"})

    def __init__(self, model, weight, samples):
        self.model, self.weight, self.samples, self.anchors = model, weight, samples, []

    def consolidate(self, images):
        parameters = list(self.model.eval().parameters())
        fisher = [torch.zeros_like(parameter) for parameter in parameters]
        for image in images.draw(self.samples).pixels.split(1):
            logits = self.model(image)
            loss = F.cross_entropy(logits, logits.softmax(1).multinomial(1)[0])
            for total, gradient in zip(fisher, torch.autograd.grad(loss, parameters)):
                total += gradient.square() / self.samples
        self.anchors += [(now, now.detach().clone(), own) for now, own in zip(parameters, fisher)]

    def __call__(self):
        return self.weight / 2 * sum((fisher * (now - then).square()).sum() for now, then, fisher in self.anchors)


def rehearsed(learner, task, real, count):
    """A real batch of this task, and as many images of each earlier one from GAN Memory."""
    sequence = learner.sequence
    rehearsal = pyccr.Rehearsal(learner.memory, lambda n: learner.G(sequence.latents(n)), sequence.names[:task])
    pixels, labels = real.draw(count)
    return rehearsal.join(pixels, labels % sequence.size)


def accuracies(method, seed, sequence, own_options):
    """After each task, on the test images of all tasks so far."""
    options, (train, test, *_) = sequence.options, sequence.dataset
    learner = Memory(sequence, "dense", seed) if method == "rehearsal" else None
    used = [*own_options - EWC.used, *{"ewc": EWC.used, "rehearsal": Memory.used}.get(method, [])]
    result = []
    for task in sequence.tasks:
        if learner and task:
            learner.learn(task - 1)
        run = sequence.new_run(f"classifier-{method}-seed{seed}-task{task + 1}", (seed, task), used)
        if task == 0:
            classes = len(sequence.tasks) * sequence.size
            model = Growing(classifiers.small_network(train.pixels, classes, options.classifier_width))
            ewc = EWC(model, options.ewc_weight, options.fisher_samples)
        model.seen += sequence.size
        real, count = sequence.images(train, 0 if method == "joint" else task, task), options.classifier_batch
        if learner:
            batch = functools.partial(rehearsed, learner, task, real, count)
        else:
            batch = functools.partial(real.draw, count * (task + 1 if method == "joint" else 1))
        penalty = ewc if ewc.anchors else None
        classifiers.fit(run, model, batch, cli.augment(options), options.task_steps, options.classifier_rate, penalty)
        result.append(100 - classifiers.error(model, sequence.images(test, 0, task)))
        if method == "ewc":
            seed_with("fisher", seed)
            ewc.consolidate(real)
    return result


def main():
    parser = cli.parser(__doc__)
    cli.add_comparison(parser, METHODS, METHODS, seeds=1)
    add_options(parser)
    shared = set(vars(parser.parse_args([])))
    group = parser.add_argument_group("classifier")
    group.add_argument("--task-steps", type=cli.positive, default=500, help="the classifier's steps for each task")
    group.add_argument("--classifier-width", type=cli.positive, default=16, help="channels of its first layer")
    group.add_argument("--classifier-batch", type=cli.plural, default=32, help="images of each task in a step")
    group.add_argument("--classifier-rate", type=cli.weight, default=1e-3, help="Adam's learning rate")
    group.add_argument("--ewc-weight", type=cli.weight, default=1000.0, help="the weight of EWC's penalty")
    group.add_argument("--fisher-samples", type=cli.positive, default=500, help="images for EWC's Fisher matrix")
    cli.add_augment(group)
    options = parser.parse_args()
    own_options = set(vars(options)) - shared  # the generators do not depend on these
    sequence = Sequence(options, data.load(options.data, options.side, cli.device(), options.test_data), own_options)

    rows, curves = [], {}
    for method in options.methods:
        results = torch.tensor([accuracies(method, seed, sequence, own_options) for seed in range(options.seeds)])
        classes = [(task + 1) * sequence.size for task in sequence.tasks]
        curves[method] = classes, results.mean(0).tolist()
        rows.append({"Method": method} | {f"{n} classes": report.spread(own) for n, own in zip(classes, results.T)})
    report.save_curves({"accuracy in %": curves}, options.out / "incremental.png", x_label="classes so far")
    caption = f"Test accuracy in % on all classes so far, after each task. Seeds: {options.seeds}."
    report.table(caption, rows, options.out / "incremental.md")


if __name__ == "__main__":
    cli.start(main)
