"""Turns pytest-benchmark's JSON into rows, and rows into a Markdown table."""

import statistics
from dataclasses import dataclass


@dataclass
class Row:
    suite: str
    case: str
    seconds: dict  # by contender, with "pyccr" and perhaps "copy"
    target: float | None
    moved_bytes: int | None
    samples: int | None
    peak_bytes: dict | None

    @property
    def ratios(self):
        ours = self.seconds["pyccr"]
        return {name: time / ours for name, time in self.seconds.items() if name not in ("pyccr", "copy")}

    @property
    def ratio(self):
        """Against the fastest peer."""
        return min(self.ratios.values())

    def cells(self):
        ours, peaks = self.seconds["pyccr"], dict(self.peak_bytes or {})
        throughput = f"{self.samples / ours:,.0f} samples/s" if self.samples else ""
        if self.moved_bytes:
            throughput = f"{self.moved_bytes / ours / 1e9:.1f} GB/s ({self.seconds['copy'] / ours:.0%} of a copy)"
        own_peak = peaks.pop("pyccr", 0)
        memory = f"{own_peak / 2**20:.1f} MiB ({own_peak / max(1, min(peaks.values())):.2f}x)" if peaks else ""
        peers = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in self.ratios.items())
        return [self.suite, self.case, f"{ours * 1e3:.3f}", throughput, memory, peers, f"{self.ratio:.2f}x"]


def read_rows(results):
    return [Row(entry["group"], entry["param"] or "", **entry["extra_info"]) for entry in results["benchmarks"]]


def by_suite(rows):
    suites = {}
    for row in rows:
        suites.setdefault(row.suite, []).append(row)
    return suites


def mean_ratio(rows):
    return statistics.geometric_mean(row.ratio for row in rows)


def markdown(header, lines):
    widths = [max(map(len, column)) for column in zip(header, *lines)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |"
        for line in [header, rule, *lines]
    )


def table(rows, means=True):
    lines = []
    for suite, members in by_suite(rows).items():
        lines += [row.cells() for row in members]
        target = f"target {members[0].target:g}x" if members[0].target else ""
        lines += [[suite, "geometric mean", "", "", "", target, f"{mean_ratio(members):.2f}x"]] * means
    return markdown(["Suite", "Case", "ms", "Throughput", "Peak memory", "Speed-up over each peer", "Fastest"], lines)
