import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from pyccr import GANMemory
from tests.memory.networks import (
    NETWORK_FACTORIES,
    Z,
    assert_identical,
    compute_outputs,
    create_dcgan,
    create_hooked_network,
    create_memory,
    create_source,
    generate_samples,
    train_network,
)

DATA = Path(__file__).parent / "data"
NAMES = ["../a/b.c", "", "鳥 \"'\n\0\ud800", "weight"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tasks.safetensors"


@pytest.mark.parametrize("create_network", NETWORK_FACTORIES)
def test_every_task_kind_is_restored_exactly(create_network, path, device):
    memory = GANMemory(create_source(create_network).to(device))
    for name, shared in zip(NAMES, [True, False, True, True]):
        memory.add_task(name, num_classes=None if shared else 2, shared=shared)
        memory.use(name, labels=None if shared else 1)
        train_network(memory.net)
        if name != NAMES[-1]:
            memory.compress(0.4)
    memory.save(path)
    loaded = GANMemory.load(create_source(create_network).to(device), str(path))
    assert str(loaded) == str(memory) and loaded.tasks == NAMES
    assert_identical(compute_outputs(loaded), compute_outputs(memory))
    for instance in memory, loaded:
        torch.manual_seed(0)
        train_network(instance.net)
    assert_identical(compute_outputs(loaded), compute_outputs(memory))


def test_the_file_holds_factors_and_no_source_weights(path):
    memory = GANMemory(
        nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 4, 3), nn.Conv2d(4, 4, 1)), full="2", exclude="1"
    )
    memory.add_task("a")
    dense = memory.size("a")
    for parameter in memory.parameters():
        parameter.data += torch.randn_like(parameter)
    memory.compress(0.3)
    memory.save(path)
    assert sum(tensor.numel() for tensor in load_file(path).values()) == memory.size("a") < dense / 2


def rewrite_metadata(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, metadata | changes)


def create_changed_source():
    net = create_source(create_dcgan)
    net[6].weight.data[0, 0, 0, 0] += 1e-3
    return net


@pytest.mark.parametrize(
    ("corrupt_file", "source", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), None, "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), None, "truncated"),
        (lambda path: path.write_bytes(b""), None, "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops"), None, "checksum"),
        (lambda path: torch.save({}, path), None, "not a safetensors file"),
        (lambda path: save_file({"x": torch.ones(1)}, path), None, "not one that GANMemory.save wrote"),
        (lambda path: rewrite_metadata(path, version="2"), None, "newer format version 2"),
        (None, create_changed_source, r"another source network.*6\.weight differs"),
        (None, lambda: create_source(create_hooked_network), "another source network"),
        (None, lambda: create_source(create_dcgan).append(nn.PReLU()), "another source network.*had no 8.weight"),
    ],
)
def test_an_invalid_file_is_refused_and_the_network_is_unmodified(corrupt_file, source, message, path):
    create_memory().save(path)
    if corrupt_file:
        corrupt_file(path)
    net = source() if source else create_source(create_dcgan)
    before, parameters = generate_samples(net), set(net.parameters())
    with pytest.raises(ValueError, match=message):
        GANMemory.load(net, path)
    assert type(net) is nn.Sequential and set(net.parameters()) == parameters
    assert_identical(generate_samples(net), before)


def test_statistics_that_every_task_replaces_need_not_match(path):
    memory, net = create_memory(), create_source(create_dcgan)
    memory.save(path)
    net(Z)
    assert_identical(compute_outputs(GANMemory.load(net, path), "ab"), compute_outputs(memory, "ab"))


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
@pytest.mark.parametrize("is_killed", [False, True])
def test_an_interrupted_save_leaves_the_earlier_file(is_killed, path):
    create_memory().save(path)
    before = path.read_bytes()
    script = (
        "import resource, signal, sys, torch, pyccr, safetensors.torch\n"
        "memory = pyccr.GANMemory(torch.nn.Conv2d(64, 64, 3)); memory.add_task('a')\n"
        f"signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if is_killed else 'SIG_IGN'})\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
        "memory.save(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert path.read_bytes() == before
    if is_killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "OSError" in result.stderr and list(path.parent.iterdir()) == [path]


def test_a_loaded_memory_does_not_depend_on_its_file(path):
    memory = create_memory()
    memory.save(path)
    loaded = GANMemory.load(create_source(create_dcgan), path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_identical(compute_outputs(loaded), compute_outputs(memory))


def create_version_1_source():
    layers = nn.Linear(8, 8), nn.Unflatten(1, (8, 1, 1)), nn.ConvTranspose2d(8, 8, 2), nn.BatchNorm2d(8)
    return nn.Sequential(*layers, nn.Conv2d(8, 2, 1), nn.Conv2d(2, 2, 1))


def test_the_version_1_file_opens():
    """Every release must pass this with these same files."""
    expected, net = load_file(DATA / "version_1_expected.safetensors"), create_version_1_source()
    net.load_state_dict({key: expected[f"source.{key}"] for key in net.state_dict()})
    memory = GANMemory.load(net, DATA / "version_1.safetensors")
    assert memory.tasks == ["dense", "compressed", "classes", "first shared", "second shared", "in training"]
    for name in memory.tasks:
        memory.use(name, labels=1 if name == "classes" else None)
        assert_close(net.eval()(expected["z"]), expected[name])
