"""The `compare` fixture: pytest-benchmark times pyccr, and the peers are timed between its rounds."""

import gc
import statistics
import time

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from pyccr import diagnosis

BATCH_SECONDS = 0.004  # a round repeats a short call for this long


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", type=torch.device)
    parser.addoption("--seconds", default=0.5, type=float, help="time to spend on measuring one case")
    parser.addoption("--headline", action="store_true", help="leave out the grid")


def pytest_collection_modifyitems(config, items):
    """The whole steps run first, so that an interrupted run has them."""
    items[:] = [item for item in items if not (config.getoption("--headline") and "grid" in item.path.name)]
    items.sort(key=lambda item: item.path.name != "bench_step.py")


def pytest_benchmark_update_machine_info(config, machine_info):
    device, processor = config.getoption("--device"), machine_info["cpu"].get("brand_raw", machine_info["machine"])
    machine_info.clear()
    machine_info.update(
        device=device.type,
        hardware=torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        threads=torch.get_num_threads(),
        instructions=torch.backends.cpu.get_cpu_capability(),
        versions=diagnosis.versions(),
    )


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


def repeated(call, times, device):
    def run():
        for _ in range(times):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return run


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def peak_bytes(call, device):
    """The most memory that torch holds during a call, beyond what it held before."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def copying(moved_bytes, device):
    """A copy between two buffers that reads and writes this many bytes in all."""
    source, target = (torch.ones(max(1, moved_bytes // 8), device=device) for _ in range(2))
    return lambda: target.copy_(source)


@pytest.fixture
def compare(benchmark, device, request):
    """compare(suite, ours, {name: peer}) times calls without arguments side by side.

    `target` is the suite's goal for the geometric mean of the fastest peer's time over ours. `moved_bytes` is the least
    that the work must read and write, `samples` the batch, and `memory` also compares peak memory.
    """

    def measure(suite, ours, peers, *, target=None, moved_bytes=None, samples=None, memory=False):
        calls = {"pyccr": ours, **peers} | ({"copy": copying(moved_bytes, device)} if moved_bytes else {})
        times, round_seconds = {}, 0.0
        for name, call in calls.items():
            repeated(call, 1, device)()
            once = min(seconds(repeated(call, 1, device)) for _ in range(2))
            times[name] = max(1, int(BATCH_SECONDS / once))
            round_seconds += once * times[name]
        runs = {name: repeated(call, times[name], device) for name, call in calls.items()}
        rounds = {name: [] for name in calls if name != "pyccr"}

        def settle(name):
            """Lets a short call get the caches and the allocator back from the contender before it."""
            if times[name] > 1 or round_seconds < 0.2:
                repeated(calls[name], 2, device)()

        def time_the_others():
            for name in rounds:
                settle(name)
                rounds[name].append(seconds(runs[name]))
            settle("pyccr")

        count = max(7, int(request.config.getoption("--seconds") / round_seconds))
        benchmark.group = suite
        benchmark.pedantic(runs["pyccr"], setup=time_the_others, rounds=count)
        rounds["pyccr"] = benchmark.stats.stats.data
        benchmark.extra_info.update(
            seconds={name: statistics.median(rounds[name]) / times[name] for name in calls},
            target=target,
            moved_bytes=moved_bytes,
            samples=samples,
            peak_bytes={name: peak_bytes(calls[name], device) for name in ["pyccr", *peers]} if memory else None,
        )

    return measure
