"""The Pi-model (Laine and Aila, 2016)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyccr.output_selection import Selector
from pyccr.pairing import Augmentation, Pairing, View
from pyccr.semi.classifier import ConsistencyRegularizer, ConsistencyResult
from pyccr.semi.geometry import create_views, materialize_input
from pyccr.semi.logits import check_input_batch, validate_callable
from pyccr.semi.losses import check_weights


class PiModel(ConsistencyRegularizer):
    """Compares two passes, each with its own augmentation and dropout. Both get a gradient.

    Args:
        augment: An `Augment`, any function of a batch, or `None` for the model's own noise alone.
        target_augment: The transform of the second pass, if it is not `augment`.
        loss: "mse" or "kl", between the softmax outputs.
        select: A key, an index or a function that finds the logits in the model's output.
        class_dim: The class axis of the logits. It defaults to 1, except that 3-D logits need it.
        spatial_logits: Whether the other axes of dense logits are pixels, to align under flips and shifts.

    Example:
        >>> out = pyccr.PiModel(pyccr.Augment())(model, x)
        >>> loss = F.cross_entropy(out.logits, y) + 100 * out.penalty
    """

    def __init__(
        self,
        augment: Augmentation | None,
        *,
        target_augment: Augmentation | None = None,
        loss: str = "mse",
        select: Selector = None,
        class_dim: int | None = None,
        spatial_logits: bool = True,
    ) -> None:
        super().__init__(augment, target_augment, loss, select, class_dim, spatial_logits)
        self.pairing = Pairing()

    def forward(
        self, model: Callable[..., Any], x: Tensor, *args: Any, penalty_weights: Tensor | None = None, **kwargs: Any
    ) -> ConsistencyResult:
        """Run `model(augment(x), *args, **kwargs)` twice. `penalty_weights` is `[N]`, or has a value for each pixel."""
        validate_callable("model", model)
        check_input_batch(x)
        check_weights(penalty_weights, x)
        # Without a transform, a model that overwrites its input would change the second view too.
        views = [View(x, args, kwargs), View(x.clone() if self.augment is None else x, args, kwargs)]
        if self.target_augment is None:
            views, geometries = create_views(views, self.augment)
        else:
            (first,), geometries = create_views(views[:1], self.augment)
            (second,), target_geometries = create_views(views[1:], self.target_augment)
            views = [View(materialize_input(view), args, kwargs) for view in (first, second)]
            geometries += target_geometries
        (output, _), (target_output, _) = self.pairing(model, views)
        logits, target_logits = self._extract_logits(output, x), self._extract_logits(target_output, x)
        penalty = self._compute_penalty(
            self._move_classes_first(logits, x),
            self._move_classes_first(target_logits, x),
            geometries[0],
            geometries[1],
            penalty_weights,
        )
        return ConsistencyResult(logits, penalty, target_logits, output, geometries[0].draw)
