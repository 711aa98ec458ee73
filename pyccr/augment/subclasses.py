"""Keeps tensor subclasses that torch's functions drop, such as torchvision's `Mask`, across a transform."""

from torch import Tensor, nn


def view_as_batch(x: Tensor, sample_ndim: int) -> Tensor:
    """Give a single sample the dimension N. A subclass that the view drops can then take the kernels."""
    if type(x) is Tensor:
        return x[None] if x.ndim == sample_ndim else x
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    return x[None] if x.ndim == sample_ndim else x.view_as(x)


def restore_subclass(result: Tensor, original: Tensor) -> Tensor:
    """Return `result` with the type and the attributes of `original`."""
    subclass = type(original)
    if subclass is Tensor or type(result) is not Tensor or isinstance(original, nn.Parameter):
        return result
    if subclass.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # such a type is not a label on plain storage
        return result
    restored = result.as_subclass(subclass)
    vars(restored).update(vars(original))
    return restored
