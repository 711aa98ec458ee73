"""Makes the calls of a plan, and gives each view the output that its own call would have given."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from pyccr._utils.network import Network, wrap_methods
from pyccr.buffers import isolate_ddp_buffers
from pyccr.computed_weights import step_scope
from pyccr.observation import support
from pyccr.observation.inspector import UnbatchableError
from pyccr.observation.recorder import Arguments, Recorder
from pyccr.pairing.plan import Call, Plan
from pyccr.pairing.views import Layout, View, has_batch_size
from pyccr.randomness import share_draws
from pyccr.spectral_norm import get_power_iteration_vectors

type Result = tuple[Any, Sequence[Tensor]]  # the network's output, and per-sample tensors derived from it
type Caller = Callable[[Network, Arguments, Recorder | None], Result]


def call_network(network: Network, arguments: Arguments, recorder: Recorder | None) -> Result:
    if recorder is not None:
        return recorder.record_call(network, arguments), ()
    return network.function(arguments[0], *arguments[1], **arguments[2]), ()


class Step(NamedTuple):
    """All that one use of the paired pass was given."""

    network: Network
    views: Sequence[View]
    kinds: tuple[int, ...]
    slice_size: int | None = None
    share_draws: bool = False
    caller: Caller = call_network
    is_continued: bool = False  # whether the network has run in this step, so that DDP has broadcast its buffers

    @property
    def device(self) -> torch.device:
        return self.views[0].first_tensor.device

    def find_unsupported_argument(self) -> str | None:
        leaves = [leaf for view in self.views for leaf in view.leaves]
        return support.find_unsupported_argument([view.first_tensor for view in self.views], leaves)


def execute_plan(step: Step, plan: Plan, recorder: Recorder | None = None, may_draw: bool = True) -> list[Result]:
    """Return each view's result. The calls count as one: spectral norms advance once, and DDP broadcasts once."""
    network, views = step.network, step.views
    layouts = [Layout(tuple([views[k].batch_size for k in call.view_indices]), call.interleave) for call in plan.calls]
    # All arguments come first, because the network may overwrite an input that a later view is made from.
    all_arguments = [
        layout.join_views([views[k] for k in call.view_indices]) for call, layout in zip(plan.calls, layouts)
    ]
    wrappers = network.get_modules(DistributedDataParallel)
    is_single_call = len(plan.calls) == plan.calls[0].slice_count == 1
    needs_rewind = step.share_draws and may_draw and not is_single_call
    draws = share_draws(network, step.device) if needs_rewind else contextlib.nullcontext()
    called: list[int] = []

    def make_call(arguments: Arguments, view_index: int) -> Result:
        for wrapper in wrappers if called or step.is_continued else ():
            wrapper.require_forward_param_sync = False  # a broadcast would overwrite buffers that the backward needs
        if called and vectors:
            torch._foreach_copy_(vectors, initial_vectors)
        called.append(view_index)
        # Separate calls cannot be wrong. One of each kind is recorded, to see when they could be joined.
        is_recorded = recorder is not None and (step.kinds[view_index] == view_index or not plan.is_separate)
        with draws:
            return step.caller(network, arguments, recorder if is_recorded else None)

    results: list[Any] = [None] * len(views)
    is_cached = not (is_single_call or torch.compiler.is_compiling())
    with step_scope(cache_weights=True) if is_cached else contextlib.nullcontext(), isolate_ddp_buffers(wrappers):
        # A fused spectral norm counts its own uses, but not in compiled code or on DataParallel's threads.
        with_fused = not is_single_call and (network.is_compiled or bool(network.get_modules(nn.DataParallel)))
        vectors = [] if is_single_call else get_power_iteration_vectors(network.modules, with_fused)
        initial_vectors = [vector.clone() for vector in vectors]
        for call, layout, arguments in zip(plan.calls, layouts, all_arguments):
            index = call.view_indices[0]
            if call.slice_count > 1:
                slices = View(*arguments).split(call.slice_count)
                results[index] = _join_slices([make_call(part.arguments, index) for part in slices], slices, call)
            elif len(call.view_indices) == 1:
                results[index] = make_call(arguments, index)
            else:
                with normalize_per_view(network, layout):
                    joint_result = make_call(arguments, index)
                for index, result in zip(call.view_indices, split_result(joint_result, layout)):
                    results[index] = result
    return results


def normalize_per_view(network: Network, layout: Layout) -> contextlib.AbstractContextManager[None]:
    """Within the block, each BatchNorm gets the views one by one, so its statistics end as after separate calls."""
    norms = network.get_batch_norms() if len(layout.sizes) > 1 else []
    if not norms:
        return contextlib.nullcontext()
    outer_context, called = _get_checkpoint_context(), set()

    def normalize(forward: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        if _get_checkpoint_context() != outer_context:
            raise UnbatchableError("a BatchNorm is checkpointed, so the backward would normalize the views together")
        if forward in called or batch.shape[0] != sum(layout.sizes):
            raise UnbatchableError("a BatchNorm runs twice in a call, or its input does not have a row for each sample")
        called.add(forward)
        return layout.join([forward(part) for part in layout.split(batch)])

    return wrap_methods(norms, normalize)


def _get_checkpoint_context() -> tuple[object, bool]:
    """Checkpointing installs saved-tensor hooks or, if reentrant, runs in a Function, where forward-mode AD is off."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False), torch._C._is_fwd_grad_enabled()


def split_result(result: Result, layout: Layout) -> list[Result]:
    output, derived = result
    leaves, structure = ([output], None) if isinstance(output, Tensor) else pytree.tree_flatten(output)
    all_leaves = [*leaves, *derived]
    columns: list[Sequence[Any]] = []
    for index, leaf in enumerate(all_leaves):
        repeated = [columns[k] for k in range(index) if isinstance(leaf, Tensor) and all_leaves[k] is leaf]
        is_batch = not repeated and has_batch_size(leaf, sum(layout.sizes))
        columns.append(layout.split(leaf) if is_batch else repeated[0] if repeated else [leaf] * len(layout.sizes))
    count = len(leaves)
    return [
        (row[0] if structure is None else pytree.tree_unflatten(row[:count], structure), row[count:])
        for row in zip(*columns)
    ]


def _join_slices(results: Sequence[Result], slices: Sequence[View], call: Call) -> Result:
    outputs = [pytree.tree_flatten(output) for output, _ in results]
    leaves, structure = outputs[0]
    for index, shape in enumerate(call.output_shapes):
        if shape is not None:  # the reshape restores the batch dimension of a squeezed slice of one sample
            parts = [output[0][index].reshape(part.batch_size, *shape) for output, part in zip(outputs, slices)]
            leaves[index] = torch.cat(parts)
    derived = [torch.cat(list(parts)) for parts in zip(*[tensors for _, tensors in results])]
    return pytree.tree_unflatten(leaves, structure), derived
