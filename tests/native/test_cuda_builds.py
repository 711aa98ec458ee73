"""Every CUDA kernel compiles for A100 and H100 without spilling registers."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("source", sorted(CSRC.glob("cuda/*.cu")), ids=lambda path: path.stem)
def test_no_spills(source, architecture, tmp_path):
    options = ["-std=c++17", "-O3", f"-arch={architecture}", "-cubin", "-Xptxas", "-v", "-Werror", "all-warnings"]
    result = subprocess.run(
        ["nvcc", *options, "-I", CSRC, source, "-o", tmp_path / "out"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    local_memory = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", result.stderr
    )
    assert local_memory and set(local_memory) == {("0", "0", "0")}, result.stderr
