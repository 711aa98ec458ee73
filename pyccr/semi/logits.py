"""Finds and validates the logits in a classifier's output."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar

from torch import Tensor

from pyccr import checks
from pyccr._utils.device_settings import DeviceSettingsModule
from pyccr.output_selection import Selector, check_selector, select_output_tensors


def validate_callable(name: str, value: object) -> object:
    if not callable(value) or isinstance(value, type):
        raise TypeError(f"{name} must be a function or a module, got {value!r}")
    return value


def check_input_batch(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if x.ndim == 0:
        raise ValueError("x must have a batch axis, got a scalar")


def _validate_class_dim(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer or None, got {value!r}")
    if value == 0:
        raise ValueError(f"{name} must not be 0, which is the batch axis")
    return int(value)


class ClassifierRegularizer(DeviceSettingsModule):
    """The base of the regularizers that call a classifier: it knows where the logits and their classes are."""

    settings: ClassVar[Mapping[str, checks.Check]] = {"class_dim": checks.optional(_validate_class_dim)}
    _added_attributes: ClassVar[Mapping[str, object]] = {"class_dim": None}  # pickles of release 0.1.0 lack these

    def __init__(self, select: Selector, class_dim: int | None) -> None:
        super().__init__()
        self.select, self.class_dim = check_selector("select", select), class_dim

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = {name: value for name, value in self._added_attributes.items() if name not in state["_modules"]}
        super().__setstate__(defaults | state)

    def _extract_logits(self, output: Any, x: Tensor) -> Tensor:
        """Return what `select` picks from the model's output for x, or else its `logits` or its only tensor."""
        logits = output
        if self.select is None and not isinstance(output, Tensor):
            logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        if self.select is not None or logits is None:
            logits, *others = select_output_tensors(output, x.shape[0], self.select, "the model", "select")
            if others:
                raise ValueError(f"select must give one tensor of logits, got {1 + len(others)}")
        return logits

    def _move_classes_first(self, logits: Tensor, x: Tensor) -> Tensor:
        """Validate the logits for the batch x, and return them as `[N, K, ...]`."""
        checks.check_tensor("the logits", logits)
        shape, class_dim = logits.shape, self.class_dim
        if class_dim is None and len(shape) == 3 and shape[2] != 1:
            raise ValueError(
                f"the class axis of the logits {list(shape)} is ambiguous; pass class_dim=1 for [N, K, L], or "
                "class_dim=-1 for [N, T, K]"
            )
        if class_dim is not None and len(shape) > 1:
            if abs(class_dim) >= len(shape):
                raise ValueError(f"class_dim={class_dim} is not a class axis of the logits {list(shape)}")
            logits = logits if class_dim % len(shape) == 1 else logits.movedim(class_dim, 1)
        if len(shape) < 2 or shape[0] != x.shape[0] or logits.shape[1] < 2:
            raise ValueError(
                f"the logits must be [{x.shape[0]}, K] or [{x.shape[0]}, K, ...] with two classes or more, got "
                f"{list(shape)}; for a single binary logit z, use torch.cat([0 * z, z], 1)"
            )
        return logits

    def _get_logits(self, output: Any, x: Tensor) -> Tensor:
        return self._move_classes_first(self._extract_logits(output, x), x)
