"""Compares a compiled function with eager execution: outputs, mutations, two derivatives and multiplications."""

import copy
import functools

import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from pyccr.compiler import compile_for_eager, fold_resampling, lowering


def compile_with_aot_autograd(graph_module, example_inputs):
    """The back end "pyccr" without Inductor's slow code generation."""
    lowering.lower_for_inductor(fold_resampling(graph_module).graph)
    graph_module.recompile()
    return torch._dynamo.lookup_backend("aot_eager")(graph_module, example_inputs)


def create_tensors(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def compute_derivatives(function, inputs, order):
    """Return the outputs, the inputs and buffers after the call, and `order` derivatives."""
    torch.manual_seed(1)
    leaves = [input.detach().clone().requires_grad_(input.requires_grad) for input in inputs]
    arguments = [leaf.clone() for leaf in leaves]  # The function may write to these.
    outputs = pytree.tree_leaves(function(*arguments))
    results = {"outputs": outputs, "arguments": arguments}
    if isinstance(function, torch.nn.Module):
        leaves, results["buffers"] = leaves + list(function.parameters()), list(function.buffers())
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    for index in range(1, order + 1):
        loss = sum((output / (1 + output.detach().abs().max())).sin().sum() for output in outputs)
        if not loss.requires_grad:
            break
        outputs = torch.autograd.grad(loss, leaves, create_graph=index < order, materialize_grads=True)
        results[f"derivative {index}"] = outputs
        outputs = [output / (1 + max(each.detach().abs().max() for each in outputs)) for output in outputs]
    return results


def assert_same_results(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, tensors in expected.items():
        scale = max([1, *(tensor.abs().max().item() for tensor in tensors)])
        torch.testing.assert_close(
            actual[name], tensors, rtol=0, atol=tolerance * scale, msg=lambda text, name=name: f"{name}: {text}"
        )
    for actual_output, expected_output in zip(actual["outputs"], expected["outputs"]):
        if expected_output.ndim == 4:
            for memory_format in torch.contiguous_format, torch.channels_last:
                is_expected = expected_output.is_contiguous(memory_format=memory_format)
                assert actual_output.is_contiguous(memory_format=memory_format) == is_expected


def assert_matches_eager(function, inputs, *, backend=compile_for_eager, order=2, tolerance=1e-10, **options):
    expected = compute_derivatives(copy.deepcopy(function), inputs, order)
    compiled = torch.compile(copy.deepcopy(function), backend=backend, **{"fullgraph": True} | options)
    assert_same_results(compute_derivatives(compiled, inputs, order), expected, tolerance)


def compute_flop_ratio(function, inputs, **options):
    """Return the forward pass's multiplications in eager execution, divided by those after `fold_resampling`."""
    counts = []

    def count_flops(callable, *arguments):
        with FlopCounterMode(display=False) as counter:
            outputs = callable(*arguments)
        counts.append(counter.get_total_flops())
        return outputs

    def fold_and_count(graph_module, example_inputs):
        return functools.partial(count_flops, fold_resampling(graph_module))

    torch.compiler.reset()
    count_flops(copy.deepcopy(function), *(input.clone() for input in inputs))
    torch.compile(copy.deepcopy(function), backend=fold_and_count, **options)(*(input.clone() for input in inputs))
    return counts[0] / sum(counts[1:])
