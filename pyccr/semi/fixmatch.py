"""FixMatch (Sohn et al., 2020), and UDA's soft targets (Xie et al., 2020)."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from pyccr import checks, ops
from pyccr.buffers import isolate_ddp_buffers
from pyccr.ops.pseudo_label_loss import PseudoLabelResult, validate_temperature
from pyccr.output_selection import Selector
from pyccr.pairing import Augmentation, View
from pyccr.semi.geometry import Geometry, align_target, create_views, materialize_input, needs_alignment
from pyccr.semi.logits import ClassifierRegularizer, check_input_batch, validate_callable
from pyccr.semi.losses import check_weights, expand_weights


class FixMatchResult(NamedTuple):
    logits: Tensor  # of the strong view
    penalty: Tensor
    target_logits: Tensor  # of the weak view, detached, in the frame of that view
    confidence_mask: Tensor  # the samples that count, or the pixels of the strong view that do
    mask_rate: Tensor  # their fraction
    output: Any  # all that the model returned with `logits`


class FixMatch(ClassifierRegularizer):
    """Trains the prediction for a strongly augmented view on the confident predictions for a weakly augmented one.

    Args:
        weak_augment: The transform of the view that gives the pseudo-labels: an `Augment`, any function of a batch,
            or `None`.
        strong_augment: The transform of the view that gets the gradient, such as `RandAugment`. It also takes the
            batch itself, not the weak view.
        threshold: A sample counts if its largest probability is at least this.
        temperature: `None` takes the most probable class. A number takes the softmax at that temperature, as UDA
            does with 0.4 and a threshold of 0.8.
        select: A key, an index or a function that finds the logits in the model's output.
        class_dim: The class axis of the logits. It defaults to 1, except that 3-D logits need it.
        spatial_logits: Whether the other axes of dense logits are pixels, to align under flips and shifts.

    Example:
        >>> fixmatch = pyccr.FixMatch(pyccr.Augment(), nn.Sequential(pyccr.Augment(), pyccr.RandAugment()))
        >>> loss = F.cross_entropy(model(x), y) + fixmatch(model, x_unlabeled).penalty
    """

    settings: ClassVar[Mapping[str, checks.Check]] = {
        **ClassifierRegularizer.settings,
        "threshold": checks.fraction,
        "temperature": validate_temperature,
        "spatial_logits": checks.one_of(False, True),
    }

    def __init__(
        self,
        weak_augment: Augmentation | None,
        strong_augment: Augmentation | None,
        threshold: float = 0.95,
        *,
        temperature: float | None = None,
        select: Selector = None,
        class_dim: int | None = None,
        spatial_logits: bool = True,
    ) -> None:
        super().__init__(select, class_dim)
        checks.optional(validate_callable)("weak_augment", weak_augment)
        checks.optional(validate_callable)("strong_augment", strong_augment)
        self.weak_augment, self.strong_augment = weak_augment, strong_augment
        self.threshold, self.temperature, self.spatial_logits = threshold, temperature, spatial_logits

    def forward(
        self,
        model: Callable[..., Any],
        x: Tensor | tuple[Tensor, Tensor] | list[Tensor],
        *args: Any,
        penalty_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> FixMatchResult:
        """Run `model(view, *args, **kwargs)` on the weak view without a gradient, and then on the strong view.

        Args:
            model: A module or any other callable. Both passes run in its present mode.
            x: The batch, or the pair (weak view, strong view) from a data loader, which gets no further transform.
            *args: Further arguments of the model.
            penalty_weights: A factor for each sample, or for each pixel of x.
            **kwargs: Further arguments of the model.
        """
        validate_callable("model", model)
        (weak_x, weak_geometry), (strong_x, geometry) = self._create_views(x)
        check_weights(penalty_weights, strong_x)
        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        with isolate_ddp_buffers(modules):
            with torch.no_grad(), _disable_autocast_cache():
                # A model that replays a CUDA graph overwrites its output in the next call.
                target_logits = self._extract_logits(model(weak_x, *args, **kwargs), weak_x).clone()
            output = model(strong_x, *args, **kwargs)
        logits = self._extract_logits(output, strong_x)
        penalty, mask, mask_rate = self._compute_loss(
            self._move_classes_first(logits, strong_x),
            self._move_classes_first(target_logits, weak_x),
            geometry,
            weak_geometry,
            penalty_weights,
        )
        return FixMatchResult(logits, penalty, target_logits, mask, mask_rate, output)

    def _create_views(self, x: Any) -> list[tuple[Tensor, Geometry]]:
        is_pair = isinstance(x, (tuple, list))
        if is_pair and len(x) != 2:
            raise ValueError(f"x must be a batch or the pair (weak view, strong view), got {len(x)} items")
        weak_x, strong_x = x if is_pair else (x, x)
        check_input_batch(weak_x)
        check_input_batch(strong_x)
        if weak_x.shape[0] != strong_x.shape[0]:
            sizes = f"{weak_x.shape[0]} and {strong_x.shape[0]}"
            raise ValueError(f"the weak and the strong view must have the same batch size, got {sizes}")
        weak_augment, strong_augment = (None, None) if is_pair else (self.weak_augment, self.strong_augment)
        # The model may overwrite its input before it sees the strong view.
        weak_x = weak_x.detach().clone() if weak_augment is None else weak_x.detach()
        results = [create_views([View(weak_x)], weak_augment), create_views([View(strong_x)], strong_augment)]
        return [(materialize_input(view), geometry) for (view,), (geometry,) in results]

    def _compute_loss(
        self, logits: Tensor, target: Tensor, geometry: Geometry, target_geometry: Geometry, weights: Tensor | None
    ) -> PseudoLabelResult:
        checks.check_alike("logits", logits, "target_logits", target)
        weights, scale = None if weights is None else expand_weights(weights, logits), None
        if self.spatial_logits and needs_alignment(logits, geometry, target_geometry):
            target, weights, is_shared = align_target(target, weights, geometry, target_geometry)
            target = target.masked_fill(~is_shared, -math.inf)  # such a row is never confident
            scale = is_shared.numel() / is_shared.sum().clamp(min=1).to(torch.promote_types(logits.dtype, torch.float))
        if weights is not None:  # a row of weight 0 may have any logits
            target, weights = target.masked_fill(weights == 0, -math.inf), weights[:, 0]
        loss, mask, mask_rate = ops.pseudo_label_loss(logits, target, self.threshold, self.temperature, weights)
        if scale is not None:
            loss, mask_rate = loss * scale, mask_rate * scale
        return PseudoLabelResult(loss, mask, mask_rate)


@contextlib.contextmanager
def _disable_autocast_cache() -> Iterator[None]:
    """Under no_grad, autocast would cache each weight's cast without its gradient, and reuse it in the next pass."""
    if torch.compiler.is_compiling():
        yield
        return
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
