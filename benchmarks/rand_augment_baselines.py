"""FixMatch's strong transform as data loaders apply it: one image at a time, with Pillow or with torchvision."""

import math
import random

import torchvision.transforms.v2.functional as F
from PIL import Image, ImageEnhance, ImageOps


def draw_factor():
    return random.uniform(0.05, 0.95)


def draw_slope():
    return random.uniform(-0.3, 0.3)


def draw_shear_degrees():
    return math.degrees(math.atan(draw_slope()))


def draw_cutout_box(height, width):
    top, left = random.randrange(height) - height // 4, random.randrange(width) - width // 4
    return max(left, 0), max(top, 0), min(left + width // 2, width), min(top + height // 2, height)


def warp_with_pillow(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def get_max_value(image):
    return 1 if image.is_floating_point() else 255


PILLOW_OPS = [
    lambda image: image,
    ImageOps.autocontrast,
    ImageOps.equalize,
    lambda image: ImageEnhance.Brightness(image).enhance(draw_factor()),
    lambda image: ImageEnhance.Color(image).enhance(draw_factor()),
    lambda image: ImageEnhance.Contrast(image).enhance(draw_factor()),
    lambda image: ImageEnhance.Sharpness(image).enhance(draw_factor()),
    lambda image: ImageOps.posterize(image, random.randint(4, 8)),
    lambda image: ImageOps.solarize(image, random.randint(0, 256)),
    lambda image: image.rotate(random.uniform(-30, 30)),
    lambda image: warp_with_pillow(image, 1, draw_slope(), 0, 0, 1, 0),
    lambda image: warp_with_pillow(image, 1, 0, 0, draw_slope(), 1, 0),
    lambda image: warp_with_pillow(image, 1, 0, round(draw_slope() * image.width), 0, 1, 0),
    lambda image: warp_with_pillow(image, 1, 0, 0, 0, 1, round(draw_slope() * image.height)),
]
TORCHVISION_OPS = [
    lambda image: image,
    F.autocontrast,
    F.equalize,
    lambda image: F.adjust_brightness(image, draw_factor()),
    lambda image: F.adjust_saturation(image, draw_factor()),
    lambda image: F.adjust_contrast(image, draw_factor()),
    lambda image: F.adjust_sharpness(image, draw_factor()),
    lambda image: F.posterize(image, random.randint(4, 8)),
    lambda image: F.solarize(image, random.random() * get_max_value(image)),
    lambda image: F.rotate(image, random.uniform(-30, 30)),
    lambda image: F.affine(image, 0, [0, 0], 1, [draw_shear_degrees(), 0], center=[0, 0]),
    lambda image: F.affine(image, 0, [0, 0], 1, [0, draw_shear_degrees()], center=[0, 0]),
    lambda image: F.affine(image, 0, [round(draw_slope() * image.shape[2]), 0], 1, [0, 0]),
    lambda image: F.affine(image, 0, [0, round(draw_slope() * image.shape[1])], 1, [0, 0]),
]


def convert_to_pillow(images):
    return [F.to_pil_image(image) for image in images.cpu()]


def apply_random_ops(ops, image):
    for op in random.choices(ops, k=2):
        image = op(image)
    return image


def rand_augment_with_pillow(images):
    """Takes and returns lists of Pillow images, so that no conversion is timed."""
    results = []
    for image in images:
        result = apply_random_ops(PILLOW_OPS, image)
        results.append(result.copy() if result is image else result)
        results[-1].paste((127, 127, 127), draw_cutout_box(image.height, image.width))
    return results


def rand_augment_with_torchvision(images):
    """One call for each image, because torchvision makes one draw for a whole batch."""
    results = []
    for image in images:
        result = apply_random_ops(TORCHVISION_OPS, image)
        results.append(result.clone() if result is image else result)
        left, top, right, bottom = draw_cutout_box(*image.shape[1:])
        results[-1][:, top:bottom, left:right] = 127 / 255 * get_max_value(image)
    return results
