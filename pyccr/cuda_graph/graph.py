"""One capture of a step, with the numbers and the generator positions that each of its replays needs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pyccr._utils.step_recording import record_step


class CudaRuntime:
    """The CUDA calls of a captured step. Tests replace them with an emulation."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)
        self.generator = torch.cuda.default_generators[device.index]

    @contextlib.contextmanager
    def use_stream(self) -> Iterator[None]:
        """Autograd remembers each node's stream, so every run of the step takes the stream of the capture."""
        outer_stream = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer_stream.wait_stream(self._stream)

    def capture(self, run_step: Callable[[], Any], generators: list[torch.Generator]) -> tuple[Any, Callable[[], None]]:
        """Record the step's kernels without running them. Return its static output, and the function that replays."""
        graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings(action="ignore"):  # torch 2.11 needs this call, and 2.16 deprecates it
            for generator in generators:
                graph.register_generator_state(generator)
        # With "thread_local", a data loader's threads may go on pinning memory.
        with self.use_stream(), torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            output = run_step()
        return output, graph.replay


class EagerRecording:
    """Runs a step as usual, and notes what a capture of it must prepare."""

    def __init__(self, runtime: CudaRuntime) -> None:
        self._runtime = runtime
        self._start_offset = runtime.generator.get_offset()
        self.number_owners: list[int] = []  # for each followed number, the id of the module that computes it
        self.decisions: list[bool] = []
        self.rewind_offsets: list[int] = []  # like `end_offset`, from the generator's position at the start
        self.end_offset = 0

    def run_step(self, run_step: Callable[[], Any]) -> Any:
        with self._runtime.use_stream(), record_step(self):
            output = run_step()
        self.end_offset = self._runtime.generator.get_offset() - self._start_offset
        return output

    def follow_number(self, get_number: Callable[[], float]) -> Tensor:
        self.number_owners.append(id(getattr(get_number, "__self__", None)))
        return torch.full((), get_number(), dtype=torch.float64, device=self._runtime.device)

    def repeat_decision(self, decision: bool) -> bool:
        self.decisions.append(decision)
        return decision

    def mark_rewind(self) -> None:
        self.rewind_offsets.append(self._runtime.generator.get_offset() - self._start_offset)


class StepGraph:
    """Captures the step that `warmup` has just run.

    A generator cannot be rewound during a capture. So each rewind switches to another generator, which is set before
    every replay to the position that the eager step would have. A replay thus draws the eager step's numbers.
    """

    def __init__(self, runtime: CudaRuntime, warmup: EagerRecording, run_step: Callable[[], Any]) -> None:
        self._generator, self._warmup = runtime.generator, warmup
        self._generators = [self._generator.clone_state() for _ in warmup.rewind_offsets]
        # Allocated outside the graph's memory pool, in which an earlier kernel could overwrite them.
        self._numbers = torch.empty(len(warmup.number_owners), dtype=torch.float64, device=runtime.device).unbind()
        self._number_sources: list[Callable[[], float]] = []
        self._rewind_count, self._decisions = 0, list(warmup.decisions)
        initial_state = self._generator.clone_state()
        try:
            self.output, self._replay = runtime.capture(lambda: self._record(run_step), self._generators)
        except Exception:
            self._generator.graphsafe_set_state(initial_state)  # an aborted capture leaves the old state unusable
            raise

    def _record(self, run_step: Callable[[], Any]) -> Any:
        original_state = self._generator.graphsafe_get_state()
        try:
            with record_step(self):
                output = run_step()
        finally:
            self._generator.graphsafe_set_state(original_state)
        self._check_same_path(
            (self._rewind_count, len(self._number_sources)) == (len(self._generators), len(self._numbers))
        )
        return output

    @staticmethod
    def _check_same_path(is_same: bool) -> None:
        if not is_same:
            raise RuntimeError("step_function made other calls than in the step before; pass its branches a bool")

    def follow_number(self, get_number: Callable[[], float]) -> Tensor:
        self._check_same_path(len(self._number_sources) < len(self._numbers))
        self._number_sources.append(get_number)
        return self._numbers[len(self._number_sources) - 1]

    def repeat_decision(self, decision: bool) -> bool:
        self._check_same_path(bool(self._decisions))
        return self._decisions.pop(0)

    def mark_rewind(self) -> None:
        self._check_same_path(self._rewind_count < len(self._generators))
        self._generator.graphsafe_set_state(self._generators[self._rewind_count])
        self._rewind_count += 1

    def replay(self) -> None:
        for number, get_number in zip(self._numbers, self._number_sources):
            number.fill_(get_number())
        seed, start_offset = self._generator.initial_seed(), self._generator.get_offset()
        for generator, offset in zip(self._generators, self._warmup.rewind_offsets):
            generator.manual_seed(seed).set_offset(start_offset + offset)
        self._replay()
        if self._generators:
            self._generator.set_offset(start_offset + self._warmup.end_offset)
