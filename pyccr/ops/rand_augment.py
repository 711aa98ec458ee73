"""RandAugment's ops and cutout for a whole batch, in one kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyccr import backends
from pyccr.checks import check_tensor
from pyccr.ops.dispatch import Route, register_operator, select_route
from pyccr.ops.paired_batch import IMAGE_DTYPES, MAX_PIXELS, allocate_images
from pyccr.reference import rand_augment as reference
from pyccr.reference.paired_batch import is_channels_last

# These follow csrc/cuda/rand_augment.cu, which checks them.
_MAX_SINGLE_BLOCK_BYTES = 27 << 10  # one block keeps such an image in shared memory for all ops
_STATISTICS_WORD_COUNT = 388  # in int64, for one image and one op


def check_images(name: str, images: Tensor) -> None:
    check_tensor(name, images, IMAGE_DTYPES)
    shape = images.shape
    if len(shape) != 4 or shape[1] not in (1, 3) or not 0 < shape[2] * shape[3] <= MAX_PIXELS:
        raise ValueError(
            f"{name} must be images [N, C, H, W] with 1 or 3 channels and 1 to 2^30 pixels, got {list(shape)}"
        )


def rand_augment(images: Tensor, draw: Tensor, cutout_height: int, cutout_width: int) -> Tensor:
    """Transform validated images with a validated draw, whose width gives the number of ops. It has no gradient."""
    if images.requires_grad:
        images = images.detach()
    route = select_route("rand_augment", (images, draw))
    if route is Route.REFERENCE:
        return reference.rand_augment(images.detach(), draw, cutout_height, cutout_width)
    return (_operator if route is Route.OPERATOR else _run_kernel)(images, draw, cutout_height, cutout_width)


def _allocate_workspace(output: Tensor, draw: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return the intermediate images and the statistics and counters that a GPU's blocks share, if they need them."""
    sample_count, op_count = draw.shape[0], draw.shape[1] // 2 - 1
    if output.nbytes <= sample_count * _MAX_SINGLE_BLOCK_BYTES or (output.is_cpu and not backends.is_emulating_gpu()):
        return None, None
    word_count = sample_count * (op_count * _STATISTICS_WORD_COUNT + 1) + 1
    return torch.empty_like(output) if op_count > 1 else None, output.new_empty(word_count, dtype=torch.int64)


def _run_kernel(images: Tensor, draw: Tensor, cutout_height: int, cutout_width: int) -> Tensor:
    output = allocate_images(images.shape[0], images)
    images = images.contiguous(
        memory_format=torch.channels_last if is_channels_last(images) else torch.contiguous_format
    )
    kernels = backends.get_kernels("rand_augment", images.device)
    outputs = output, *_allocate_workspace(output, draw)
    kernels.rand_augment((images, draw.contiguous()), outputs, cutout_height, cutout_width)
    return output


_operator: Callable[..., Tensor] = register_operator(
    "rand_augment(Tensor images, Tensor draw, SymInt cutout_height, SymInt cutout_width) -> Tensor",
    _run_kernel,
    lambda images, *_: allocate_images(images.shape[0], images),
)
