"""Makes the transformed views, in which spatial conditions follow the flip and shift of their images."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyccr.augment import Augment, is_fused
from pyccr.checks import describe
from pyccr.pairing import Augmentation, View, augment_views


def create_transformed_views(views: Sequence[View], augment: Augmentation, spatial_conditions: bool) -> list[View]:
    transformed_views = augment_views(views, augment)
    if is_fused(augment):
        _check_changes_images(augment, views[0].first_tensor)
    for index, (original, view) in enumerate(zip(views, transformed_views)):
        conditions = [
            k for k in range(1, len(view.leaves)) if _is_spatial(view.leaves[k], original.first_tensor, augment)
        ]
        if not spatial_conditions or not conditions:
            continue
        if view.transform is None:
            raise ValueError(
                f"an argument of D, {describe(view.leaves[conditions[0]])}, has the images' size, but it can follow "
                "only an Augment's flip and shift. Pass spatial_conditions=False to leave it as it is, or concatenate "
                "it with the images, so that augment transforms both."
            )
        fused_augment, draw, first_row = view.transform
        leaves = list(view.leaves)
        for k in conditions:
            leaves[k] = fused_augment.apply_geometry(leaves[k], draw[first_row : first_row + view.batch_size])
        transformed_views[index] = View(*view.replace_leaves(leaves), view.transform)
    return transformed_views


def _is_spatial(argument: Any, images: Tensor, augment: Augmentation) -> bool:
    if not isinstance(argument, Tensor) or not 3 <= argument.ndim <= max(images.ndim, 4):
        return False
    if is_fused(augment):
        return augment.can_follow(argument, images)
    return images.ndim >= 4 and argument.shape[0] == images.shape[0] and argument.shape[-2:] == images.shape[-2:]


def _check_changes_images(augment: Augment, images: Tensor) -> None:
    if not augment.flip and (augment.shift or augment.cutout) and augment.resolve(images).is_identity:
        name = "shift" if augment.shift else "cutout"
        raise ValueError(
            f"augment's only transform is {name}={getattr(augment, name)!r}, which is 0 pixels on images of "
            f"{augment.describe_size(images)}, so the penalty would always be 0. Pass Augment(flip=0, {name}=1) "
            "for one pixel."
        )
