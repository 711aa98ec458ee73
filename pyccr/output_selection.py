"""Finds the tensors to compare in a network's output."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from pyccr.checks import describe
from pyccr.pairing.views import has_batch_size

Selector = Callable[[Any], Any] | str | int | Sequence[str | int] | None


def check_selector(name: str, value: Any) -> Any:
    keys = value if isinstance(value, (list, tuple)) else [value]
    if value is None or callable(value) or (keys and all(isinstance(key, (str, int)) for key in keys)):
        return value
    raise TypeError(f"{name} must be a callable, a key or a list of keys, got {value!r}")


def _is_per_sample(value: object, batch_size: int) -> bool:
    """A batch of one may have lost its axis to `squeeze`."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    return batch_size == 1 or has_batch_size(value, batch_size)


def _format_structure(output: Any) -> str:
    return repr(pytree.tree_map_only(Tensor, lambda tensor: _Placeholder(describe(tensor)), output))


class _Placeholder(str):
    def __repr__(self) -> str:
        return f"<{self}>"


def select_output_tensors(output: Any, batch_size: int, selector: Selector, network: str, option: str) -> list[Tensor]:
    """The selected tensors or, with no selector, the only floating-point one that has a row for each sample."""
    if selector is None:
        if isinstance(output, Tensor) and _is_per_sample(output, batch_size):
            return [output]
        candidates = [leaf for leaf in pytree.tree_leaves(output) if _is_per_sample(leaf, batch_size)]
        if len(candidates) == 1:
            return candidates
        paths = [path for path, leaf in pytree.tree_leaves_with_path(output) if _is_per_sample(leaf, batch_size)]
        choices = " or ".join(f"{option}=lambda out: out{pytree.keystr(path)}" for path in paths)
        raise ValueError(
            f"{network} returned {_format_structure(output)} for {batch_size} samples, and the tensor to compare "
            "is not clear. "
            + (f"Pass {choices}" if paths else f"Pass {option}=, a function that gives one with a row for each sample")
        )
    if callable(selector):
        selected = pytree.tree_leaves(selector(output))
    else:
        keys = [selector] if isinstance(selector, (str, int)) else selector
        selected = pytree.tree_leaves([_get_member(output, key, network, option) for key in keys])
    if not selected or not all(_is_per_sample(tensor, batch_size) for tensor in selected):
        raise ValueError(
            f"{option} must give floating-point tensors with a row for each of {batch_size} samples, "
            f"got {_format_structure(selected)} from {network}'s output {_format_structure(output)}"
        )
    return selected


def _get_member(output: Any, key: Any, network: str, option: str) -> Any:
    if isinstance(output, dict) and key in output:
        return output[key]
    if isinstance(output, (tuple, list)) and isinstance(key, int) and -len(output) <= key < len(output):
        return output[key]
    if isinstance(key, str) and not isinstance(output, (Tensor, dict)) and hasattr(output, key):
        return getattr(output, key)
    raise ValueError(f"{option} names {key!r}, but {network} returned {_format_structure(output)}")
