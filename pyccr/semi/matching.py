"""Matches the modules and tensors of a network with those of its copy, by name."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

# The only child of torch.compile's wrapper, and of activation checkpointing's.
_WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


class ModulePair(NamedTuple):
    prefix: str  # of the names of the modules' tensors
    copy: nn.Module
    original: nn.Module


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the network inside the wrappers of torch.compile, activation checkpointing and data parallelism."""
    children = module._modules
    for name in _WRAPPED_NAMES:
        if name in children:
            return unwrap_module(children[name])  # type: ignore[arg-type]
    if "module" in children and isinstance(module, (DistributedDataParallel, DataParallel)):
        return unwrap_module(module.module)
    return module


def match_modules(copy: nn.Module, original: nn.Module, unmatched: list[str] | None = None) -> list[ModulePair]:
    """Return the pairs, parents first. Wrappers add nothing to a name.

    `unmatched` receives a message for each parameter of a module that only one of the networks has.
    """
    pairs: list[ModulePair] = []
    _append_pairs(ModulePair("", unwrap_module(copy), unwrap_module(original)), pairs, unmatched)
    return pairs


def _append_pairs(pair: ModulePair, pairs: list[ModulePair], unmatched: list[str] | None) -> None:
    pairs.append(pair)
    copies, originals = pair.copy._modules, pair.original._modules
    for name in dict.fromkeys([*copies.keys(), *originals.keys()]):
        copy = copies[name] if name in copies else None
        original = originals[name] if name in originals else None
        if copy is not None and original is not None:
            child_pair = ModulePair(f"{pair.prefix}{name}.", unwrap_module(copy), unwrap_module(original))
            _append_pairs(child_pair, pairs, unmatched)
        elif unmatched is not None and (child := original if copy is None else copy) is not None:
            names = [key for key, _ in child.named_parameters(pair.prefix + name)]
            unmatched += [describe_unmatched(key, is_in_model=copy is None) for key in names]


def describe_unmatched(name: str, is_in_model: bool) -> str:
    owner, other = ("the model", "its average") if is_in_model else ("the average", "the model")
    return f"{owner} has {name}, which {other} lacks; create the average after changing the model's structure"


@contextlib.contextmanager
def use_original_modes(pairs: Sequence[ModulePair]) -> Iterator[None]:
    """Within the block, each copy is in its original's mode. Modes change through `train`, which may be overridden."""
    modes = [pair.copy.training for pair in pairs]
    try:
        _set_modes(pairs, [pair.original.training for pair in pairs])
        yield
    finally:
        _set_modes(pairs, modes)


def _set_modes(pairs: Sequence[ModulePair], modes: Sequence[bool]) -> None:
    for pair, mode in zip(pairs, modes):
        if pair.copy.training != mode:
            pair.copy.train(mode)
