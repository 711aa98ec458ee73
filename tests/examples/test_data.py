"""Image folders as people have them."""

import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from examples.common import data


@pytest.fixture
def folder(tmp_path):
    """One grey level, saved in the ways that people have."""
    root = tmp_path / "my $pictures; 1"
    for name in ("cats", "dogs", ".thumbnails"):
        (root / name).mkdir(parents=True)
    grey = Image.new("L", (40, 25), 51)
    grey.save(root / "cats" / "grey.PNG")
    grey.convert("RGB").resize((9, 70)).save(root / "cats" / "tall.JPG")
    grey.convert("P").save(root / "cats" / "palette.gif")
    grey.convert("RGBA").save(root / "dogs" / "alpha.png")
    Image.fromarray(np.full((20, 20), 51 * 257, np.uint16)).save(root / "dogs" / "deep.png")
    for stray in ("notes.txt", "paper.pdf", "cats/._grey.PNG", ".thumbnails/a.png"):
        (root / stray).write_text("not an image")
    return root


def test_sizes_modes_and_stray_files(folder):
    train, _, classes, _ = data.load(folder, 16)
    torch.testing.assert_close(train.pixels, torch.full((5, 3, 16, 16), -0.6))
    assert train.labels.tolist() == [0, 0, 0, 1, 1] and classes == ["cats", "dogs"]


def test_wrapping_nested_and_linked_folders_keep_the_classes(folder, tmp_path):
    expected = data.load(folder, 8).fingerprint
    (folder / "dogs").rename(tmp_path / ".elsewhere")
    (folder / "dogs").symlink_to(tmp_path / ".elsewhere")
    (folder / "cats" / "loop").symlink_to(folder)
    (folder / "cats" / "2020").mkdir()
    (folder / "cats" / "grey.PNG").rename(folder / "cats" / "2020" / "grey.PNG")
    assert data.load(folder, 8).fingerprint == data.load(tmp_path, 8).fingerprint == expected


def test_images_outside_class_folders_have_no_class(folder):
    assert data.load(folder / "cats", 8).train.labels.tolist() == [-1] * 3
    shutil.copy(folder / "cats" / "grey.PNG", folder)
    assert sorted(data.load(folder, 8).train.labels.tolist()) == [-1, 0, 0, 0, 1, 1]


def test_a_sixth_of_each_class_is_held_out(photos):
    train, test, *_ = data.load(photos, 8)
    assert train.labels.bincount().tolist() == [10] * 5 and test.labels.bincount().tolist() == [2] * 5
    assert len(torch.cat([train.pixels, test.pixels]).unique(dim=0)) == 60


@pytest.mark.parametrize("names", [("train", "test"), ("Training", "VAL")])
def test_a_given_split_is_used(photos, tmp_path, names):
    shutil.copytree(photos, tmp_path / "split" / names[0])
    shutil.copytree(photos / "e", tmp_path / "split" / names[1] / "e")
    dataset = data.load(tmp_path / "split", 8)
    assert len(dataset.train.labels) == 60 and dataset.test.labels.tolist() == [3] * 12
    with pytest.raises(SystemExit, match=r"this needs test images of every class; there are none of .*'d', 'f'"):
        dataset.require_classes("this")


def create_layout(root, directories):
    for directory in directories:
        (root / directory).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(root / directory / "image.png")


@pytest.mark.parametrize(
    ("directories", "test_directory", "classes", "test_labels"),
    [
        (["train/a", "train/b", "valid/b", "test"], None, ["a", "b"], [1]),
        (["train/a", "train/b", "valid/b", "test/a"], None, ["a", "b"], [0]),
        (["train/a", "train/b", "test"], None, ["a", "b"], [-1]),
        (["train/a", "train/b", "valid/b", "test/a"], "valid", ["a", "b"], [1]),
        (["train/a", "test/a"], None, ["a"], [0]),
        (["car", "train"], None, ["car", "train"], []),
    ],
)
def test_layouts_give_their_classes_and_test_set(tmp_path, directories, test_directory, classes, test_labels):
    create_layout(tmp_path, directories)
    dataset = data.load(tmp_path, 8, test_directory=test_directory and tmp_path / test_directory)
    assert (dataset.classes, dataset.test.labels.tolist()) == (classes, test_labels)


@pytest.mark.parametrize(
    ("directories", "test_directory", "message"),
    [
        (["train/train/a", "train/train/b", "test/test/a"], None, "test/test is not a class of .*train;"),
        (["train/a", "train/b", "."], None, "train may be a class or a training set"),
        (["train/a", "train/b", "val/images"], None, "val/images is not a class"),
        (["a", "b"], ".", "a/image.png is also among the training images"),
        (["a", "b"], "absent", "cannot read .*absent"),
    ],
)
def test_an_ambiguous_layout_is_named(tmp_path, directories, test_directory, message):
    create_layout(tmp_path, directories)
    with pytest.raises(SystemExit, match=message):
        data.load(tmp_path, 8, test_directory=test_directory and tmp_path / test_directory)


def test_rotation_survives_a_mistyped_tag_and_a_deep_pgm_is_scaled(tmp_path):
    orientation, text_resolution = struct.pack("<HHII", 0x112, 3, 1, 6), struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_resolution + bytes(4)
    white_top = Image.new("L", (16, 16))
    white_top.paste(255, (0, 0, 16, 8))
    white_top.save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / "b.pgm").write_bytes(b"P5 16 16 65535\n" + bytes([51, 51]) * 256)
    rotated, deep = sorted(data.load(tmp_path, 16).train.pixels, key=torch.std, reverse=True)
    torch.testing.assert_close(rotated, torch.tensor([-1.0] * 8 + [1.0] * 8).expand(3, 16, 16))
    torch.testing.assert_close(deep, torch.full((3, 16, 16), -0.6))


@pytest.mark.parametrize("name", ["cut.png", "phone.HEIC", "float.tiff", "broken link.jpg"])
def test_an_unreadable_file_is_named(folder, name):
    path = folder / "dogs" / name
    if name == "float.tiff":
        Image.new("F", (4, 4), 0.5).save(path)
    elif name == "broken link.jpg":
        path.symlink_to(folder / "gone.jpg")
    else:
        path.write_bytes((folder / "dogs" / "alpha.png").read_bytes()[: 60 if name == "cut.png" else 0])
    with pytest.raises(SystemExit, match=f"cannot read .*{name}"):
        data.load(folder, 16)


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(SystemExit, match="holds no images"):
        data.load(tmp_path, 16)
