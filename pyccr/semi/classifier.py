"""The penalty on the difference between a classifier's predictions for two views of a batch."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyccr import checks
from pyccr.output_selection import Selector
from pyccr.pairing import Augmentation
from pyccr.semi.geometry import Geometry, align_target, needs_alignment
from pyccr.semi.logits import ClassifierRegularizer, validate_callable
from pyccr.semi.losses import LOSSES, expand_weights


class ConsistencyResult(NamedTuple):
    logits: Tensor  # of the first pass, or of the student: for the supervised loss
    penalty: Tensor
    target_logits: Tensor  # of the second pass, or of the teacher, in the frame of its own view
    output: Any  # all that the model returned with `logits`
    draw: Tensor | None = None  # of the Augment in the first view, for `apply_geometry` on label maps


class ConsistencyRegularizer(ClassifierRegularizer):
    settings: ClassVar[Mapping[str, checks.Check]] = {
        **ClassifierRegularizer.settings,
        "loss": checks.one_of(*LOSSES),
        "spatial_logits": checks.one_of(False, True),
    }
    _added_attributes: ClassVar[Mapping[str, object]] = {
        **ClassifierRegularizer._added_attributes,
        "target_augment": None,
        "spatial_logits": True,
    }

    def __init__(
        self,
        augment: Augmentation | None,
        target_augment: Augmentation | None,
        loss: str,
        select: Selector,
        class_dim: int | None,
        spatial_logits: bool,
    ) -> None:
        super().__init__(select, class_dim)
        checks.optional(validate_callable)("augment", augment)
        checks.optional(validate_callable)("target_augment", target_augment)
        self.augment, self.target_augment = augment, target_augment
        self.loss, self.spatial_logits = loss, spatial_logits

    def _compute_penalty(
        self, logits: Tensor, target: Tensor, geometry: Geometry, target_geometry: Geometry, weights: Tensor | None
    ) -> Tensor:
        """Both logits are `[N, K, ...]`, each in the frame of its geometry. `weights` are in that of the batch."""
        checks.check_alike("logits", logits, "target_logits", target)
        compute_loss, weights = LOSSES[self.loss], None if weights is None else expand_weights(weights, logits)
        if not (self.spatial_logits and needs_alignment(logits, geometry, target_geometry)):
            return compute_loss(logits, target, weights)
        target, weights, is_shared = align_target(target, weights, geometry, target_geometry)
        if weights is None:  # equal logits add no loss, so the fused op can skip the other positions
            penalty = compute_loss(logits, torch.where(is_shared, target, logits.detach()))
        else:
            penalty = compute_loss(logits, target, weights * is_shared)
        return penalty * is_shared.numel() / is_shared.sum().clamp(min=1)
