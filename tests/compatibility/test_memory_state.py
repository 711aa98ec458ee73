"""GAN Memory's pickles and `state_dict`s of release 0.1.0, for networks with unusual state, and with an optimizer."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from pyccr import GANMemory
from tests.memory import networks

# Saved by commit 8557ae6. For each network: "net" with the shared tasks "a" (compressed and selected) and "b" (in
# training), the "optimizer" of "b", a "state_dict", and the "outputs" of `compute_outputs`. Never regenerate it.
FIXTURE_PATH = Path(__file__).parent / "data" / "release_0.1.0_memory_state.pt"

pytestmark = pytest.mark.parametrize("name", ["create_1d_and_3d_network", "StyleNet", "CustomSpectralNorm"])


def test_pickled_optimizer_keeps_training_the_pickled_network(name):
    saved = torch.load(FIXTURE_PATH, weights_only=False)[name]
    memory = GANMemory.of(saved["net"])
    assert memory.active == "a"
    assert_close(outputs := networks.compute_outputs(memory), saved["outputs"])
    memory.use("b")
    networks.train_network(memory.net, optimizer=saved["optimizer"])
    assert not torch.equal(networks.generate_samples(memory.net), outputs.pop("b"))
    networks.assert_identical(networks.compute_outputs(memory, outputs), outputs)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_gives_release_outputs(name, assign):
    saved, memory = torch.load(FIXTURE_PATH, weights_only=False)[name], GANMemory(getattr(networks, name)())
    memory.net.load_state_dict(saved["state_dict"], assign=assign)
    assert_close(networks.compute_outputs(memory), saved["outputs"])
