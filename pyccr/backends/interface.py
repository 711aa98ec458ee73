"""The signatures that the C++, CUDA and Triton kernels share.

A kernel takes its input tensors, the output and workspace tensors that it fills, and then its settings. The caller in
`pyccr/ops` has validated the arguments and given the tensors a layout that the kernel accepts.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from pyccr.reference.paired_batch import BatchLayout, Transform

type Tensors = Sequence[Tensor]
type OptionalTensors = Sequence[Tensor | None]


class Kernels(Protocol):
    def paired_batch(
        self, inputs: tuple[Tensors, Tensor], outputs: tuple[Tensor, Tensor | None], layout: BatchLayout,
        transform: Transform, /,
    ) -> None:  # fmt: skip
        """(sources, draw) -> (batch, partial_sums)"""

    def paired_batch_adjoint(
        self, inputs: tuple[Tensor, Tensor], outputs: tuple[Tensors, Tensor | None], layout: BatchLayout,
        transform: Transform, /,
    ) -> None:  # fmt: skip
        """(batch, draw) -> (sources, partial_sums)"""

    def rand_augment(
        self, inputs: tuple[Tensor, Tensor], outputs: tuple[Tensor, Tensor | None, Tensor | None], cutout_height: int,
        cutout_width: int, /,
    ) -> None:  # fmt: skip
        """(images, draw) -> (output, intermediate, workspace). Only a GPU needs the last two, for large images."""

    def modulate(self, inputs: tuple[Tensors, Tensors, Tensors], outputs: Tensors, /) -> None:
        """(weights, scales, shifts) -> modulated weights"""

    def modulate_backward(
        self, inputs: tuple[Tensors, Tensors, Tensors], outputs: tuple[OptionalTensors, Tensors, Tensors], /
    ) -> None:
        """(weights, scales, grad_outputs) -> (grad_weights, grad_scales, grad_shifts)"""

    def spectral_norm(
        self, inputs: tuple[Tensors, Tensors, Tensors], outputs: tuple[Tensors, Tensor, Tensor], iteration_count: int,
        u_first: bool, eps: float, /,
    ) -> None:  # fmt: skip
        """(weights, u_vectors, v_vectors) -> (normalized weights, state, workspace)"""

    def spectral_norm_backward(
        self, inputs: tuple[Tensors, Tensors, Tensor], outputs: tuple[Tensors, Tensor], state_offsets: Sequence[int], /
    ) -> None:
        """(weights, grad_outputs, state) -> (grad_weights, workspace)"""

    def l2_consistency(
        self, inputs: tuple[Tensors, Tensors], outputs: tuple[Tensor, Tensor | None], weights: Sequence[float], /
    ) -> None:
        """(a_tensors, b_tensors) -> (total, means)"""

    def l2_consistency_backward(
        self, inputs: tuple[Tensors, Tensors, Tensor], outputs: tuple[OptionalTensors, OptionalTensors],
        weights: Sequence[float], /,
    ) -> None:  # fmt: skip
        """(a_tensors, b_tensors, grad_total) -> (a_gradients, b_gradients)"""

    def softmax_losses(
        self, inputs: tuple[Tensor, Tensor | None], outputs: tuple[Tensor, Tensor | None], loss_kind: int,
        term_count: int, /,
    ) -> None:  # fmt: skip
        """(logits, target) -> (loss, statistics). Only the Triton kernels have statistics, for long rows."""

    def softmax_losses_backward(
        self, inputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor], outputs: tuple[Tensor | None, Tensor | None],
        loss_kind: int, term_count: int, /,
    ) -> None:  # fmt: skip
        """(logits, target, statistics, grad_loss) -> (grad_logits, grad_target)"""

    def pseudo_label_loss(
        self, inputs: tuple[Tensor, Tensor, Tensor | None], outputs: tuple[Tensor, Tensor, Tensor, Tensor],
        threshold: float, temperature: float, /,
    ) -> None:  # fmt: skip
        """(logits, target, weights) -> (loss, mask, mask_rate, row_state). A temperature of 0 takes the argmax."""

    def pseudo_label_loss_backward(
        self,
        inputs: tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor],
        outputs: tuple[Tensor],
        temperature: float,
        /,
    ) -> None:
        """(logits, target, weights, row_state, grad_loss) -> (grad_logits,)"""

    def temporal_ensemble(self, inputs: tuple[Tensor, Tensor, Tensor], outputs: tuple[Tensor], alpha: float, /) -> None:
        """(ensemble, logits, indices) -> (previous_rows,). Also updates `ensemble` in place."""

    def normalize_add(
        self, inputs: tuple[Tensor, Tensor, Tensor | None], outputs: tuple[Tensor, Tensor], radius: float, /
    ) -> None:
        """(x, direction, radius_factor) -> (perturbed, perturbation)"""
