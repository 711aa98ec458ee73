"""Adaptive discriminator augmentation (Karras et al., 2020): the transforms and the controller of p."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor

from pyccr import checks
from pyccr.augment.ada_policy import POLICIES, validate_multipliers, validate_policy
from pyccr.augment.subclasses import restore_subclass, view_as_batch
from pyccr.ops.ada_matrices import ada_matrices
from pyccr.ops.paired_batch import create_draw, join_views, resolve_draw
from pyccr.ops.warp_affine import apply_warp, check_warp_input
from pyccr.reference.ada_matrices import COLOR_STEPS, MATRIX_STEPS, STEP_COLUMN_COUNT, convert_to_normals
from pyccr.reference.paired_batch import DRAW_COLUMNS, Transform

# A draw has the columns of the matrices' steps, of the noise and of the cutout, then a draw of the noise's generator.
_NOISE_COLUMN = len(MATRIX_STEPS) * STEP_COLUMN_COUNT
_CUTOUT_COLUMN = _NOISE_COLUMN + STEP_COLUMN_COUNT
_GENERATOR_COLUMN = _CUTOUT_COLUMN + STEP_COLUMN_COUNT
_DRAW_WIDTH = _GENERATOR_COLUMN + len(DRAW_COLUMNS)


class ADA(checks.Checked):
    """Random geometric and color transforms, each applied to a sample with a probability that follows D's overfitting.

    It is differentiable, transforms in eval mode too, and never waits for the device.

    Args:
        policy: "blit", "geom", "color", "noise" or "cutout", or some of their initials in the order "bgcnc".
        p: The initial probability. `ada.p` is a scalar tensor, and assigning to it fills it in place.
        target_mean_sign: The mean sign of the real logits that `update` steers toward. `None` holds `p`.
        ramp_image_count: The number of real images over which `p` can move from 0 to 1.
        update_interval: The number of `update` calls from one change of `p` to the next.
        probability_multipliers: Factors on `p` that replace the policy's 1 or 0, by the keys xflip, rotate90, xint,
            scale, rotate, aniso, xfrac, brightness, contrast, lumaflip, hue, saturation, noise and cutout.

    Example:
        >>> ada = ADA("bgc").to(device)
        >>> real_logits, fake_logits = D(ada(real)), D(ada(fake))
        >>> ada.update(real_logits)
    """

    settings: ClassVar[Mapping[str, checks.Check]] = {
        "policy": validate_policy,
        "target_mean_sign": checks.optional(lambda name, value: checks.number(name, value, -1, 1)),
        "ramp_image_count": lambda name, value: checks.number(name, value, low=1),
        "update_interval": checks.integer,
        "probability_multipliers": validate_multipliers,
    }

    pending_totals: Tensor  # since p last changed: the sum of the signs, their count, and the count of images
    pending_update_count: Tensor

    def __init__(
        self,
        policy: str = "bgc",
        p: float = 0,
        target_mean_sign: float | None = 0.6,
        ramp_image_count: float = 500_000,
        update_interval: int = 4,
        probability_multipliers: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.policy = policy
        self.target_mean_sign = target_mean_sign
        self.ramp_image_count = ramp_image_count
        self.update_interval = update_interval
        self.probability_multipliers: Any = probability_multipliers
        self.register_buffer("p", torch.zeros((), dtype=torch.float32))
        self.register_buffer("pending_totals", torch.zeros(3, dtype=torch.int64))
        self.register_buffer("pending_update_count", torch.zeros((), dtype=torch.int64))
        self.p: Any = p

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "p":
            super().__setattr__(name, value)
        elif not isinstance(value, Tensor):
            self.p.fill_(checks.fraction(name, value))  # in place, so that a captured CUDA graph follows it
        elif value.numel() != 1:
            raise ValueError(f"p must be a number or a tensor with one element, got {checks.describe(value)}")
        elif self.p.is_meta:  # load_state_dict(assign=True)
            self._buffers[name] = value.detach().reshape(()).float()
        else:
            self.p.copy_(value.detach().reshape(()).clamp(0, 1))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the buffers' dtypes: in half precision, p would round each change away."""

        def move_tensor(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(move_tensor, recurse)

    def draw(self, x: Tensor) -> Tensor:
        """Return the random numbers for one call on x, a row a sample, from torch's generator on x's device."""
        return create_draw(_as_batch(x).shape[0], x.device, _DRAW_WIDTH)

    def forward(self, x: Tensor, draw: Tensor | None = None) -> Tensor:
        """Transform floating-point images `[N, C, H, W]`, or one image `[C, H, W]`.

        Args:
            x: The images. The color transforms need 1 or 3 channels, and are scaled for values from -1 to 1.
            draw: The result of `draw(x)`, to repeat a transform while `p` is unchanged. By default it is drawn anew.

        Returns:
            A tensor with the shape, dtype, memory format and subclass of `x`.
        """
        images = _as_batch(x)
        sample_count, channel_count, height, width = images.shape
        multipliers = {**POLICIES[self.policy], **self.probability_multipliers}
        step_multipliers = [multipliers[step] for step in MATRIX_STEPS]
        has_color = any(step_multipliers[-len(COLOR_STEPS) :])
        if has_color and channel_count != 1 and channel_count != 3:
            raise ValueError(
                f"ADA's color transforms need 1 or 3 channels, got x of {list(x.shape)}. Use a policy without them, "
                "such as 'bg'."
            )
        draw = resolve_draw(draw, sample_count, images, _DRAW_WIDTH)
        p = self.p
        if p.device != images.device or p.dtype is not torch.float32:
            self._move_from_cpu(images.device)
            p = self.p.to(images.device, torch.float32)
        if any(step_multipliers):
            color_size = channel_count if has_color else 1
            inverse_matrix, color_matrix = ada_matrices(draw, p, step_multipliers, color_size, height, width)
            images = apply_warp(images, inverse_matrix, color_matrix if has_color else None)
        if multipliers["noise"]:
            images = _add_noise(images, draw, p * multipliers["noise"])
        if multipliers["cutout"]:
            images = _apply_cutout(images, draw, p * multipliers["cutout"])
        return restore_subclass(images if x.ndim == 4 else images[0], x)

    def update(self, real_logits: Tensor, process_group: "dist.ProcessGroup | None" = None) -> None:
        """Record D's logits on real images, and move `p` at every `update_interval`-th call.

        Args:
            real_logits: `[N, ...]`, before any sigmoid. NaN logits are left out of the mean sign.
            process_group: The ranks to sum over, all of which must make the call. By default all ranks, if
                `torch.distributed` is initialized.
        """
        checks.check_tensor("real_logits", real_logits)
        if self.target_mean_sign is None:
            return
        self._move_from_cpu(real_logits.device)
        logits = real_logits.detach()
        is_number = logits == logits
        sign_sum = logits.nan_to_num().sign().sum(dtype=torch.int64)
        image_count = torch.full_like(sign_sum, logits.shape[0] if logits.ndim else 1)
        totals = torch.stack([sign_sum, is_number.sum(), image_count])
        # The host cannot know which replay of a captured graph changes p, so every call takes the same steps.
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals, group=process_group)
        totals = self.pending_totals + totals.to(self.p.device)
        update_count = self.pending_update_count + 1
        is_pending = update_count < self.update_interval
        sign_total, logit_total, image_total = totals.float()
        direction = (sign_total / logit_total - self.target_mean_sign).nan_to_num().sign()
        moved_p = (self.p + direction * image_total / self.ramp_image_count).clamp(0, 1)
        self.p.copy_(torch.where(is_pending, self.p, moved_p))
        self.pending_totals.copy_(totals * is_pending)
        self.pending_update_count.copy_(update_count * is_pending)

    def _move_from_cpu(self, device: torch.device) -> None:
        """Follow the first input on an accelerator. The buffers then stay, because a CUDA graph may hold them."""
        if device.type not in ("cpu", "meta") and self.p.is_cpu and not torch.compiler.is_compiling():
            with torch.inference_mode(False):
                self.to(device)


def _as_batch(x: Tensor) -> Tensor:
    images = view_as_batch(x, 3)
    check_warp_input(images)
    return images


def _get_step_columns(draw: Tensor, first_column: int) -> tuple[Tensor, ...]:
    return draw[:, first_column : first_column + STEP_COLUMN_COUNT, None, None, None].unbind(1)


def _add_noise(images: Tensor, draw: Tensor, probability: Tensor) -> Tensor:
    selector, u0, u1 = _get_step_columns(draw, _NOISE_COLUMN)
    deviation = 0.1 * convert_to_normals(u0, u1)[0].abs() * (selector < probability)
    noise = join_views([torch.zeros_like(images)], [(0, 0)], draw[:, _GENERATOR_COLUMN:], Transform(noise=1.0))
    return images + noise * deviation.to(images.dtype)


def _apply_cutout(images: Tensor, draw: Tensor, probability: Tensor) -> Tensor:
    selector, center_x, center_y = _get_step_columns(draw, _CUTOUT_COLUMN)
    height, width = images.shape[2:]
    y, x = (torch.arange(0.5, size, device=draw.device, dtype=torch.float32) for size in (height, width))
    is_cut_row = ((y[:, None] - center_y * height).abs() < height / 4) & (selector < probability)
    return torch.where(is_cut_row & ((x - center_x * width).abs() < width / 4), 0, images)
