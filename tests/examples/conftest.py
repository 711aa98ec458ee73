import importlib
import importlib.util

import numpy as np
import pytest

if not all(map(importlib.util.find_spec, ["matplotlib", "sklearn", "timm", "torchmetrics", "torchvision"])):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Runs an example in this process, and returns the folder of its results."""

    def run(name, *arguments, out="out"):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments), "--out", str(tmp_path / out)])
        importlib.import_module(f"examples.{name}").main()
        return tmp_path / out

    return run


@pytest.fixture
def photos(tmp_path):
    """Five classes of twelve noisy images, each class with its own brightness."""
    from PIL import Image

    random = np.random.default_rng(0)
    for label, name in enumerate(["a $x$", "b | c", "d", "e", "f"]):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(12):
            pixels = random.integers(50 * label, 50 * label + 40, (12, 12, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{index}.png")
    return tmp_path / "photos"
