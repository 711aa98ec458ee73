"""Compiles cases in parallel worker processes, then times them one at a time.

A case is timed by the worker that compiled it, which saves loading it from the disk cache. A worker that crashes, hangs
or breaks its CUDA context loses only its current case: a new process replaces it, and uses the disk cache.
"""

import collections
import json
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.gpu.cases import OP_IMPLEMENTATIONS, QUICK_IMPLEMENTATIONS, STEP, STEP_IMPLEMENTATIONS, Case
from benchmarks.gpu.processes import get_remaining_seconds, read_log_tail

WORKER_COMMAND = [sys.executable, "-m", "benchmarks.gpu.worker"]
MEASURE_TIMEOUT = 45  # Seconds for one task. It includes the start of a replacement worker.


@dataclass
class Task:
    """The implementations of a case that one worker compiles and times."""

    case: Case
    implementations: list[str]
    worker: "Worker | None" = None  # The worker that has compiled it.
    errors: dict[str, str] = field(default_factory=dict)


def make_tasks(cases, use_baselines):
    """Return the tasks of `cases`, those with the longest compile time first."""
    tasks = []
    for case in cases:
        names = STEP_IMPLEMENTATIONS if case.op == STEP else OP_IMPLEMENTATIONS
        names = [name for name in names if use_baselines or name in QUICK_IMPLEMENTATIONS]
        tasks += [Task(case, [name]) for name in names if name.endswith(" compiled")]
        tasks.append(Task(case, [name for name in names if not name.endswith(" compiled")]))
    return sorted(tasks, key=lambda task: (not task.implementations[0].endswith(" compiled"), not task.case.network))


class Worker:
    """The connection to one `benchmarks.gpu.worker` process, which starts on demand."""

    def __init__(self, launcher, name, device, settings):
        self.launcher, self.name, self.device, self.settings = launcher, name, device, settings
        self.process = self.log_path = None

    def run_request(self, action, case, implementations, deadline):
        """Return the worker's reply, or a reply with an error if it has exited or missed `deadline`."""
        if self.process is None:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            command = [*WORKER_COMMAND, self.device]
            self.process, self.log_path = self.launcher.start_process(command, self.name, self.settings, **streams)
        request = {"action": action, "case": case.name, "implementations": implementations}
        try:
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            if select.select([self.process.stdout], [], [], get_remaining_seconds(deadline))[0]:
                reply = json.loads(self.process.stdout.readline())
            else:
                reply = {"errors": {"all": f"timeout in {action}"}}
        except (BrokenPipeError, json.JSONDecodeError):
            reply = {"errors": {"all": f"the worker process exited\n{read_log_tail(self.log_path, 3000)}"}}
        if not reply.pop("is_usable", False):
            self.stop()
        return reply

    def stop(self):
        self.launcher.stop_process(self.process)
        self.process.communicate()
        self.process = None


def prepare_tasks(tasks, workers, deadline):
    """Compile `tasks` on all `workers` in parallel, until `deadline`."""
    queue = collections.deque(tasks)

    def process_queue(worker):
        while get_remaining_seconds(deadline):
            try:
                task = queue.popleft()
            except IndexError:
                return
            errors = worker.run_request("prepare", task.case, task.implementations, deadline)["errors"]
            # The other processes may have held the memory, so such an implementation gets another attempt.
            task.errors = {name: error for name, error in errors.items() if not error.startswith("OutOfMemoryError")}
            task.worker = worker

    with ThreadPoolExecutor(len(workers)) as executor:
        list(executor.map(process_queue, workers))


def get_measurable_implementations(task):
    """Omit what has failed. Omit torch.compile if it has not finished, because it would now compile serially."""
    is_compiled = task.worker is not None and "all" not in task.errors
    return [name for name in task.implementations if name not in task.errors and (is_compiled or "compile" not in name)]


def measure_tasks(tasks, workers, deadline):
    """Time `tasks` serially until `deadline`, and yield each task's case and result."""
    # A replacement worker is slow to start, so the tasks that may need one come last.
    for task in sorted(tasks, key=lambda task: task.worker is None or task.worker.process is None):
        implementations = get_measurable_implementations(task) if get_remaining_seconds(deadline) else []
        result = {"errors": {}}
        if implementations:
            candidates = [worker for worker in (task.worker, *workers) if worker and worker.process] or workers
            task_deadline = min(deadline, time.monotonic() + MEASURE_TIMEOUT)
            result = candidates[0].run_request("measure", task.case, implementations, task_deadline)
        errors = task.errors | result["errors"]
        missing = [name for name in task.implementations if name not in result.get("device_us", {})]
        result["errors"] = {name: errors.get(name, errors.get("all", "timeout")) for name in missing}
        yield task.case, result
