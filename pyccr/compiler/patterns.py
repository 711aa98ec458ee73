"""Recognizes convolutions, 2x resampling, pointwise operations and normalizations in each of their spellings."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pyccr.compiler.nodes import (
    NUMBER_TYPES,
    SPATIAL_DIMS,
    bind_arguments,
    get_call_name,
    get_example_value,
    get_first_input,
    get_operation_name,
    get_shape,
    has_spatial_ratio,
    is_feature_map,
    is_known_equal,
    is_spatially_constant,
    parse_pair,
)

# These may return their input itself.
CONVERSIONS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous"})
DROPOUTS = frozenset({"dropout", "dropout2d"})
# Deterministic functions whose result at a pixel depends only on their operands at that pixel.
POINTWISE_FUNCTIONS = frozenset(
    {"add", "sub", "mul", "div", "neg", "addcmul", "addcdiv", "lerp", "pow", "square", "sqrt", "rsqrt", "reciprocal"}
    | {"abs", "sign", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "clone"}
    | {"clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum"}
    | {"relu", "relu6", "leaky_relu", "prelu", "elu", "celu", "selu", "gelu", "silu", "mish", "softplus", "softsign"}
    | {"tanh", "sigmoid", "log_sigmoid", "hardtanh", "hardswish", "hardsigmoid"}
)
NORMALIZATIONS = frozenset({"batch_norm", "instance_norm", "group_norm"})


@dataclass(frozen=True)
class Convolution:
    """A 2-D convolution with stride 1, dilation 1 and zero padding."""

    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    groups: int | fx.Node
    kernel_size: tuple[int, int]
    padding: tuple[int, int]

    @property
    def is_pointwise(self) -> bool:
        return self.kernel_size == (1, 1) and self.padding == (0, 0)


@dataclass(frozen=True)
class Resampling:
    """A 2x resampling of `input`. `inner_nodes` are the steps before the last one, which nothing else uses."""

    input: fx.Node
    inner_nodes: tuple[fx.Node, ...] = ()


def match_convolution(node: fx.Node) -> Convolution | None:
    name, arguments = get_call_name(node), None
    common = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1}
    if name == "conv2d":
        arguments = bind_arguments(node, **common, groups=1)
    elif name == "convolution":
        arguments = bind_arguments(node, **common, transposed=False, output_padding=0, groups=1)
    if not arguments or arguments.get("transposed"):
        return None
    input, weight, padding = arguments["input"], arguments["weight"], arguments["padding"]
    if not all(map(is_feature_map, (node, input, weight))):
        return None
    kernel_size = parse_pair(get_shape(weight)[2:])
    if not kernel_size or parse_pair(arguments["stride"]) != (1, 1) or parse_pair(arguments["dilation"]) != (1, 1):
        return None
    if padding == "same" and all(size % 2 for size in kernel_size):
        padding = [size // 2 for size in kernel_size]
    padding = parse_pair(0 if padding == "valid" else padding)
    return padding and Convolution(input, weight, arguments["bias"], arguments["groups"], kernel_size, padding)


def match_pooling(node: fx.Node) -> Resampling | None:
    """Match the mean of 2x2 windows of stride 2. A last odd row or column is dropped."""
    name, input = get_call_name(node), get_first_input(node)
    if not is_feature_map(node):
        return None
    if name == "mean":
        return _match_window_mean(node)
    if not is_feature_map(input):
        return None
    if name == "avg_pool2d":
        options = {"padding": 0, "ceil_mode": False, "count_include_pad": True, "divisor_override": None}
        arguments = bind_arguments(node, input=None, kernel_size=None, stride=None, **options)
        is_match = (
            arguments is not None
            and parse_pair(arguments["kernel_size"]) == parse_pair(arguments["stride"] or 2) == (2, 2)
            and parse_pair(arguments["padding"]) == (0, 0)
            and (arguments["ceil_mode"], arguments["divisor_override"]) == (False, None)
        )
    else:
        is_mean = name == "adaptive_avg_pool2d" or _get_interpolation_mode(node, 0.5) in ("area", "bilinear")
        is_match = is_mean and has_spatial_ratio(input, node, 2)
    return Resampling(input) if is_match else None


def match_upsampling(node: fx.Node) -> Resampling | None:
    """Match the repetition of each pixel in a 2x2 window."""
    name, input = get_call_name(node), get_first_input(node)
    if not is_feature_map(node):
        return None
    if name == "repeat_interleave":
        return _match_repetitions(node)
    if name in ("view", "reshape"):
        return _match_broadcast(node)
    is_nearest = _get_interpolation_mode(node, 2) in ("nearest", "nearest-exact", "area")
    return Resampling(input) if is_nearest and is_feature_map(input) and has_spatial_ratio(node, input, 2) else None


def _get_interpolation_mode(node: fx.Node, scale: float) -> str | None:
    """Return the mode of a plain interpolation that has `scale` as its scale factor, or has none."""
    if node.target not in (F.interpolate, F.upsample, F.upsample_nearest):
        return None
    options = {"mode": "nearest", "align_corners": None, "recompute_scale_factor": None, "antialias": False}
    arguments = bind_arguments(node, input=None, size=None, scale_factor=None, **options)
    if not arguments or arguments["align_corners"] or arguments["antialias"]:
        return None
    # With a scale factor of 2.2, 4 rows also become 8, but they are not sampled in pairs.
    factors = arguments["scale_factor"]
    factors = [] if factors is None else factors if isinstance(factors, list | tuple) else [factors]
    values = [get_example_value(factor) for factor in factors]
    is_exact = all(isinstance(value, NUMBER_TYPES) and is_known_equal(value, scale) for value in values)
    return arguments["mode"] if is_exact else None


def _get_single_use_input(node: fx.Node, *names: str) -> fx.Node | None:
    """Return the first input of `node` if it calls one of `names`, has no other user, and only sizes are in between."""
    input, previous = get_first_input(node), node.prev
    while isinstance(get_example_value(previous), (torch.Size, *NUMBER_TYPES)):
        previous = previous.prev
    is_match = input is previous and len(input.users) == 1 and get_call_name(input) in names
    return input if is_match and get_example_value(input) is not None else None


def _has_shape(node: fx.Node, *sizes: Any) -> bool:
    return len(get_shape(node)) == len(sizes) and all(map(is_known_equal, get_shape(node), sizes))


def _match_window_mean(node: fx.Node) -> Resampling | None:
    """Match `x.reshape(N, C, H // 2, 2, W // 2, 2).mean((3, 5))`."""
    arguments = bind_arguments(node, input=None, dim=None)
    windows = _get_single_use_input(node, "view", "reshape")
    if not arguments or not windows or sorted(dim % 6 for dim in parse_pair(arguments["dim"]) or ()) != [3, 5]:
        return None
    input, (batch_size, channel_count, height, width) = get_first_input(windows), get_shape(node)
    is_match = (
        is_feature_map(input)
        and _has_shape(input, batch_size, channel_count, 2 * height, 2 * width)
        and _has_shape(windows, batch_size, channel_count, height, 2, width, 2)
    )
    return Resampling(input, (windows,)) if is_match else None


def _match_repetitions(node: fx.Node) -> Resampling | None:
    """Match `x.repeat_interleave(2, 2).repeat_interleave(2, 3)`."""
    first = _get_single_use_input(node, "repeat_interleave")
    if not first or not is_feature_map(input := get_first_input(first)):
        return None
    calls = [bind_arguments(call, input=None, repeats=None, dim=None, output_size=None) for call in (first, node)]
    dims = {call["dim"] % 4 for call in calls if call and call["repeats"] == 2 and isinstance(call["dim"], int)}
    return Resampling(input, (first,)) if dims == set(SPATIAL_DIMS) else None


def _match_broadcast(node: fx.Node) -> Resampling | None:
    """Match `x.reshape(N, C, H, 1, W, 1).expand(N, C, H, 2, W, 2).reshape(N, C, 2 * H, 2 * W)`."""
    copies = [copy] if (copy := _get_single_use_input(node, "contiguous")) else []
    windows = _get_single_use_input(copy or node, "expand", "repeat")
    pixels = windows and _get_single_use_input(windows, "view", "reshape")
    if not windows or not pixels or not is_feature_map(input := get_first_input(pixels)):
        return None
    batch_size, channel_count, height, width = get_shape(input)
    is_match = (
        _has_shape(pixels, batch_size, channel_count, height, 1, width, 1)
        and _has_shape(windows, batch_size, channel_count, height, 2, width, 2)
        and _has_shape(node, batch_size, channel_count, 2 * height, 2 * width)
    )
    return Resampling(input, (pixels, windows, *copies)) if is_match else None


def is_pointwise(node: fx.Node) -> bool:
    name = get_operation_name(node)
    if get_first_input(node) is None:
        return False
    if name in DROPOUTS and node.target is getattr(F, name):
        arguments = bind_arguments(node, input=None, p=None, training=True, inplace=False)
        return arguments is not None and arguments["training"] is False
    return (name in POINTWISE_FUNCTIONS or name in CONVERSIONS) and node.kwargs.get("out") is None


def get_spatial_operands(node: fx.Node) -> list[fx.Node] | None:
    """Return the operands of a pointwise `node` that have its height and width, if all others broadcast along both."""
    if not is_pointwise(node) or not is_feature_map(node):
        return None
    # The weight of prelu is indexed by channel, and a conversion reads only the dtype and device of another tensor.
    operands = [get_first_input(node)] if get_operation_name(node) in {"prelu", *CONVERSIONS} else node.all_input_nodes
    spatial = [operand for operand in operands if not is_spatially_constant(operand)]
    is_match = spatial and all(is_feature_map(operand) and has_spatial_ratio(node, operand, 1) for operand in spatial)
    return spatial if is_match else None


def get_linear_operands(node: fx.Node) -> list[fx.Node] | None:
    """Return the spatial operands of a pointwise `node` if it is affine in them, so that it commutes with a mean."""
    operands, name = get_spatial_operands(node), get_operation_name(node)
    if operands is None:
        return None
    if name in ("mul", "div"):
        arguments = bind_arguments(node, input=None, other=None)
        if not arguments:
            return None
        factors = [arguments["other"], *([arguments["input"]] if name == "mul" else [])]
        return operands if any(map(is_spatially_constant, factors)) else None
    return operands if name in {"add", "sub", "neg", "clone", *CONVERSIONS, *DROPOUTS} else None


def match_normalization(node: fx.Node) -> dict[str, Any] | None:
    """Return the arguments of a normalization that gives the same pixels before and after a 2x upsampling."""
    common = {"input": None, "running_mean": None, "running_var": None, "weight": None, "bias": None}
    arguments = None
    if node.target is F.batch_norm:
        arguments = bind_arguments(node, **common, training=False, momentum=0.1, eps=1e-5)
    elif node.target is F.instance_norm:
        arguments = bind_arguments(node, **common, use_input_stats=True, momentum=0.1, eps=1e-5)
    elif node.target is F.group_norm:
        arguments = bind_arguments(node, input=None, num_groups=None, weight=None, bias=None, eps=1e-5)
    if not arguments or not is_feature_map(node) or not is_feature_map(arguments["input"]):
        return None
    if arguments.get("running_var") is not None:
        is_static = all(isinstance(size, int) for size in get_shape(node)) and not isinstance(
            arguments["momentum"], fx.Node
        )
        if arguments.get("use_input_stats") or (arguments.get("training") and not is_static):
            return None
    # torch rejects statistics over a single value.
    return arguments if any(statically_known_true(get_shape(node)[dim] > 2) for dim in SPATIAL_DIMS) else None
