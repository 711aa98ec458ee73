"""Decides which tensors of a layer take which style."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from pyccr.checks import is_sharded
from pyccr.computed_weights import get_computed_weights
from pyccr.memory.styles import Modulation, Offset, Style

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS_WITHOUT_FILTERS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_WEIGHT_NAMES = ("weight", "weight_orig", "weight_bar")  # spectral-norm wrappers use the last two


class StyleTarget(NamedTuple):
    """A style and the module that stores its tensor, which under a parametrization is not the layer itself."""

    module: nn.Module
    style: Style


class UnsupportedLayerError(ValueError):
    """States why a layer cannot be modulated."""


def list_tensor_owners(layer: nn.Module) -> list[nn.Module]:
    """Return the layer and the modules of its parametrizations."""
    if not parametrize.is_parametrized(layer):
        return [layer]
    return [layer, *layer.get_submodule("parametrizations").modules()]


def create_modulation_targets(layer: nn.Module, normalize: bool) -> list[StyleTarget]:
    """Return the weight's target, then the bias's if there is one."""
    if isinstance(layer, _LAYERS_WITHOUT_FILTERS):
        raise UnsupportedLayerError("its weight holds no filters")
    owner, names = layer, list(_WEIGHT_NAMES)
    if parametrize.is_parametrized(layer, "weight"):
        owner, names = layer.get_submodule("parametrizations.weight"), ["original"]
    weights = [(name, weight) for name in names if (weight := owner._parameters.get(name)) is not None]
    if not weights:
        raise UnsupportedLayerError("it has no single weight parameter")
    name, weight = weights[0]
    if weight.ndim < 2:
        raise UnsupportedLayerError("its weight holds no filters")
    if not weight.is_floating_point():
        raise UnsupportedLayerError(f"its weight is {weight.dtype}")
    has_leading_axis = weight.ndim == 5 and len(weight) == 1 and not isinstance(layer, CONVOLUTIONS)
    style = Modulation(name, weight, normalize, has_leading_axis)
    if weight.numel() == 0 or (normalize and style.get_filters(weight)[0].numel() < 2):
        raise UnsupportedLayerError(f"its weight {list(weight.shape)} has under 2 values a row, so no deviation")
    bias_targets = [StyleTarget(layer, Offset("bias"))] if layer._parameters.get("bias") is not None else []
    return [StyleTarget(owner, style), *bias_targets]


def check_convertible(name: str, net: object) -> None:
    if not isinstance(net, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(net).__name__}")
    for path, module in net.named_modules(prefix=name):
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{path} is a TorchScript module, whose weights cannot be modulated")
        if isinstance(module, nn.parallel.DistributedDataParallel) or is_sharded(module):
            raise TypeError(f"{path} is wrapped in DDP or FSDP; convert the network and add a task first, then wrap it")
        has_style = any(isinstance(weight, Style) for weight in get_computed_weights(module).values())
        if has_style or "_conversion" in vars(module):
            raise ValueError(f"{path} is already modulated; GANMemory.of(net) gives a converted network's memory")
    for path, parameter in net.named_parameters(prefix=name):
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{path} is not initialized yet; run one forward first")
