"""The ways in which a task changes one frozen tensor of a layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pyccr.computed_weights import ComputedWeight
from pyccr.memory.low_rank import Basis, expand_factors
from pyccr.ops import modulate_many
from pyccr.reference import upcast_to_float32
from pyccr.reference.modulate import compute_filter_statistics

COEFFICIENTS_SUFFIX = "_coefficients"
_PLAIN_TYPES = frozenset({nn.Parameter, Tensor, type(None)})
_LARGE_WEIGHT_NUMEL = 2**18  # from this size, the overhead of a separate launch is negligible


@dataclass
class StyleComponent:
    """The selected value of one part of a style: `constant + blend_weight * parameter`. Either term may be missing.

    Parameters and buffers are looked up by name at each read, so `functional_call` and FSDP can substitute them.
    """

    constant: Tensor | None = None
    parameter_name: str | None = None
    blend_weight: float = 1.0
    basis: Basis | None = None  # the knowledge base of which the parameter is a residual
    buffer_name: str | None = None  # set if `constant` is a buffer of the module

    def get_value(self, module: nn.Module) -> Any:
        if self.parameter_name is None:
            # Dynamo would guard on the name, and so recompile for each task.
            if torch.compiler.is_dynamo_compiling() or self.buffer_name is None:
                return self.constant
            return module._buffers[self.buffer_name]
        value = getattr(module, self.parameter_name)
        if self.basis is not None:
            value = expand_factors(self.basis, getattr(module, self.parameter_name + COEFFICIENTS_SUFFIX), value)
        return value if self.constant is None else self.constant + self.blend_weight * value


class Style(ComputedWeight):
    """Computes the attribute `name` from the buffer of that name and the components of the selected tasks."""

    part_names: ClassVar[tuple[str, ...]]
    may_be_state = False  # whether a forward may modify the attribute in place

    def __init__(self, name: str) -> None:
        self.name = name
        self.activator: Any = None  # a TaskActivator, or None in a single layer, which has one trainable style
        self.key = name  # of the tensor in the converted network

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "values" in state:  # release 0.1.0
            Style.__init__(self, state["name"])
            renamed = {"axes": "style_ndim", "leading_axis": "has_leading_axis"}
            state = {renamed.get(name, name): value for name, value in state.items() if name != "values"}
        vars(self).update(state)

    def get_source(self, module: nn.Module) -> Any:
        return module._buffers[self.name]

    def get_parameter_name(self, part_name: str) -> str:
        return f"{self.name}_task_{part_name}"

    def get_part_shape(self, source: Tensor) -> torch.Size:
        return source.shape

    def create_initial_parts(self, source: Tensor) -> Sequence[Tensor]:
        """Return the parts for which `apply_parts` reproduces the source."""
        raise NotImplementedError

    def apply_parts(self, source: Tensor, *parts: Tensor) -> Tensor:
        raise NotImplementedError

    def should_precompute(self, module: nn.Module) -> bool:
        """FSDP2 gathers the parameters of a separately sharded layer only when that layer is called."""
        return _PLAIN_TYPES.issuperset(map(type, module._parameters.values()))

    def get_inputs(self, module: nn.Module) -> tuple[object, ...]:
        selection = None if self.activator is None else self.activator.peek_selection().tensors
        return selection, module._buffers[self.name], *module._parameters.values()

    @staticmethod
    def compute(layers: Sequence[tuple[nn.Module, Any]]) -> Sequence[Tensor]:
        results: list[Tensor] = []
        launches: dict[torch.device, dict[int, Any]] = {}
        activator, components = None, {}
        for index, (module, style) in enumerate(layers):
            if style.activator is None:
                parts = [getattr(module, style.get_parameter_name(name)) for name in style.part_names]
            else:
                if style.activator is not activator:
                    activator, components = style.activator, style.activator.get_selection().tensors.components
                parts = [component.get_value(module) for component in components[style.key]]
            source = style.get_source(module)
            if parts and isinstance(style, Modulation) and style.normalize:
                launches.setdefault(source.device, {})[index] = (style.get_filters(source), *parts)
                results.append(source)
            else:
                result = style.apply_parts(source, *parts) if parts else source
                is_frozen_state = style.may_be_state and not any(result is t for t in module._parameters.values())
                results.append(result.clone() if is_frozen_state else result)
        for launch in launches.values():
            for index, weight in zip(launch, modulate_many(list(launch.values()))):
                results[index] = weight if weight.ndim == results[index].ndim else weight[None]
        return results


class Modulation(Style):
    """A scale and a shift for each filter, or for each row of a weight that has no window."""

    part_names = ("scale", "shift")

    def __init__(self, name: str, source: Tensor, normalize: bool, has_leading_axis: bool) -> None:
        super().__init__(name)
        self.normalize, self.has_leading_axis = normalize, has_leading_axis
        self.style_ndim = 2 if self.get_filters(source).shape[2:].numel() > 1 else 1

    def __str__(self) -> str:
        return ("m" if self.normalize else "") + ("AdaFM" if self.style_ndim == 2 else "FiLM")

    def should_precompute(self, module: nn.Module) -> bool:
        """Without a backward, a large CPU weight can be freed after its layer, and its pages reused."""
        source = self.get_source(module)
        is_kept = torch.is_grad_enabled() or not source.is_cpu or source.numel() < _LARGE_WEIGHT_NUMEL
        return is_kept and super().should_precompute(module)

    def get_filters(self, source: Tensor) -> Tensor:
        return source[0] if self.has_leading_axis else source

    def get_part_shape(self, source: Tensor) -> torch.Size:
        return self.get_filters(source).shape[: self.style_ndim]

    def create_initial_parts(self, source: Tensor) -> Sequence[Tensor]:
        if self.normalize:
            statistics = compute_filter_statistics(self.get_filters(source).contiguous(), self.style_ndim)
            return [statistic.contiguous() for statistic in statistics]
        zeros = upcast_to_float32(source.new_zeros(self.get_part_shape(source)))
        return zeros + 1, zeros

    def apply_parts(self, source: Tensor, *parts: Tensor) -> Tensor:
        window = (None,) * (self.get_filters(source).ndim - self.style_ndim)
        scale, shift = (part[(..., *window)] for part in parts)
        return (source * scale + shift).to(source.dtype)


class Offset(Style):
    """The source's bias plus the task's."""

    part_names = ("bias",)

    def create_initial_parts(self, source: Tensor) -> Sequence[Tensor]:
        return [upcast_to_float32(torch.zeros_like(source))]

    def apply_parts(self, source: Tensor, *parts: Tensor) -> Tensor:
        return (source + parts[0]).to(source.dtype)


class Replacement(Style):
    """The task's own copy of the tensor, trained in full."""

    part_names = ("full",)

    def create_initial_parts(self, source: Tensor) -> Sequence[Tensor]:
        return [source.clone()]

    def apply_parts(self, source: Tensor, *parts: Tensor) -> Tensor:
        return parts[0]
