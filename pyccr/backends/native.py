"""The one module that handles streams, devices and thread counts. csrc/bindings.cpp reads the pointers."""

from collections.abc import Callable
from typing import Any

import torch

from pyccr.backends.interface import Kernels

type Kernel = Callable[..., None]


class WrappedKernels:
    """The functions of `module`, each passed through `wrap` at its first use."""

    def __init__(self, module: Any, wrap: Callable[[Kernel], Kernel]) -> None:
        self._module, self._wrap = module, wrap

    def __getattr__(self, name: str) -> Any:
        kernel = self._wrap(getattr(self._module, name))
        setattr(self, name, kernel)
        return kernel


def bind_cpu_kernels(extension: Any) -> Kernels:
    """Supply the trailing `thread_count` and `stream` arguments of an extension that runs on the host."""
    return WrappedKernels(extension, lambda kernel: lambda *args: kernel(*args, torch.get_num_threads(), 0))


def bind_cuda_kernels(extension: Any, device: torch.device) -> Kernels:
    """Launch the CUDA extension's kernels on the current stream of `device`."""
    device_index = device.index

    def bind_stream(kernel: Kernel) -> Kernel:
        get_stream = torch._C._cuda_getCurrentRawStream
        return wrap_with_device_guard(lambda *args: kernel(*args, 1, get_stream(device_index)), device_index)

    return WrappedKernels(extension, bind_stream)


def bind_triton_kernels(module: Any, device: torch.device) -> Kernels:
    return WrappedKernels(module, lambda kernel: wrap_with_device_guard(kernel, device.index))


def wrap_with_device_guard(kernel: Kernel, device_index: int) -> Kernel:
    """Make GPU `device_index` the current device while `kernel` launches."""
    get_current_device = torch._C._cuda_getDevice

    def launch_on_device(*args: Any) -> None:
        if get_current_device() == device_index:  # entering the context manager costs as much as a launch
            return kernel(*args)
        with torch.cuda.device(device_index):
            return kernel(*args)

    return launch_on_device
