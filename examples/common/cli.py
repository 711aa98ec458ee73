"""The options that the examples share, and their entry point."""

import argparse
import math
import os
from pathlib import Path

import torch

import pyccr

# These choose which runs are made, where, and how they are scored, but do not change any one run.
_NOT_SETTINGS = {
    "data",
    "test_data",
    "out",
    "seeds",
    "methods",
    "features",
    "classifier_steps",
    "samples",
    "evaluations",
}


def _number(kind, description, accepts):
    def number(text):
        if not accepts(kind(text)):
            raise argparse.ArgumentTypeError(f"must be {description}, got {text}")
        return kind(text)

    return number


positive = _number(int, "at least 1", lambda value: value >= 1)
plural = _number(int, "at least 2", lambda value: value >= 2)
pixels = _number(int, "at least 0", lambda value: value >= 0)
side = _number(int, "a positive multiple of 8", lambda value: value > 0 and value % 8 == 0)
weight = _number(float, "finite and at least 0", lambda value: 0 <= value < math.inf)
fraction = _number(float, "between 0 and 1", lambda value: 0 <= value <= 1)


def parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter, conflict_handler="resolve"
    )
    parser.add_argument("--data", type=Path, help="a folder of images; without one, handwritten digits")
    parser.add_argument("--test-data", type=Path, help="a directory of test images, with the classes of --data")
    parser.add_argument("--side", type=side, default=32, help="pixels a side for --data")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="a folder for tables, pictures and checkpoints")
    return parser


def add_comparison(parser, methods, default, seeds):
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(default), help="what to compare")
    parser.add_argument("--seeds", type=positive, default=seeds, help="runs of each method")


def add_augment(parser):
    parser.add_argument("--flip", type=fraction, help="the chance of a flip; by default 0.5, but 0 for the digits")
    parser.add_argument("--shift", type=pixels, help="the largest shift; by default side / 8, but 1 for the digits")
    parser.add_argument("--cutout", type=pixels, default=0, help="the side of a zeroed square")
    parser.add_argument("--noise", type=weight, default=0.0, help="the standard deviation of added noise")


def augment(options):
    flip, shift = (0.5, 1 / 8) if options.data else (0, 1)
    return pyccr.Augment(
        flip if options.flip is None else options.flip,
        shift if options.shift is None else options.shift,
        cutout=options.cutout,
        noise=options.noise,
    )


def settings(options, dataset, unused=(), **more):
    """All that decides a run's outcome. A sweep over options that it leaves `unused` does not repeat it."""
    chosen = {name: value for name, value in vars(options).items() if name not in {*_NOT_SETTINGS, *unused}}
    return chosen | {"images": dataset.fingerprint} | more


def device():
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def start(main):
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("\nStopped. The same command resumes from the last checkpoint.") from None
    except OSError as error:
        raise SystemExit(str(error)) from error
