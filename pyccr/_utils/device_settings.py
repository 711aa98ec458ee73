"""Settings that kernels read from device memory, so that the replays of a CUDA graph follow later assignments."""

import weakref
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pyccr import checks
from pyccr._utils.step_recording import get_step_recording, is_capturing, supports_capture

_PREFIX = "_settings_on_"

# By id, because the compiler of torch 2.11 cannot pass a module to a function that it runs while tracing.
instances: weakref.WeakValueDictionary[int, "DeviceSettingsModule"] = weakref.WeakValueDictionary()


class DeviceSettingsModule(checks.Checked):
    """Keeps a copy of the numbers in `device_settings` on each GPU that it has run on."""

    device_settings: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        instances[id(module)] = module
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self.device_settings:
            for key, copy in list(vars(self).items()):
                if key.startswith(_PREFIX):
                    copy[self.device_settings.index(name)].fill_(getattr(self, name))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if not key.startswith(_PREFIX)}

    def _get_setting(self, name: str, like: Tensor) -> float | Tensor:
        """Return the setting as a scalar tensor wherever a graph may record it. A number costs less host time."""
        device = like.device
        if not supports_capture(device):
            return getattr(self, name)
        if torch.compiler.is_compiling():
            from pyccr._utils.traced_settings import create_traced_copy

            key = create_traced_copy(id(self), device)
        else:
            key = self._create_copy(device)
            if get_step_recording() is None and not is_capturing(device):
                return getattr(self, name)
        return getattr(self, key)[self.device_settings.index(name)].to(torch.promote_types(like.dtype, torch.float32))

    def _create_copy(self, device: torch.device) -> str:
        """Return the name of the attribute with the settings on `device`."""
        key = f"{_PREFIX}{device.type}_{device.index}"
        if key not in vars(self):
            if is_capturing(device):
                raise RuntimeError(f"run {type(self).__name__} once on {device} before capturing it in a CUDA graph")
            with torch.inference_mode(False):
                # Unlike a copy from the host, filling does not wait for the device.
                values = [getattr(self, name) for name in self.device_settings]
                vars(self)[key] = torch.stack([torch.full((), x, dtype=torch.float64, device=device) for x in values])
        return key
