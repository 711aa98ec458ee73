"""Convolutions of stride 2 that equal a convolution next to a 2x resampling.

A 2x2 average pool is a 2x2 box filter followed by subsampling, and nearest upsampling is zero insertion followed by
that filter. The filter commutes with the convolution, so it may be applied to either of its operands:

| Box filter on | A 3x3 convolution becomes | Multiplications | Extra pass over |
|---|---|---|---|
| The weight | 4x4, stride 2 | 2.25x fewer | The weight |
| The large feature map | 3x3, stride 2 | 4x fewer | The feature map |
"""

import math

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pyccr.compiler.builder import NodeBuilder, aten
from pyccr.compiler.nodes import get_example_value, get_memory_format, get_shape
from pyccr.compiler.patterns import Convolution

BOX_FILTER_KEY = "pyccr_box_filter"  # In `Node.meta`: the padding and the scale.

# With fewer multiplications for each weight, a convolution is bound by memory, and transposing a large weight costs
# more than folding saves. The count is that of the large feature map's pixels in the batch.
_MIN_PIXEL_COUNT, _LARGE_WEIGHT_NUMEL = 512, 2**19
# A pass over the feature map pays off once each of its values is multiplied for this many channels. It is not used for
# that on a GPU, whose tensor cores make multiplications much cheaper than memory accesses.
_MIN_CPU_CHANNEL_COUNT = 128


def should_filter_weight(convolution: Convolution, feature_map: fx.Node) -> bool:
    """Return whether the box filter is cheaper on the weight than on the large `feature_map`."""
    weight_numel, tensor = math.prod(get_shape(convolution.weight)), get_example_value(feature_map)
    if statically_known_true(weight_numel > math.prod(tensor.shape)):
        return False
    channel_count = weight_numel // (math.prod(convolution.kernel_size) * tensor.shape[1])
    return not (tensor.is_cpu and statically_known_true(channel_count >= _MIN_CPU_CHANNEL_COUNT))


def _build_box_filter(builder: NodeBuilder, input: fx.Node, padding: tuple[int, ...], scale: float) -> fx.Node:
    """Sum all 2x2 windows with an operator that keeps the memory format, and that autocast does not cast."""
    node = builder.call(F.avg_pool2d, input, [2, 2], [1, 1], list(padding), False, True, round(1 / scale))
    node.meta[BOX_FILTER_KEY] = padding, scale
    return node


def build_pooled(builder: NodeBuilder, convolution: Convolution) -> fx.Node:
    """Insert the equal of `avg_pool2d(convolution, 2)`."""
    input, weight, padding = convolution.input, convolution.weight, list(convolution.padding)
    if should_filter_weight(convolution, input):
        weight = _build_box_filter(builder, weight, (1, 1), 0.25)
    else:
        input = _build_box_filter(builder, input, tuple(min(size, 1) for size in padding), 0.25)
        padding = [max(size - 1, 0) for size in padding]
    return builder.call(torch.conv2d, input, weight, convolution.bias, [2, 2], padding, [1, 1], convolution.groups)


def _get_transposed_padding(convolution: Convolution) -> list[int]:
    return [size - 1 - padding for size, padding in zip(convolution.kernel_size, convolution.padding)]


def can_fold_upsampling(convolution: Convolution) -> bool:
    batch_size, _, height, width = get_shape(convolution.input)
    is_large = statically_known_true(math.prod(get_shape(convolution.weight)) >= _LARGE_WEIGHT_NUMEL)
    is_memory_bound = is_large and statically_known_true(batch_size * height * width < _MIN_PIXEL_COUNT)
    return convolution.is_pointwise or (min(_get_transposed_padding(convolution)) >= 0 and not is_memory_bound)


def build_upsampled(builder: NodeBuilder, convolution: Convolution, small_input: fx.Node) -> fx.Node:
    """Insert the equal of `convolution`, whose input is the upsampled `small_input`."""
    bias, groups, padding = convolution.bias, convolution.groups, _get_transposed_padding(convolution)
    weight = builder.call(torch.flip, convolution.weight, [2, 3])
    filter_weight = should_filter_weight(convolution, builder.anchor) or min(padding) == 0
    if filter_weight:
        weight = _build_box_filter(builder, weight, (1, 1), 1)
    else:
        bias = bias and builder.call(torch.mul, bias, 0.25)  # The box filter adds it four times.
        padding = [size - 1 for size in padding]
    if groups == 1:
        weight = builder.call(torch.transpose, weight, 0, 1)
    else:
        weight = builder.call(aten.unflatten.int, weight, 0, [groups, -1])
        weight = builder.call(torch.flatten, builder.call(torch.transpose, weight, 1, 2), 0, 1)
    weight = builder.call(aten.contiguous.default, weight, memory_format=get_memory_format(convolution.weight))
    output = builder.call(torch.conv_transpose2d, small_input, weight, bias, [2, 2], padding, [0, 0], groups)
    return output if filter_weight else _build_box_filter(builder, output, (0, 0), 1)
