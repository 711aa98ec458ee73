"""Starts the child processes of `gpu_check`, and stops them at their deadlines."""

import contextlib
import os
import signal
import subprocess
import threading
import time

INTERRUPT_TIMEOUT = 5  # Seconds that pytest gets to print its report after SIGINT.
OUTPUT_TAIL_LENGTH = 20_000


def get_remaining_seconds(deadline):
    return max(0.0, deadline - time.monotonic())


def read_log_tail(path, length=OUTPUT_TAIL_LENGTH):
    return path.read_text(errors="replace")[-length:].strip()


class ProcessLauncher:
    """Starts each process in a process group of its own, so that its compiler subprocesses can be stopped with it."""

    def __init__(self, installation):
        self.installation = installation
        self._processes, self._lock, self._is_closed = set(), threading.Lock(), False

    def start_process(self, command, log_name, settings=None, **streams):
        """Return the process and the path of its log, which receives the output streams that `streams` omits."""
        log_path = self.installation.log_directory / f"{log_name}.log"
        with self._lock, log_path.open("a") as log_file:
            if self._is_closed:
                raise RuntimeError(f"cannot start {log_name}: the launcher is closed")
            process = subprocess.Popen(
                [str(part) for part in command],
                cwd=self.installation.source_directory,
                env=self.installation.get_environment() | (settings or {}),
                process_group=0,
                **{"stdin": subprocess.DEVNULL, "stdout": log_file, "stderr": log_file} | streams,
            )
            self._processes.add(process)
        return process, log_path

    def stop_process(self, process):
        with self._lock:
            if process in self._processes:
                self._processes.remove(process)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def close(self):
        with self._lock:
            self._is_closed, processes = True, list(self._processes)
        for process in processes:
            self.stop_process(process)

    def run_command(self, name, command, deadline, settings=None):
        """Return the command's status ("passed", "failed" or "timeout"), its duration and the end of its output."""
        start = time.monotonic()
        try:
            process, log_path = self.start_process(command, name, settings)
        except FileNotFoundError as error:
            return {"status": "failed", "seconds": 0, "output": str(error)}
        try:
            status = "passed" if process.wait(get_remaining_seconds(deadline)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timeout"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(INTERRUPT_TIMEOUT)
        self.stop_process(process)
        output = read_log_tail(log_path)
        summary = output.rpartition("\n")[2] if status == "passed" else output
        return {"status": status, "seconds": round(time.monotonic() - start), "output": summary}
