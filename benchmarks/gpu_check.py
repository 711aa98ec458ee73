"""Builds, tests and benchmarks on a GPU machine, offline and with its own torch, and writes one results file.

The tests, the sanitizers and all compilation run in parallel. The cases are then timed one at a time on the idle GPU.
"""

import argparse
import contextlib
import os
import shlex
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from benchmarks.gpu import cases, scheduler, tables
from benchmarks.gpu.build import ROOT, Installation
from benchmarks.gpu.processes import ProcessLauncher
from benchmarks.gpu.results import Results, describe_machine

STAGES = ("diagnosis", "tests", "sanitizers", "ops", "steps")
TIMED_STAGES = {"ops": cases.OP_CASES, "steps": cases.STEP_CASES}
FULL_RESULTS_PATH = ROOT / "benchmarks" / "results" / "cuda.json"
PARTIAL_RESULTS_PATH = ROOT / "build" / "gpu_check.json"
TIMING_FRACTION = 0.25  # The part of the timeout that is reserved for the serial timing.


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="what to run after the build")
    parser.add_argument(
        "-k",
        dest="patterns",
        action="append",
        metavar="WORDS",
        help="time the cases whose name and group contain all of these words; repeat it to add more cases",
    )
    parser.add_argument("--no-baselines", action="store_true", help="time only pyccr and the copy")
    parser.add_argument("--list", action="store_true", help="print the selected cases and exit")
    parser.add_argument("--pytest-args", type=shlex.split, default=[], help='such as --pytest-args="-k modulate"')
    parser.add_argument("--build-directory", type=Path, help="keep the build and the compile caches here for reuse")
    parser.add_argument("--timeout", type=float, default=360, help="seconds for the whole run (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="the number of cores to use")
    parser.add_argument("--commit", help="the commit to record, if the source has no git repository")
    parser.add_argument(
        "--out",
        type=Path,
        help="the results file (default: benchmarks/results/cuda.json, or build/gpu_check.json for a partial run)",
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tests this tool on tiny shapes")
    options = parser.parse_args(arguments)

    selections = {name: cases.select_cases(table, options.patterns) for name, table in TIMED_STAGES.items()}
    options.cases = {name: selected for name, selected in selections.items() if selected and name in options.stages}
    if options.patterns and not options.cases:
        parser.error(f"-k {options.patterns} matches no case of the stages {list(options.stages)}; see --list")
    if options.device == "cuda" and not options.list and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    is_partial = options.patterns or options.no_baselines or options.pytest_args or set(options.stages) != set(STAGES)
    options.out = options.out or (PARTIAL_RESULTS_PATH if is_partial or options.device == "cpu" else FULL_RESULTS_PATH)
    return options


def get_check_commands(options):
    """Return the command and the environment variables of each selected stage that is not timed."""
    commands, diagnosis_command = {}, [sys.executable, "-m", "pyccr"]
    if "diagnosis" in options.stages:
        commands["diagnosis"] = diagnosis_command, {}
    if "tests" in options.stages:
        selection = ["-m", "gpu"] if options.device == "cuda" else ["tests/compatibility"]
        pytest_options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--dist", "worksteal", "--disable-warnings"]
        pytest_options += ["-n", max(1, options.jobs // 2), *selection, *options.pytest_args]
        commands["tests"] = [sys.executable, "-m", "pytest", *pytest_options], {}
    if "sanitizers" in options.stages and options.device == "cuda":
        for tool in "memcheck", "racecheck":
            command = ["compute-sanitizer", "--error-exitcode=1", "--tool", tool, *diagnosis_command]
            # Without the caching allocator each tensor is a separate allocation, whose bounds the sanitizer knows.
            commands[tool] = command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return commands


def install_package(launcher, deadline):
    installation = launcher.installation
    installation.copy_source()
    if installation.has_current_extensions():
        installation.update_python_files()
        stage = {"status": "passed", "seconds": 0, "output": "Reused the extensions."}
    else:
        installation.remove_package()
        stage = launcher.run_command("build", installation.get_install_command(), deadline)
    if stage["status"] == "passed":
        installation.finish_installation()
        stage["output"] = ""
    return stage


def record_stage(results, name, stage):
    results.add_stage(name, stage)
    details = "" if stage["status"] == "passed" else f"\n{stage['output'][-3000:]}"
    print(f"{name}: {stage['status']}, {stage['seconds']} s{details}", flush=True)


def make_workers(launcher, name, options):
    # A step is one large graph, so its kernels are compiled in parallel. An op has only a few kernels.
    worker_count, thread_count = (options.jobs // 2, 3) if name == "steps" else (options.jobs * 3 // 4, 1)
    settings = {"TORCHINDUCTOR_COMPILE_THREADS": str(min(thread_count, options.jobs))}
    return [
        scheduler.Worker(launcher, f"{name}-{index}", options.device, settings) for index in range(max(1, worker_count))
    ]


def run_stages(launcher, executor, results, options):
    deadline = time.monotonic() + options.timeout
    parallel_deadline = deadline - (TIMING_FRACTION * options.timeout if options.cases else 0)
    record_stage(results, "build", install_package(launcher, parallel_deadline))
    if results.stages["build"]["status"] != "passed":
        return

    tasks = {name: scheduler.make_tasks(table, not options.no_baselines) for name, table in options.cases.items()}
    workers = {name: make_workers(launcher, name, options) for name in tasks}
    start = time.monotonic()
    futures = {
        executor.submit(launcher.run_command, name, command, parallel_deadline, settings): name
        for name, (command, settings) in get_check_commands(options).items()
    }
    for name in tasks:
        futures[executor.submit(scheduler.prepare_tasks, tasks[name], workers[name], parallel_deadline)] = name
    compile_seconds = {}
    for future in as_completed(futures):
        name, stage = futures[future], future.result()
        if name in tasks:
            compile_seconds[name] = round(time.monotonic() - start)
            print(f"{name}: compiled in {compile_seconds[name]} s", flush=True)
        else:
            record_stage(results, name, stage)

    for name in tasks:
        start, error_count = time.monotonic(), 0
        for case, measurement in scheduler.measure_tasks(tasks[name], workers[name], deadline):
            results.add_measurement(case, measurement)
            error_count += len(measurement["errors"])
        output = f"Compiled in {compile_seconds[name]} s before that. Missing measurements: {error_count}."
        status = "failed" if error_count else "passed"
        results.add_stage(name, {"status": status, "seconds": round(time.monotonic() - start), "output": output})


def main():
    options = parse_options()
    if options.list:
        print("\n".join(f"{case.name} {case.group}" for table in options.cases.values() for case in table))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = Results(options.out, describe_machine(options.device, options.commit))
    settings = {"PYCCR_CUDA": "0"}
    if options.device == "cuda":
        settings = {"TORCH_CUDA_ARCH_LIST": "{}.{}".format(*torch.cuda.get_device_capability())}
    with contextlib.ExitStack() as stack:
        directory = options.build_directory or Path(
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        executor = stack.enter_context(ThreadPoolExecutor(2 * len(STAGES)))
        # Closed before the executor, whose threads wait for the processes.
        launcher = stack.enter_context(contextlib.closing(ProcessLauncher(Installation(directory, settings))))
        try:
            run_stages(launcher, executor, results, options)
        except KeyboardInterrupt:
            results.add_stage("run", {"status": "interrupted", "seconds": 0, "output": ""})
        finally:
            print(tables.format_report(results.get_contents()), f"Wrote {options.out}", sep="\n", flush=True)
    return int(any(stage["status"] != "passed" for stage in results.stages.values()))


if __name__ == "__main__":
    sys.exit(main())
