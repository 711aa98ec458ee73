"""Device time and wall time of a function without arguments. Results are medians, in microseconds for one call."""

import itertools
import statistics
import time

import torch

REPLAY_COUNT = 9


def synchronize_device(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def measure_wall_time(call, call_count, device):
    """Time one round of `call_count` calls, with the host's overhead."""
    synchronize_device(device)
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronize_device(device)
    return (time.perf_counter() - start) * 1e6 / call_count


def measure_wall_times(calls, call_count, round_count, device):
    """Return the wall time of each function in the dict `calls`. They alternate, so that drift affects all equally."""
    rounds = [[measure_wall_time(call, call_count, device) for call in calls.values()] for _ in range(round_count)]
    return dict(zip(calls, map(statistics.median, zip(*rounds))))


def measure_device_time(call, call_count):
    """Time replays of a CUDA graph of `call_count` calls, which exclude the host's overhead.

    The current stream must not be the default stream, and `call` must never have run on another: autograd runs a
    backward node on the stream on which it was created, and a capture cannot wait for the default stream.
    """
    call()  # Allocates per-stream workspaces, such as cuBLAS's, outside the graph's memory pool.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(call_count):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAY_COUNT + 1)]
    for event in events:  # The first replay precedes the first event, so the graph's upload is not timed.
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) * 1e3 / call_count
