"""Selecting back ends, falling back, and the diagnosis command."""

import importlib.util
import sys
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

from pyccr import backends, diagnosis
from tests.commands import run
from tests.ops.cases import OPS, inputs, value_and_gradients

GPU = torch.device("cuda", 0)


@pytest.fixture
def clear_backend_cache():
    def clear_caches():
        backends.select_backend.cache_clear()
        backends._create_fallback_backend.cache_clear()
        backends._find_triton_problem.cache_clear()

    clear_caches()
    yield
    clear_caches()


def test_a_missing_extension_gives_right_results_and_one_warning(device, clear_backend_cache, monkeypatch):
    tensors = inputs(device)
    expected = [value_and_gradients(op, tensors) for op in OPS.values()]
    backends.select_backend.cache_clear()
    for name in ["cuda", *(f"cpu_{name}" for name in backends.INSTRUCTION_SETS.values())]:
        monkeypatch.setitem(sys.modules, f"pyccr._{name}", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = [value_and_gradients(op, tensors) for op in OPS.values()]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert len(caught) == 1 and "did not load" in str(caught[0].message) and "pip install" in str(caught[0].message)


def test_a_build_without_nvcc_names_the_fix(clear_backend_cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyccr._cuda", None)
    with pytest.warns(UserWarning, match="put nvcc on PATH") as caught:
        assert not backends.has_kernel("paired_batch", GPU) and not backends.has_kernel("modulate", GPU)
    assert len(caught) == 1


@pytest.mark.skipif(torch.cuda.is_available() or not importlib.util.find_spec("pyccr._cuda"), reason="needs no driver")
def test_a_driver_that_cannot_run_the_build_names_the_fix(clear_backend_cache, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    with pytest.warns(UserWarning, match=r"cannot run on this GPU \(CUDA error: .*update the driver") as caught:
        assert not backends.has_kernel("paired_batch", GPU) and not backends.has_kernel("modulate", GPU)
    assert len(caught) == 1


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(("compiler_name", "cause"), [("", "find C compiler"), ("false", "false exited with status 1")])
def test_triton_without_a_working_c_compiler_gives_right_results_and_one_warning(compiler_name, cause, tmp_path):
    output = run(sys.executable, "-m", "tests.native.break_triton_toolchain", tmp_path, compiler_name)
    (message,) = output.splitlines()
    assert cause in message and "install a C compiler" in message


def test_diagnosis_checks_every_op(capsys):
    assert diagnosis.main() == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "c++" in line]
    assert [(line[0], line[3]) for line in lines] == [(op, "ok,") for op in backends.GPU_LANGUAGE]


def test_diagnosis_reports_a_wrong_kernel(capsys, monkeypatch):
    class WrongKernels:
        def __getattr__(self, name):
            return lambda inputs, outputs, *settings: pytree.tree_map_only(torch.Tensor, lambda x: x.fill_(1), outputs)

    monkeypatch.setattr(backends, "select_backend", lambda op, device: backends.Backend("broken", "", WrongKernels()))
    assert diagnosis.main() == 1 and "ok," not in capsys.readouterr().out


def test_importing_loads_no_compiler_extension_or_cuda_context():
    script = "import sys, torch, pyccr; print(torch.cuda.is_initialized(), *sys.modules)"
    initialized, *loaded = run(sys.executable, "-c", script).split()
    assert initialized == "False"
    assert not [name for name in loaded if name.startswith(("torch._dynamo", "triton", "pyccr._c", "sympy"))]
