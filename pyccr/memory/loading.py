"""`load_state_dict` for a converted network: pyccr restores the frozen tensors, and torch loads the trainable ones."""

from typing import Any

from torch import Tensor, nn

from pyccr.memory.conversion import Conversion
from pyccr.memory.conversion_plan import join_path
from pyccr.memory.protection import ProtectedTensor, TrackedTensor, unwrap_tensor
from pyccr.memory.serialization import upgrade_state_dict


def load_frozen_tensors(net: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """A pre-hook. It replaces each frozen entry by the network's own tensor, for which torch's copy does nothing."""
    conversion: Conversion = net._conversion
    store, assign = conversion.store, metadata.get("assign_to_params_buffers", False)
    conversion.apply_pending_changes()
    prefixes = _list_key_prefixes(conversion, prefix)
    upgrade_state_dict(store, state_dict, prefix, prefixes)
    keys_by_name: dict[str, list[str]] = {}
    for key in state_dict:
        key_prefix, attribute = key[: key.rfind(".") + 1], key.rpartition(".")[2]
        if key_prefix in prefixes:
            keys_by_name.setdefault(join_path(prefixes[key_prefix], attribute), []).append(key)
    entries = {name: state_dict[keys[0]] for name, keys in keys_by_name.items()}
    entries = {name: value for name, value in entries.items() if _is_loadable(conversion, name, value)}
    _restore_entries(conversion, entries, assign)
    # The source's checkpoint has no entries for tasks or for plain attributes, which is no error.
    optional_names = set(store.plan.attribute_keys if store.tasks else ())
    if store.task_tensor_names.isdisjoint(entries):
        optional_names |= store.task_tensor_names
    for key_prefix, path in prefixes.items():
        module = store.plan.modules[path]
        buffers: Any = module._buffers
        for attribute in (*module._parameters, *buffers):
            name, key = join_path(path, attribute), key_prefix + attribute
            is_protected = buffers.is_protected(attribute)
            if is_protected and name in entries and key in state_dict:
                state_dict[key] = buffers.get_protected(attribute)
            elif name in optional_names and key not in state_dict and store.get_tensor(name) is not None:
                state_dict[key] = buffers.get_protected(attribute) if is_protected else store.get_tensor(name)


def _list_key_prefixes(conversion: Conversion, prefix: str) -> dict[str, str]:
    """Return the module's path for each prefix of its keys. It has several if it is registered twice or wrapped."""
    paths: dict[nn.Module, str] = {module: path for path, module in conversion.store.plan.modules.items()}
    modules = *conversion.store.plan.modules.items(), *conversion.root.named_modules(remove_duplicate=False)
    return {prefix + (f"{path}." if path else ""): paths[module] for path, module in modules if module in paths}


def _is_loadable(conversion: Conversion, name: str, value: object) -> bool:
    """torch reports the other entries."""
    source = conversion.store.get_tensor(name) if name in conversion.store.plan.source else None
    return isinstance(value, Tensor) and (source is None or source.shape == unwrap_tensor(value).shape)


def _restore_entries(conversion: Conversion, entries: dict[str, Any], assign: bool) -> None:
    store = conversion.store
    values = {name: unwrap_tensor(value) for name, value in entries.items()}
    frozen_names = {*store.checksum_indices, store.checksums_name, store.records_name}
    checksums, records = entries.get(store.checksums_name), entries.get(store.records_name)
    is_average = isinstance(checksums, TrackedTensor) and checksums.is_mixed_from(
        id(store.get_tensor(store.checksums_name))
    )
    provenance = records.provenance if isinstance(records, ProtectedTensor) else None
    original = provenance and provenance.get_conversion()
    if original and store.tasks and not is_average and conversion.is_average_of(original, values):
        conversion.synchronize_tasks(original)  # the parameters were averaged, and the buffers copied
        is_average = True
        frozen_names.update(original.store.checksum_indices)
    if is_average:
        values = {name: value for name, value in values.items() if name not in frozen_names}
    conversion.restore_values(values, assign)
