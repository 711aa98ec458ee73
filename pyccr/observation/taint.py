"""Tracks, operator by operator, which elements depend on chosen samples.

A tainted float is NaN, which also passes through kernels that torch does not see. Other dtypes have a mask.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_MOVING_OPERATORS = {"cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "tril", "triu"}
# Elementwise operators that lack torch's pointwise tag, in some overloads or releases.
_UNTAGGED_ELEMENTWISE_OPERATORS = {
    *("to_copy", "copy", "fill", "masked_fill", "floor_divide", "rsub", "leaky_relu", "elu", "threshold"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}


def get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _get_name(func: Any) -> str:
    return func.overloadpacket.__name__.removeprefix("_unsafe").strip("_")


def is_elementwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags or _get_name(func) in _UNTAGGED_ELEMENTWISE_OPERATORS


def _can_hold_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class Taint:
    def __init__(self) -> None:
        self._masks: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()  # by storage

    def get_mask(self, tensor: Tensor) -> Tensor:
        if _can_hold_nan(tensor):
            return tensor.isnan()
        storage = tensor.untyped_storage()
        if storage not in self._masks:
            self._masks[storage] = tensor.new_zeros(storage.nbytes() // tensor.itemsize, dtype=torch.bool)
        return self._masks[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def set_mask(self, tensor: Tensor, mask: Tensor) -> Tensor:
        if _can_hold_nan(tensor):
            return tensor.masked_fill_(mask.to(tensor.device), torch.nan)
        self.get_mask(tensor).copy_(mask)
        return tensor

    def run_operator(self, func: Any, arguments: dict[str, Any], is_constant: Callable[[Tensor], bool]) -> Any:
        """Run an operator that is not a view, and taint its results."""
        name = _get_name(func)
        inputs = {key: value for key, value in arguments.items() if key != "out" and (name, key) != ("copy", "self")}
        tainted = [tensor for tensor in get_tensors(inputs) if self.get_mask(tensor).any()]
        mask = self._predict_mask(func, name, inputs, is_constant) if tainted else None
        if mask is None and not all(map(_can_hold_nan, tainted)):
            moves_elements = name in _MOVING_OPERATORS  # and so moves NaNs in the same way
            substitutes = tree_map_only(Tensor, self._make_nan_substitute, arguments) if moves_elements else None
            mask = func(**substitutes).isnan() if substitutes else torch.tensor(True)
        result = func(**arguments)
        outputs = get_tensors(result) if tainted else []
        for output in outputs:
            if mask is not None:
                self.set_mask(output, mask.reshape(output.shape) if mask.numel() == output.numel() else mask)
                if name in ("to_copy", "copy") and not _can_hold_nan(output) and _can_hold_nan(tainted[0]):
                    output.masked_fill_(self.get_mask(output), 0)  # a converted NaN would be an invalid index
            elif not _can_hold_nan(output):
                is_index = _can_hold_nan(outputs[0]) and outputs[0].shape == output.shape  # as from max pooling
                self.set_mask(output, outputs[0].isnan() if is_index else torch.tensor(True))
        return result

    def _make_nan_substitute(self, tensor: Tensor) -> Tensor:
        return self.set_mask(torch.zeros_like(tensor, dtype=torch.float32), self.get_mask(tensor))

    def _predict_mask(
        self, func: Any, name: str, inputs: dict[str, Any], is_constant: Callable[[Tensor], bool]
    ) -> Tensor | None:
        """An index that is not a constant may select any element along its dimension in another step."""
        tensors, dim, index = get_tensors(inputs), inputs.get("dim"), inputs.get("index")
        if is_elementwise(func):
            return functools.reduce(operator.or_, map(self.get_mask, tensors))
        if name == "embedding":
            return self.get_mask(inputs["indices"])[..., None] | self.get_mask(inputs["weight"]).any(0)
        if name in ("index", "index_put"):
            return self._predict_indexed_mask(inputs["self"], inputs["indices"], inputs.get("values"), is_constant)
        if isinstance(index, Tensor) and dim is not None and not is_constant(index):
            mask = self.get_mask(index)
            if name.startswith("index_"):
                mask = mask.reshape([-1 if k == dim % tensors[0].ndim else 1 for k in range(tensors[0].ndim)])
            masks = [self.get_mask(tensor).any(dim, keepdim=True) for tensor in tensors if tensor is not index]
            is_read = name in ("gather", "index_select")
            return functools.reduce(operator.or_, masks, mask if is_read else mask.any(dim, keepdim=True))
        if "dim" in inputs and len(tensors) == 1 and tensors[0] is inputs.get("self") and "repeat" not in name:
            return self.get_mask(tensors[0]).any(None if dim == [] else dim, keepdim=True)
        return None

    def _predict_indexed_mask(
        self, source: Tensor, indices: list[Any], values: Tensor | None, is_constant: Callable[[Tensor], bool]
    ) -> Tensor:
        dims = [dim for dim, index in enumerate(indices) if index is not None]
        variable_dims = [dim for dim in dims if not is_constant(indices[dim])]
        index_mask = functools.reduce(operator.or_, [self.get_mask(indices[dim]) for dim in dims])
        source_mask = self.get_mask(source)
        if values is not None and indices[dims[0]].dtype is torch.bool:
            index_mask = index_mask[(..., *[None] * (source.ndim - dims[0] - index_mask.ndim))]
            return source_mask | index_mask | self.get_mask(values).any()
        read_mask = source_mask.any(variable_dims, keepdim=True).expand_as(source) if variable_dims else source_mask
        mask = torch.ops.aten.index(read_mask, indices)
        first_dim = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # where advanced indexing puts its dimensions
        index_mask = index_mask[(..., *[None] * (mask.ndim - first_dim - index_mask.ndim))]
        if values is None:
            return mask | index_mask
        counts = (index_mask | self.get_mask(values)).expand_as(mask).float()
        mask = torch.ops.aten.index_put(torch.zeros_like(source, dtype=torch.float32), indices, counts, True) > 0
        return source_mask | (mask.any(variable_dims, keepdim=True) if variable_dims else mask)
