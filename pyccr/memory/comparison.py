"""Comparisons and checksums of frozen tensors. All of them synchronize with the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

CHECKSUM_BYTE_COUNT = 8
_ROW_LENGTH = 257  # odd, so that negating every value changes a row's sum
_MIN_ROW_COUNT = 128  # below it, summing rows and columns first saves no time
_ROUNDING_EPS_COUNT = 16


def clone_tensor[T: Tensor | None](tensor: T) -> T:
    return tensor if tensor is None else tensor.detach().clone()  # type: ignore[return-value]


def is_same_memory(tensor: Tensor, other: Tensor) -> bool:
    return tensor.device == other.device and tensor.untyped_storage() is other.untyped_storage()


def is_identical(tensor: Tensor | None, other: Tensor | None) -> bool:
    """Return whether the dtypes, shapes and values are equal. NaN equals NaN, and a meta tensor only itself."""
    if tensor is None or other is None or tensor is other or tensor.is_meta or other.is_meta:
        return tensor is other
    if tensor.dtype != other.dtype or tensor.shape != other.shape:
        return False
    other = other.to(tensor.device)
    return torch.equal(tensor, other) or bool(((tensor == other) | (tensor.isnan() & other.isnan())).all())


def is_equal_after_cast(tensor: Tensor | None, other: Tensor | None) -> bool:
    """Return whether one is the other, cast to its dtype."""
    if tensor is None or other is None or tensor.dtype == other.dtype:
        return is_identical(tensor, other)
    return is_identical(tensor, other.to(tensor.dtype)) or is_identical(tensor.to(other.dtype), other)


def is_close(tensor: Tensor | None, other: Tensor | None, rtol: float = 0) -> bool:
    """Return whether `other` is within `rtol` of `tensor`, or within the error of averaging `tensor` with itself."""
    if tensor is None or other is None or tensor.is_meta or other.is_meta or tensor.shape != other.shape:
        return False
    other = other.to(tensor.device)
    if not tensor.is_floating_point():
        return torch.equal(tensor, (other.round() if other.is_floating_point() else other).to(tensor.dtype))
    precision = torch.finfo(tensor.dtype)
    rtol = max(rtol, min(_ROUNDING_EPS_COUNT * precision.eps, 4 * torch.finfo(torch.bfloat16).eps))
    return torch.allclose(other.to(tensor.dtype), tensor, rtol, precision.tiny, equal_nan=True)


def compute_checksums(tensors: Sequence[Tensor | None]) -> list[int]:
    """Return a position-dependent sum of each tensor's fp32 bit patterns, the same on any device and in any layout."""
    sums = {i: _sum_bits(tensor) for i, tensor in enumerate(tensors) if tensor is not None and not tensor.is_meta}
    device = next((total.device for total in sums.values()), None)
    totals = dict(zip(sums, torch.stack([total.to(device) for total in sums.values()]).tolist() if sums else ()))
    return [totals.get(index, 0) % 256**CHECKSUM_BYTE_COUNT for index in range(len(tensors))]


def _sum_bits(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    bits = (tensor.float().view(torch.int32) if tensor.is_floating_point() else tensor).reshape(-1)
    row_count = bits.numel() // _ROW_LENGTH
    if row_count >= _MIN_ROW_COUNT and bits.dtype is torch.int32:  # avoids a large int64 temporary
        rows, remainder = bits[: row_count * _ROW_LENGTH].view(row_count, -1), bits[row_count * _ROW_LENGTH :]
        bits = torch.cat([rows.sum(0, dtype=torch.int32), rows.sum(1, dtype=torch.int32), remainder])
    return bits.cumsum(0).sum()


def encode_checksums(checksums: Sequence[int]) -> Tensor:
    """Return one row of bytes for each checksum, as floats: a cast keeps them exact, and an average does not."""
    rows = [list(checksum.to_bytes(CHECKSUM_BYTE_COUNT)) for checksum in checksums]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


def decode_checksums(encoded: Tensor) -> list[int | None]:
    """Undo `encode_checksums`. A row that is not made of bytes, as after an average, gives None."""
    values = encoded.detach().to("cpu", torch.float32)
    as_bytes = values.nan_to_num().clamp(0, 255).byte()
    is_valid = (as_bytes == values).all(1).tolist()
    return [int.from_bytes(row) if valid else None for row, valid in zip(as_bytes.tolist(), is_valid)]
