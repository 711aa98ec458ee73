"""The inputs, implementations and minimum memory traffic of each op's case.

The minimum traffic counts each input and each output once for the forward pass, and once for the backward pass if that
needs it. It omits scalars.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import pyccr
from benchmarks import peers
from benchmarks.cases import make_confident
from benchmarks.gpu.cases import SOFTMAX_LOSSES
from pyccr import models, ops
from pyccr.reference.rand_augment import rand_augment

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CPU_MAX_SIZE = 8  # The limit for each dimension on the CPU, which only tests this code.


@dataclass
class Workload:
    """Two implementations of one computation.

    Attributes:
        pyccr_function: pyccr's implementation.
        baseline_function: The implementation in plain PyTorch, which is timed eager and compiled.
        arguments: The arguments of both.
        byte_count: The minimum memory traffic.
        differentiated: The tensors for which the backward pass computes gradients. If empty, it is not run.
        baseline_arguments: The baseline's arguments, if they differ from `arguments`.
    """

    pyccr_function: Callable
    baseline_function: Callable
    arguments: tuple
    byte_count: int
    differentiated: tuple = ()
    baseline_arguments: tuple | None = None


def get_shape(case, device):
    return case.shape if device.type == "cuda" else tuple(min(size, CPU_MAX_SIZE) for size in case.shape)


def get_memory_format(case):
    return torch.channels_last if case.channels_last else torch.contiguous_format


def make_input(case, device):
    values = torch.randn(get_shape(case, device), device=device, dtype=DTYPES[case.dtype])
    return values.contiguous(memory_format=get_memory_format(case))


def make_paired_batch(case, device):
    real, fake, augment = make_input(case, device), make_input(case, device), pyccr.Augment()
    byte_count = 6 * real.nbytes + 2 * augment.draw(real).nbytes
    pyccr_function = functools.partial(ops.paired_batch, augment=augment)
    return Workload(pyccr_function, peers.best_paired_batch, (real, fake), byte_count)


def make_diffaugment(case, device):
    x, augment = make_input(case, device).requires_grad_(), pyccr.Augment.from_policy("color,translation,cutout")
    return Workload(augment, peers.best_diffaugment, (x,), 4 * x.nbytes + 2 * augment.draw(x).nbytes, (x,))


def make_rand_augment(case, device):
    """The baseline is the reference: to draw for each sample without a host sync, it computes every op and selects."""
    x = torch.randint(256, get_shape(case, device), device=device, dtype=torch.uint8)
    x = (x if case.dtype == "uint8" else (x / 255).to(DTYPES[case.dtype])).contiguous(
        memory_format=get_memory_format(case)
    )
    augment = pyccr.RandAugment()
    return Workload(augment, apply_reference_rand_augment, (x,), 2 * x.nbytes + augment.draw(x).nbytes)


def apply_reference_rand_augment(x):
    return rand_augment(x, torch.rand(len(x), 6, device=x.device), x.shape[2] // 2, x.shape[3] // 2)


def make_modulate(case, device):
    """The weight is frozen, as in GAN Memory, so the baseline can normalize it ahead of time."""
    weight = make_input(case, device)
    style_ndim = 2 if weight.ndim == 4 else 1
    styles = tuple(weight.new_empty(weight.shape[:style_ndim]).normal_().requires_grad_() for _ in range(2))
    deviation, mean = torch.std_mean(weight, tuple(range(style_ndim, weight.ndim)), keepdim=True)
    normalized = weight.clone().sub_(mean).div_(deviation)
    baseline_function = peers.best_modulate if weight.ndim == 4 else peers.best_modulate_rows
    byte_count = 4 * (weight.nbytes + styles[0].nbytes)
    return Workload(ops.modulate, baseline_function, (weight, *styles), byte_count, styles, (normalized, *styles))


def make_spectral_norm(case, device):
    with device:
        network = getattr(models, f"{case.network}Discriminator")(*get_shape(case, device))
    network.to(dtype=DTYPES[case.dtype], memory_format=get_memory_format(case))
    modules = [module for module in network.modules() if hasattr(module, "weight_orig")]
    # Detached, because the network's construction left autograd nodes that refer to its parameters.
    layers = [(module.weight_orig.detach().requires_grad_(), module.weight_u, module.weight_v) for module in modules]
    weights = tuple(weight for weight, _, _ in layers)
    # The forward pass reads u and v, and writes them in fp32 for the backward pass to read.
    vector_byte_count = sum(vector.nbytes + 8 * vector.numel() for layer in layers for vector in layer[1:])
    byte_count = 5 * sum(weight.nbytes for weight in weights) + vector_byte_count
    return Workload(
        lambda layers: ops.spectral_norm(layers).weights, peers.usual_spectral_norm, (layers,), byte_count, weights
    )


def make_l2_consistency(case, device):
    inputs = tuple(make_input(case, device).requires_grad_() for _ in range(2))
    return Workload(ops.l2_consistency, peers.best_l2, inputs, 6 * inputs[0].nbytes, inputs)


def make_softmax_loss(case, device):
    logits = make_input(case, device).requires_grad_()
    inputs = (logits,) if case.op == "entropy" else (logits, make_input(case, device))
    byte_count = (2 * len(inputs) + 1) * logits.nbytes
    return Workload(getattr(ops, case.op), peers.USUAL_SOFTMAX_LOSSES[case.op], inputs, byte_count, (logits,))


def make_pseudo_label_loss(case, device):
    logits, target = make_input(case, device).requires_grad_(), make_confident(make_input(case, device))
    return Workload(
        lambda logits, target: ops.pseudo_label_loss(logits, target).loss,
        lambda logits, target: peers.compute_naive_pseudo_label_loss(logits, target)[0],
        (logits, target),
        4 * logits.nbytes,
        (logits,),
    )


def make_normalize_add(case, device):
    x, direction = make_input(case, device), make_input(case, device)
    return Workload(ops.normalize_add, peers.usual_normalize_add, (x, direction, 8.0), 4 * x.nbytes)


def make_temporal_ensemble(case, device, sample_count=50_000, alpha=0.6):
    logits = make_input(case, device).requires_grad_()
    table, visit_counts = torch.rand(sample_count, logits.shape[1], device=device), logits.new_ones(sample_count, 1)
    indices = torch.randperm(sample_count, device=device)[: len(logits)]
    return Workload(
        ops.temporal_ensemble,
        peers.usual_temporal_ensemble,
        (table, logits, indices, alpha),
        6 * logits.nbytes + indices.nbytes,
        (logits,),
        (logits, table.clone(), visit_counts, indices, alpha),
    )


WORKLOAD_FACTORIES = {
    "paired_batch": make_paired_batch,
    "diffaugment": make_diffaugment,
    "rand_augment": make_rand_augment,
    "modulate": make_modulate,
    "spectral_norm": make_spectral_norm,
    "l2_consistency": make_l2_consistency,
    **dict.fromkeys(SOFTMAX_LOSSES, make_softmax_loss),
    "pseudo_label_loss": make_pseudo_label_loss,
    "normalize_add": make_normalize_add,
    "temporal_ensemble": make_temporal_ensemble,
}


def make_workload(case, device):
    return WORKLOAD_FACTORIES[case.op](case, device)


@functools.cache
def compile_function(function):
    """With `fullgraph`, reaching Dynamo's recompile limit raises an error instead of timing eager code."""
    return torch.compile(function, dynamic=False, fullgraph=True)


def make_call(workload, implementation, device):
    """Return a function without arguments that runs one of `OP_IMPLEMENTATIONS`, forward and backward."""
    if implementation == "copy":
        source = torch.randint(256, (workload.byte_count // 2,), dtype=torch.uint8, device=device)
        return functools.partial(torch.empty_like(source).copy_, source)
    function, arguments = workload.pyccr_function, workload.arguments
    if implementation != "pyccr":
        function, arguments = workload.baseline_function, workload.baseline_arguments or arguments
    if implementation == "compile":
        function = compile_function(function)
    if not workload.differentiated:
        return lambda: function(*arguments)
    outputs = function(*arguments)
    grad_outputs = [torch.randn_like(output) for output in ([outputs] if torch.is_tensor(outputs) else outputs)]
    # Each call has its own forward pass: a compiled backward may overwrite the saved tensors, so it can run only once.
    return lambda: torch.autograd.grad(function(*arguments), workload.differentiated, grad_outputs)
