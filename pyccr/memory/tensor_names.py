"""The names of the tasks' tensors in a converted network, and the records that describe the tasks.

For the keys `conv.weight_task_scale` of a style and `norm.running_mean` of the state:

    conv.weight, norm.running_mean                             the source
    conv.weight_task_scale, norm.running_mean_task_state       the task in training
    conv.weight_task_scale_0, norm.running_mean_task_state_0   the finished task with the index 0
    conv.weight_task_scale_base                                the knowledge base
"""

import json
import zlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from pyccr.memory.conversion_plan import ConversionPlan, join_path
from pyccr.memory.tasks import Task

STATE_SUFFIX = "_task_state"
_RECORDS_BYTES_PER_TASK = 256  # padding, because distributed checkpoints load only into tensors of the saved shape


def get_style_names(plan: ConversionPlan, task: Task, index: int) -> dict[str, str]:
    """Return the name for each key of the style, except the coefficients of a task in training."""
    keys = [*plan.parts, task.class_key] if task.num_classes else plan.parts
    return {key: f"{key}_{index}" if task.is_finished else key for key in keys}


def get_state_names(plan: ConversionPlan, task: Task, index: int) -> dict[str, str]:
    suffix = f"{STATE_SUFFIX}_{index}" if task.is_finished else STATE_SUFFIX
    return {key: key + suffix for key in plan.state}


def get_base_names(plan: ConversionPlan, tasks: Collection[Task]) -> dict[str, str]:
    return {key: f"{key}_base" for key in plan.matrix_keys} if any(task.is_shared for task in tasks) else {}


def list_frozen_names(plan: ConversionPlan, tasks: Collection[Task]) -> list[str]:
    """Return the names of the source, the knowledge base and the finished tasks, in the order of their checksums."""
    names = [*plan.source, *get_base_names(plan, tasks).values()]
    for index, task in enumerate(tasks):
        if task.is_finished:
            names += *get_style_names(plan, task, index).values(), *get_state_names(plan, task, index).values()
    return names


def get_metadata_names(plan: ConversionPlan) -> tuple[str, str]:
    """Return the names of the checksums and the records. They are in the last layer, so a copy reaches them last."""
    path = next(reversed(plan.modules))
    return join_path(path, "gan_memory_checksums"), join_path(path, "gan_memory_records")


def encode_records(plan: ConversionPlan, tasks: Collection[Task]) -> Tensor:
    """Return a CRC and JSON text as one float for each byte, so that code that averages all buffers accepts it."""
    contents = {"normalize": plan.settings["normalize"], "tasks": [task.to_record() for task in tasks]}
    text = json.dumps(contents).encode()
    text += b" " * (-len(text) % (_RECORDS_BYTES_PER_TASK * len(tasks)))
    return torch.tensor(list(zlib.crc32(text).to_bytes(4) + text), dtype=torch.float32, device="cpu")


def decode_records(encoded: Tensor) -> dict[str, Any] | None:
    """Undo `encode_records`. Return None if the bytes are invalid, as after an average of different records."""
    data = bytes(encoded.detach().float().nan_to_num().round().clamp(0, 255).byte().flatten().tolist())
    return json.loads(data[4:]) if len(data) > 4 and zlib.crc32(data[4:]).to_bytes(4) == data[:4] else None
