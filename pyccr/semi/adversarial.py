"""Adversarial training (Goodfellow et al., 2014) and virtual adversarial training (Miyato et al., 2017)."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyccr import checks, ops
from pyccr.output_selection import Selector
from pyccr.reference import upcast_to_float32
from pyccr.semi.directions import IGNORE_INDEX, compute_loss_direction, compute_virtual_direction
from pyccr.semi.logits import ClassifierRegularizer, check_input_batch, validate_callable
from pyccr.semi.losses import check_weights, compute_entropy, compute_kl, expand_weights, mask_logits
from pyccr.semi.replayed_forward import ReplayedForward


class AdversarialResult(NamedTuple):
    penalty: Tensor
    perturbation: Tensor  # what was added to x, detached
    terms: dict[str, Tensor]  # detached and unweighted, for logging


def _check_call(model: object, x: Tensor, penalty_weights: Tensor | None) -> None:
    validate_callable("model", model)
    checks.check_tensor("x", x)
    check_input_batch(x)
    check_weights(penalty_weights, x)


def _make_empty_result(x: Tensor, *names: str) -> AdversarialResult:
    """An empty batch, as when a batch happens to hold no labelled sample, adds no loss."""
    zero = upcast_to_float32(x).sum()
    return AdversarialResult(zero, torch.empty_like(x), dict.fromkeys(names, zero.detach()))


def _compute_cross_entropy(logits: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """Return the mean over the positions that have a label."""
    y = y.to(logits.dtype) if y.is_floating_point() else y
    if weights is None:
        total = F.cross_entropy(logits, y, reduction="sum")
    else:
        weights = expand_weights(weights, logits)
        total = (F.cross_entropy(mask_logits(logits, weights), y, reduction="none") * weights[:, 0]).sum()
    return total / (y[:, 0].numel() if y.is_floating_point() else (y != IGNORE_INDEX).sum().clamp(min=1))


def _validate_positive(name: str, value: object) -> float:
    length = checks.number(name, value)
    if length == 0:
        raise ValueError(f"{name} must be above 0, or None to have it chosen")
    return length


class VAT(ClassifierRegularizer):
    """KL(clean || perturbed) at the perturbation of L2 length `eps` that changes each prediction most. Needs no labels.

    The passes share dropout masks, and change no buffer and no `.grad`.

    Args:
        eps: The perturbation's L2 length for each sample, in the input's units.
        entropy: The weight of the clean prediction's entropy.
        iterations: The number of power iterations; 0 gives a random direction.
        xi: The probe's length. By default it follows from the precision and the input's scale.
        select: A key, an index or a function that finds the logits in the model's output.
        class_dim: The class axis of the logits. It defaults to 1, except that 3-D logits need it.

    Example:
        >>> loss = F.cross_entropy(model(x), y) + pyccr.VAT(eps=8)(model, x_unlabeled).penalty
    """

    settings: ClassVar[Mapping[str, checks.Check]] = {
        **ClassifierRegularizer.settings,
        "eps": checks.number,
        "entropy": checks.number,
        "iterations": functools.partial(checks.integer, low=0),
        "xi": checks.optional(_validate_positive),
    }
    device_settings = ("eps", "entropy")

    def __init__(
        self,
        eps: float,
        *,
        entropy: float = 0,
        iterations: int = 1,
        xi: float | None = None,
        select: Selector = None,
        class_dim: int | None = None,
    ) -> None:
        super().__init__(select, class_dim)
        self.eps, self.entropy, self.iterations, self.xi = eps, entropy, iterations, xi

    @torch._disable_dynamo
    def forward(
        self,
        model: Callable[..., Any],
        x: Tensor,
        *args: Any,
        logits: Tensor | None = None,
        direction: Tensor | None = None,
        penalty_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> AdversarialResult:
        """Run `model(x + r, *args, **kwargs)`. `logits` from `model(x)` save passes; `direction` is the first r."""
        _check_call(model, x, penalty_weights)
        if logits is not None:
            logits = self._move_classes_first(logits, x)
            checks.check_same_device("logits", logits, "x", x)
        if direction is None:
            direction = torch.randn_like(x, dtype=torch.float32)  # so that one seed gives one start in any dtype
        checks.check_alike("direction", direction, "x", x)
        if not x.numel():
            return _make_empty_result(x, "vat", *["entropy"] * bool(self.entropy))
        forward = ReplayedForward(model, x, args, kwargs, self._get_logits)
        with forward.enable_probing():
            target, direction = compute_virtual_direction(
                forward, x.detach(), direction.detach(), self.iterations, self.xi, logits, penalty_weights
            )
        perturbed, perturbation = ops.normalize_add(x, direction, self._get_setting("eps", x))
        weights = None if penalty_weights is None else expand_weights(penalty_weights, target)
        penalty = compute_kl(forward.run_with_grad(perturbed), target, weights)
        terms = {"vat": penalty.detach()}
        if self.entropy:
            if logits is None or not logits.requires_grad:
                logits = forward.run_with_grad(x.clone())
            entropy = compute_entropy(logits, weights)
            penalty, terms["entropy"] = penalty + self._get_setting("entropy", entropy) * entropy, entropy.detach()
        return AdversarialResult(penalty, perturbation.detach(), terms)


class AdversarialTraining(ClassifierRegularizer):
    """The cross-entropy one step of size `eps` up its own gradient in x: an L2 length, or for each element ("sign").

    The passes share dropout masks, and change no buffer and no `.grad`.

    Args:
        eps: The size of the step, in the input's units.
        norm: "l2", or "sign" or its alias "linf".
        select: A key, an index or a function that finds the logits in the model's output.
        class_dim: The class axis of the logits, and of `y` if it holds probabilities. 3-D logits need it.

    Example:
        >>> loss = F.cross_entropy(model(x), y) + pyccr.AdversarialTraining(8 / 255, "sign")(model, x, y).penalty
    """

    settings: ClassVar[Mapping[str, checks.Check]] = {
        **ClassifierRegularizer.settings,
        "eps": checks.number,
        "norm": checks.one_of("l2", "sign", "linf"),
    }
    device_settings = ("eps",)

    def __init__(self, eps: float, norm: str = "l2", *, select: Selector = None, class_dim: int | None = None) -> None:
        super().__init__(select, class_dim)
        self.eps, self.norm = eps, norm

    @torch._disable_dynamo
    def forward(
        self,
        model: Callable[..., Any],
        x: Tensor,
        y: Tensor,
        *args: Any,
        penalty_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> AdversarialResult:
        """`y` is what `F.cross_entropy` takes: class indices, with -100 where there is no label, or probabilities."""
        _check_call(model, x, penalty_weights)
        checks.check_tensor("y", y, (torch.int64, *checks.FLOAT_DTYPES))
        checks.check_same_device("y", y, "x", x)
        if not x.numel():
            return _make_empty_result(x, "adversarial")
        if y.is_floating_point() and self.class_dim is not None and abs(self.class_dim) < y.ndim:
            y = y.movedim(self.class_dim, 1)
        forward = ReplayedForward(model, x, args, kwargs, self._get_logits)
        with forward.enable_probing():
            direction = compute_loss_direction(forward, x, y, penalty_weights)
        eps = self._get_setting("eps", x)
        if self.norm == "l2":
            perturbed, perturbation = ops.normalize_add(x, direction, eps)
        else:
            perturbation = eps * direction.sign()
            perturbed = x + perturbation
        logits = upcast_to_float32(forward.run_with_grad(perturbed))
        penalty = _compute_cross_entropy(logits, y, penalty_weights)
        return AdversarialResult(penalty, perturbation.detach(), {"adversarial": penalty.detach()})
