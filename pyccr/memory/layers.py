"""Drop-in layers that train a style on a frozen copy of one layer."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pyccr._utils.module_copy import copy_module
from pyccr.checks import check_tensor, integer
from pyccr.computed_weights import register_computed_weight
from pyccr.memory.protection import WriteHandler, freeze_parameters
from pyccr.memory.targets import UnsupportedLayerError, check_convertible, create_modulation_targets


class _ModulatedLayer(nn.Module):
    """Runs the layer's own forward, and forwards reads of its attributes, such as `weight` or `stride`."""

    normalize: ClassVar[bool] = True

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        check_convertible("layer", layer)
        self.layer = copy_module(layer)
        self.training = layer.training
        try:
            self._targets = create_modulation_targets(self.layer, self.normalize)
        except UnsupportedLayerError as reason:
            raise ValueError(f"{type(self).__name__} cannot modulate {type(layer).__name__}: {reason}") from None
        freeze_parameters(dict(self.layer.named_modules()), WriteHandler())
        for module, style in self._targets:
            register_computed_weight(module, style.name, style)
            for part_name, value in zip(style.part_names, style.create_initial_parts(style.get_source(module))):
                module.register_parameter(style.get_parameter_name(part_name), nn.Parameter(value))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sites" in state:  # release 0.1.0
            state["_targets"] = state.pop("_sites")
        super().__setstate__(state)

    def _get_part(self, target_index: int, part_name: str) -> nn.Parameter:
        module, style = self._targets[target_index]
        return module.get_parameter(style.get_parameter_name(part_name))

    @property
    def scale(self) -> nn.Parameter:
        return self._get_part(0, "scale")

    @property
    def shift(self) -> nn.Parameter:
        return self._get_part(0, "shift")

    @property
    def bias_shift(self) -> nn.Parameter | None:
        """What is added to the layer's bias, if it has one."""
        return self._get_part(1, "bias") if len(self._targets) > 1 else None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "layer" or name.startswith("_"):
                raise
            return getattr(self.layer, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)


class MAdaFM(_ModulatedLayer):
    """A convolution with the weight `scale * (W - mean) / deviation + shift`, for each filter (each row, if 1x1)."""


class MFiLM(_ModulatedLayer):
    """A linear layer with the weight `scale * (W - mean) / deviation + shift`, for each output row."""


class AdaFM(_ModulatedLayer):
    """A convolution with the weight `scale * W + shift`, for each filter (each row, if 1x1)."""

    normalize = False


class FiLM(nn.Module):
    """`scale * x + shift` for each channel of `[N, channels, ...]`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(integer("channels", channels)))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x)
        if x.shape[1:2] != self.scale.shape:
            raise ValueError(f"x must have the shape [N, {len(self.scale)}, ...], got {list(x.shape)}")
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(self.shift.view(shape), x, self.scale.view(shape)).to(x.dtype)

    def extra_repr(self) -> str:
        return str(len(self.scale))
