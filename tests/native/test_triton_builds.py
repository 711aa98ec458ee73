"""Every Triton kernel compiles for A100 and H100 without spilling registers."""

import re
import sys

import pytest

from tests.commands import ROOT, run

pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 90])
def test_no_spills(capability, tmp_path):
    settings = {"TRITON_INTERPRET": "0", "TRITON_DUMP_PTXAS_LOG": "1", "TRITON_CACHE_DIR": str(tmp_path)}
    report = run(sys.executable, "-m", "tests.native.compile_triton", capability, **settings)
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/*.py"))
    kernel_names = set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE)) - {"probe_kernel"}
    assert kernel_names and kernel_names <= set(
        re.findall(rf"Compiling entry function '(\w+)' for 'sm_{capability}", report)
    )
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
