"""Checks that Triton can build and load kernels on this machine."""

import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia_driver
from triton.runtime import build


@triton.jit
def probe_kernel(output_ptr: tl.tensor) -> None:
    tl.store(output_ptr, 0.0)


def check_toolchain() -> None:
    """Builds Triton's driver, a kernel and its launcher for the current device, and raises what fails. Runs nothing."""
    if triton.knobs.runtime.interpret:
        return
    compiled = probe_kernel.warmup(torch.float32, grid=(1,), enable_fp_fusion=False)
    compiled[(1, 1, 1)]  # builds the launcher and loads the binary
    if hasattr(nvidia_driver, "make_launcher"):
        # Triton 3.6 compiles a launcher for each kernel signature. Its disk cache may hold the probe's and not an op's.
        with tempfile.TemporaryDirectory() as directory:
            source_path = Path(directory, "probe.c")
            source_path.write_text("#include <Python.h>\n")
            build._build(
                "probe", str(source_path), directory, nvidia_driver.library_dirs(), [], nvidia_driver.libraries, []
            )
