"""The op tests again, under AddressSanitizer and UBSan: the C++ kernels, and the CUDA kernels' source on the host."""

import platform
import sys

import pybind11
import pytest

from tests.commands import ROOT, run


@pytest.mark.skipif(platform.system() != "Linux", reason="preloads GCC's sanitizer library")
def test_kernels_under_sanitizers():
    tree = ROOT / "build" / f"sanitized-{sys.implementation.cache_tag}"
    settings = {"PYCCR_SANITIZED": "ON", "Python_EXECUTABLE": sys.executable, "pybind11_DIR": pybind11.get_cmake_dir()}
    run("cmake", "-S", ROOT, "-B", tree, "-G", "Ninja", *(f"-D{name}={value}" for name, value in settings.items()))
    run("cmake", "--build", tree)
    libraries = [run("c++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    output = run(
        *(sys.executable, "-m", "pytest", "-q", "-s", "tests/ops", "-k", "_cpu_sanitized or _cuda_on_host"),
        PYCCR_SANITIZED="1",
        PYTHONPATH=str(tree / "tests" / "native"),
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0:protect_shadow_gap=0",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
    )
    assert " passed" in output
