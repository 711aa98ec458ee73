"""The antialiased affine warp and color map of adaptive discriminator augmentation (Karras et al., 2020).

On each axis, fine index j lies at pixel j / 2.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyccr.reference import upcast_to_float32
from pyccr.reference.paired_batch import is_channels_last

# The sym6 low-pass filter. It sums to sqrt(2), so one pass up and one down give the gain of 2 that upsampling needs.
SYM6 = (
    *(0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633),
    *(0.4910559419267466, 0.787641141030194, 0.3379294217276218, -0.07263752278646252),
    *(-0.021060292512300564, 0.04472490177066578, 0.0017677118642428036, -0.007800708325034148),
)


def _upsample_rows(x: Tensor) -> Tensor:
    """Return the fine rows from 2 - 2n to 4n - 3, which cover the n rows of `x` and one reflection on each side."""
    extended = torch.cat([x[:, :, 1:].flip(2), x, x[:, :, :-1].flip(2)], 2)
    padded, row_count = F.pad(extended, (0, 0, 3, 3)), extended.shape[2]
    # Slices, because a convolution or a matrix product may run in TF32 or under autocast.
    even = torch.zeros_like(extended)
    odd = torch.zeros_like(extended)
    for k in range(6):
        even = even.add(padded[:, :, k : k + row_count], alpha=SYM6[11 - 2 * k])
        odd = odd.add(padded[:, :, k + 1 : k + 1 + row_count], alpha=SYM6[10 - 2 * k])
    return torch.stack([even, odd], 3).flatten(2, 3)


def _downsample_rows(fine: Tensor) -> Tensor:
    """Return n rows from the fine rows -5 to 2n + 4."""
    span = fine.shape[2] - 11
    result = fine[:, :, :span:2] * SYM6[0]
    for k in range(1, 12):
        result = result.add(fine[:, :, k : k + span : 2], alpha=SYM6[k])
    return result


def _sample_bilinearly(fine: Tensor, inverse_matrix: Tensor, height: int, width: int) -> Tensor:
    """Return the upsampled image `fine` at the source position of each fine output index from -5 to 2n + 4."""
    # In fp32 a position in a large image is too coarse for the result's tolerance. MPS has no float64.
    matrix = inverse_matrix.to(torch.float32 if fine.device.type == "mps" else torch.float64)[..., None, None]
    y, x = (torch.arange(-4 - n, n + 6, device=fine.device, dtype=matrix.dtype) for n in (height, width))
    taps = []
    for row, size in (matrix[:, 0], width), (matrix[:, 1], height):
        position = row[:, 0] * x + row[:, 1] * y[:, None] + (2 * row[:, 2] + 3 * (size - 1))
        position = (position.nan_to_num(-1.0).clamp(-1, 6 * size - 4) + 1).flatten(1)[:, None]  # in `padded`
        first = position.floor()
        taps.append((first.long(), (position - first).to(fine.dtype)))
    (column, fraction_x), (row, fraction_y) = taps
    padded, pitch = F.pad(fine, (1, 2, 1, 2)).flatten(2), fine.shape[3] + 3

    def gather_tap(offset: int) -> Tensor:
        return padded.gather(2, (row * pitch + column + offset).expand(-1, fine.shape[1], -1))

    top, bottom = (gather_tap(start) * (1 - fraction_x) + gather_tap(start + 1) * fraction_x for start in (0, pitch))
    return (top * (1 - fraction_y) + bottom * fraction_y).unflatten(2, (2 * height + 10, 2 * width + 10))


def warp_affine(x: Tensor, inverse_matrix: Tensor, color_matrix: Tensor | None) -> Tensor:
    images, (_, channel_count, height, width) = upcast_to_float32(x), x.shape
    # A matrix that is not finite makes all of its sample's output and gradient NaN.
    validity = torch.where(inverse_matrix.isfinite().flatten(1).all(1), 1.0, torch.nan).to(images.dtype)
    validity = validity[:, None, None, None]
    fine = _upsample_rows(_upsample_rows((images * validity).mT).mT)
    warped = _downsample_rows(_downsample_rows(_sample_bilinearly(fine, inverse_matrix, height, width)).mT).mT
    result = warped = warped * validity
    if color_matrix is not None:
        columns = color_matrix.to(images.dtype)[..., None, None]
        result = columns[:, :, channel_count]
        for channel in range(channel_count):
            result = result + columns[:, :, channel] * warped[:, channel, None]
    memory_format = torch.channels_last if is_channels_last(x) else torch.contiguous_format
    return result.to(x.dtype).contiguous(memory_format=memory_format)
