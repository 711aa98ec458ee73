"""Mean Teacher (Tarvainen and Valpola, 2017)."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pyccr import checks
from pyccr.buffers import isolate_ddp_buffers
from pyccr.output_selection import Selector
from pyccr.pairing import Augmentation
from pyccr.pairing.views import View, has_batch_size
from pyccr.semi.classifier import ConsistencyRegularizer, ConsistencyResult
from pyccr.semi.ema import EMA, Decay, get_writable_tensors
from pyccr.semi.geometry import Geometry, create_views, materialize_input
from pyccr.semi.logits import check_input_batch
from pyccr.semi.losses import check_weights
from pyccr.semi.matching import use_original_modes

_BUCKET_BYTES = 2**26


class MeanTeacher(ConsistencyRegularizer):
    """Compares the student with a moving average of itself. Each gets its own augmentation; the teacher no gradient.

    Args:
        student: The model to train, with or without DDP, FSDP2 or `torch.compile` around it.
        decay: As for `EMA`: a number, or a function of the number of earlier updates.
        augment: An `Augment`, any function of a batch, or `None` for the model's own noise alone.
        target_augment: The teacher's transform, if it is not `augment`.
        buffers: As for `EMA`: "own", "copy" or "average".
        loss: "mse" or "kl", between the softmax outputs.
        select: A key, an index or a function that finds the logits in the model's output.
        class_dim: The class axis of the logits. It defaults to 1, except that 3-D logits need it.
        spatial_logits: Whether the other axes of dense logits are pixels, to align under flips and shifts.

    Example:
        >>> pair = pyccr.MeanTeacher(model, augment=pyccr.Augment())
        >>> out = pair(x)
        >>> (F.cross_entropy(out.logits, y) + 100 * out.penalty).backward()
        >>> optimizer.step()
        >>> pair.update()
    """

    def __init__(
        self,
        student: nn.Module,
        decay: Decay = 0.999,
        augment: Augmentation | None = None,
        *,
        target_augment: Augmentation | None = None,
        buffers: str = "own",
        loss: str = "mse",
        select: Selector = None,
        class_dim: int | None = None,
        spatial_logits: bool = True,
    ) -> None:
        super().__init__(augment, target_augment, loss, select, class_dim, spatial_logits)
        self.ema = EMA(student, decay, buffers=buffers)
        self.student = student
        self._outer_group: Any = None  # of a DistributedDataParallel around this module, from a forward to the update

    @property
    def teacher(self) -> nn.Module:
        """A plain fp32 copy of the student: the model to evaluate."""
        return self.ema.average

    @property
    def decay(self) -> Decay:
        return self.ema.decay

    @decay.setter
    def decay(self, value: Decay) -> None:
        self.ema.decay = value

    def forward(
        self,
        x: Tensor,
        *args: Any,
        unlabeled: slice | Tensor | None = None,
        penalty_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> ConsistencyResult:
        """Run the student and the teacher, each on `(augment(x), *args, **kwargs)`.

        Args:
            x: The batch, all of which the student gets.
            *args: Further arguments of the model.
            unlabeled: A slice or a boolean mask `[N]` of the rows that the teacher gets and the penalty covers.
            penalty_weights: A factor for each sample, or for each pixel of x. It may have the unlabeled rows alone.
            **kwargs: Further arguments of the model.
        """
        check_input_batch(x)
        check_weights(penalty_weights, x)
        rows = _resolve_rows(unlabeled, x)
        (view,), (geometry,) = create_views([View(x)], self.augment)
        student_x, draw, target_view = materialize_input(view), geometry.draw, View(x.detach(), args, kwargs)
        if rows is not None:
            target_view = target_view.map_samples(lambda tensor: tensor[rows])
            geometry = Geometry(geometry.augment, None if draw is None else draw[rows], *geometry[2:])
            if penalty_weights is not None and has_batch_size(penalty_weights, x.shape[0]):
                penalty_weights = penalty_weights[rows]
        teacher_x, teacher_args, teacher_kwargs = target_view.arguments
        runs_teacher = rows is None or teacher_x.shape[0] > 0
        target_augment = self.augment if self.target_augment is None else self.target_augment
        (view,), (target_geometry,) = create_views([View(teacher_x)], target_augment if runs_teacher else None)
        # The student may overwrite its input.
        teacher_x = teacher_x.clone() if target_augment is None else materialize_input(view)
        with isolate_ddp_buffers(self.student.modules()):
            output = self.student(student_x, *args, **kwargs)
        logits = self._extract_logits(output, x)
        compared = self._move_classes_first(logits, x)
        if runs_teacher:
            target_logits = self._extract_logits(self._run_teacher(teacher_x, teacher_args, teacher_kwargs), teacher_x)
        else:
            target_logits = logits[:0].detach()
        outer = DistributedDataParallel._active_ddp_module
        if outer is not None and torch.is_grad_enabled():
            self._outer_group = outer.process_group
        penalty = self._compute_penalty(
            compared if rows is None else compared[rows],
            self._move_classes_first(target_logits, teacher_x),
            geometry,
            target_geometry,
            penalty_weights,
        )
        return ConsistencyResult(logits, penalty, target_logits, output, draw)

    def _run_teacher(self, x: Tensor, args: Any, kwargs: Any) -> Any:
        """The teacher runs in the student's modes, layer by layer, and on the student's GAN Memory task."""
        pairs = self.ema.match_modules()
        with torch.no_grad(), use_original_modes(pairs), contextlib.ExitStack() as stack:
            for pair in pairs:
                if hasattr(type(pair.copy), "use_selection_of"):
                    stack.enter_context(pair.copy.use_selection_of(pair.original))  # type: ignore[operator]
            return self.ema(x, *args, **kwargs)

    def update(self) -> None:
        """Call it after each optimizer step. Under DDP every rank must, since it shares rank 0's teacher buffers."""
        self.ema.update()
        wrapper = self.student._modules.get("_orig_mod", self.student)
        group = wrapper.process_group if isinstance(wrapper, DistributedDataParallel) else self._outer_group
        self._outer_group = None
        if group is None:
            return
        buffers = [tensor for m in self.teacher.modules() for tensor in get_writable_tensors(m._buffers).values()]
        if buffers:
            dist._broadcast_coalesced(group, buffers, _BUCKET_BYTES, 0)


def _resolve_rows(unlabeled: object, x: Tensor) -> slice | Tensor | None:
    """Turn a mask into indices, so that a GPU is waited for at most once."""
    if unlabeled is None or isinstance(unlabeled, slice):
        return unlabeled
    if not isinstance(unlabeled, Tensor) or unlabeled.dtype != torch.bool:
        actual = checks.describe(unlabeled) if isinstance(unlabeled, Tensor) else repr(unlabeled)
        raise TypeError(f"unlabeled must be a slice or a boolean mask, got {actual}")
    if unlabeled.shape != x.shape[:1]:
        raise ValueError(f"unlabeled must be [{x.shape[0]}], with a value for each sample, got {list(unlabeled.shape)}")
    return unlabeled.nonzero()[:, 0]
