"""The file format: safetensors, with a version, a fingerprint of the source and a checksum."""

import dataclasses
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyccr.memory.comparison import clone_tensor, compute_checksums, encode_checksums, is_equal_after_cast
from pyccr.memory.conversion_plan import ConversionPlan, find_layers, find_parameters
from pyccr.memory.low_rank import Basis, FactoredMatrix, pack_basis, pack_matrix
from pyccr.memory.store import TaskStore
from pyccr.memory.styles import COEFFICIENTS_SUFFIX
from pyccr.memory.tasks import Task, TaskSet
from pyccr.memory.tensor_names import (
    encode_records,
    get_base_names,
    get_state_names,
    get_style_names,
    list_frozen_names,
)

FORMAT, VERSION = "pyccr.gan_memory", 1
_MATRIX_SUFFIXES = ("", COEFFICIENTS_SUFFIX, "_left", "_right")
_OLD_STATE_DICT_PREFIX = "gan_memory."  # release 0.1.0 stored a file's tensors under it


class TaskFile(NamedTuple):
    task_set: TaskSet
    dtypes: dict[str, torch.dtype]  # to cast frozen tensors to, by name, if the source was cast as when it was saved


def save_tasks(store: TaskStore, path: str | os.PathLike[str]) -> None:
    """Write the values from before any lossy cast, with the fingerprints of the source before and after it."""
    from safetensors.torch import save as serialize

    task_set = store.read_tasks(get_tensor=store.get_original)
    # No checkpoint of the source has its plain attributes, so every task stores them.
    changed_states = [
        find_changed_state(task, lambda key: None if key in store.plan.attribute_keys else store.get_original(key))
        for task in task_set.tasks.values()
    ]
    tensors = _flatten_tasks(task_set, changed_states)
    tensors = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    source_keys = [
        key
        for key, (_, module, name) in store.plan.source.items()
        if module._buffers[name] is not None
        and name not in module._non_persistent_buffers_set
        and not (changed_states and all(key in state for state in changed_states))
    ]
    contents: dict[str, Any] = {
        "layers": store.plan.settings,
        "source": {key: _compute_digest(store.get_original(key)) for key in source_keys},
        "tasks": [task.to_record() for task in task_set.tasks.values()],
    }
    if cast_names := [name for name in store.originals if store.get_original(name) is not store.get_tensor(name)]:
        contents["cast"] = {
            "source": {key: _compute_digest(store.get_tensor(key)) for key in source_keys},
            "dtypes": {name: str(store.get_tensor(name).dtype).removeprefix("torch.") for name in cast_names},
        }
    text = json.dumps(contents)
    metadata = {"format": FORMAT, "version": str(VERSION), "contents": text}
    _write_atomically(Path(path), serialize(tensors, metadata | {"checksum": _compute_checksum(text, tensors)}))


def find_changed_state(task: Task, get_source: Callable[[str], Any]) -> dict[str, Tensor]:
    return {
        key: tensor
        for key, tensor in task.state.items()
        if tensor is not None and not is_equal_after_cast(tensor, get_source(key))
    }


def _flatten_tasks(task_set: TaskSet, changed_states: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    tensors = {}
    for key in task_set.base:
        tensors[f"base.left.{key}"], tensors[f"base.right.{key}"] = task_set.get_basis(key)
    for index, (task, state) in enumerate(zip(task_set.tasks.values(), changed_states)):
        for key in get_style_names(task_set.plan, task, index):
            dense, coefficients, basis = task_set.get_matrix(task, key)
            factors = zip(_MATRIX_SUFFIXES, (dense, coefficients, *(basis or ())))
            tensors |= {f"tasks.{index}.style.{key}{suffix}": t for suffix, t in factors if t is not None}
        tensors |= {f"tasks.{index}.state.{key}": tensor for key, tensor in state.items()}
    return tensors


def filter_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def unflatten_tasks(
    plan: ConversionPlan, records: list[dict[str, Any]], tensors: Mapping[str, Tensor], source: Mapping[str, Any]
) -> TaskSet:
    """Return copies of a file's tensors on their layers' devices. Raise ValueError unless they fit the plan."""
    left, right = filter_by_prefix("base.left.", tensors), filter_by_prefix("base.right.", tensors)
    if left.keys() != right.keys() or not left.keys() <= {*plan.matrix_keys}:
        raise ValueError("the knowledge base does not fit this network's layers")
    task_set = TaskSet(plan, {record["name"]: Task.from_record(record) for record in records})
    for key in left:
        task_set.base[key] = _copy_to_device(pack_basis(Basis(left[key], right[key])), plan.parts[key].get_source())
    task_set.fill_base()
    for index, task in enumerate(list(task_set.tasks.values())):
        style = _unflatten_style(task_set, task, filter_by_prefix(f"tasks.{index}.style.", tensors))
        state = {key: clone_tensor(source[key]) for key in plan.state}
        for key, tensor in filter_by_prefix(f"tasks.{index}.state.", tensors).items():
            if key not in plan.state:
                raise ValueError(f"task {task.name!r} has the state {key}, which this network lacks")
            state[key] = tensor.clone() if source[key] is None else tensor.detach().to(source[key], copy=True)
        task_set.tasks[task.name] = dataclasses.replace(task, style=style, state=state)
        task_set.check_shapes(task_set.tasks[task.name])
    return task_set


def _unflatten_style(task_set: TaskSet, task: Task, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    style = {}
    for key in get_style_names(task_set.plan, task, 0):
        dense, coefficients, left, right = (stored.pop(key + suffix, None) for suffix in _MATRIX_SUFFIXES)
        if task.is_finished and (dense is not None or coefficients is not None):
            basis = None if left is None or right is None else Basis(left, right)
            dense, coefficients = pack_matrix(FactoredMatrix(dense, coefficients, basis)), None
        for suffix, tensor in ("", dense), (COEFFICIENTS_SUFFIX, coefficients):
            if tensor is not None:
                style[key + suffix] = _copy_to_device(tensor, task_set.get_style_source(task, key))
    if stored:
        raise ValueError(f"task {task.name!r} has {', '.join(stored)}, which this conversion lacks")
    return style


def _copy_to_device(tensor: Tensor, reference: Tensor) -> Tensor:
    return tensor.detach().to(tensor.device if reference.is_meta else reference.device, copy=True)


def upgrade_state_dict(store: TaskStore, state_dict: dict[str, Any], prefix: str, paths: Mapping[str, str]) -> None:
    """Give the tasks in a `state_dict` of release 0.1.0 their current keys. `paths` has the module for each prefix."""
    if f"{prefix}{_OLD_STATE_DICT_PREFIX}records" not in state_dict:
        return
    plan, entries = store.plan, filter_by_prefix(prefix, state_dict)
    tensors = filter_by_prefix(_OLD_STATE_DICT_PREFIX, entries)
    for key in tensors:
        del state_dict[prefix + _OLD_STATE_DICT_PREFIX + key]
    records = json.loads(bytes(tensors.pop("records").tolist()))
    if not records[-1]["finished"]:  # its parameters have had their own keys all along
        keys = get_style_names(plan, Task.from_record(records[-1]), 0)
        keys_in_use = [key + suffix for key in keys for suffix in _MATRIX_SUFFIXES if key + suffix in entries]
        tensors |= {f"tasks.{len(records) - 1}.style.{key}": entries[key] for key in keys_in_use}
    source = {key: entries.get(key, store.get_tensor(key)) for key in plan.source}
    task_set = unflatten_tasks(plan, records, tensors, source)
    tasks = list(task_set.tasks.values())
    values = {name: task_set.base[key] for key, name in get_base_names(plan, tasks).items()}
    for index, task in enumerate(tasks):
        values |= {name: task.style[key] for key, name in get_style_names(plan, task, index).items()}
        values |= {name: task.state[key] for key, name in get_state_names(plan, task, index).items()}
    frozen_tensors = source | values
    checksums = compute_checksums([frozen_tensors[name] for name in list_frozen_names(plan, tasks)])
    values |= {store.checksums_name: encode_checksums(checksums), store.records_name: encode_records(plan, tasks)}
    for name, tensor in values.items():
        path, _, attribute = name.rpartition(".")
        for key in [key_prefix + attribute for key_prefix in paths if paths[key_prefix] == path]:
            if tensor is not None:
                state_dict[key] = tensor


def read_task_file(net: nn.Module, path: str | os.PathLike[str]) -> TaskFile:
    """Return the conversion plan and the tasks in a file, checked against `net`, which is not modified."""
    contents, tensors = _open_file(Path(path))
    try:
        settings = contents["layers"]
        if missing := {*settings["modulated"], *settings["full"]} - {*find_layers(net), *find_parameters(net)}:
            raise ValueError(f"net has no layer {min(missing)!r}")
        plan = ConversionPlan(net, settings)
        source = {key: reference.get_tensor() for key, reference in plan.source.items()}
        if (
            extra := plan.weights.keys()
            - filter_by_prefix("tasks.0.state.", tensors).keys()
            - contents["source"].keys()
        ):
            raise ValueError(f"the saved source had no {min(extra)}")
        dtypes = {}
        if difference := _find_difference(source, contents["source"]):
            if "cast" not in contents or _find_difference(source, contents["cast"]["source"]):
                raise ValueError(difference)
            dtypes = {name: getattr(torch, dtype) for name, dtype in contents["cast"]["dtypes"].items()}
        return TaskFile(unflatten_tasks(plan, contents["tasks"], tensors, source), dtypes)
    except ValueError as error:
        raise ValueError(f"{path} was saved from another source network: {error}") from None


def _open_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # for Python's own errors about a missing or unreadable path
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT or not metadata.get("version", "").isdecimal():
                raise ValueError(f"{path} is a safetensors file, but not one that GANMemory.save wrote")
            if int(metadata["version"]) > VERSION:
                raise ValueError(
                    f"{path} has the newer format version {metadata['version']}; this pyccr reads up to {VERSION}, "
                    "so upgrade it"
                )
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error})") from None
    if metadata.get("checksum") != _compute_checksum(metadata.get("contents", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match its contents")
    return json.loads(metadata["contents"]), tensors


def _find_difference(source: Mapping[str, Tensor | None], fingerprint: Mapping[str, str]) -> str | None:
    for key, digest in fingerprint.items():
        if (tensor := source.get(key)) is None:
            return f"net has no {key}"
        if _compute_digest(tensor) != digest:
            return f"net's {key} differs; it must hold the same weights, at the same precision"
    return None


def _compute_digest(tensor: Tensor) -> str:
    """Hash the shape and the values, whatever the device, memory format or float dtype."""
    tensor = tensor.detach().cpu()
    values = (tensor.float() if tensor.is_floating_point() else tensor).contiguous().flatten()
    digest = hashlib.sha256(str(list(tensor.shape)).encode())
    if len(values):
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _compute_checksum(contents: str, tensors: Mapping[str, Tensor]) -> str:
    digests = {key: _compute_digest(tensors[key]) for key in sorted(tensors)}
    return hashlib.sha256(json.dumps([contents, digests]).encode()).hexdigest()


def _write_atomically(path: Path, data: bytes) -> None:
    """The path keeps its earlier file until the new one is completely on disk."""
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
