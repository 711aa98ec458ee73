"""Runs a test that takes `backend` on every back end of its OP, with poisoned outputs between guard bands."""

import contextlib
import dataclasses
import importlib
import importlib.util
import os

import pytest
import torch
from torch.utils import _pytree as pytree

from pyccr import backends
from pyccr.backends import native

GUARD_SIZE = 64


def wrap_with_guard_bands(kernel):
    def run_guarded(inputs, outputs, *settings):
        guarded = []

        def create_guarded(output):
            poison = float("nan") if output.is_floating_point() else 173
            buffer = output.new_full((output.numel() + 2 * GUARD_SIZE,), poison)
            guarded.append((output, buffer.as_strided(output.shape, output.stride(), GUARD_SIZE), buffer, poison))
            return guarded[-1][1]

        kernel(inputs, pytree.tree_map_only(torch.Tensor, create_guarded, outputs), *settings)
        for output, result, buffer, poison in guarded:
            bands = torch.cat([buffer[:GUARD_SIZE], buffer[-GUARD_SIZE:]])
            torch.testing.assert_close(bands, torch.full_like(bands, poison), equal_nan=True, msg="a stray write")
            output.copy_(result)

    return run_guarded


def list_backend_names(op):
    language = backends.GPU_LANGUAGE[op]
    if backends.is_emulating_gpu():  # an external emulator runs the whole test session
        return ["_ptx"]
    if "PYCCR_SANITIZED" in os.environ:
        return ["_cpu_sanitized", *(["_cuda_on_host"] if language == "cuda" else [])]
    instruction_sets = list(backends.INSTRUCTION_SETS.values())
    widest = backends.INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    names = ["reference", *instruction_sets[: instruction_sets.index(widest) + 1]]
    if torch.cuda.is_available():
        return [*names, pytest.param("gpu", marks=pytest.mark.gpu)]
    return [*names, "interpreter"] if language == "triton" and importlib.util.find_spec("triton") else names


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", list_backend_names((metafunc.cls or metafunc.module).OP), indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Makes one kind of back end run every op, and yields the device for its tensors."""
    name, select_default_backend = request.param, backends.select_backend

    def select_backend(op, device):
        if name == "reference":
            return backends.Backend(name, "under test")
        selected = select_default_backend(op, device)
        assert selected.kernels, selected.reason
        kernels = selected.kernels
        if name in ("_cpu_sanitized", *backends.INSTRUCTION_SETS.values()):
            kernels = native.bind_cpu_kernels(importlib.import_module(name if name[0] == "_" else f"pyccr._cpu_{name}"))
        return dataclasses.replace(selected, kernels=native.WrappedKernels(kernels, wrap_with_guard_bands))

    context = contextlib.nullcontext()
    if name in ("interpreter", "_cuda_on_host"):
        context = backends.run_gpu_kernels_on_cpu(object() if name == "interpreter" else importlib.import_module(name))
    monkeypatch.setattr(backends, "select_backend", select_backend)
    monkeypatch.setattr(importlib.import_module("pyccr.ops.l2_consistency"), "_ATEN_MSE_MAX_NUMEL", 0)
    with context:
        yield torch.device("cuda", 0) if name == "gpu" else torch.device("cpu")


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param
