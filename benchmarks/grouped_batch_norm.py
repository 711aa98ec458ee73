"""BatchNorm on a batch of several views, forward and backward: one operation, over one for each view.

Run `python -m benchmarks.grouped_batch_norm`. It uses a GPU if there is one. Rows that copy give `MAX_COPY_BYTES`.
"""

import itertools
import time

import torch
from torch import nn

from pyccr import grouped_batch_norm
from pyccr._utils.network import find_network
from pyccr.batch_layout import Layout

ROUND_COUNT = 20
# (memory format, whether the views are interleaved). Only the first needs no copy.
LAYOUTS = [(torch.contiguous_format, True), (torch.contiguous_format, False), (torch.channels_last, False)]


def measure_seconds(step, is_gpu):
    clock, call_count = (time.perf_counter, 10) if is_gpu else (time.process_time, 1)
    start = clock()
    for _ in range(call_count):
        step()
    if is_gpu:
        torch.cuda.synchronize()
    return (clock() - start) / call_count


def compare_forms(batch, view_count, interleave):
    """Return the seconds of one operation, and of one for each of the concatenated views."""
    norm, sizes = nn.BatchNorm2d(batch.shape[1], device=batch.device), (len(batch) // view_count,) * view_count
    network, gradient = find_network(norm), torch.randn_like(batch)

    def run_grouped():
        with grouped_batch_norm.normalize_per_view(network, Layout(sizes, interleave)):
            torch.autograd.grad(norm(batch), [batch, *norm.parameters()], gradient)

    def run_each_view():
        with grouped_batch_norm.normalize_per_view(network, Layout(sizes), is_fused=False):
            torch.autograd.grad(norm(batch), [batch, *norm.parameters()], gradient)

    rounds = [
        [measure_seconds(step, batch.is_cuda) for step in (run_grouped, run_each_view)] for _ in range(ROUND_COUNT)
    ]
    return map(min, zip(*rounds))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    grouped_batch_norm.is_launch_bound = lambda batch: True
    shapes = (
        [(16, 128, 16, 16), (64, 128, 16, 16), (64, 256, 32, 32)]
        if device == "cuda"
        else [(4, 8, 8, 8), (8, 64, 16, 16)]
    )
    for shape, view_count, (memory_format, interleave) in itertools.product(shapes, (2, 5), LAYOUTS):
        batch = torch.randn(view_count * shape[0], *shape[1:], device=device).contiguous(memory_format=memory_format)
        grouped, each_view = compare_forms(batch.requires_grad_(), view_count, interleave)
        case = f"{view_count} views of {list(shape)}, {batch.nbytes / 2**20:.2f} MiB, {memory_format}, {interleave=}"
        print(f"{case}: {grouped * 1e6:.0f} us, {grouped / each_view:.2f}x the time")


if __name__ == "__main__":
    main()
