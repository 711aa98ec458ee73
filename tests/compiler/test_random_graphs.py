"""Seeded random programs against eager execution. `PYCCR_EXAMPLES` sets their number."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from pyccr.compiler import compile_with_inductor, convolutions
from tests.compiler.comparison import (
    assert_matches_eager,
    compile_with_aot_autograd,
    compute_derivatives,
    compute_flop_ratio,
    create_tensors,
)

EXAMPLE_COUNT = int(os.environ.get("PYCCR_EXAMPLES", 25))

# Each template has its probability weight. {y} is a new variable, and {a} and {b} are earlier ones of one shape.
CONVOLUTIONS = [
    (6, "{y} = F.conv2d({a}, weight[..., 1:4, 1:4], bias, padding=1)"),
    (3, "{y} = F.conv2d({a}, weight[..., :1, :1], bias)"),
    (1, "{y} = F.conv2d({a}, weight[:, :1] * gain[0], padding='same', groups=2)"),
    (1, "{y} = F.conv2d({a}, weight[..., :3, :2], bias, padding=(2, 1))"),
    (1, "{y} = F.conv2d({a}, weight[..., :3, :3], padding=2, dilation=2)"),
]
POOLS = [(7, "{y} = F.avg_pool2d({a}, 2)"), (1, "{y} = F.avg_pool2d({a}, 2, ceil_mode=True)")]
UPSAMPLINGS = [
    (6, "{y} = F.interpolate({a}, scale_factor=2)"),
    (1, "{y} = {a}.repeat_interleave(2, 2).repeat_interleave(2, 3)"),
]
OTHER_STATEMENTS = [
    (4, "{y} = {a} + {b}"),
    (1, "{y} = {a} * {b}"),
    (1, "{y} = torch.sub({a}, {b}, alpha=0.5)"),
    (2, "{y} = gain * {a} - 0.5"),
    (1, "{y} = F.leaky_relu({a}, 0.2)"),
    (1, "{y} = {a}.tanh()"),
    (1, "{y} = {a}.contiguous()"),
    (1, "{y} = F.dropout({a}, training=False)"),
    (0.5, "{y} = F.dropout({a})"),
    (0.5, "{y} = {a}.detach()"),
    (0.5, "{y} = {a}[:]"),
    (0.5, "{y} = torch.cat([{a}, {b}], 1)[:, 1:3]"),
    (1, "{y} = F.batch_norm({a}, running_mean, running_var, bias, bias, True, eps=0.1)"),
    (1, "{y} = F.leaky_relu({a}, 0.2, inplace=True)"),
    (1, "{y} = {a}.add_({b})"),
    (1, "{a}.mul_(0.5); {y} = {b}"),
    (0.5, "{a}[:, :, 0] += 1; {y} = {b}"),
    (0.5, "with torch.no_grad(): {y} = F.interpolate({a}, scale_factor=2)"),
]


def define_function(lines):
    namespace = {"torch": torch, "F": F}
    exec("\n    ".join(["def run_program(x0, weight, bias, gain, running_mean, running_var):", *lines]), namespace)
    return namespace["run_program"]


def draw_statement_kinds(generator):
    """Return three convolutions, each with a resampling on one side, and other statements before and in between."""
    kinds = []
    for _ in range(3):
        for kind in generator.choice([(UPSAMPLINGS, CONVOLUTIONS), (CONVOLUTIONS, POOLS)]):
            kinds += [OTHER_STATEMENTS] * generator.choice([0, 1, 1, 2, 3]) + [kind]
    return kinds


def generate_program(seed):
    """Return a function, its source and its inputs. A statement that eager execution rejects is drawn again."""
    generator = random.Random(seed)
    torch.manual_seed(seed)
    inputs = create_tensors(
        (2, 2, generator.randint(8, 11), generator.randint(8, 11)), (2, 2, 5, 5), (2,), (2, 2, 1, 1)
    )
    inputs[1] = inputs[1] / 4
    inputs += torch.ones(2, 2, dtype=torch.float64).unbind()
    lines, shapes, kinds = [], [inputs[0].shape], draw_statement_kinds(generator)
    while len(lines) < len(kinds):
        first = len(shapes) - 1 if generator.random() < 0.9 else generator.randrange(len(shapes))
        second = generator.choice([index for index, shape in enumerate(shapes) if shape == shapes[first]])
        weights, templates = zip(*kinds[len(lines)])
        line = generator.choices(templates, weights)[0].format(y=f"x{len(shapes)}", a=f"x{first}", b=f"x{second}")
        variables = ", ".join(f"x{index}" for index in reversed(range(len(shapes) + 1)))
        try:
            results = compute_derivatives(define_function([*lines, line, f"return {variables}"]), inputs, order=1)
        except (RuntimeError, ValueError):
            continue
        lines.append(line)
        shapes.append(results["outputs"][0].shape)
    returned = [f"x{index}" for index in range(len(shapes)) if index == len(lines) or generator.random() < 0.08]
    lines.append(f"return {', '.join(returned)}")
    return define_function(lines), "\n".join(lines), inputs


@pytest.mark.parametrize("seed", range(EXAMPLE_COUNT))
def test_random_program_matches_eager(seed, monkeypatch):
    monkeypatch.setattr(convolutions, "should_filter_weight", lambda *arguments: seed % 2)
    function, source, inputs = generate_program(seed)
    print(source)
    assert_matches_eager(function, inputs)
    if seed % 5 == 0:
        assert_matches_eager(function, inputs, backend=compile_with_aot_autograd, order=1)


def test_random_programs_contain_foldable_convolutions():
    programs = map(generate_program, range(6))
    assert sum(compute_flop_ratio(function, inputs) > 1 for function, _, inputs in programs) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_program_matches_eager_with_inductor(seed, monkeypatch):
    monkeypatch.setattr(convolutions, "should_filter_weight", lambda *arguments: seed % 2)
    function, source, inputs = generate_program(seed)
    print(source)
    assert_matches_eager(function, inputs, backend=compile_with_inductor, order=1, options={"fallback_random": True})
