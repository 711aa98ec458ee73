"""Teaches one GAN several tasks in a row with each method, and shows every task after the last."""

import functools
import statistics
from itertools import pairwise

import torch

from examples.common import cli, data, quality, report
from examples.common.learners import LEARNERS, Memory
from examples.common.runs import seed_with
from examples.common.sequence import Sequence, add_options

COLUMNS = 12


def fixed_samples(learner, task):
    seed_with("samples")
    return learner.sample(task, 2 * COLUMNS)[0]


@torch.no_grad()
def interpolation(memory, z):
    """For each latent and each pair of neighbours among the source and the tasks, a row from one to the other."""

    def blend(first, second, share):
        with memory.use({first: 1 - share, second: share}, labels=0):
            return memory.net(z)

    shares = torch.linspace(0, 1, COLUMNS).tolist()
    strips = [torch.stack([blend(*pair, share) for share in shares], 1) for pair in pairwise([None, *memory.tasks])]
    return torch.cat(strips).flatten(0, 1)


def learn_all(learner, judges):
    """For each task: its FID when learned and after the last task, and the largest change of a pixel in between."""

    def measure(task):
        seed_with("score", learner.seed)
        fid = judges[task](lambda count: learner.sample(task, count)[0])["FID"] if judges else None
        return fid, fixed_samples(learner, task)

    when_learned = []
    for task in learner.sequence.tasks:
        learner.learn(task)
        when_learned.append(measure(task))
    return [
        {"learned": first_fid, "last": fid, "change": (images - first_images).abs().max().item()}
        for (first_fid, first_images), (fid, images) in zip(when_learned, map(measure, learner.sequence.tasks))
    ]


def columns(sequence, results, sizes):
    """A table's cells, from each seed's results and sizes."""
    cells = {}
    if results[0][0]["last"] is not None:
        for task, name in enumerate(sequence.names):
            cells[f"FID: {name}"] = report.spread(own[task]["last"] for own in results)
        for title, key in ("Mean FID", "last"), ("Mean FID when learned", "learned"):
            cells[title] = report.spread(statistics.fmean(task[key] for task in own) for own in results)
    cells["Largest change of a pixel"] = f"{max(task['change'] for own in results for task in own):.2g}"
    cells["Values for each task"] = ", ".join(f"{statistics.fmean(own):,.0f}" for own in zip(*sizes))
    return cells


def main():
    parser = cli.parser(__doc__)
    cli.add_comparison(parser, LEARNERS, ["dense", "compressed"], seeds=1)
    add_options(parser)
    quality.add_options(parser)
    parser.set_defaults(samples=2000)
    options = parser.parse_args()
    torch.backends.cudnn.deterministic = True  # the comparison of pixels is bit for bit
    sequence = Sequence(options, data.load(options.data, options.side, cli.device(), options.test_data))
    extractor = quality.extractor(options, sequence.dataset)
    tests = [sequence.images(sequence.dataset.test, task).pixels for task in sequence.tasks]
    judges = [quality.Judge(extractor, pixels, options.samples) for pixels in tests] if extractor else None

    rows, grids = [], {}
    for name in options.methods:
        learners = [LEARNERS[name](sequence, name, seed) for seed in range(options.seeds)]
        results = [learn_all(learner, judges) for learner in learners]
        sizes = [list(map(learner.size, sequence.tasks)) for learner in learners]
        rows.append({"Method": name} | columns(sequence, results, sizes))
        grids[name] = torch.cat(list(map(functools.partial(fixed_samples, learners[0]), sequence.tasks)))
        if isinstance(learners[0], Memory):
            memory = learners[0].memory
            task_path = learners[0].last_run.folder / "tasks.safetensors"  # other settings have another directory
            memory.save(task_path)
            print(f"{name}: wrote {task_path}")
            report.save_grid(
                interpolation(memory, sequence.latents(2)), options.out / f"lifelong-{name}-blends.png", COLUMNS
            )
    real = [pixels[torch.linspace(0, len(pixels) - 1, 2 * COLUMNS).long()] for pixels in tests]
    report.save_grid(torch.cat(real), options.out / "lifelong-real.png", COLUMNS)
    report.save_grids(grids, options.out / "lifelong-tasks.png", COLUMNS, across=3)
    features = f" FID uses the features of {extractor.name}." if extractor else ""
    report.table(f"Each task after the last. Seeds: {options.seeds}.{features}", rows, options.out / "lifelong.md")


if __name__ == "__main__":
    cli.start(main)
