"""Reads and writes a release's fixture archive: a ZIP file with one directory for each scenario.

To save the fixtures of a release, run this in a checkout of it: `python -m tests.compatibility.archive OUTPUT.zip`.
Never regenerate the archive of an earlier release.
"""

import argparse
import io
import tempfile
import zipfile
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

import pyccr
from tests.compatibility import gan_scenarios, memory_scenarios, model_scenarios, result_scenarios, semi_scenarios
from tests.compatibility.scenario import PICKLE, STATE_DICT, TASK_FILE

SCENARIOS = {
    name: scenario
    for module in (gan_scenarios, memory_scenarios, model_scenarios, result_scenarios, semi_scenarios)
    for name, scenario in module.SCENARIOS.items()
}
EXPECTED, SOURCE = "expected", "source_state_dict"


def serialize_object(instance):
    buffer = io.BytesIO()
    torch.save(instance, buffer)
    return buffer.getvalue()


def deserialize_object(data, weights_only=True):
    return torch.load(io.BytesIO(data), weights_only=weights_only)


def compute_outputs(scenario, instance):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), scenario.evaluate(instance))


def create_members(scenario):
    """Train the scenario's object, and return the contents of its files by name."""
    torch.manual_seed(0)
    instance, members = scenario.create(), {}
    scenario.train(instance)
    if PICKLE in scenario.formats:
        members[PICKLE] = serialize_object(instance)
    if STATE_DICT in scenario.formats:
        members[STATE_DICT] = serialize_object(instance.state_dict())
    if TASK_FILE in scenario.formats:
        torch.manual_seed(0)  # The same source weights as in scenario.create().
        members[SOURCE] = serialize_object(scenario.create_source().state_dict())
        with tempfile.TemporaryDirectory() as directory:
            pyccr.GANMemory.of(instance).save(path := Path(directory, "tasks.safetensors"))
            members[TASK_FILE] = path.read_bytes()
    return members | {EXPECTED: serialize_object(compute_outputs(scenario, instance))}


def write_archive(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for name, scenario in SCENARIOS.items():
            for member, data in create_members(scenario).items():
                archive.writestr(f"{name}/{member}", data)


def read_member(path, name, member):
    with zipfile.ZipFile(path) as archive:
        return archive.read(f"{name}/{member}")


def list_scenarios(path, member):
    """Return the names of the scenarios for which the archive has the file `member`."""
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(f"/{member}") for name in archive.namelist() if name.endswith(f"/{member}")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    write_archive(parser.parse_args().output)
