"""Finds, without running a network, the reasons why it cannot run in the sandbox."""

import enum
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from pyccr._utils.network import Network
from pyccr.checks import is_sharded
from pyccr.observation.sandbox import is_user_hook

SCALAR_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum, np.number, np.bool_)

_HOOK_DICTS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_PARAMETER_TYPES = frozenset({nn.Parameter, type(None)})
_get_hook_dicts = operator.attrgetter(*_HOOK_DICTS)
_HOOKED = 'it has hooks, which must not see the calls of a verification; pair="concat" needs none'


def can_interrupt(network: Network) -> bool:
    """Return whether a real call runs the same functions as in the sandbox, and may be stopped between two."""
    return not (network.is_compiled or network.get_modules(DistributedDataParallel))


def find_unsupported_module(network: Network) -> str | None:
    for module in {type(module): module for module in network.modules}.values():
        if is_sharded(module):
            return "it communicates with other ranks"
        if isinstance(module, torch.jit.ScriptModule) or network.has_iterator:
            return "it is TorchScript or holds an iterator, so a verification could not be undone"
    for module in network.modules:
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            return "it communicates with other ranks"
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            return "DataParallel splits each batch"
        if not _PARAMETER_TYPES.issuperset(map(type, module._parameters.values())):
            return "its parameters are uninitialized, substituted or of a tensor subclass"
        for hooks in _get_hook_dicts(module):
            if hooks and any(map(is_user_hook, hooks.values())):
                # The sandbox suspends a root's pre-hooks. The real call shows whether they compute anything.
                is_suspended = hooks is module._forward_pre_hooks and module in network.roots and can_interrupt(network)
                if not is_suspended:
                    return _HOOKED
    if any(getattr(module_hooks, f"_global{name}") for name in _HOOK_DICTS):
        return _HOOKED
    return "a verification would fill the cache of its parametrizations" if parametrize._cache_enabled else None


def find_unsupported_argument(inputs: Sequence[Tensor], leaves: Sequence[Any]) -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "it runs under torch.func"
    for input in inputs:
        if not input.shape[0] or not input.is_floating_point():
            return "an input is empty or not floating-point"
    for leaf in leaves:
        if not isinstance(leaf, Tensor) and not isinstance(leaf, SCALAR_TYPES):
            return f"an argument is a {type(leaf).__name__}, which may hold anything"
    return None
