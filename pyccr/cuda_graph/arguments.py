"""The static tensors from which a graph reads the step's arguments."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def find_device(sample_args: Sequence[Any]) -> torch.device:
    """Return the device of the tensors in `sample_args`. Without any, return the GPU in use, if there is one."""
    leaves, _ = pytree.tree_flatten_with_path(tuple(sample_args))
    tensors = [(pytree.keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, Tensor)]
    device = next((tensor.device for _, tensor in tensors if tensor.is_cuda), None)
    if device is None:
        uses_gpu = not tensors and torch.cuda.is_initialized()
        return torch.device("cuda", torch.cuda.current_device()) if uses_gpu else torch.device("cpu")
    for name, tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"sample_args{name} is on {tensor.device}, expected {device} like the other tensors")
    return device


class StaticArguments:
    """Tensors like those of `sample_args`, in the same containers."""

    def __init__(self, sample_args: Sequence[Any]) -> None:
        named_leaves, self._structure = pytree.tree_flatten_with_path(tuple(sample_args))
        self._names = [f"args{pytree.keystr(path)}" for path, _ in named_leaves]
        for name, (_, leaf) in zip(self._names, named_leaves):
            if not isinstance(leaf, (Tensor, Number, str, type(None))):
                raise TypeError(
                    f"sample_{name} must be a tensor, a number, a string or None, got {type(leaf).__name__}"
                )
        with torch.inference_mode(False):
            self._leaves = [torch.empty_like(leaf) if isinstance(leaf, Tensor) else leaf for _, leaf in named_leaves]

    def load(self, args: tuple[Any, ...]) -> bool:
        """Copy `args` into the static tensors. Return False if they differ in their structure, shapes or flags."""
        leaves, structure = pytree.tree_flatten(args)
        if structure != self._structure or not all(list(map(_is_compatible, self._names, self._leaves, leaves))):
            return False
        for static, leaf in zip(self._leaves, leaves):
            if isinstance(static, Tensor):
                static.copy_(leaf)
        return True

    def get_args(self) -> tuple[Any, ...]:
        """Return aliases, on which the step may set `requires_grad`."""
        aliases = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(aliases, self._structure)


def _is_compatible(name: str, static: Any, value: Any) -> bool:
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise ValueError(f"{name} requires a gradient, which cannot leave a captured step; pass it detached")
        return isinstance(static, Tensor) and (static.shape, static.dtype) == (value.shape, value.dtype)
    if isinstance(static, Tensor):
        return False
    if isinstance(value, Number) and not isinstance(value, bool) and value != static:
        raise ValueError(
            f"{name} is {value!r} but was {static!r} in sample_args, and a CUDA graph records a Python number as a "
            "constant; pass it as a tensor on the GPU"
        )
    return type(value) is type(static) and value == static
