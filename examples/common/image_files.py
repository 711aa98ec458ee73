"""Reads a directory of images in one of the layouts that docs/examples.md lists."""

import os
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms.functional import pil_to_tensor
from tqdm import tqdm

SUFFIXES = {*IMG_EXTENSIONS, ".gif", ".avif", ".jfif", ".heic", ".heif"}  # Pillow cannot read the last two, and says so
TRAIN_NAMES, TEST_NAMES = ("train", "training"), ("test", "testing", "val", "valid", "validation")
NO_CLASS = ""
USE_OPTIONS = "name the directories that hold the classes with --data and --test-data"


def create_fixed_permutation(count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def find_split(directory, test_directory=None):
    """Return the training files and the test files, each as a dict from a class name or NO_CLASS to its paths."""
    root, groups = _find_groups(directory)
    train_name, *_ = _find_names(groups, TRAIN_NAMES) or [None]
    test_names = _find_names(groups, TEST_NAMES)
    # "train" may be a class, such as a kind of vehicle, if it has no classes or test set of its own.
    if train_name and (test_names or _has_classes(groups, root, train_name)):
        if not test_names and test_directory is None:
            raise SystemExit(f"{root / train_name} may be a class or a training set, with no test set; {USE_OPTIONS}")
        if test_directory is None:  # competitions label their validation images, but not their test images
            test_directory = root / next(
                (name for name in test_names if _has_classes(groups, root, name)), test_names[0]
            )
        directory = root / train_name
    if test_directory is None:
        return _hold_out_test_files(groups)
    groups, test_groups = (_group_files(_list_image_files(each), each) for each in (directory, test_directory))
    if unknown_classes := sorted(test_groups.keys() - {NO_CLASS, *groups}):
        raise SystemExit(f"{test_directory / unknown_classes[0]} is not a class of {directory}; {USE_OPTIONS}")
    training_paths = {path.resolve() for paths in groups.values() for path in paths}
    if shared_paths := [path for paths in test_groups.values() for path in paths if path.resolve() in training_paths]:
        raise SystemExit(f"the test image {shared_paths[0]} is also among the training images in {directory}")
    print(f"Training on {directory}, and testing on {test_directory}")
    return groups, test_groups


def _find_groups(directory):
    """Skip the directories that only wrap all images, as those from archives do."""
    paths = _list_image_files(directory)
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return root, _group_files(paths, root)


def _find_names(groups, expected_names):
    return [name for expected in expected_names for name in groups if name.lower() == expected]


def _has_classes(groups, root, name):
    return any(path.parent != root / name for path in groups[name])


def _list_image_files(root):
    """Unlike torchvision's ImageFolder, skip hidden files and cyclic links, and report an unreadable directory."""

    def report_error(error):
        raise SystemExit(f"cannot read {error.filename}: {error.strerror}")

    paths = []
    for directory, children, names in os.walk(root, onerror=report_error, followlinks=True):
        ancestors = {path.resolve() for path in (Path(directory), *Path(directory).parents)}
        children[:] = [name for name in children if name[0] != "." and Path(directory, name).resolve() not in ancestors]
        paths += [Path(directory, name) for name in names if name[0] != "." and Path(name).suffix.lower() in SUFFIXES]
    if not paths:
        raise SystemExit(f"{root} holds no images")
    return sorted(paths)


def _group_files(paths, root):
    groups = {}
    for path in paths:
        first, *rest = path.relative_to(root).parts
        groups.setdefault(first if rest else NO_CLASS, []).append(path)
    return groups


def _hold_out_test_files(groups):
    """Keep a fixed sixth of each class for testing."""
    train, test = {}, {}
    for name, paths in groups.items():
        paths, test_count = [paths[index] for index in create_fixed_permutation(len(paths))], len(paths) // 6
        train[name], test[name] = paths[test_count:], paths[:test_count]
    return train, test


def read_images(paths, side):
    """Return `[N, 3, side, side]` in -1..1."""
    pixels = torch.empty(len(paths), 3, side, side)
    for index, path in enumerate(tqdm(paths, desc="reading images", unit="image", leave=False)):
        try:
            pixels[index] = _read_image(path, side)
        except Exception as error:  # Pillow's decoders have no common type
            raise SystemExit(f"cannot read {path}: {error}") from error
    return pixels.div_(127.5).sub_(1)


def _read_image(path, side):
    with Image.open(path) as stored:
        stored.getexif()
        stored.info.pop("exif", None)  # exif_transpose would encode the tags again, which fails on a mistyped one
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
            image = image.convert("I").point(lambda value: value / 257)  # Pillow would clip 16-bit gray
        elif image.mode in ("I", "F"):
            raise ValueError("its 32-bit values have no fixed range; save it with 8 or 16 bits")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return pil_to_tensor(ImageOps.fit(image.convert("RGB"), (side, side)))
