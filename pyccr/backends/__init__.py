"""The one module that selects back ends."""

import contextlib
import functools
import importlib
import subprocess
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from pyccr.backends import native
from pyccr.backends.interface import Kernels

# The language of each op's GPU kernels. On the CPU all are C++.
GPU_LANGUAGE = {
    "paired_batch": "cuda",
    "rand_augment": "cuda",
    "l2_consistency": "triton",
    "modulate": "cuda",
    "spectral_norm": "cuda",
    "softmax_losses": "triton",
    "pseudo_label_loss": "triton",
    "temporal_ensemble": "triton",
    "normalize_add": "triton",
}

# From narrow to wide, by torch's names. Following torch's choice also honors ATEN_CPU_CAPABILITY.
INSTRUCTION_SETS = {"DEFAULT": "baseline", "AVX2": "avx2", "AVX512": "avx512"}

_REINSTALL = "reinstall pyccr with `pip install --force-reinstall --no-deps --no-cache-dir PATH_OR_URL`"

_reference_only_depth = 0
_emulated_extension: Any = None  # set within run_gpu_kernels_on_cpu


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str
    kernels: Kernels | None = None  # None for the reference


@functools.cache
def _create_fallback_backend(cause: str, fix: str) -> Backend:
    warnings.warn(f"pyccr is using plain PyTorch, which is slower: {cause}. To fix this, {fix}.", stacklevel=2)
    return Backend("reference", cause)


def _create_cpu_backend() -> Backend:
    capability = torch.backends.cpu.get_cpu_capability()
    instruction_set = INSTRUCTION_SETS.get(capability, "baseline")
    try:
        extension = importlib.import_module(f"pyccr._cpu_{instruction_set}")
    except ImportError as error:
        return _create_fallback_backend(f"its CPU extension did not load ({error})", _REINSTALL)
    return Backend(f"c++ {instruction_set}", f"torch reports {capability}", native.bind_cpu_kernels(extension))


def _create_cuda_backend(device: torch.device) -> Backend:
    try:
        extension = importlib.import_module("pyccr._cuda")
    except ImportError as error:
        fix = f"put nvcc on PATH and {_REINSTALL}"
        return _create_fallback_backend(f"its CUDA extension did not load ({error})", fix)
    try:
        with torch.cuda.device(device):
            extension.check_device()
    except RuntimeError as error:
        return _create_fallback_backend(
            f"its CUDA extension cannot run on this GPU ({error})",
            f"update the driver, or use an nvcc that it supports, put the GPU in TORCH_CUDA_ARCH_LIST and {_REINSTALL}",
        )
    return Backend("cuda", "the extension runs on this GPU", native.bind_cuda_kernels(extension, device))


def _import_triton_kernels(op: str) -> ModuleType:
    return importlib.import_module(f"pyccr.kernels.{op}")


@functools.cache
def _find_triton_problem(device: torch.device) -> tuple[str, str] | None:
    """Return the cause and the fix if Triton cannot build kernels for `device`."""
    try:
        toolchain = importlib.import_module("pyccr.kernels.toolchain")
    except ImportError as error:
        return f"Triton did not load ({error})", "install the version of triton that your torch requires"
    try:
        with torch.cuda.device(device):
            toolchain.check_toolchain()
    except Exception as error:  # the compiler, the linker, ptxas, the cache and the driver each raise their own type
        message = str(error)
        if isinstance(error, subprocess.CalledProcessError):  # its text is a whole command line with temporary paths
            message = f"{error.cmd[0]} exited with status {error.returncode}"
        return (
            f"Triton cannot build its kernels ({type(error).__name__}: {message})",
            "install a C compiler (gcc or clang on PATH, or named by CC) and Python's development headers, and check "
            "that ldconfig finds libcuda.so.1 and that TRITON_CACHE_DIR (by default ~/.triton/cache) is writable",
        )
    return None


def _create_triton_backend(op: str, device: torch.device) -> Backend:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return Backend("reference", "Triton needs compute capability 8.0")
    if problem := _find_triton_problem(device):
        return _create_fallback_backend(*problem)
    kernels = native.bind_triton_kernels(_import_triton_kernels(op), device)
    return Backend("triton", "Triton builds kernels for this GPU", kernels)


def _create_emulated_backend(op: str) -> Backend:
    language = GPU_LANGUAGE[op]
    kernels: Any = native.bind_cpu_kernels(_emulated_extension) if language == "cuda" else _import_triton_kernels(op)
    return Backend(language, "within run_gpu_kernels_on_cpu", kernels)


@functools.cache
def select_backend(op: str, device: torch.device) -> Backend:
    """Return the back end that runs `op` on `device`."""
    if device.type == "cpu":
        return _create_cpu_backend() if _emulated_extension is None else _create_emulated_backend(op)
    if device.type != "cuda" or torch.version.hip:
        return Backend("reference", "there are kernels for the CPU and NVIDIA GPUs only")
    return _create_cuda_backend(device) if GPU_LANGUAGE[op] == "cuda" else _create_triton_backend(op, device)


def has_kernel(op: str, device: torch.device) -> bool:
    return not _reference_only_depth and select_backend(op, device).kernels is not None


def get_kernels(op: str, device: torch.device) -> Kernels:
    kernels = select_backend(op, device).kernels
    assert kernels is not None, "callers check has_kernel first"
    return kernels


def is_emulating_gpu() -> bool:
    """Return whether a `run_gpu_kernels_on_cpu` block is open."""
    return _emulated_extension is not None


@contextlib.contextmanager
def reference_only() -> Iterator[None]:
    """Within this block, eager calls of every op run its plain-PyTorch definition, on all threads."""
    global _reference_only_depth
    _reference_only_depth += 1
    try:
        yield
    finally:
        _reference_only_depth -= 1


@contextlib.contextmanager
def run_gpu_kernels_on_cpu(extension: Any) -> Iterator[None]:
    """Within this block, ops on CPU tensors run their GPU kernels. For tests and emulators, not for users.

    A CUDA C++ kernel is the function of that name in `extension`, which must be able to run it on host memory. A Triton
    kernel gets an ordinary JIT launch. Shortcuts for small inputs and cached launchers are off.
    """
    global _emulated_extension
    previous_extension, _emulated_extension = _emulated_extension, extension
    clear_cache = _clear_backend_cache  # a block that ends at interpreter exit outlives the module's globals
    clear_cache()
    try:
        yield
    finally:
        _emulated_extension = previous_extension
        clear_cache()


_clear_backend_cache = select_backend.cache_clear
