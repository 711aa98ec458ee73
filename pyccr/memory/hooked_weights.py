"""Weights that torch's spectral norm, weight norm and pruning hooks compute before a call and store on the layer.

Stored there, they would be those of whichever task or thread ran last. A converted layer computes them when read.
"""

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def list_hooked_weights(module: nn.Module) -> list[str]:
    hooks = module._forward_pre_hooks.values()
    names = [hook.name for hook in hooks if isinstance(hook, SpectralNorm | WeightNorm)]
    if any(isinstance(hook, BasePruningMethod) for hook in hooks):
        names += [name.removesuffix("_mask") for name in module._buffers if name.endswith("_mask")]
    return [name for name in names if name not in module._buffers and name not in module._parameters]


def compute_hooked_weight(module: nn.Module, name: str) -> Tensor:
    """Return what the hook would, but do not advance a power iteration."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(module, do_power_iteration=False)
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(module)
    weight = getattr(module, f"{name}_orig")
    return getattr(module, f"{name}_mask").to(weight.dtype) * weight
