"""Images for the examples, as tensors in -1..1."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

from examples.common import image_files

NO_CLASS = -1
HELD_OUT_DIGITS = 500


class Images(NamedTuple):
    pixels: torch.Tensor
    labels: torch.Tensor

    def at(self, index):
        return Images(self.pixels[index], self.labels[index])

    def of_classes(self, classes):
        return self.at((self.labels >= classes.start) & (self.labels < classes.stop))

    def draw(self, count):
        return self.at(torch.randint(len(self.labels), (count,), device=self.labels.device))

    def to(self, device):
        return Images(self.pixels.to(device, memory_format=torch.channels_last), self.labels.to(device))


class Dataset(NamedTuple):
    train: Images
    test: Images
    classes: list[str]
    fingerprint: str  # tells the runs on different images apart

    def require_classes(self, purpose, count=2):
        """Stops unless there are enough classes, each with training and test images."""
        if len(self.classes) < count:
            raise SystemExit(f"{purpose} needs at least {count} class folders; the data has {len(self.classes)}")
        for part, images in ("training", self.train), ("test", self.test):
            present = set(images.labels.tolist())
            if missing := [name for label, name in enumerate(self.classes) if label not in present]:
                raise SystemExit(f"{purpose} needs {part} images of every class; there are none of {missing}")


def digits():
    """scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI) as [N, 1, 16, 16]."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    return Images(F.interpolate(images, size=16, mode="bicubic").clamp(-1, 1), torch.tensor(data.target))


def load(directory, side, device="cpu", test_directory=None):
    """The images under a directory, cropped to the center, or the digits if `directory` is None."""
    if directory is None:
        if test_directory is not None:
            raise SystemExit("--test-data needs --data")
        images = digits()
        order = image_files.create_fixed_permutation(len(images.labels))
        train, test = images.at(order[HELD_OUT_DIGITS:]), images.at(order[:HELD_OUT_DIGITS])
        classes = list("0123456789")
    else:
        split = image_files.find_split(Path(directory), test_directory and Path(test_directory))
        classes = sorted(filter(None, split[0]))
        train, test = (_read_group(groups, classes, side) for groups in split)
    digest = hashlib.sha256()
    for tensor in *train, *test:
        digest.update(tensor.contiguous().numpy())
    print(f"{len(train.labels):,} training and {len(test.labels):,} test images in {len(classes)} classes")
    return Dataset(train.to(device), test.to(device), classes, digest.hexdigest())


def _read_group(groups, classes, side):
    labels = [classes.index(name) if name else NO_CLASS for name, paths in groups.items() for _ in paths]
    pixels = image_files.read_images([path for paths in groups.values() for path in paths], side)
    return Images(pixels, torch.tensor(labels, dtype=torch.int64))
