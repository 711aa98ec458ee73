"""BatchNorm on a batch of several views: each view has its own statistics, as in separate calls.

The views become further channels of one batch norm. For an interleaved, contiguous batch that needs no copy.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode, handle_torch_function

from pyccr._utils.compilation import skip_compilation
from pyccr._utils.network import Network, wrap_methods
from pyccr.batch_layout import Layout
from pyccr.observation.inspector import UnbatchableError

# In any other layout, one operation copies the batch twice, and one for each view copies it once but launches more.
# On an accelerator, a batch up to this size takes one operation.
MAX_COPY_BYTES = 32 << 20


class _Parameters(NamedTuple):
    running_mean: Tensor | None  # None if no statistics are to be updated
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float | None
    eps: float
    num_batches_tracked: Tensor | None


def normalize_per_view(
    network: Network, layout: Layout, is_fused: bool = True
) -> contextlib.AbstractContextManager[Any]:
    """Within the block, the network's BatchNorms treat the views of `layout` as separate calls in that order.

    Without `is_fused`, each view takes the operators of a separate call, so that a verification can compare them.
    """
    norms = network.get_batch_norms()
    if len(layout.sizes) == 1:  # torch's cumulative average reads its count on the host
        norms = [norm for norm in norms if norm.momentum is None and not is_fused]
    if not norms:
        return contextlib.nullcontext()
    normalizer = _Normalizer(layout, is_fused)
    if is_fused and network.is_compiled:
        return _CompiledNormalizer(normalizer, norms)
    return wrap_methods(norms, normalizer.run_module)


def check_compilable(norms: Sequence[_BatchNorm]) -> None:
    for norm in norms:
        if type(norm).forward is not _BatchNorm.forward or "forward" in norm.__dict__:
            raise UnbatchableError("it is compiled, and a BatchNorm has a forward of its own")
        if norm.momentum is None and norm.running_mean is not None:
            raise UnbatchableError("it is compiled, and a BatchNorm with momentum=None reads its count on the host")


class _Normalizer:
    def __init__(self, layout: Layout, is_fused: bool) -> None:
        self.layout, self.is_fused = layout, is_fused
        self.called: dict[Any, bool] = {}
        self.outer_context = None if torch.compiler.is_compiling() else _get_checkpoint_context()

    def check_call(self, key: object, batch: Tensor) -> None:
        if not torch.compiler.is_compiling() and self.outer_context not in (None, _get_checkpoint_context()):
            raise UnbatchableError("a BatchNorm is checkpointed, so the backward would normalize the views together")
        if key in self.called or batch.shape[0] != sum(self.layout.sizes):
            raise UnbatchableError("a BatchNorm runs twice in a call, or its input does not have a row for each sample")
        self.called[key] = True

    def run_module(self, forward: Any, batch: Tensor) -> Tensor:
        if len(self.layout.sizes) > 1:
            with torch._C.DisableTorchFunction():
                self.check_call(forward, batch)
        if getattr(forward, "__func__", None) is not _BatchNorm.forward:
            return _map_views(forward, batch, self.layout)
        norm = forward.__self__
        norm._check_input_dim(batch)
        is_tracked = norm.training and norm.track_running_stats
        mean, var, count = (norm.running_mean, norm.running_var, norm.num_batches_tracked) if is_tracked else [None] * 3
        parameters = _Parameters(mean, var, norm.weight, norm.bias, norm.momentum, norm.eps, count)
        return _normalize_views(batch, parameters, self.layout, self.is_fused)


class _CompiledNormalizer(TorchFunctionMode):
    """The compiler traces and guards a mode. Before torch 2.14 it ignores a replaced forward, or compiles each anew."""

    def __init__(self, normalizer: _Normalizer, norms: Sequence[_BatchNorm]) -> None:
        self.normalizer = normalizer
        self.trackers = {
            norm.running_mean: (index, norm.num_batches_tracked)
            for index, norm in enumerate(norms)
            if norm.running_mean is not None
        }

    @skip_compilation
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run_function(*args, **(kwargs or {})) if func is F.batch_norm else func(*args, **(kwargs or {}))

    def run_function(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        layout, tracker = self.normalizer.layout, None if running_mean is None else self.trackers.get(running_mean)
        if not training or (tracker is None and input.shape[0] != sum(layout.sizes)):
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        index, count = tracker or (-1 - len(self.normalizer.called), None)
        self.normalizer.check_call(index, input)
        if count is not None:
            count.sub_(1)  # the module has counted this call
        parameters = _Parameters(running_mean, running_var, weight, bias, momentum, eps, count)
        return _normalize_views(input, parameters, layout, True)


def _get_checkpoint_context() -> tuple[object, bool]:
    """Checkpointing installs saved-tensor hooks or, if reentrant, runs in a Function, where forward-mode AD is off."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False), torch._C._is_fwd_grad_enabled()


def _map_views(function: Callable[[Tensor], Tensor], batch: Tensor, layout: Layout) -> Tensor:
    return layout.join([function(part) for part in layout.split(batch)]) if layout.sizes[1:] else function(batch)


def _normalize_views(batch: Tensor, parameters: _Parameters, layout: Layout, is_fused: bool, *_: bool) -> Tensor:
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and torch._C._is_torch_function_mode_enabled():
        # A Recorder then sees one function, and the memory format that the plan's layout was chosen for.
        arguments = batch, parameters, layout, is_fused, batch.is_contiguous()
        return handle_torch_function(_normalize_views, (batch,), *arguments)
    sizes = layout.sizes
    is_profitable = is_compiling or (layout.interleave and batch.is_contiguous()) or is_launch_bound(batch)
    if is_fused and is_profitable and sizes[1:] == sizes[:-1]:
        return _normalize_groups(batch, parameters, len(sizes), layout.interleave)
    return _map_views(functools.partial(_normalize_view, parameters), batch, layout)


def is_launch_bound(batch: Tensor) -> bool:
    return not batch.is_cpu and batch.nbytes <= MAX_COPY_BYTES


def _normalize_view(parameters: _Parameters, view: Tensor) -> Tensor:
    mean, var, weight, bias, momentum, eps, count = parameters
    if momentum is None:
        return _normalize_groups(view, parameters, 1, True)
    if count is not None:
        count.add_(1)
    return _run_batch_norm(view, weight, bias, mean, var, momentum, eps)


def _run_batch_norm(batch: Tensor, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float) -> Tensor:
    """Not F.batch_norm, because a graph that runs eagerly would meet _CompiledNormalizer again."""
    if batch.numel() == batch.shape[1]:
        raise ValueError("BatchNorm needs more than 1 value for each channel of a view when training, got 1")
    return torch.batch_norm(batch, weight, bias, mean, var, True, momentum, eps, torch.backends.cudnn.enabled)


def _normalize_groups(batch: Tensor, parameters: _Parameters, view_count: int, interleave: bool) -> Tensor:
    """One batch norm on [N, V * C, ...], for V views of N samples. The result has the batch's memory format."""
    running_mean, running_var, weight, bias, momentum, eps, count = parameters
    shape = batch.shape
    is_channels_last = batch.ndim > 2 and not batch.is_contiguous() and batch.stride(1) == 1
    if interleave and not is_channels_last:
        groups = batch.reshape(shape[0] // view_count, view_count * shape[1], *shape[2:])
    else:
        views = (
            batch.unflatten(0, (-1, view_count)) if interleave else batch.unflatten(0, (view_count, -1)).transpose(0, 1)
        )
        groups = views.movedim((1, 2), (-2, -1)).flatten(-2).movedim(-1, 1) if is_channels_last else views.flatten(1, 2)
    weight, bias = [None if each is None else each.repeat(view_count) for each in (weight, bias)]
    # With a momentum of 1, these receive each view's mean and unbiased variance.
    means, variances = [None if x is None else x.new_zeros(groups.shape[1]) for x in (running_mean, running_var)]
    result = _run_batch_norm(groups, weight, bias, means, variances, 1.0, eps)
    if count is not None:
        count.add_(view_count)
    if means is not None and (momentum is not None or count is not None):
        _update_statistics([running_mean, running_var], [means, variances], momentum, count, view_count)
    if is_channels_last or not interleave:
        result = result.unflatten(1, (view_count, -1))
        result = result if interleave else result.transpose(0, 1)
        result = result.movedim(2, -1).contiguous().movedim(-1, 2) if is_channels_last else result.contiguous()
    else:
        result = result.contiguous()
    # An in-place activation on an ordinary view would copy its gradient.
    return torch.ops.aten._unsafe_view.default(result, shape)


def _update_statistics(buffers: Any, statistics: Any, momentum: float | None, count: Any, view_count: int) -> None:
    """Apply the updates of all views at once. `count` includes them already."""
    # As in torch's batch norm, the buffers get no new version, which would fail the backward of an earlier call.
    pairs = [(buffer.data, values.view(view_count, -1)) for buffer, values in zip(buffers, statistics)]
    if momentum is None:
        for buffer, values in pairs:
            buffer.addcdiv_((values - buffer).sum(0), count)
        return
    decay, like = 1 - momentum, buffers[0]
    weights = torch.logspace(view_count - 1, 0, view_count, decay, dtype=like.dtype, device=like.device)
    for buffer, values in pairs:
        buffer.addmv_(values.t(), weights, beta=decay**view_count, alpha=momentum)
