"""Evidence that one call on a joint batch equals separate calls, from sandboxed calls on synthetic samples."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pyccr._utils.call_monitor import monitor_branches
from pyccr._utils.precision import get_lowest_precision
from pyccr.batch_layout import Layout
from pyccr.grouped_batch_norm import normalize_per_view
from pyccr.observation.backward import run_custom_backward
from pyccr.observation.inspection import inspect_call
from pyccr.observation.inspector import FunctionInspector, Inspector, UnbatchableError
from pyccr.observation.recorder import Event, Recorder
from pyccr.observation.sandbox import enter_sandbox, get_managed_buffers, substitute_weights
from pyccr.observation.support import SCALAR_TYPES
from pyccr.observation.taint import Taint, get_tensors
from pyccr.pairing.executor import Step, split_result
from pyccr.pairing.plan import PerSampleShapes
from pyccr.pairing.views import View, has_batch_size, join_arguments

# Relative errors of (outputs, gradients). A ReLU that rounding switches changes a gradient far more than an output.
TOLERANCES = {"fp64": (1e-9, 1e-6), "fp32": (2e-4, 2e-2), "tf32": (5e-3, 0.1), "fp16": (1e-2, 0.1), "bf16": (5e-2, 0.2)}
_COUPLED = "its samples affect one another"


class Outcome(NamedTuple):
    result: Any
    inspector: Inspector
    gradients: Sequence[Tensor]
    branches: set[Any]  # taken in Python, if the network is compiled
    node_gradients: list[tuple[torch.Size, bool]]  # from custom backward functions: (shape, whether it is tainted)


class Verifier:
    """Each method raises UnbatchableError, or whatever the network raises, if the views must stay separate."""

    def __init__(self, step: Step) -> None:
        self.step, self.network = step, step.network
        self.has_custom_backward = self.has_channels_last_norm = False
        self.has_failed_after_network = False  # as in rejecting its output, which compiled code may hide
        views = [view.narrow(0, step.slice_size or view.batch_size) for view in step.views]
        self._distinct_views = list({(kind, view.batch_size): view for kind, view in zip(step.kinds, views)}.values())

    def inspect(self) -> tuple[tuple[Any, ...], int]:
        """Make one separate call of each kind. Return their trace, and the bytes a sample of the largest activation."""
        recorder, sample_bytes = Recorder(None, True, True), 1
        for view in self._distinct_views:
            view, event_count = _make_synthetic_view(view, 0), len(recorder.events)
            call = functools.partial(self._call_separately, view, recorder)
            try:
                inspector = inspect_call(self.network, call, _get_samples(view))
            except ValueError:
                self.has_failed_after_network = len(recorder.events) > event_count and not recorder.events[-1][0]
                raise
            if inspector.has_drawn and self.step.share_draws:
                raise UnbatchableError("it draws random numbers, which its calls must share")
            if list(map(id, view.leaves)) != list(map(id, View(*view.arguments).leaves)):
                raise UnbatchableError("it changes its arguments")
            self.has_custom_backward |= inspector.has_custom_backward
            self.has_channels_last_norm |= inspector.has_channels_last_norm
            sample_bytes = max(sample_bytes, inspector.largest_activation_bytes // view.batch_size)
        return (*recorder.get_trace(), self.has_channels_last_norm), sample_bytes

    def check_separate_calls(self, joint: Recorder, expected: list[Event] | None = None) -> Recorder:
        """Record one separate call of each kind, and compare its floats with those of the joint calls."""
        recorder = Recorder(expected, True, True)
        for view in self._distinct_views:
            with enter_sandbox(self.network, self.step.device):
                self._call_separately(view, recorder)
        if recorder.coefficients != joint.coefficients:
            raise UnbatchableError("its arithmetic depends on the batch size")
        return recorder

    def _call_separately(self, view: View, recorder: Recorder) -> Any:
        with normalize_per_view(self.network, Layout((view.batch_size,)), is_fused=False):
            return self.step.caller(self.network, view.arguments, recorder)

    def verify(self, views: Sequence[View], interleave: bool = False, is_sliced: bool = False) -> PerSampleShapes:
        """Compare a joint call with separate ones. Then, for each view, taint all the others and compare again."""
        layout = Layout(tuple(view.batch_size for view in views), interleave)
        with substitute_weights(self.network, self.has_custom_backward) as weights:
            call = functools.partial(self._call, weights)
            expected = [call({0: views[0]}, Layout(layout.sizes[:1]), None)]
            draws = expected[0].inspector.draws
            expected += [call({k: views[k]}, Layout((layout.sizes[k],)), draws) for k in range(1, len(views))]
            gradients = [sum(parts[1:], parts[0]) for parts in zip(*[outcome.gradients for outcome in expected])]
            joint = call(dict(enumerate(views)), layout, draws)
            precision = get_lowest_precision(joint.inspector.dtypes, joint.inspector.device)
            output_tolerance, gradient_tolerance = TOLERANCES[precision]
            actual, difference = split_result(joint.result, layout), None
            try:
                _compare_results(actual, [outcome.result for outcome in expected], output_tolerance, is_sliced)
            except UnbatchableError as error:
                difference = str(error)  # the checks below name the cause more exactly
            expected = [outcome._replace(result=None) for outcome in expected]
            for index in range(len(views)):
                tainted = call(dict(enumerate(views)), layout, draws, clean_index=index)
                _compare_results([split_result(tainted.result, layout)[index]], [actual[index]], output_tolerance)
                tainted = tainted._replace(result=None)
                pairs = zip(tainted.node_gradients, expected[index].node_gradients)
                for (shape, is_tainted), (other_shape, _) in pairs:
                    if is_tainted and shape != other_shape:  # a weight's gradient has one shape at any batch size
                        raise UnbatchableError(f"{_COUPLED} in the backward pass")
        if tainted.branches != expected[-1].branches:  # the compiler guards only what the joint call reads
            raise UnbatchableError("it is compiled, and its Python code branches on the batch size")
        if any(outcome.inspector.scalars != joint.inspector.scalars for outcome in expected):
            raise UnbatchableError("its arithmetic depends on the batch size")
        if difference or not _is_close(joint.gradients, gradients, gradient_tolerance):
            raise UnbatchableError(difference or f"{_COUPLED} in the backward pass")
        leaves = pytree.tree_leaves(joint.result[0])
        return tuple(tuple(leaf.shape[1:]) if has_batch_size(leaf, sum(layout.sizes)) else None for leaf in leaves)

    def _call(
        self, weights: list[Tensor], views: dict[int, View], layout: Layout, draws: Any, clean_index: int | None = None
    ) -> Outcome:
        """The keys of `views` seed their synthetic samples, which are made for each call to save memory."""
        with enter_sandbox(self.network, self.step.device), contextlib.ExitStack() as stack:
            view = View(*join_arguments(layout, [_make_synthetic_view(view, seed) for seed, view in views.items()]))
            view = view.map_samples(lambda leaf: leaf.detach().requires_grad_(leaf.requires_grad))
            branches: set[Any] = set()
            inspector = Inspector(_get_samples(view), get_managed_buffers(self.network))
            inspector.reference_draws = draws
            if clean_index is not None:
                row_masks = [torch.full([size], k != clean_index) for k, size in enumerate(layout.sizes)]
                inspector.taint, inspector.row_mask = Taint(), layout.join(row_masks)
                for leaf in _get_samples(view):
                    inspector.taint.set_mask(leaf.detach(), inspector.row_mask[(..., *[None] * (leaf.ndim - 1))])
            if not self.has_custom_backward:  # no backward runs, so the graph need not hold its activations
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda saved: saved))
            with (
                monitor_branches(branches) if self.network.is_compiled else contextlib.nullcontext(),
                FunctionInspector(inspector),
                inspector,
                normalize_per_view(self.network, layout, is_fused=False),
            ):
                result = self.step.caller(self.network, view.arguments, None)
            for mask in map(inspector.taint.get_mask, get_tensors(result)) if inspector.taint else ():
                if not has_batch_size(mask, view.batch_size) and mask.any():
                    raise UnbatchableError("part of its output has no batch dimension, and depends on the batch")
                if has_batch_size(mask, view.batch_size) and layout.split(mask)[clean_index or 0].any():
                    raise UnbatchableError(_COUPLED)
            gradients, node_gradients = run_custom_backward(
                result, weights, _get_samples(view), inspector, layout, clean_index
            )
        if inspector.error:
            raise UnbatchableError(inspector.error)
        result = pytree.tree_map_only(Tensor, Tensor.detach, result)
        return Outcome(result, inspector, gradients, branches, node_gradients)


def _get_samples(view: View) -> list[Tensor]:
    return [leaf for leaf, is_batch in zip(view.leaves, view.is_per_sample) if is_batch]


def _make_synthetic_view(view: View, index: int) -> View:
    """The real samples may hold NaN, or have the same statistics in every view. Conditions keep their values."""
    generator, inputs = torch.Generator().manual_seed(index), get_tensors(view.arguments[0])

    def make_samples(leaf: Tensor) -> Tensor:
        with torch.inference_mode(False):
            samples = leaf.detach().clone()
            if leaf.is_floating_point() and any(leaf is each for each in inputs):
                samples.copy_(torch.rand(leaf.shape, generator=generator, device="cpu") / (1 + index % 3))
            elif leaf.is_floating_point():
                samples.masked_fill_(samples.isnan(), 0)
            return samples.requires_grad_(leaf.requires_grad)

    return view.map_samples(make_samples)


def _compare_results(actual: list[Any], expected: list[Any], tolerance: float, squeeze: bool = False) -> None:
    """Compare each leaf over all views at once, because the few scores of one view may be all cancellation."""
    leaves, structures = zip(*[pytree.tree_flatten((output, list(derived))) for output, derived in actual + expected])
    if any(structure != structures[0] for structure in structures):
        raise UnbatchableError("the structure of its output depends on the batch")
    for column in zip(*map(zip, leaves[: len(actual)], leaves[len(actual) :])):
        if not all(isinstance(leaf, Tensor) for pair in column for leaf in pair):
            if not all(isinstance(a, SCALAR_TYPES) and type(a) is type(b) and a == b for a, b in column):
                raise UnbatchableError("part of its output is not a tensor, and may depend on the batch")
            continue
        parts, expected_parts = zip(*[(a.squeeze(), b.squeeze()) if squeeze else (a, b) for a, b in column])
        if any(a.shape != b.shape for a, b in zip(parts, expected_parts)):
            raise UnbatchableError("the shape of its output depends on the batch size")
        if not _is_close(parts, expected_parts, tolerance):
            raise UnbatchableError(_COUPLED)


def _is_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    if not all(tensor.is_floating_point() for tensor in expected):
        return all(map(torch.equal, actual, expected))
    errors = [float((a - b).float().norm()) for a, b in zip(actual, expected, strict=True)]
    return math.hypot(*errors) <= tolerance * math.hypot(*[float(tensor.float().norm()) for tensor in expected])
