"""Formats the results of `gpu_check` as table cells, and as a compact text report."""

import re

from benchmarks.gpu.cases import OP_IMPLEMENTATIONS, STEP_IMPLEMENTATIONS

OP_GROUPS = {"large": "Large inputs", "small": "Small inputs", "held_out": "Held-out shapes"}
MAX_FAILURE_LENGTH = 1000  # Characters for each kind of failure in the report. The results file has the details.


def format_time(time):
    return "-" if time is None else f"{time:.{0 if time >= 100 else 1}f}"


def format_ratio(times, name, template):
    return template.format(times[name] / times["pyccr"]) if name in times and "pyccr" in times else "-"


def make_op_rows(results, group):
    """Return the cells of each case in `group`: name, four device times, two ratios and three wall times."""
    return [
        [
            name,
            *(format_time(case["device_us"].get(implementation)) for implementation in OP_IMPLEMENTATIONS),
            format_ratio(case["device_us"], "copy", "{:.0%}"),
            format_ratio(case["device_us"], "compile", "{:.2f}x"),
            *(format_time(case["wall_us"].get(implementation)) for implementation in ("pyccr", "compile", "eager")),
        ]
        for name, case in results["cases"].items()
        if case["group"] == group
    ]


def make_step_rows(results):
    """Return the cells of each step in both launch modes: its name, then `STEP_IMPLEMENTATIONS` in milliseconds."""
    return [
        [
            f"{name}, {mode}",
            *(f"{case[key][column] / 1e3:.2f}" if column in case[key] else "-" for column in STEP_IMPLEMENTATIONS),
        ]
        for name, case in results["cases"].items()
        if case["group"] == "step"
        for key, mode in (("wall_us", "wall"), ("device_us", "CUDA graph"))
    ]


def align_columns(rows):
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [" ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def limit_lines(lines):
    text = "\n".join(line[:240] for line in lines)
    return [text if len(text) <= MAX_FAILURE_LENGTH else f"{text[:MAX_FAILURE_LENGTH]}..."] if lines else []


def summarize_case_errors(results):
    """Return one line for each distinct error."""
    labels_by_error = {}
    for name, case in results["cases"].items():
        for implementation, error in case["errors"].items():
            labels_by_error.setdefault(error.partition("\n")[0], []).append(f"{name} [{implementation}]")
    return [f"ERROR {labels[0]} (1 of {len(labels)}): {error}" for error, labels in labels_by_error.items()]


def summarize_stages(results):
    statuses, failures = [], []
    for name, stage in results["stages"].items():
        last_line = stage["output"].rpartition("\n")[2].strip("= ")
        statuses.append(f"{name}: {stage['status']}, {stage['seconds']} s. {last_line[:100]}".strip())
        failures += re.findall(r"^(?:FAILED|ERROR) .*", stage["output"], re.MULTILINE)
    return [*limit_lines(failures), *statuses]


def format_report(results):
    lines = ["{hardware}; {versions}; commit {commit}".format_map(results["machine_info"])]
    header = ["device us, then wall us", *OP_IMPLEMENTATIONS, "%copy", "xcomp", "|pyccr", "comp", "eager"]
    for group in OP_GROUPS:
        if op_rows := make_op_rows(results, group):
            # Wall time differs from device time only for small inputs.
            lines += align_columns([row if group == "small" else row[:-3] for row in (header, *op_rows)])
    if step_rows := make_step_rows(results):
        lines += align_columns([["ms", *(f"|{name}" for name in STEP_IMPLEMENTATIONS)], *step_rows])
    return "\n".join([*lines, *limit_lines(summarize_case_errors(results)), *summarize_stages(results)])
