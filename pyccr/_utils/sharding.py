"""Copies of networks that FSDP2's `fully_shard` manages. FSDP is imported only if a network uses it."""

import contextlib
import copy
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyccr.checks import is_sharded

_FSDP_ATTRIBUTE_PREFIXES = ("__composable_api_state_key", "_is_fsdp_", "_fsdp_")


def is_dtensor(tensor: Tensor) -> bool:
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def reshard(network: Any) -> None:
    """After a forward without a backward, FSDP2 keeps gathered parameters, and later discards changes to them."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package is not None:
        for module in network.modules():
            if isinstance(module, package.FSDPModule):
                module.reshard()


def align_tensors(target: Any, source: Any) -> tuple[Tensor, Tensor]:
    """Return this rank's part of `target`, and the same part of `source` in its dtype and on its device."""
    if is_dtensor(target):
        if not is_dtensor(source):
            source = type(target).from_local(source.detach(), target.device_mesh, run_check=False)
        source = source.redistribute(target.device_mesh, target.placements).to_local()
        target = target.to_local()
    elif is_dtensor(source):
        source = source.full_tensor()
    return target, source.to(target)


@contextlib.contextmanager
def copy_as_unsharded(network: nn.Module, memo: dict[int, Any]) -> Iterator[None]:
    """Within the block, `deepcopy(network, memo)` gives plain modules with whole parameters in place of FSDP2's."""
    units: list[Any] = [module for module in network.modules() if is_sharded(module)]
    for unit in units:
        if not hasattr(unit, "reshard"):
            raise TypeError("a FullyShardedDataParallel module cannot be copied; shard the network with fully_shard")
        unit.reshard()
        original_class = type(unit).__bases__[-1]
        memo[id(unit)] = original_class.__new__(original_class)  # type: ignore[call-overload]
    modules = list(dict.fromkeys(module for unit in units for module in unit.modules()))
    all_hooks = [value for module in modules for name, value in vars(module).items() if name.endswith("_hooks")]
    all_hooks = [hooks for hooks in all_hooks if isinstance(hooks, OrderedDict)]
    memo.update((id(hooks), OrderedDict()) for hooks in all_hooks)
    parameters: Any = dict.fromkeys(parameter for unit in units for parameter in unit.parameters())
    for parameter in filter(is_dtensor, parameters):
        memo[id(parameter)] = nn.Parameter(parameter.detach().full_tensor().clone(), parameter.requires_grad)
    yield
    for unit in units:
        state = {name: value for name, value in vars(unit).items() if not name.startswith(_FSDP_ATTRIBUTE_PREFIXES)}
        vars(memo[id(unit)]).update(copy.deepcopy(state, memo))
    for hooks in all_hooks:
        memo[id(hooks)].update(copy.deepcopy({key: hook for key, hook in hooks.items() if not _is_fsdp(hook)}, memo))
    for module in modules:
        attributes = vars(memo[id(module)])
        for name in [name for name in attributes if name.startswith(_FSDP_ATTRIBUTE_PREFIXES)]:
            del attributes[name]


def _is_fsdp(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")


@torch.no_grad()
def shard_like(network: nn.Module, original: nn.Module) -> None:
    """Shard `network`, a plain copy of `original`, in the same units and over the same meshes."""
    for name, child in original.named_children():
        shard_like(network._modules[name], child)  # type: ignore[arg-type]
    if not is_sharded(original):
        return
    from torch.distributed.fsdp import fully_shard

    parameters: dict[str, Any] = dict(original.named_parameters())
    meshes = [parameter.device_mesh for parameter in parameters.values() if is_dtensor(parameter)]
    ignored = {network.get_parameter(name) for name, parameter in parameters.items() if not is_dtensor(parameter)}
    if meshes:
        fully_shard(network, mesh=meshes[0], ignored_params=ignored)
