"""The networks and implementations of each ICR step case."""

import functools

import torch

from benchmarks import gan_steps
from benchmarks.gpu.op_workloads import DTYPES, get_memory_format, get_shape
from pyccr import models

VIEW_SCORERS = {"cat": gan_steps.score_concatenated, "separate": gan_steps.score_separately}


@functools.cache  # Compiled code is valid only for the networks that it was traced with.
def make_step(case, implementation, device):
    """Return a function without arguments that runs one of `STEP_IMPLEMENTATIONS`: a D update and a G update."""
    memory_format, network_options = get_memory_format(case), {} if device.type == "cuda" else {"width": 4}
    G, D = (
        getattr(models, case.network + role)(**network_options).to(device, memory_format=memory_format)
        for role in ("Generator", "Discriminator")
    )
    real = torch.randn(*get_shape(case, device), 3, 32, 32, device=device).contiguous(memory_format=memory_format)
    labels = (torch.randint(10, (len(real),), device=device),) if case.network == "BigGAN" else ()
    method = implementation.removesuffix(" compiled")
    is_compiled, dtype = method != implementation, None if case.dtype == "fp32" else DTYPES[case.dtype]
    if method == "pyccr":
        backend = "pyccr" if is_compiled else None
        return gan_steps.make_pyccr_icr_step(G, D, real, labels, backend=backend, autocast_dtype=dtype)
    return gan_steps.make_baseline_icr_step(
        G, D, real, VIEW_SCORERS[method], labels, is_compiled=is_compiled, autocast_dtype=dtype
    )
