import math

import pytest
import torch

from pyccr.ops.ada_matrices import ada_matrices
from pyccr.reference.ada_matrices import MATRIX_STEPS, convert_to_normals
from tests.ops.compare import LAYOUTS

OP = "ada_matrices"
HEIGHT, WIDTH = 48, 80


def compute_matrices(draw, p=1.0, channel_count=3, **multipliers):
    """Without `multipliers`, every step has 1."""
    values = [multipliers.get(step, 0.0) if multipliers else 1.0 for step in MATRIX_STEPS]
    return ada_matrices(draw, draw.new_full((), p), values, channel_count, HEIGHT, WIDTH)


def create_draw(sample_count, device):
    return torch.rand(sample_count, 3 * len(MATRIX_STEPS), device=device)


def multiply_steps(row, p, channel_count):
    """Return the matrices of one row of a draw, as a product with one homogeneous matrix for each step."""
    gray = torch.full((3, 1), 3**-0.5, dtype=torch.float64)
    identity, projection = torch.eye(3, dtype=torch.float64), gray @ gray.T
    cross = torch.linalg.cross(gray.T.expand(3, 3), identity).T
    geometry, color = identity, torch.eye(4, dtype=torch.float64)

    def make_affine(scale_x=1, scale_y=1, angle=0, x=0, y=0):
        cosine, sine = math.cos(angle), math.sin(angle)
        return identity.new_tensor([[scale_x * cosine, -sine, x], [sine, scale_y * cosine, y], [0, 0, 1]])

    for step, (selector, u0, u1) in zip(MATRIX_STEPS, row.double().view(-1, 3)):
        is_skipped = channel_count == 1 and step in ("hue", "saturation")
        if is_skipped or selector >= (1 - math.sqrt(1 - p) if step == "rotate" else p):
            continue
        (n0, n1), angle = convert_to_normals(u0, u1), math.pi * (2 * u0 - 1)
        geometric_steps = {
            "xflip": make_affine(-1 if u0 >= 0.5 else 1),
            "rotate90": make_affine(angle=math.floor(4 * u0) * math.pi / 2),
            "xint": make_affine(x=(WIDTH * (2 * u0 - 1) / 8).round(), y=(HEIGHT * (2 * u1 - 1) / 8).round()),
            "scale": make_affine(2 ** (0.2 * n0), 2 ** (0.2 * n0)),
            "rotate": make_affine(angle=angle),
            "aniso": make_affine(2 ** (0.2 * n0), 2 ** (-0.2 * n0)),
            "xfrac": make_affine(x=WIDTH * n0 / 8, y=HEIGHT * n1 / 8),
        }
        gains = {
            "contrast": identity * 2 ** (0.5 * n0),
            "lumaflip": identity - 2 * projection * (u0 >= 0.5),
            "hue": torch.linalg.matrix_exp(angle * cross),
            "saturation": projection + (identity - projection) * 2**n0,
        }
        color_step = torch.block_diag(gains.get(step, identity), identity[:1, :1])
        color_step[:3, 3] = 0.2 * n0 * (step == "brightness")
        geometry, color = geometry @ geometric_steps.get(step, identity), color_step @ color
    mean_row = color[:3].mean(0)
    return geometry[:2], color[:3] if channel_count == 3 else torch.stack([mean_row[:3].sum(), mean_row[3]])[None]


@pytest.mark.parametrize(("channel_count", "layout"), [(1, "contiguous"), (3, "contiguous"), (3, "permuted")])
def test_equals_the_product_of_the_steps(backend, channel_count, layout):
    draw = LAYOUTS[layout](create_draw(35, backend))
    expected = zip(*(multiply_steps(row, 0.7, channel_count) for row in draw.cpu()))
    for actual, exact in zip(compute_matrices(draw, 0.7, channel_count), expected):
        torch.testing.assert_close(actual.double().cpu(), torch.stack(exact), rtol=1e-5, atol=2e-5)


def test_p_of_zero_gives_exact_identities(backend):
    inverse_matrix, color_matrix = compute_matrices(create_draw(9, backend), 0)
    assert (inverse_matrix.cpu() == torch.eye(2, 3)).all() and (color_matrix.cpu() == torch.eye(3, 4)).all()


def test_blits_are_exact_integers(backend):
    inverse_matrix, _ = compute_matrices(create_draw(500, backend), xflip=1.0, rotate90=1.0, xint=1.0)
    assert torch.equal(inverse_matrix, inverse_matrix.round())
    assert len(inverse_matrix[..., :2].flatten(1).add(0.0).unique(dim=0)) == 8
    assert inverse_matrix[..., 2].abs().max() == WIDTH / 8


@pytest.mark.parametrize("value", [0, 1 - 2**-24, 1])
def test_the_ends_of_the_uniform_range_give_finite_matrices(backend, value):
    draw = torch.full((1, 3 * len(MATRIX_STEPS)), value, device=backend, dtype=torch.float32)
    draw[:, ::3] = 0
    assert all(matrix.isfinite().all() for matrix in compute_matrices(draw, 2.0))


@pytest.mark.parametrize("step", dict.fromkeys(MATRIX_STEPS))
def test_a_step_applies_with_p_times_its_multiplier(device, step):
    inverse_matrix, color_matrix = compute_matrices(create_draw(20_000, device), 0.8, **{step: 0.5})
    is_changed = (inverse_matrix.cpu() != torch.eye(2, 3)).any((1, 2)) | (color_matrix.cpu() != torch.eye(3, 4)).any(
        (1, 2)
    )
    share_that_changes = {"xflip": 0.5, "lumaflip": 0.5, "rotate90": 0.75}.get(step, 1)
    assert is_changed.float().mean().item() == pytest.approx(0.4 * share_that_changes, abs=0.015)


def test_normal_steps_have_the_papers_deviations(device):
    draw = create_draw(20_000, device)
    samples = {
        0.2: compute_matrices(draw, scale=1.0)[0][:, 0, 0].log2(),
        WIDTH / 8: compute_matrices(draw, xfrac=1.0)[0][:, 0, 2],
        HEIGHT / 8: compute_matrices(draw, xfrac=1.0)[0][:, 1, 2],
        0.5: compute_matrices(draw, contrast=1.0)[1][:, 0, 0].log2(),
    }
    for deviation, values in samples.items():
        moments = [(values / deviation).pow(order).mean().item() for order in (1, 2, 4)]
        assert moments == pytest.approx([0, 1, 3], rel=0.06, abs=0.03)
