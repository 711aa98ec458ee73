"""Trains the same GAN from the same draws twice: with the kernels, and in plain PyTorch with separate calls."""

import torch

from examples import gan
from examples.common import cli, report

STEPS_SHOWN = 1, 2, 3, 5, 10, 20, 50, 100, 1000
STEPS_PLOTTED = 100


def gaps(fused, reference):
    """For each logged term, the largest gap between the two runs at each step, over the seeds."""
    return {
        name: torch.stack([(ours.log[name] - theirs.log[name]).abs() for ours, theirs in zip(fused, reference)]).amax(0)
        for name in fused[0].log
    }


def main():
    options = gan.make_parser(__doc__, ["icr"]).parse_args()
    experiment = gan.Experiment(options)
    for method in options.methods:
        runs, grids = {}, {}
        for path in "fused", "reference":
            runs[path], generators = experiment.train_seeds(method, fused=path == "fused")
            grids[path] = experiment.samples(generators[0], 32)
        report.save_grids(grids, options.out / f"reference-{method}-samples.png", columns=8, across=2)
        steps = range(1, min(STEPS_PLOTTED, options.steps) + 1)
        curves = {
            name: {path: (steps, own[0].log[name][: len(steps)].tolist()) for path, own in runs.items()}
            for name in runs["fused"][0].log
        }
        report.save_curves(curves, options.out / f"reference-{method}-losses.png")
        by_term = gaps(runs["fused"], runs["reference"])
        rows = [
            {"Step": step} | {name: f"{gap[step - 1]:.0e}" for name, gap in by_term.items()}
            for step in STEPS_SHOWN
            if step <= options.steps
        ]
        report.table(
            f"{method}: the largest gap in each loss term, over the seeds",
            rows,
            options.out / f"reference-{method}-gaps.md",
        )
        rows = [{"Path": path} | experiment.columns(own) for path, own in runs.items()]
        report.table(f"{method}. {experiment.caption}", rows, options.out / f"reference-{method}-quality.md")


if __name__ == "__main__":
    cli.start(main)
