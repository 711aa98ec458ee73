"""Sample grids, curves and tables."""

import math
import statistics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torchvision.utils import make_grid, save_image

CURVE_POINTS = 200


def _grid(images, columns):
    """Enlarged, so that small images can be seen."""
    images = F.interpolate(images.detach().float().cpu(), scale_factor=max(1, 64 // images.shape[-1]))
    return make_grid(images, columns, normalize=True, value_range=(-1, 1), pad_value=0.5)


def save_grid(images, path, columns):
    save_image(_grid(images, columns), path)


def _panels(count, across, width, height):
    across = min(count, across)
    down = math.ceil(count / across)
    figure = Figure((width * across, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def save_grids(grids, path, columns, across):
    """Grids side by side, from a dict of titles and images."""
    rows = math.ceil(len(next(iter(grids.values()))) / columns)
    figure, panels = _panels(len(grids), across, 0.45 * columns, 0.45 * rows + 0.35)
    for panel, (title, images) in zip(panels, grids.items()):
        panel.imshow(_grid(images, columns).permute(1, 2, 0).numpy())
        panel.set_title(title, parse_math=False)
        panel.set_axis_off()
    figure.savefig(path)


def save_curves(curves, path, x_label="step", **scales):
    """One panel for each title, from {title: {line's name: (xs, ys)}}."""
    figure, panels = _panels(len(curves), 3, 5, 3.5)
    for panel, (title, lines) in zip(panels, curves.items()):
        for name, (xs, ys) in lines.items():
            panel.plot(xs, ys, label=name, marker="." if len(xs) < 20 else None)
        panel.set(title=title, xlabel=x_label, **scales)
        if any(lines):
            panel.legend(fontsize="small")
    figure.savefig(path)


def smoothed(values):
    """A value for each step as a curve of means."""
    size = math.ceil(len(values) / CURVE_POINTS)
    steps = torch.arange(1.0, len(values) + 1)
    return [[part.mean().item() for part in series.split(size)] for series in (steps, values)]


def mean_curve(runs, name):
    """A score that several runs took at the same steps."""
    steps = sorted(set.intersection(*(set(run.scores) for run in runs)))
    return steps, [statistics.fmean(run.scores[step][name] for run in runs) for step in steps]


def spread(values, places=1):
    """The mean and, if there are several values, their standard deviation."""
    values = torch.tensor(list(values), dtype=torch.float64)
    return f"{values.mean():.{places}f}" + (f" ± {values.std():.{places}f}" if len(values) > 1 else "")


def table(caption, rows, path):
    """Prints a list of dicts as Markdown, and writes it to the path."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    text = "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)
    path.write_text(f"{caption}\n\n{text}", encoding="utf-8")
    print(f"\n{caption}\n\n{text}\nThe table, pictures and runs are in {path.parent}")
