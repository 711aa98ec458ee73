"""Runs the Triton ops as on a GPU machine without a working C compiler, and prints each warning.

Arguments: an empty directory, and the program to use as the compiler, or "" for none. Runs in a process of its own,
because the other tests switch Triton to its interpreter.
"""

import contextlib
import os
import shutil
import sys
import warnings

import torch

from pyccr import backends, diagnosis

TRITON_OPS = [op for op, language in backends.GPU_LANGUAGE.items() if language == "triton"]


def main(directory, compiler_name):
    os.environ.pop("CC", None)
    if compiler_name:
        os.environ["CC"] = shutil.which(compiler_name)
    os.environ.update(PATH=directory, TRITON_CACHE_DIR=directory, TRITON_LIBCUDA_PATH=directory, TRITON_INTERPRET="0")
    select_backend = backends.select_backend
    backends.select_backend = lambda op, device: select_backend(op, torch.device("cuda", 0))
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.device = lambda device: contextlib.nullcontext()
    a, b = torch.randn(2, 4, 3, 5, 5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for op in TRITON_OPS:
            actual, expected = diagnosis.CHECKS[op](a, b), diagnosis.CHECKS[op](a.double(), b.double())
            torch.testing.assert_close(actual, expected.float())
    for warning in caught:
        if "pyccr" in str(warning.message):
            print(warning.message)


if __name__ == "__main__":
    main(*sys.argv[1:])
