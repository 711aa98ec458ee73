"""The directions in which a classifier's prediction or loss changes fastest, at any precision and input scale."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from pyccr import ops
from pyccr._utils.precision import get_lowest_precision
from pyccr._utils.step_recording import get_step_recording
from pyccr.reference import upcast_to_float32
from pyccr.semi.losses import expand_weights, mask_logits
from pyccr.semi.replayed_forward import ReplayedForward
from pyccr.spectral_norm import get_power_iteration_vectors


class ProbeSettings(NamedTuple):
    # Finite-difference step per element, relative to the input scale. It trades rounding against truncation error.
    probe_size: float
    central: bool  # whether the probe is so long that a central difference is worth its pass


BF16, FP16 = ProbeSettings(6e-2, True), ProbeSettings(2e-2, True)
TF32, FP32, FP64 = ProbeSettings(5e-3, False), ProbeSettings(1e-4, False), ProbeSettings(1e-8, False)

IGNORE_INDEX = -100  # the label that torch's cross-entropy skips

_LARGEST_GRADIENT = 16.0  # of the logits: in the middle of what a backward in fp16 can carry

# Autograd nodes that select no rows. A probe's graph has other numbers of these, because its weights are frozen.
_LAYOUT_NODES = {"AccumulateGrad", *(f"{op}Backward0" for op in ("Alias", "Clone", "Expand", "T", "ToCopy", "View"))}


def _get_probe_settings(dtypes: Collection[torch.dtype], device: torch.device) -> ProbeSettings:
    return {"bf16": BF16, "fp16": FP16, "tf32": TF32, "fp32": FP32, "fp64": FP64}[get_lowest_precision(dtypes, device)]


def _compute_probe_length(x: Tensor, settings: ProbeSettings) -> Tensor:
    """Rounding grows with the input's magnitude and curvature with the inverse of its std, so this balances both."""
    std, mean = torch.std_mean(upcast_to_float32(x), correction=0)
    magnitude = torch.hypot(std, mean)
    scale = std.where(std > 0, magnitude).sqrt() * magnitude.sqrt()
    return scale.where(scale > 0, 1) * (settings.probe_size * math.sqrt(x[0].numel()))


def _compute_logit_gradient(
    log_p: Tensor, anchors: Tensor, changes: Tensor | float, base: Tensor, is_fp16: bool
) -> Tensor:
    """Return u - base * sum(u) with u = p * changes outside the anchor classes, rescaled so that a backward keeps it.

    Leaving the anchor out avoids 1 - p, which rounds to 0 for a confident sample. One factor serves the batch, because
    BatchNorm carries gradients between samples, but samples that would underflow are raised to a floor.
    """
    other_log_p = log_p.masked_fill(anchors, -math.inf)
    max_log_p = other_log_p.amax(tuple(range(1, log_p.ndim)), keepdim=True).clamp(min=torch.finfo(log_p.dtype).min)
    scales = (max_log_p - max_log_p.max()).exp().clamp(min=2.0**-10 if is_fp16 else 2.0**-40)
    u = (other_log_p - max_log_p).exp() * scales * changes
    gradient = u - base * u.sum(1, keepdim=True)
    return gradient / gradient.abs().max().clamp(min=torch.finfo(log_p.dtype).tiny) * _LARGEST_GRADIENT


def _compute_kl_hessian_product(
    clean: Tensor, start: Tensor, end: Tensor, is_fp16: bool, weights: Tensor | None
) -> Tensor:
    """Return KL's Hessian at `clean` times the change from `start` to `end`: its gradient, to first order."""
    if weights is not None:
        weights = expand_weights(weights, clean)
        clean, start, end = (mask_logits(logits.detach(), weights) for logits in (clean, start, end))
    log_p = upcast_to_float32(clean.detach()).log_softmax(1)
    top = log_p.argmax(1, keepdim=True)
    changes = upcast_to_float32(end.detach()) - upcast_to_float32(start.detach())
    changes = (changes - changes.gather(1, top)).masked_fill(log_p == -math.inf, 0)
    # Where rounding hid the whole probe, any change is as good a start for the power iteration.
    changes = changes + (changes == 0).all(tuple(range(1, changes.ndim)), keepdim=True)
    anchors = torch.zeros_like(log_p, dtype=torch.bool).scatter_(1, top, True)
    if weights is not None:
        anchors, changes = anchors | (weights == 0), changes * weights
    return _compute_logit_gradient(log_p, anchors, changes, log_p.exp(), is_fp16)


def compute_loss_direction(forward: ReplayedForward, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """Return a positive multiple of the cross-entropy's gradient in x. `y` holds class indices or probabilities."""
    clean = forward.run_probe(x)
    logits = upcast_to_float32(clean.logits.detach())
    check_labels(y, logits)
    if weights is not None:
        weights = expand_weights(weights, logits)
        logits = mask_logits(logits, weights)
    log_p = logits.log_softmax(1)
    scales = 1.0 if weights is None else weights / weights.abs().max().clamp(min=torch.finfo(weights.dtype).tiny)
    if y.is_floating_point():
        return clean.compute_input_gradient((log_p.exp() * y.sum(1, keepdim=True) - y) * (scales * _LARGEST_GRADIENT))
    classes = torch.arange(log_p.shape[1], device=y.device).view(-1, *[1] * (y.ndim - 1))
    is_label = y.unsqueeze(1) == classes
    anchors = is_label | (y == IGNORE_INDEX).unsqueeze(1)
    anchors = anchors if weights is None else anchors | (weights == 0)
    gradient = _compute_logit_gradient(log_p, anchors, scales, is_label, torch.float16 in forward.dtypes)
    return clean.compute_input_gradient(gradient)


def check_labels(y: Tensor, logits: Tensor) -> None:
    shape = logits.shape if y.is_floating_point() else logits.shape[:1] + logits.shape[2:]
    if y.shape != shape:
        kind = "probabilities" if y.is_floating_point() else "class indices"
        raise ValueError(f"as {kind} for logits {list(logits.shape)}, y must be {list(shape)}, got {list(y.shape)}")
    if y.is_cpu and not y.is_floating_point():
        invalid = y[(y != IGNORE_INDEX) & ((y < 0) | (y >= logits.shape[1]))]
        if len(invalid):
            raise ValueError(f"y must be between 0 and {logits.shape[1] - 1}, or {IGNORE_INDEX}, got {int(invalid[0])}")


def compute_virtual_direction(
    forward: ReplayedForward,
    x: Tensor,
    direction: Tensor,
    iterations: int,
    xi: float | None,
    logits: Tensor | None,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the clean logits, and `direction` after power iterations on the Hessian in x of KL(clean || perturbed).

    Only the change of the logits is a finite difference. It goes back through the clean pass, whose ReLUs and poolings
    the probe has not switched.
    """
    if iterations == 0:
        return forward.run_detached(x), direction
    settings = _get_probe_settings(forward.dtypes if logits is None else {*forward.dtypes, logits.dtype}, x.device)
    if logits is not None and iterations == 1 and not settings.central:
        perturbed = forward.run_probe(ops.normalize_add(x, direction, xi or _compute_probe_length(x, settings)).x)
        if _get_probe_settings(forward.dtypes, x.device).probe_size <= settings.probe_size:
            target = logits.detach() if _is_repeatable(forward, logits, perturbed.logits) else forward.run_detached(x)
            return target, perturbed.compute_input_gradient(
                _compute_kl_hessian_product(target, target, perturbed.logits, False, weights)
            )
    clean = None
    for remaining in reversed(range(iterations)):
        start, end = _run_endpoints(forward, x, direction, xi, settings)
        if clean is None:  # only now, so that its graph does not take up memory during the other passes
            clean = forward.run_probe(x)
            if (observed := _get_probe_settings(forward.dtypes, x.device)) != settings:
                settings = observed
                start, end = _run_endpoints(forward, x, direction, xi, settings)
        gradient = _compute_kl_hessian_product(
            clean.logits, clean.logits if start is None else start, end, torch.float16 in forward.dtypes, weights
        )
        direction = clean.compute_input_gradient(gradient, retain_graph=remaining > 0)
    assert clean is not None
    return clean.logits.detach(), direction


def _run_endpoints(
    forward: ReplayedForward, x: Tensor, direction: Tensor, xi: float | None, settings: ProbeSettings
) -> tuple[Tensor | None, Tensor]:
    """Return the logits at x - step if the difference is central, and those at x + step."""
    ahead, step = ops.normalize_add(x, direction, xi or _compute_probe_length(x, settings))
    return forward.run_detached(x - step) if settings.central else None, forward.run_detached(ahead)


def _is_repeatable(forward: ReplayedForward, logits: Tensor, probe_logits: Tensor) -> bool:
    """Return whether a clean pass would give the caller's logits. Any other difference would exceed the probe's."""
    if logits.shape != probe_logits.shape:
        shapes = f"{list(probe_logits.shape)}, got {list(logits.shape)}"
        raise ValueError(f"logits must be what the model gives for x, {shapes}")
    has_drawn, recording = forward.draws.has_drawn, get_step_recording()
    if recording is not None:  # a capture cannot read the generator
        has_drawn = recording.repeat_decision(has_drawn)
    if logits.grad_fn is None or get_power_iteration_vectors(forward.modules) or has_drawn:
        return False
    # Rows that were selected from a larger batch, anywhere in the caller's graph, depend on that batch's statistics.
    return _count_graph_nodes(logits) == _count_graph_nodes(probe_logits)


def _count_graph_nodes(tensor: Tensor) -> Counter[str]:
    if tensor._base is not None and tensor._base.shape == tensor.shape:  # a slice of all rows
        tensor = tensor._base
    nodes = [] if tensor.grad_fn is None else [tensor.grad_fn]
    visited = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in visited:
                visited.add(child)
                nodes.append(child)  # type: ignore[arg-type]
    return Counter(name for node in nodes if (name := type(node).__name__) not in _LAYOUT_NODES)
