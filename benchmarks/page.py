"""Writes docs/benchmarks.md and its chart from the JSON files in benchmarks/results."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import report
from benchmarks.gpu import tables
from benchmarks.gpu.cases import STEP_IMPLEMENTATIONS

RESULTS_DIRECTORY, DOCS_DIRECTORY = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"
SCALING_SUITE = "usual size and ten times it"

INTRODUCTION = """# Benchmarks

`make bench` measures the CPU and rewrites this page. `make gpu-check` measures a GPU, and `python -m benchmarks.page`
then adds its results. A speed-up is a baseline's time divided by pyccr's, so below 1 pyccr is slower.

- An op's baselines are eager PyTorch and `torch.compile` of it with static shapes. Those of `modulate` get weights
  that are already normalized.
- A GAN step's baselines are one D call for each view ("separate"), and one D call on a hand-written `torch.cat` of
  the views ("cat"), eager and compiled. The `cat` is omitted where it would mix the views' statistics, as with
  BatchNorm. R1 has no compiled `cat`, because `torch.compile` has no double backward.
- "Copy" is `copy_` between two reused buffers, with as many bytes read and written as the op must move: each input
  and each output once in each pass. It is the limit that memory bandwidth sets.
"""

GPU_METHOD = """\
Device time is the median over replays of a CUDA graph of ten calls, so it excludes the host. Wall time is that of
ordinary calls in a loop. Both are in microseconds. `paired_batch` and `normalize_add` are timed forward, and the
other ops forward and backward. "nhwc" is `channels_last`, and `spectral_norm` takes all layers of a discriminator of
the given width. "Of copy" and "Speed-up" compare device times, with the copy and with `torch.compile`."""

GPU_STEP_METHOD = """\
One D update and one G update at batch 64 on 32x32 images, in milliseconds, launched from Python ("wall") and replayed
as one CUDA graph. bf16 is autocast. "cat compiled" compiles each loss as one graph, and "pyccr compiled" compiles D
and G with `backend="pyccr"`."""

NO_GPU_RESULTS = """## GPU

The current GPU kernels have not run on a GPU. The last measurement is of commit `8557ae6`, with other kernels and
another paired pass, on an H100 80GB with torch 2.11. It is one D update and one G update of ICR at batch 64, in
milliseconds, for SNDCGAN.

| Precision | Mode | Separate calls | `cat` | pyccr |
|---|---|---|---|---|
| fp32 | Eager | 36.7 | 17.5 | 12.2 |
| fp32 | One CUDA graph | 12.1 | 8.0 | 7.0 |
| fp32 | `torch.compile`, reduce-overhead | 9.4 | 7.2 | 7.5 |
| bf16, `channels_last` | Eager | 48.4 | 22.8 | 14.8 |
| bf16, `channels_last` | One CUDA graph | 9.3 | 5.0 | 3.8 |
| bf16, `channels_last` | `torch.compile`, reduce-overhead | 5.6 | 4.0 | 3.9 |
"""

CPU_METHOD = """\
The implementations alternate within one run, and each time is the median of at least seven rounds. It includes
Python, autograd and the allocation of outputs, which a copy's time does not. On a shared machine a single ratio
varies by about a fifth between runs. With the `kornia` extra, Kornia is one more baseline for augmentation.

![Speed-up over the fastest baseline](benchmarks.svg)"""

GPU_OP_HEADER = ["Case", "pyccr", "Compile", "Eager", "Copy", "Of copy", "Speed-up"]
GPU_OP_HEADER += ["Wall: pyccr", "Wall: compile", "Wall: eager"]


def render_gpu_section(results):
    parts = ["## GPU", "{hardware}; {versions}; commit `{commit}`.".format_map(results["machine_info"]), GPU_METHOD]
    for group, title in tables.OP_GROUPS.items():
        if rows := tables.make_op_rows(results, group):
            parts += f"### {title}", report.markdown(GPU_OP_HEADER, rows)
    if rows := tables.make_step_rows(results):
        parts += "### The ICR step", GPU_STEP_METHOD, report.markdown(["Case", *STEP_IMPLEMENTATIONS], rows)
    return "\n\n".join(parts) + "\n"


def render_suite_summary(suites):
    lines = []
    for suite, rows in suites.items():
        target, mean, worst = rows[0].target, report.mean_ratio(rows), min(rows, key=lambda row: row.ratio)
        status = "" if target is None else f"{target:g}x, {'met' if mean >= target else 'missed'}"
        lines.append([suite, f"{mean:.2f}x", status, f"{worst.ratio:.2f}x {worst.case}"])
    return report.markdown(["Suite", "Geometric mean", "Target", "Worst case"], lines)


def render_scaling_table(rows):
    lines = [
        [
            small.case.removesuffix("-1x"),
            f"{large.seconds['pyccr'] / small.seconds['pyccr']:.1f}x",
            f"{large.seconds['copy'] / small.seconds['copy']:.1f}x",
            f"{large.peak_bytes['pyccr'] / small.peak_bytes['pyccr']:.1f}x",
        ]
        for small, large in zip(rows[::2], rows[1::2])
    ]
    return report.markdown(["Op", "Time", "Time of a copy", "Peak memory"], lines)


def render_cpu_section(results):
    suites = report.by_suite(report.read_rows(results))
    scaling_rows = suites.pop(SCALING_SUITE, [])
    rows = [row for suite_rows in suites.values() for row in suite_rows]
    slower_cases = [[row.suite, row.case, f"{row.ratio:.2f}x"] for row in rows if round(row.ratio, 2) < 1]
    machine = "{hardware}, {threads} threads, {instructions}; {versions}.".format_map(results["machine_info"])
    parts = ["## CPU", machine, CPU_METHOD, render_suite_summary(suites)]
    if slower_cases:
        parts += "### Cases where pyccr is slower", report.markdown(["Suite", "Case", "Ratio"], slower_cases)
    if scaling_rows:
        parts += "### At ten times the usual size", render_scaling_table(scaling_rows)
    return "\n\n".join([*parts, "### Every case", report.table(rows, means=False)]) + "\n"


def render_page(cpu_results, gpu_results=None):
    gpu_section = render_gpu_section(gpu_results) if gpu_results and gpu_results["cases"] else NO_GPU_RESULTS
    return "\n".join([INTRODUCTION, gpu_section, render_cpu_section(cpu_results)])


def plot_speedups(results):
    suites = report.by_suite(report.read_rows(results))
    suites = {name: rows for name, rows in suites.items() if name != SCALING_SUITE and "AVX2" not in name}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pyccr", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.24 * len(suites) + 1), layout="constrained")
    for index, rows in enumerate(suites.values()):
        axes.plot([row.ratio for row in rows], [index] * len(rows), ".", color="0.6")
        axes.plot(report.mean_ratio(rows), index, "o", color="tab:blue")
        axes.plot(rows[0].target or float("nan"), index, "|", color="tab:red", markersize=11)
    axes.legend(axes.lines[:3], ["case", "geometric mean", "target"], loc="lower right")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(suites)), suites)
    axes.set_ylim(len(suites), -1)
    axes.set_xlabel(f"Speed-up over the fastest baseline, {results['machine_info']['hardware']}")
    axes.grid(alpha=0.2)
    return figure


def main():
    cpu_results, gpu_path = json.loads((RESULTS_DIRECTORY / "cpu.json").read_text()), RESULTS_DIRECTORY / "cuda.json"
    gpu_results = json.loads(gpu_path.read_text()) if gpu_path.exists() else None
    if gpu_results and (device := gpu_results["machine_info"]["device"]) != "cuda":
        raise ValueError(f"{gpu_path} was measured on the device {device!r}, expected 'cuda'")
    (DOCS_DIRECTORY / "benchmarks.md").write_text(render_page(cpu_results, gpu_results))
    plot_speedups(cpu_results).savefig(DOCS_DIRECTORY / "benchmarks.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
