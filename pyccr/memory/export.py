"""Writes the selected task into a plain copy of the network."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pyccr._utils.module_copy import copy_module
from pyccr.computed_weights import get_computed_weights, remove_computed_weight, set_batched_computation
from pyccr.memory.comparison import clone_tensor
from pyccr.memory.conversion import Conversion
from pyccr.memory.hooked_weights import compute_hooked_weight
from pyccr.memory.network import remove_extensions
from pyccr.memory.protection import unfreeze_parameters
from pyccr.spectral_norm import unfuse_layer


@torch.no_grad()
def export_network(conversion: Conversion) -> nn.Module:
    store, plan, net = conversion.store, conversion.store.plan, conversion.root
    selection = conversion.activator.get_selection()
    omitted = conversion, conversion.activator, vars(net)["_gan_memory"], *conversion.class_bias_hooks.values()
    memo: dict[int, Any] = dict.fromkeys(map(id, omitted))
    exported = copy_module(net, memo)

    def get_copy(module: nn.Module) -> Any:
        return memo[id(module)]

    del exported._gan_memory
    for handle in copy.deepcopy(conversion.hook_handles, memo):
        handle.remove()
    remove_extensions(conversion, get_copy)
    store.remove_task_tensors(get_copy)
    for module, style in (target for targets in plan.targets.values() for target in targets):
        get_copy(module)._buffers[style.name] = clone_tensor(getattr(module, style.name))
        remove_computed_weight(get_copy(module), style.name)
    for key, (_, module, name) in plan.state.items():
        get_copy(module)._buffers[name] = tensor = clone_tensor(getattr(module, name))
        if key in plan.attribute_keys:
            delattr(get_copy(module), name)
            setattr(get_copy(module), name, tensor)
    for module in exported.modules():
        unfuse_layer(module)
    for _, module, name in plan.hooked_weights:
        setattr(get_copy(module), name, compute_hooked_weight(get_copy(module), name))
    set_batched_computation(exported, any(map(get_computed_weights, exported.modules())))
    unfreeze_parameters(exported)
    for path, terms in selection.tensors.class_terms.items():
        labels = [selection.labels.get(term.task_name) for term in terms]
        if not all(isinstance(label, int) or (isinstance(label, Tensor) and len(label) == 1) for label in labels):
            raise ValueError("a plain module holds one class of a conditional task: pass labels=<class> to export")
        _fold_class_bias(conversion, path, get_copy(plan.layers[path]))
    return exported


def _fold_class_bias(conversion: Conversion, path: str, layer: Any) -> None:
    """Add one class's bias to the bias of the exported `layer`, and check that this has the same effect."""
    plan, hook = conversion.store.plan, conversion.class_bias_hooks[path]
    weight = plan.get_filters(path)
    zeros = weight.new_zeros(1, plan.get_output_channels(path)[0], *[1] * (-1 - hook.dim))
    class_bias = hook(plan.layers[path], (), zeros)
    unfolded_layer = copy_module(layer).eval()
    layer.bias = nn.Parameter(class_bias.flatten() + (0 if getattr(layer, "bias", None) is None else layer.bias))
    inputs = weight.new_ones(1, getattr(layer, "in_channels", weight.shape[1]), *weight.shape[2:])
    tolerance = torch.finfo(weight.dtype).eps ** 0.5
    try:
        expected = unfolded_layer(inputs) + class_bias
        is_equivalent = torch.allclose(copy_module(layer).eval()(inputs), expected, tolerance, tolerance / 10)
    except (TypeError, RuntimeError):
        is_equivalent = False
    if not is_equivalent:
        raise ValueError(f"{path!r} does not simply add its bias, so a class's bias cannot be folded into it")
