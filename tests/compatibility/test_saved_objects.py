"""Objects that an earlier release saved must give that release's outputs, and continue to train as they did there."""

import copy
from pathlib import Path

import pytest
import torch

import pyccr
from tests.compatibility import archive, result_scenarios
from tests.compatibility.scenario import PICKLE, STATE_DICT, TASK_FILE

# Saved by commit 8557ae6 under Python 3.12 and torch 2.11.
ARCHIVE_PATH = Path(__file__).parent / "data" / "release_0.1.0.zip"


def parametrize_scenarios(member):
    return pytest.mark.parametrize("name", archive.list_scenarios(ARCHIVE_PATH, member))


def load_member(name, member):
    return archive.deserialize_object(archive.read_member(ARCHIVE_PATH, name, member), weights_only=member != PICKLE)


def assert_outputs_equal(actual, expected, path):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_outputs_equal(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_outputs_equal(*pair, f"{path}/{index}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, msg=lambda message: f"{path}: {message}")
    else:
        assert actual == pytest.approx(expected), path


def assert_release_outputs(name, instance):
    actual = archive.compute_outputs(archive.SCENARIOS[name], instance)
    assert_outputs_equal(actual, load_member(name, archive.EXPECTED), name)


@pytest.fixture(autouse=True)
def change_seed():
    """The fixtures were created with seed 0. With it, new objects would start with the saved source weights."""
    torch.manual_seed(1)


@parametrize_scenarios(PICKLE)
def test_pickle_gives_release_outputs(name):
    assert_release_outputs(name, load_member(name, PICKLE))


@parametrize_scenarios(PICKLE)
def test_pickle_can_be_saved_again_and_copied(name):
    data = archive.serialize_object(load_member(name, PICKLE))
    assert_release_outputs(name, copy.deepcopy(archive.deserialize_object(data, weights_only=False)))


@parametrize_scenarios(STATE_DICT)
def test_state_dict_gives_release_outputs(name):
    instance = archive.SCENARIOS[name].create()
    instance.load_state_dict(load_member(name, STATE_DICT))
    assert_release_outputs(name, instance)


@parametrize_scenarios(TASK_FILE)
def test_task_file_gives_release_outputs(name, tmp_path):
    source, path = archive.SCENARIOS[name].create_source(), tmp_path / "tasks.safetensors"
    source.load_state_dict(load_member(name, archive.SOURCE))
    path.write_bytes(archive.read_member(ARCHIVE_PATH, name, TASK_FILE))
    assert_release_outputs(name, pyccr.GANMemory.load(source, path).net)


@pytest.mark.parametrize("name", result_scenarios.SCENARIOS)
def test_result_tuple_has_current_type(name):
    assert type(load_member(name, PICKLE)) is type(archive.SCENARIOS[name].create())
