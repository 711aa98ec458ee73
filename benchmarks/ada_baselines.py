"""ADA's "bgc" policy in plain PyTorch, in the fastest forms that we could write. Each takes images and a tensor p."""

import functools
import math

import torch
import torch.nn.functional as F

from pyccr.reference.ada_matrices import MATRIX_STEPS, STEP_COLUMN_COUNT, ada_matrices
from pyccr.reference.warp_affine import SYM6

# Up to this side, and for gray images, dense matrix products filter faster than convolutions do.
MAX_MATMUL_SIDE = 80


def draw_matrices(x, p):
    draw = torch.rand(len(x), len(MATRIX_STEPS) * STEP_COLUMN_COUNT, device=x.device)
    return ada_matrices(draw, p, [1.0] * len(MATRIX_STEPS), *x.shape[1:])


def apply_color(x, color_matrix):
    return torch.baddbmm(color_matrix[..., -1:], color_matrix[..., :-1], x.flatten(2)).view(x.shape)


def sample_fine_grid(fine, inverse_matrix, height, width, first_x, first_y):
    """`fine` starts at the fine index (first_x, first_y). Return its values at the fine output indices."""
    y, x = (torch.arange(-4 - n, n + 6, device=fine.device, dtype=fine.dtype) for n in (height, width))
    coordinates = []
    for row, offset, size in zip(
        inverse_matrix[..., None, None].unbind(1), (width - 1 - first_x, height - 1 - first_y), fine.shape[:1:-1]
    ):
        row = row * (2 / (size - 1))
        coordinates.append(row[:, 0] * x + (row[:, 1] * y[:, None] + (2 * row[:, 2] + (offset * 2 / (size - 1) - 1))))
    return F.grid_sample(fine, torch.stack(coordinates, 3), align_corners=True)


def upsample_with_slices(x, dim):
    """`x` has three more pixels on each side of `dim` than the result covers."""
    size = x.shape[dim] - 6
    phases = [sum(x.narrow(dim, k + odd, size) * SYM6[11 - odd - 2 * k] for k in range(6)) for odd in (0, 1)]
    return torch.stack(phases, dim + 1).flatten(dim, dim + 1)


def downsample_with_slices(fine, dim):
    phases = fine.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return sum(phases[k % 2].narrow(dim, k // 2, fine.shape[dim] // 2 - 5) * SYM6[k] for k in range(12))


@functools.cache
def create_kernels(channel_count, device):
    taps = torch.tensor(SYM6, device=device).repeat(channel_count, 1, 1, 1)
    return taps, taps.mT.contiguous()


def upsample(x):
    """`x` has three more pixels on each side than the result covers."""
    if torch.compiler.is_compiling():  # Inductor fuses slices, but leaves a convolution as it is
        return upsample_with_slices(upsample_with_slices(x, 3), 2)
    horizontal, vertical = create_kernels(x.shape[1], x.device)
    x = F.conv_transpose2d(x, horizontal, stride=(1, 2), padding=(0, 11), groups=x.shape[1])
    return F.conv_transpose2d(x, vertical, stride=(2, 1), padding=(11, 0), groups=x.shape[1])


def downsample(fine):
    if torch.compiler.is_compiling():
        return downsample_with_slices(downsample_with_slices(fine, 2), 3)
    horizontal, vertical = create_kernels(fine.shape[1], fine.device)
    fine = F.conv2d(fine, vertical, stride=(2, 1), groups=fine.shape[1])
    return F.conv2d(fine, horizontal, stride=(1, 2), groups=fine.shape[1])


def warp_statically(x, inverse_matrix):
    """Upsample all nine copies of each image. No shape depends on the draw, so this compiles and can be captured."""
    height, width = x.shape[2:]
    fine = upsample(crop_extended_images(x, 1 - width, 2 * width - 1, 1 - height, 2 * height - 1))
    return downsample(sample_fine_grid(fine, inverse_matrix, height, width, 2 - 2 * width, 2 - 2 * height))


@functools.cache
def create_axis_matrices(size, device):
    """Return the matrix that reflects and upsamples an axis, and the one that downsamples it."""
    identity = torch.eye(size, device=device)[None]
    extended = F.pad(F.pad(identity, (size - 1, size - 1), "reflect"), (3, 3))
    return upsample_with_slices(extended, 2)[0], downsample_with_slices(torch.eye(2 * size + 10, device=device), 1)


def find_footprint(rows, height, width):
    """Return the first and the end pixel, in x and in y, under any output of the matrices `rows`, which are lists."""
    bounds = []
    for axis, size in enumerate((width, height)):
        ranges = [(t, abs(a) * (width / 2 + 3) + abs(b) * (height / 2 + 3) + 1) for a, b, t in (m[axis] for m in rows)]
        first = math.floor(min(center - radius for center, radius in ranges) + (size - 1) / 2)
        end = math.ceil(max(center + radius for center, radius in ranges) + (size + 1) / 2)
        bounds += min(max(first, 1 - size), 2 * size - 2), max(min(end, 2 * size - 1), 2 - size)
    return bounds


def crop_extended_images(x, left, right, top, bottom):
    """Return that box of the extended images, with three more pixels on each side."""
    height, width = x.shape[2:]
    padding = 3 - left, right + 3 - width, 3 - top, bottom + 3 - height
    reflected = [min(max(amount, 0), size - 1) for amount, size in zip(padding, (width, width, height, height))]
    return F.pad(F.pad(x, reflected, "reflect"), [amount - done for amount, done in zip(padding, reflected)])


def warp_footprints(x, inverse_matrix):
    """Upsample only what each sample shows. It reads the matrices on the host, which costs nothing on the CPU."""
    height, width = x.shape[2:]
    uses_matmul = max(height, width) <= MAX_MATMUL_SIDE or x.shape[1] == 1
    group_size, results = 4 if max(height, width) <= MAX_MATMUL_SIDE else 1, []
    for images, matrices in zip(x.split(group_size), inverse_matrix.split(group_size)):
        left, right, top, bottom = find_footprint(matrices.tolist(), height, width)
        sample = functools.partial(
            sample_fine_grid, inverse_matrix=matrices, height=height, width=width, first_x=2 * left, first_y=2 * top
        )
        if uses_matmul:
            (up_y, down_y), (up_x, down_x) = (create_axis_matrices(size, x.device) for size in (height, width))
            up_x = up_x[:, 2 * (left + width - 1) : 2 * (right + width - 1)]
            up_y = up_y[:, 2 * (top + height - 1) : 2 * (bottom + height - 1)]
            results.append(down_y.T @ (sample(up_y.T @ images @ up_x) @ down_x))
        else:
            cropped = crop_extended_images(images, left, right, top, bottom)
            fine = sample(upsample(cropped.contiguous(memory_format=torch.channels_last)))
            results.append(downsample(fine.contiguous(memory_format=torch.channels_last)))
    return torch.cat(results)


def apply_static_ada(x, p):
    inverse_matrix, color_matrix = draw_matrices(x, p)
    return apply_color(warp_statically(x.float(), inverse_matrix), color_matrix).to(x.dtype)


def apply_cropped_ada(x, p):
    inverse_matrix, color_matrix = draw_matrices(x, p)
    return apply_color(warp_footprints(x.float(), inverse_matrix), color_matrix).to(x.dtype)
