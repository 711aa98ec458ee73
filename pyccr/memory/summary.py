"""The text that printing a memory shows."""

from torch import nn

from pyccr.memory.conversion_plan import ConversionPlan
from pyccr.memory.serialization import find_changed_state
from pyccr.memory.store import TaskStore
from pyccr.memory.styles import Modulation
from pyccr.memory.tasks import Task


def format_summary(net: nn.Module, store: TaskStore, active: object) -> str:
    plan = store.plan
    source_size = sum(reference.get_tensor().numel() for reference in plan.weights.values())
    lines = [f"GANMemory of {type(net).__name__}: {source_size:,} frozen parameters"]
    for title, notes in zip(("Converted", "Skipped"), _describe_layers(plan)):
        lines.append(f"{title}: {len(notes)}")
        types = {path: type(plan.layers[path]).__name__ if path in plan.layers else "Parameter" for path in notes}
        names = {path: f"{path or 'the network itself'} ({types[path]})" for path in notes}
        width = max(map(len, names.values()), default=0)
        lines += [f"  {names[path]:{width}}  {note}" for path, note in notes.items()]
    lines.append(f"Tasks: {len(store.tasks)}")
    for task in store.read_tasks().tasks.values():
        lines.append(f"  {_describe_task(store, task, source_size, task.name == active)}")
    return "\n".join(lines)


def _describe_layers(plan: ConversionPlan) -> tuple[dict[str, str], dict[str, str]]:
    """Return a note for each converted, and for each skipped, layer or single parameter."""
    converted, skipped = {}, dict(plan.settings["skipped"])
    for path, targets in plan.targets.items():
        if isinstance(targets[0].style, Modulation):
            converted[path] = str(targets[0].style)
    converted |= dict.fromkeys(plan.settings["full"], "trained in full")
    styled_keys = {target.style.key for targets in plan.targets.values() for target in targets}
    for key, reference in plan.weights.items():
        if key not in styled_keys and reference.layer_path not in skipped:
            skipped[key] = "it is not the layer's weight or bias; name it in full to train it"
    return converted, skipped


def _describe_task(store: TaskStore, task: Task, source_size: int, is_active: bool) -> str:
    state_size = sum(tensor.numel() for tensor in find_changed_state(task, store.get_tensor).values())
    notes = [
        f"{task.count_values():,} parameters ({task.count_values() / source_size:.1%} of the source)",
        f"{state_size:,} values of state" if state_size else "",
        f"{task.num_classes} classes" if task.num_classes else "",
        "shared" if task.is_shared else "",
        "finished" if task.is_finished else "in training",
        "active" if is_active else "",
    ]
    return f"{task.name!r}: {', '.join(filter(None, notes))}"
