"""Compiles each Triton launch that the ops make, for a GPU that is not here. Prints ptxas's report on each.

Runs in a process of its own, because the other tests switch Triton to its interpreter.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from pyccr import backends, ops

# Each case takes two tensors. Together they reach every kernel and tile, and sizes of 1, which Triton makes constants.
CASES = [
    (ops.softmax_kl, (64, 1000), torch.bfloat16),
    (ops.softmax_mse, (64, 100), torch.bfloat16),
    (ops.softmax_mse, (2, 21, 16), torch.bfloat16),
    (lambda a, b: ops.softmax_kl(a.mT, b.mT), (2, 100, 21), torch.float32),
    (lambda a, b: ops.entropy(a * b), (1, 2, 1), torch.float16),
    (ops.softmax_kl, (2, 50257), torch.bfloat16),
    (ops.softmax_mse, (2, 50257), torch.float32),
    (ops.softmax_kl, (1, 1100, 32), torch.float32),
    (lambda a, b: ops.pseudo_label_loss(a, b).loss, (64, 10), torch.bfloat16),
    (lambda a, b: ops.pseudo_label_loss(a, b, 0.8, 0.4, b[:, 0].detach()).loss, (2, 21, 16), torch.float32),
    (lambda a, b: ops.pseudo_label_loss(a, b).loss, (2, 50257), torch.bfloat16),
    (lambda a, b: ops.pseudo_label_loss(a, b, 0.8, 0.4).loss, (1, 1100, 32), torch.float32),
    (ops.l2_consistency, (1,), torch.float16),
    (lambda a, b: ops.l2_terms([(a, b), (a[::2], b[1::2])], [2, 3]).total, (4, 9001), torch.bfloat16),
    (lambda a, b: ops.normalize_add(a, b, 2).x, (4, 3072), torch.float32),
    (lambda a, b: ops.normalize_add(a, b, b.std()).x, (2, 20001), torch.bfloat16),
    (lambda a, b: ops.temporal_ensemble(b.detach().float(), a, torch.arange(4), 0.6), (4, 10), torch.float16),
    (lambda a, b: ops.temporal_ensemble(b.detach(), a, torch.arange(1), 0.6), (1, 1100), torch.float32),
]


class AbsentGPU:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(capability):
    triton.runtime.driver.set_active(AbsentGPU(capability))
    launch = JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        launch(kernel, *args, grid=grid, warmup=True, **options)

    JITFunction.run = compile_only
    with backends.run_gpu_kernels_on_cpu(object()):
        for op, shape, dtype in CASES:
            op(*(torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(2))).sum().backward()


if __name__ == "__main__":
    main(int(sys.argv[1]))
