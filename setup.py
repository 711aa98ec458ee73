"""Builds csrc/ with CMake. The extensions do not link libtorch, so torch is not needed here."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def find_nvcc() -> str:
    """The path of nvcc, or "" for a CPU-only build."""
    if os.environ.get("PYCCR_CUDA") == "0":
        return ""
    home = os.environ.get("CUDA_HOME")
    candidates = [os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next((found for name in candidates if name and (found := shutil.which(name))), "")


class CMakeBuild(build_ext):
    """One CMake run makes every extension. Which ones exist depends on the processor family and on nvcc."""

    def run(self) -> None:
        package = Path(self.get_ext_fullpath("pyccr._cpu_baseline")).resolve().parent
        tree = Path(self.build_temp).resolve()
        # A kept cache would name the tools of an isolated build environment that is gone.
        configure = ["cmake", "--fresh", "-S", str(ROOT), "-B", str(tree), "-G", "Ninja"]
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "PYCCR_NVCC": find_nvcc(),
            "TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
        }
        for stale in package.glob(Path(self.get_ext_filename("_cuda")).name):
            stale.unlink()
        subprocess.run([*configure, *(f"-D{name}={value}" for name, value in settings.items())], check=True)
        subprocess.run(["cmake", "--build", str(tree)], check=True)


setup(
    packages=[*find_packages(include=["pyccr", "pyccr.*"]), "pyccr.kernels"],
    package_dir={"pyccr": "pyccr", "pyccr.kernels": "kernels"},
    package_data={"pyccr": ["py.typed"]},
    ext_modules=[Extension("pyccr._cpu_baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
