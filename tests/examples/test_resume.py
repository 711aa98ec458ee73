"""A run that was stopped ends with the bits of one that was not."""

import signal
import subprocess
import sys
import time

import pytest

from examples.common import runs
from tests.commands import ROOT
from tests.examples.results import assert_same_bits, checkpoints, table

GAN = ["--width", 2, "--batch", 4, "--steps", 6]
TASKS = [*GAN, "--source-steps", 4, "--tasks", 2]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gan", [*GAN, "--methods", "icr", "js", "--features", "none"]),
        ("semi_supervised", ["--methods", "temporal-ensemble", "mean-teacher", "--seeds", 1, "--steps", 6]),
        ("lifelong", [*TASKS, "--methods", "compressed", "mergan", "--features", "none", "--modulate-d"]),
        ("incremental", [*TASKS, "--methods", "ewc", "rehearsal", "--task-steps", 4, "--fisher-samples", 3]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_stopping_after_every_save(example, monkeypatch, name, arguments):
    monkeypatch.setattr(runs, "SEGMENT", 3)
    monkeypatch.setattr(runs, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(runs.Run, "_plot", lambda run: None)
    monkeypatch.setattr("examples.common.cli.device", lambda: "cpu")
    whole, save, stops = example(name, *arguments), runs.Run._save, 0

    def save_and_stop(run, state):
        save(run, state)
        if run.done == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(runs.Run, "_save", save_and_stop)
    while True:
        try:
            resumed = example(name, *arguments, out="resumed")
            break
        except KeyboardInterrupt:
            stops += 1
    assert stops == len(checkpoints(whole))
    assert_same_bits(checkpoints(whole), checkpoints(resumed))


def test_ctrl_c_says_how_to_resume(tmp_path):
    command = [sys.executable, "-m", "examples.gan", "--features", "none", "--steps", "1000000", "--out", tmp_path]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not list(tmp_path.glob("training/*/settings.json")) and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=100)[1]
    assert "The same command resumes" in errors and "Traceback" not in errors


def test_a_save_that_fails_leaves_the_last_checkpoint(example, monkeypatch):
    out = example("gan", *GAN, "--features", "none")
    before = checkpoints(out)

    def fill_the_disk(contents, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("torch.save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        runs.Run._save(type("Run", (), {"folder": next(out.glob("training/*"))} | dict.fromkeys(runs.PROGRESS)), [])
    assert_same_bits(before, checkpoints(out))


def test_a_damaged_checkpoint_is_named(example):
    path = next(example("gan", *GAN, "--features", "none").glob("training/*/checkpoint.pt"))
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(SystemExit, match=r"cannot read .*checkpoint\.pt"):
        example("gan", *GAN, "--features", "none")


def test_a_sweep_repeats_only_the_runs_that_it_changes(example):
    arguments = ["gan", *GAN, "--methods", "none", "cr", "gp"]
    before = checkpoints(example(*arguments, "--features", "none"))
    out = example(*arguments, "--lambda-real", 3, "--classifier-steps", 2, "--samples", 20)
    after = checkpoints(out)
    assert sorted(name.split("-")[0] for name in after.keys() - before) == ["cr", "extractor"]
    assert_same_bits(before, {name: after[name] for name in before})
    assert float(table(out / "gan.md")["none"]["FID"]) > 0
