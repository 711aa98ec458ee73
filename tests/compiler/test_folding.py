"""Each spelling that folds, and each near miss that must not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pyccr.compiler import compile_for_eager, convolutions, fold_resampling
from tests.compiler.comparison import (
    assert_matches_eager,
    compile_with_aot_autograd,
    compute_flop_ratio,
    create_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*upsample.* is deprecated")


def convolve(x, weight, bias=None):
    return F.conv2d(x, weight, bias, padding=1)


def pool(x):
    return F.avg_pool2d(x, 2)


def upsample(x):
    return F.interpolate(x, scale_factor=2)


def create_inputs(height=4, width=6):
    return create_tensors((2, 4, height, width), (4, 4, 3, 3), (4,))


def assert_folds(function, inputs=None, min_ratio=2.25, **options):
    inputs = inputs or create_inputs()
    assert_matches_eager(function, inputs, **options)
    assert compute_flop_ratio(function, inputs, **options) >= min_ratio


def assert_left_alone(function, inputs=None, **options):
    inputs = inputs or create_inputs()
    assert_matches_eager(function, inputs, **options)
    assert compute_flop_ratio(function, inputs, **options) == 1


def parametrize_by_name(cases):
    return pytest.mark.parametrize("function", cases.values(), ids=cases)


@parametrize_by_name(
    {
        "module": nn.AvgPool2d(2),
        "keywords": lambda x: F.avg_pool2d(input=x, kernel_size=(2, 2), stride=[2], count_include_pad=False),
        "aten": lambda x: torch.ops.aten.avg_pool2d.default(x, [2, 2]),
        "adaptive": nn.AdaptiveAvgPool2d((2, 3)),
        "area": lambda x: F.interpolate(x, scale_factor=0.5, mode="area"),
        "bilinear": lambda x: F.interpolate(x, size=(2, 3), mode="bilinear"),
        "window mean": lambda x: x.view(2, 4, 2, 2, 3, 2).mean((-1, 3)),
    }
)
def test_pool_spellings_fold(function):
    assert_folds(lambda x, w, b: function(convolve(x, w, b)))


@parametrize_by_name(
    {
        "module": nn.Upsample(scale_factor=2),
        "nearest module": nn.UpsamplingNearest2d(size=(8, 12)),
        "computed size": lambda x: F.interpolate(input=x, size=[2 * size for size in x.shape[2:]]),
        "nearest-exact": lambda x: F.interpolate(x, None, (2.0, 2.0), "nearest-exact"),
        "deprecated": lambda x: F.upsample(x, scale_factor=2),
        "repeat_interleave": lambda x: torch.repeat_interleave(x.repeat_interleave(2, -1), repeats=2, dim=2),
        "expand": lambda x: x.view(2, 4, 4, 1, 6, 1).expand(-1, -1, -1, 2, -1, 2).contiguous().view(2, 4, 8, 12),
        "repeat": lambda x: x.reshape(2, 4, 4, 1, 6, 1).repeat(1, 1, 1, 2, 1, 2).reshape(2, 4, 8, 12),
    }
)
def test_upsampling_spellings_fold(function):
    assert_folds(lambda x, w, b: convolve(function(x), w, b))


@pytest.mark.parametrize(
    ("kernel_size", "padding", "groups"),
    [(3, "same", 1), (3, "valid", 2), (3, 2, 4), (5, 2, 2), (7, "same", 1), ((1, 3), (0, 1), 1), (2, 1, 1), (1, 0, 2)],
    ids=str,
)
def test_convolution_geometries_fold(filtered_operand, kernel_size, padding, groups):
    def create_convolution():
        return nn.Conv2d(4, 4, kernel_size, padding=padding, groups=groups, bias=groups < 4)

    network = nn.Sequential(create_convolution(), nn.AvgPool2d(2), nn.Upsample(scale_factor=2), create_convolution())
    assert_folds(network.double(), create_tensors((2, 4, 9, 8)), min_ratio=1.4)


@pytest.mark.parametrize("has_pool", [True, False])
def test_multiplication_counts(filtered_operand, has_pool):
    function = (lambda x, w, b: pool(convolve(x, w, b))) if has_pool else (lambda x, w, b: convolve(upsample(x), w, b))
    assert compute_flop_ratio(function, create_inputs()) == (2.25 if filtered_operand == "weight" else 4)


@pytest.mark.parametrize(
    ("shape", "output_channel_count", "expected"),
    [((2, 4, 8, 8), 4, 2.25), ((2, 4, 32, 32), 128, 4), ((1, 4, 4, 4), 4, 4)],
)
def test_feature_map_is_filtered_for_many_channels_or_few_pixels(shape, output_channel_count, expected):
    inputs = create_tensors(shape, (output_channel_count, 4, 3, 3))
    assert compute_flop_ratio(lambda x, w: pool(convolve(x, w)), inputs) == expected


def add_in_place(x, w, b):
    output = convolve(x, w, b)
    output += convolve(x.relu(), w)
    output.mul_(0.5)
    return pool(output)


def add_to_shortcut_in_place(x, w, b):
    shortcut = x * 2
    shortcut += convolve(shortcut.relu(), w, b)
    return pool(shortcut)


def activate_in_statement(x, w, b):
    large = upsample(x)
    large.relu_()
    return convolve(large, w, b), x


def mutate_source_afterwards(x, w, b):
    output = convolve(upsample(x), w, b)
    x.view(-1).mul_(2)
    return output


def mutate_shortcut_afterwards(x, w, b):
    shortcut = x * 2
    output = pool(convolve(x, w, b) + shortcut)
    return output, shortcut.add_(1)


def mutate_weight_before_pool(x, w, b):
    with torch.no_grad():
        large = convolve(x, w, b)
        w.mul_(2)
        x.add_(1)
        return pool(large)


def compute_weight_without_grad(x, w, b):
    large = upsample(x)
    with torch.no_grad():
        norm = w.norm()
    return convolve(large, w / norm, b)


def run_residual_block(x, w, b):
    large = upsample(x)
    return convolve(F.leaky_relu(large, 0.2), w, b).mul_(0.1).add_(large)


@parametrize_by_name(
    {
        "keywords": lambda x, w, b: pool(torch.conv2d(weight=w, input=x, padding=[1], bias=b)),
        "convolution": lambda x, w, b: pool(torch.convolution(x, w, b, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)),
        "sum with 1x1": lambda x, w, b: pool(convolve(x, w, b) + F.conv2d(x, w[..., :1, :1], b)),
        "sum with identity": lambda x, w, b: pool(torch.sub(x, convolve(x, w, b), alpha=0.3) / 2**0.5),
        "gain and bias": lambda x, w, b: pool(1 - b[:, None, None] * convolve(x, w) + b.view(1, 4, 1, 1)),
        "1x1 after 3x3": lambda x, w, b: pool(F.conv2d(convolve(x, w), w[..., :1, :1], b)),
        "float32 shortcut": lambda x, w, b: pool(convolve(x, w, b) + x.detach().float()),
        "activations": lambda x, w, b: convolve(F.prelu(F.gelu(F.relu(upsample(x), True)), b).contiguous(), w),
        "conditional gain": lambda x, w, b: convolve(upsample(x) * (1 + x.mean((2, 3), True)) + b[:, None, None], w),
        "two upsamplings": lambda x, w, b: convolve(upsample(x) * upsample(x.sin()), w, b),
        "3x3 after 1x1": lambda x, w, b: convolve(F.conv2d(upsample(x), w[..., :1, :1], b).tanh(), w),
        "two convolutions": lambda x, w, b: convolve(y := upsample(x), w) + F.conv2d(y, w[..., :1, :1], b),
        "dropout in eval mode": lambda x, w, b: convolve(F.dropout(upsample(x), training=False), w),
        "group norm": lambda x, w, b: convolve(F.group_norm(upsample(x), 2, b, b), w),
        "instance norm": lambda x, w, b: convolve(F.instance_norm(upsample(x)), w),
        "pool after upsampling": lambda x, w, b: pool(convolve(upsample(x), w, b) + upsample(x)),
        "checkpoint": lambda x, w, b: checkpoint(lambda x: pool(convolve(x, w, b)), x, use_reentrant=False),
    }
    | {
        function.__name__: function
        for function in (
            add_in_place,
            add_to_shortcut_in_place,
            activate_in_statement,
            mutate_source_afterwards,
            mutate_shortcut_afterwards,
            mutate_weight_before_pool,
            compute_weight_without_grad,
            run_residual_block,
        )
    }
)
def test_compositions_fold(function):
    assert_folds(function)


@pytest.mark.parametrize("is_training", [True, False])
def test_batch_norm_after_upsampling_keeps_its_running_statistics(is_training):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(4)

        def forward(self, x, w, b):
            return self.norm(x), convolve(self.norm(upsample(x)).relu_(), w, b), self.norm(x + 1)

    network = Network().double().train(is_training)
    assert_folds(network)
    assert_matches_eager(network, create_inputs(), backend=compile_with_aot_autograd, order=1)


def mutate_source_in_between(x, w, b):
    alias = x.detach()[0]
    large = upsample(x)
    alias.mul_(2)
    return convolve(large, w, b)


def mutate_view_of_upsampled(x, w, b):
    large = upsample(x)
    large[:, :, 0] = 1
    return convolve(large, w, b)


def mutate_view_of_convolved(x, w, b):
    large = convolve(x, w, b)
    large.flatten(2).relu_()
    return pool(large)


def accumulate_into_input(x, w, b):
    x += convolve(x.detach().sin(), w, b)
    return pool(x)


def transpose_in_place(x, w, b):
    return pool(convolve(x, w, b).transpose_(2, 3))


def upsample_without_grad(x, w, b):
    with torch.no_grad():
        large = upsample(x)
    return convolve(large, w, b)


def pool_without_grad(x, w, b):
    large = convolve(x, w, b)
    with torch.no_grad():
        small = pool(large)
    return small * b[0]


def scale_gradient_in_hook(x, w, b):
    large = upsample(x)
    large.register_hook(lambda gradient: 2 * gradient)
    return convolve(large, w, b)


@parametrize_by_name(
    {
        "returned convolution": lambda x, w, b: (pool(y := convolve(x, w, b)), y),
        "second user of convolution": lambda x, w, b: pool(y := convolve(x, w, b)) * y.sum(),
        "returned upsampling": lambda x, w, b: (convolve(y := upsample(x), w, b), y),
        "returned alias of upsampling": lambda x, w, b: (convolve(y := upsample(x), w, b), y.contiguous()),
        "ceil_mode": lambda x, w, b: F.avg_pool2d(convolve(x[..., 1:], w, b), 2, ceil_mode=True),
        "padded pool": lambda x, w, b: F.avg_pool2d(convolve(x, w, b), 2, padding=1, count_include_pad=False),
        "divisor_override": lambda x, w, b: F.avg_pool2d(convolve(x, w, b), 2, divisor_override=1),
        "pool of stride 1": lambda x, w, b: F.avg_pool2d(convolve(x, w, b), 2, 1),
        "3x3 pool": lambda x, w, b: F.avg_pool2d(convolve(x, w, b), 3, 2, 1),
        "max pool": lambda x, w, b: F.max_pool2d(convolve(x, w, b), 2),
        "adaptive pool of odd size": lambda x, w, b: F.adaptive_avg_pool2d(convolve(x[..., 1:], w, b), 2),
        "aligned corners": lambda x, w, b: F.interpolate(convolve(x, w), (2, 3), None, "bilinear", True),
        "other windows": lambda x, w, b: convolve(x, w).view(2, 4, 3, 2, 2, 2).mean((3, 5)),
        "activation before pool": lambda x, w, b: pool(convolve(x, w, b).relu()),
        "product before pool": lambda x, w, b: pool(convolve(x, w, b) * x),
        "reciprocal before pool": lambda x, w, b: pool(2 / convolve(x.abs(), w.abs())),
        "rounding before pool": lambda x, w, b: pool(torch.div(convolve(x, w), 2, rounding_mode="floor")),
        "row added before pool": lambda x, w, b: pool(convolve(x, w) + x[0, 0, 0]),
        "stride": lambda x, w, b: pool(F.conv2d(upsample(x), w, b, 2, 1)),
        "dilation": lambda x, w, b: pool(F.conv2d(upsample(x), w, b, 1, 2, 2)),
        "even filter, same padding": lambda x, w, b: pool(F.conv2d(upsample(x), w[..., 1:, 1:], b, padding="same")),
        "padding beyond the filter": lambda x, w, b: F.conv2d(upsample(x), w[..., :1, :1], b, padding=1),
        "reflection padding": lambda x, w, b: F.conv2d(F.pad(upsample(x), [1] * 4, "reflect"), w, b),
        "bilinear upsampling": lambda x, w, b: convolve(F.interpolate(x, scale_factor=2, mode="bilinear"), w),
        "scale factor 2.1": lambda x, w, b: convolve(F.interpolate(x, scale_factor=2.1), w),
        "scale factor 3": lambda x, w, b: convolve(F.interpolate(x, scale_factor=3), w),
        "tiling": lambda x, w, b: convolve(x.repeat(1, 1, 2, 2), w),
        "dropout": lambda x, w, b: pool(F.dropout(convolve(F.dropout(upsample(x)), w))),
        "random slopes": lambda x, w, b: convolve(F.rrelu(upsample(x), training=True), w),
        "noise": lambda x, w, b: convolve(upsample(x) + torch.randn(2, 1, 8, 12), w),
        "unbatched": lambda x, w, b: pool(convolve(x[0], w, b)),
    }
    | {
        function.__name__: function
        for function in (
            mutate_source_in_between,
            mutate_view_of_upsampled,
            mutate_view_of_convolved,
            accumulate_into_input,
            transpose_in_place,
            upsample_without_grad,
            pool_without_grad,
        )
    }
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_near_misses_are_left_alone(function):
    assert_left_alone(function)


def test_hook_on_intermediate_receives_its_gradient():
    assert_matches_eager(scale_gradient_in_hook, create_inputs(), order=1, fullgraph=False)


def test_inputs_may_alias_only_in_a_later_call():
    def function(x, other, w):
        large = upsample(x)
        other.add_(1)
        return convolve(large, w)

    x, w, _ = (tensor.detach() for tensor in create_inputs())
    compiled, expected = torch.compile(function, backend=compile_for_eager), convolve(upsample(x), w)
    compiled(x, x.clone(), w)
    torch.testing.assert_close(compiled(x, x[:], w), expected)


def test_caller_may_overwrite_input_before_backward():
    x, w, b = create_inputs()
    source, function = x.detach().clone(), lambda x: convolve(upsample(x), w, b)
    output = torch.compile(function, backend=compile_for_eager)(source)
    source.zero_()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (output, function(x))))


def test_dynamic_shapes_fold_without_recompiling():
    network = nn.Sequential(
        *(nn.Upsample(scale_factor=2), nn.LeakyReLU(0.2), nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()),
        *(nn.Conv2d(4, 4, 3), nn.AvgPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.AvgPool2d(2)),
    ).double()
    assert compute_flop_ratio(network, create_tensors((2, 4, 8, 10)), dynamic=True) > 2.25
    compiled = torch.compile(network, backend=compile_for_eager, dynamic=True)
    compiled(*create_tensors((2, 4, 8, 10)))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in create_tensors((3, 4, 12, 6), (5, 4, 16, 14)):  # torch 2.11 guards on the parity.
            torch.testing.assert_close(compiled(x), network(x), rtol=0, atol=1e-10)


def test_augmented_assignment_to_a_symbolic_size_keeps_the_original():
    def function(x, w, b):
        total = size = x.shape[0]
        total += 1
        return pool(convolve(x, w, b)) * total + size

    assert_matches_eager(function, create_inputs(), dynamic=True)


def test_fixed_size_with_dynamic_input_is_left_alone():
    weight = nn.Parameter(create_inputs()[1])

    def function(x):
        return F.adaptive_avg_pool2d(convolve(x, weight).tanh(), 2), convolve(F.interpolate(x, size=(10, 12)), weight)

    compiled = torch.compile(function, backend=compile_for_eager, dynamic=True)
    for x in create_tensors((2, 4, 5, 6), (2, 4, 7, 9)):
        torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=1e-10)


def test_large_weight_on_few_pixels_is_left_alone(monkeypatch):
    monkeypatch.setattr(convolutions, "_LARGE_WEIGHT_NUMEL", 4 * 4 * 9)
    assert_left_alone(lambda x, w, b: convolve(upsample(x), w, b))
    assert_folds(lambda x, w, b: convolve(upsample(x), w, b), create_inputs(8, 8))


def test_graph_without_example_values_is_left_alone():
    graph_module = torch.fx.symbolic_trace(lambda x, w: pool(convolve(upsample(x), w)))
    code = graph_module.code
    assert fold_resampling(graph_module).code == code
