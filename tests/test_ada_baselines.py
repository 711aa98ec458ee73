"""The benchmarks' baselines compute what pyccr does."""

import pytest
import torch

from benchmarks import ada_baselines
from pyccr import ops


@pytest.mark.parametrize("shape", [(5, 3, 12, 17), (2, 3, 9, 85)], ids=str)
@pytest.mark.parametrize("form", ["cropped", "static", "static as compiled"])
def test_baseline_equals_warp_affine(form, shape, monkeypatch):
    x = torch.randn(shape)
    inverse_matrix, color_matrix = ada_baselines.draw_matrices(x, torch.tensor(0.9))
    expected = ops.warp_affine(x, inverse_matrix, color_matrix)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: form == "static as compiled")
    warp = ada_baselines.warp_footprints if form == "cropped" else ada_baselines.warp_statically
    torch.testing.assert_close(
        ada_baselines.apply_color(warp(x, inverse_matrix), color_matrix), expected, rtol=0, atol=1e-3
    )
