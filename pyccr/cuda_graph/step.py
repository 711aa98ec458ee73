"""Decides for each call of a step whether to run it, capture it or replay it."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pyccr import checks
from pyccr._utils.step_recording import supports_capture
from pyccr.cuda_graph import graph
from pyccr.cuda_graph.arguments import StaticArguments, find_device
from pyccr.cuda_graph.observer import observe_step
from pyccr.cuda_graph.python_state import StateGuard

_MIN_REPLAY_COUNT = 20  # a graph with fewer replays has cost more time than it has saved


def capture_training_step(
    step_function: Callable[..., Any], sample_args: Sequence[Any], num_warmup_iters: int = 3
) -> Callable[..., Any]:
    """Return a function that does what `step_function` does, by replaying it as one CUDA graph.

    Each call is exactly one training step, and nothing runs before the first. The first `num_warmup_iters` calls run
    `step_function`, and the next one captures it. Replays draw afresh, and follow `lambda_*`, `sigma`, `eps`, a decay
    and ADA's `p`. After any other change to a module or an optimizer, the step is warmed up and captured again.
    Without a GPU, every call runs `step_function`.

    Args:
        step_function: Takes a batch, and runs the forward, the backward and the optimizers, which need
            `capturable=True`. It must not read a tensor's value on the host. Replays do not run its Python code.
        sample_args: Arguments like those of most calls. Only their shapes, dtypes, devices and constants matter. A
            call with other shapes or another bool, such as an epoch's last batch, runs without the graph.
        num_warmup_iters: The number of calls before a capture, at least 2.

    Returns:
        A function with the positional arguments of `step_function`. It returns detached copies of its results.

    Example:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), 0.1)
        >>> def train_step(x):
        ...     optimizer.zero_grad()
        ...     loss = model(x).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss
        >>> step = capture_training_step(train_step, (torch.randn(8, 4),))
        >>> losses = [step(torch.randn(8, 4)) for _ in range(10)]
    """
    if not callable(step_function):
        raise TypeError(f"step_function must be callable, got {step_function!r}")
    if not isinstance(sample_args, (tuple, list)):
        raise TypeError(f"sample_args must be a tuple such as (batch,), got {type(sample_args).__name__}")
    num_warmup_iters = checks.integer("num_warmup_iters", num_warmup_iters, low=2)
    device = find_device(sample_args)
    if not supports_capture(device):
        return lambda *args: _copy_output(step_function(*args))
    return CapturedStep(step_function, StaticArguments(sample_args), num_warmup_iters, graph.CudaRuntime(device))


def _copy_output(output: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), output)


class CapturedStep:
    """The result of `capture_training_step` on a GPU."""

    def __init__(
        self,
        step_function: Callable[..., Any],
        arguments: StaticArguments,
        warmup_count: int,
        runtime: graph.CudaRuntime,
    ) -> None:
        self._step_function, self._arguments, self._runtime = step_function, arguments, runtime
        self._warmup_count = self._remaining_warmup_count = warmup_count
        self._short_lived_count = 0  # of the graphs in a row that had too few replays
        self._reset()

    def _reset(self) -> None:
        self._guard: StateGuard | None = None
        self._graph: graph.StepGraph | None = None
        self._parameters: list[weakref.ref[Tensor]] = []
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._replay_count = 0

    @torch._disable_dynamo
    def __call__(self, *args: Any) -> Any:
        if not self._arguments.load(args):
            args = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self._runtime.device), args)
            return _copy_output(graph.EagerRecording(self._runtime).run_step(lambda: self._step_function(*args)))
        if self._guard is not None and (change := self._guard.find_change()):
            self._discard_graph(change)
        return _copy_output(self._run_warmup_step() if self._guard is None else self._replay_step())

    def _run_step(self) -> Any:
        output = self._step_function(*self._arguments.get_args())
        return pytree.tree_map_only(Tensor, Tensor.detach, output)

    def _run_warmup_step(self) -> Any:
        self._warmup = graph.EagerRecording(self._runtime)
        if self._remaining_warmup_count > 1:
            self._remaining_warmup_count -= 1
            return self._warmup.run_step(self._run_step)
        output, self._guard, parameters = observe_step(self._run_step, self._warmup, self._runtime.device)
        self._parameters = list(map(weakref.ref, parameters))
        return output

    def _replay_step(self) -> Any:
        if self._graph is None:
            self._graph = self._capture_step()
        self._graph.replay()
        self._replay_count += 1
        for parameter, gradient in self._gradients:  # zero_grad between the steps has removed it
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return self._graph.output

    def _capture_step(self) -> graph.StepGraph:
        parameters = [parameter for reference in self._parameters if (parameter := reference()) is not None]
        old_gradients = [parameter.grad for parameter in parameters]
        try:
            step_graph = graph.StepGraph(self._runtime, self._warmup, self._run_step)
        except Exception as error:
            for parameter, gradient in zip(parameters, old_gradients):  # no kernel has filled the new ones
                parameter.grad = gradient
            error.add_note(
                "capture_training_step could not capture step_function, and this step was not taken. Optimizers "
                "need capturable=True, and the step must not wait for the GPU, as .item(), .cpu() and `if tensor` do."
            )
            raise
        self._gradients = [(each, each.grad) for each, old in zip(parameters, old_gradients) if each.grad is not old]
        return step_graph

    def _discard_graph(self, change: str) -> None:
        self._short_lived_count = self._short_lived_count + 1 if self._replay_count < _MIN_REPLAY_COUNT else 0
        if self._short_lived_count == 3:
            warnings.warn(
                f"{change} keeps changing, and a CUDA graph records it as a constant, so most steps run without the "
                "graph. Make it a tensor on the GPU, as in Adam(lr=torch.tensor(2e-4, device='cuda')), and change it "
                "in place.",
                stacklevel=4,
            )
        self._remaining_warmup_count = self._warmup_count * 2 ** max(self._short_lived_count - 2, 0)
        self._reset()
