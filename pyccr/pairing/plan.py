"""A plan says which views share a call, and why."""

from collections.abc import Sequence
from typing import NamedTuple

# For each leaf of the output: its shape after the batch dimension, or None if all samples share it.
type PerSampleShapes = tuple[tuple[int, ...] | None, ...]


class Call(NamedTuple):
    view_indices: tuple[int, ...]
    interleave: bool = False
    slice_count: int = 1  # above 1, a single view is split into this many calls
    output_shapes: PerSampleShapes = ()  # for joining the outputs of slices


class Plan(NamedTuple):
    calls: tuple[Call, ...]
    reason: str

    @property
    def is_separate(self) -> bool:
        return all([len(call.view_indices) == call.slice_count == 1 for call in self.calls])  # noqa: C419

    def __str__(self) -> str:
        view_count = sum(len(call.view_indices) for call in self.calls)
        call_count = sum(call.slice_count for call in self.calls)
        kind = "paired" if len(self.calls) < view_count else "separate" if self.is_separate else "sliced"
        return f"{kind}, {view_count} views in {call_count} call{'s' * (call_count != 1)}: {self.reason}"


def plan_separate_calls(view_count: int, reason: str) -> Plan:
    return Plan(tuple([Call((index,)) for index in range(view_count)]), reason)


def group_views(
    sizes: Sequence[int], kinds: Sequence[int], interleave: bool, keep_order: bool, max_batch_size: float
) -> tuple[Call, ...]:
    """Group views of one kind. `keep_order` joins only consecutive views, as running statistics need."""
    groups: list[list[int]] = []
    for index, size in enumerate(sizes):
        for group in groups[-1:] if keep_order else groups:
            is_compatible = kinds[group[0]] == kinds[index] and (not interleave or sizes[group[0]] == size)
            if is_compatible and sum([sizes[member] for member in group]) + size <= max_batch_size:
                group.append(index)
                break
        else:
            groups.append([index])
    return tuple([Call(tuple(group), interleave and len(group) > 1) for group in groups])
