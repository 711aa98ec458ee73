"""Lets pickles from earlier releases find the classes and functions that have been renamed or removed since."""

import importlib
import sys
import types

from pyccr import computed_weights, dynamic_subclass, spectral_norm
from pyccr.gan import DiscriminatorResult, GeneratorResult
from pyccr.memory import pickle_migration as memory_migration
from pyccr.semi import EMA


class _DiscardedState:
    """Stands for an object whose owner drops it in `__setstate__`."""


# For each qualified name that a released pickle may hold, what it means now.
_RENAMED: dict[str, object] = {
    "pyccr.computed_weights._attribute": computed_weights._create_weight_property,
    "pyccr.computed_weights._batched_forward": computed_weights._create_batched_forward,
    "pyccr.extended_class._revive": dynamic_subclass._reconstruct_module,
    "pyccr.gan.regularizer.Discriminated": DiscriminatorResult,
    "pyccr.gan.regularizer.Generated": GeneratorResult,
    "pyccr.pairing.memo.Memo": _DiscardedState,
    "pyccr.semi.average.EMA": EMA,
    "pyccr.spectral.Normalized": spectral_norm.FusedSpectralNorm,
    **memory_migration.RENAMED,
}


def register_old_names() -> None:
    for qualified_name, value in _RENAMED.items():
        module_name, _, name = qualified_name.rpartition(".")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError:
            module = sys.modules[module_name] = types.ModuleType(module_name)
        setattr(module, name, value)
