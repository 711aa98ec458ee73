"""The examples as users run them, for a few steps."""

import re
import shlex
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from examples import gan, semi_supervised
from examples.common.learners import LEARNERS
from tests.commands import ROOT, run
from tests.examples.results import checkpoints, table
from tests.ops.compare import KernelCalls

SMALL = ["--width", 2, "--batch", 4, "--steps", 2]
SCORES = ["--classifier-steps", 3, "--samples", 20]


def test_the_demo_on_a_folder(photos, tmp_path):
    output = run(sys.executable, "-m", "examples.demo", "--data", photos, "--steps", 2, "--out", tmp_path)
    assert "paired_batch" in output and np.array(Image.open(tmp_path / "demo.png")).std() > 0


def test_every_regularizer_changes_the_training(example, photos):
    out = example("gan", "--data", photos, "--side", 8, *SMALL, *SCORES, "--methods", *gan.METHODS)
    assert list(table(out / "gan.md")) == gan.METHODS and "a small classifier" in (out / "gan.md").read_text()
    heads = [state[1]["15.weight_orig"] for name, (_, state) in checkpoints(out).items() if "seed" in name]
    assert len(torch.cat(heads).unique(dim=0)) == len(gan.METHODS)
    assert len(list(out.glob("training/*seed0*/*.png"))) == 2 * len(gan.METHODS)


@pytest.mark.parametrize("network", ["resnet", "biggan"])
def test_the_other_networks(example, photos, network):
    options = ["--network", network, "--d-steps", 2, "--loss", "non-saturating", "--methods", "icr", "gp"]
    out = example("gan", "--data", photos, *SMALL, *SCORES, *options)
    assert all(float(row["FID"]) > 0 for row in table(out / "gan.md").values())


def test_a_folder_without_classes_trains_without_scores(example, photos):
    assert list(table(example("gan", "--data", photos / "d", *SMALL) / "gan.md")["icr"]) == ["Method", "ms a step"]
    with pytest.raises(SystemExit, match="a classifier needs at least 2 class folders"):
        example("semi_supervised", "--data", photos / "d")


def test_the_gan_example_under_torchrun(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    options = [*SMALL, *SCORES, "--methods", "icr", "gp", "js", "--out", tmp_path]
    run(sys.executable, *launcher, "-m", "examples.gan", *options, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    assert list(table(tmp_path / "gan.md")) == ["icr", "gp", "js"]


@pytest.mark.gpu
def test_the_gan_example_in_a_cuda_graph(example):
    ((log, _),) = checkpoints(example("gan", "--cuda-graph", "--steps", 5, "--features", "none")).values()
    assert len(log["real"].unique()) == 5


def test_cutout_marks(example):
    out = example("cutout_marks", *SMALL, *SCORES)
    assert list(table(out / "cutout.md")) == ["none", "cr", "bcr"]
    assert "100.0% after a cutout" in (out / "cutout.md").read_text(encoding="utf-8")


def test_the_reference_sees_the_same_draws(example, monkeypatch):
    monkeypatch.setattr("examples.common.cli.device", lambda: "cpu")
    out = example("fused_vs_reference", *SMALL, "--features", "none", "--d-rate", 0, "--g-rate", 0)
    (fused, _), (reference, _) = (own for _, own in sorted(checkpoints(out).items(), reverse=True))
    torch.testing.assert_close(fused, reference, rtol=1e-3, atol=1e-9)
    assert list(table(out / "reference-icr-gaps.md")) == ["1", "2"]


def test_the_reference_runs_no_kernel(tmp_path):
    options = gan.make_parser("", []).parse_args([*map(str, SMALL), "--features", "none", "--out", str(tmp_path)])
    with KernelCalls() as kernels:
        gan.Experiment(options).train("icr", 0, fused=False)
        assert kernels.names == []
        gan.Experiment(options).train("icr", 0)
    assert {"paired_batch", "l2_consistency", "spectral_norm"} <= set(kernels.names)


def test_every_semi_supervised_method_learns_digits(example):
    rows = table(example("semi_supervised", "--seeds", 1, "--steps", 60, "--evaluations", 1) / "semi.md")
    assert list(rows) == list(semi_supervised.METHODS)
    assert max(float(row["Error in %"]) for row in rows.values()) < 50  # chance is 90


def test_too_many_labels_name_the_class(example, photos):
    with pytest.raises(SystemExit, match=r"needs 20 training images of each class; 'a \$x\$' has 10"):
        example("semi_supervised", "--data", photos, "--labels", 100)


@pytest.mark.parametrize("network", [["sndcgan"], ["gpgan", "--lambda-r1", 10, "--modulate-d", "--frozen", "to_image"]])
def test_only_gan_memory_forgets_nothing(example, photos, network):
    options = ["--data", photos, "--side", 8, "--tasks", 2, "--source-steps", 2, "--methods", *LEARNERS]
    out = example("lifelong", *SMALL, *SCORES, *options, "--width", 4, "--ema", 0, "--network", *network)
    rows = table(out / "lifelong.md")
    unchanged = [name for name, row in rows.items() if row["Largest change of a pixel"] == "0"]
    assert unchanged == ["dense", "compressed", "unnormalized"] and r"FID: b \| c + d" in rows["dense"]
    dense, small = (int(rows[name]["Values for each task"].split(", ")[1].replace(",", "")) for name in unchanged[:2])
    assert small < dense and (out / "lifelong-dense-blends.png").exists()
    assert sorted(path.parent.name.split("-")[0] for path in out.rglob("tasks.safetensors")) == sorted(unchanged)


def test_a_classifier_forgets_unless_it_trains_jointly(example):
    rows = table(example("incremental", "--methods", "nothing", "joint", "--task-steps", 100) / "incremental.md")
    assert float(rows["nothing"]["6 classes"]) < 50 < 90 < float(rows["joint"]["6 classes"])


def test_the_commands_in_the_manual(example, photos):
    """Each with its own options, but narrow and short."""
    pages = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("examples.md", "results.md"))
    commands = re.findall(r"^python -m examples\.(\w+) (.*)", pages.replace("\\\n", ""), re.MULTILINE)
    gans = ["--width", 2, "--d-width", 2, "--batch", 2, "--steps", 1, "--seeds", 1]
    tasks = [*gans, "--side", 8, "--source-steps", 1, "--tasks", 1]
    shrunk = {
        "semi_supervised": ["--side", 16, "--width", 2, "--labels", 5, "--steps", 1, "--seeds", 1, "--methods", "vat"],
        "lifelong": [*tasks, "--features", "none", "--methods", "compressed"],
        "incremental": [*tasks, "--task-steps", 1, "--methods", "rehearsal"],
    }
    for index, (name, options) in enumerate(commands):
        changes = shrunk.get(name, [*gans, "--features", "none", "--methods", "icr"])
        out = example(name, *shlex.split(options), "--data", photos, *changes, out=str(index))
        assert all(map(table, out.glob("*.md"))) and checkpoints(out)
    assert len(commands) >= 4
