"""Plain and transformed views of image batches, written as one tensor in one pass."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor

from pyccr import backends
from pyccr.checks import FLOAT_DTYPES, check_same_device, check_tensor, describe
from pyccr.ops.dispatch import Route, needs_dispatcher, register_operator, select_route
from pyccr.ops.gradients import Gradients, scatter_gradients
from pyccr.reference import paired_batch as reference
from pyccr.reference.paired_batch import ABSENT, DRAW_COLUMNS, BatchLayout, Transform, is_channels_last

IMAGE_DTYPES = (*FLOAT_DTYPES, torch.uint8)
MAX_PIXELS = 2**30  # the kernels count the pixels and the channels of an image in 32 bits

# A source's index, and its first row in the draw (None for the plain view).
type ViewIndex = tuple[int, int | None]

# On a GPU, contrast sums an image of more than half this size in parts of about this size.
_PART_BYTES, _MAX_PART_COUNT = 2**15, 512


class FusedAugment(Protocol):
    def check_batch(self, name: str, batch: Tensor) -> None: ...

    def join_views(
        self, sources: Sequence[Tensor], views: Sequence[ViewIndex], draw: Tensor, interleave: bool = False
    ) -> Tensor: ...


def paired_batch(
    real: Tensor,
    fake: Tensor,
    augment: FusedAugment,
    *,
    neighbor: Tensor | None = None,
    draw: Tensor | None = None,
    interleave: bool = False,
) -> Tensor:
    """real, fake, T(real), T(fake) and, if given, neighbor as one batch, in real's memory format.

    `draw` has real's rows, then fake's. With `interleave`, view v of sample b is row `b * views + v`.
    """
    if not hasattr(augment, "join_views"):
        raise TypeError(f"augment must be a pyccr.Augment, got {augment!r}")
    sources = (real, fake) if neighbor is None else (real, fake, neighbor)
    augment.check_batch("real", real)
    shape = real.shape
    for name, images in zip(("fake", "neighbor"), sources[1:]):
        check_tensor(name, images, IMAGE_DTYPES)
        if images.shape == shape and images.dtype is real.dtype and images.device == real.device:
            continue
        augment.check_batch(name, images)
        check_same_device(name, images, "real", real)
        if images.shape != shape and (interleave or images.shape[1:] != shape[1:]):
            rule = "shape to interleave" if interleave else "sample shape"
            raise ValueError(f"real and {name} must have the same {rule}, got {list(shape)} and {list(images.shape)}")
        if images.is_floating_point() != real.is_floating_point():
            raise TypeError(f"real and {name} cannot mix integers and floats, got {real.dtype} and {images.dtype}")
    views: list[ViewIndex] = [(0, None), (1, None), (0, 0), (1, shape[0]), (2, None)]
    draw = resolve_draw(draw, shape[0] + fake.shape[0], real)
    return augment.join_views(sources, views[: len(sources) + 2], draw, interleave)


def create_draw(sample_count: int, device: torch.device, column_count: int = len(DRAW_COLUMNS)) -> Tensor:
    return torch.rand(sample_count, column_count, device=device, dtype=torch.float32)


def resolve_draw(
    draw: Tensor | None, sample_count: int, images: Tensor, column_count: int = len(DRAW_COLUMNS)
) -> Tensor:
    if draw is None:
        return create_draw(sample_count, images.device, column_count)
    check_tensor("draw", draw, (torch.float32,))
    if draw.shape != (sample_count, column_count):
        raise ValueError(f"draw must be [{sample_count}, {column_count}], one row a sample, got {describe(draw)}")
    check_same_device("draw", draw, "the images", images)
    return draw.detach() if draw.requires_grad else draw


def join_views(
    sources: Sequence[Tensor],
    views: Sequence[ViewIndex],
    draw: Tensor,
    transform: Transform,
    interleave: bool = False,
) -> Tensor:
    """The views in order. The sources are validated images; each has at most one plain and one transformed view."""
    sample_counts, dtype, has_mixed_dtypes = [], sources[0].dtype, False
    for source in sources:
        sample_counts.append(source.shape[0])
        if source.dtype != dtype:
            dtype, has_mixed_dtypes = torch.promote_types(dtype, source.dtype), True
    if has_mixed_dtypes:
        sources = [source.to(dtype) for source in sources]
    plain_rows = [ABSENT] * len(sources)
    transformed_rows, draw_rows = plain_rows.copy(), plain_rows.copy()
    row_count = 0
    for view_index, (source_index, draw_row) in enumerate(views):
        first_row = view_index if interleave else row_count
        if draw_row is None:
            plain_rows[source_index] = first_row
        else:
            transformed_rows[source_index], draw_rows[source_index] = first_row, draw_row
        row_count = row_count + sample_counts[source_index]  # not +=: under jit.trace a size is a tensor
    row_step = len(views) if interleave else 1
    layout = BatchLayout(sample_counts, plain_rows, transformed_rows, draw_rows, row_step, row_count)
    route = select_route("paired_batch", (*sources, draw))
    if route is Route.KERNEL:
        return _run_forward(sources, draw, layout, transform)
    if route is Route.AUTOGRAD:
        return PairedBatch.apply(draw, layout, transform, *sources)
    if route is Route.OPERATOR:
        return _forward_operator(sources, draw, *layout, *transform)
    return reference.paired_batch(sources, draw, layout, transform)


def allocate_images(sample_count: int, template: Tensor) -> Tensor:
    _, channel_count, height, width = template.shape
    if is_channels_last(template):
        strides = height * width * channel_count, 1, width * channel_count, channel_count
        return template.new_empty_strided((sample_count, channel_count, height, width), strides)
    return template.new_empty(sample_count, channel_count, height, width)


def _allocate_partial_sums(batch: Tensor, draw: Tensor, layout: BatchLayout) -> Tensor | None:
    """Return a row for each sample and one for a counter, or None where one block sums a whole image."""
    if not layout.row_count or (batch.is_cpu and not backends.is_emulating_gpu()):
        return None
    part_count = min(round(batch.nbytes / layout.row_count / _PART_BYTES), _MAX_PART_COUNT)
    return draw.new_empty(sum(layout.sample_counts) + 1, part_count) if part_count else None


def _run_forward(sources: Sequence[Tensor], draw: Tensor, layout: BatchLayout, transform: Transform) -> Tensor:
    batch = allocate_images(layout.row_count, sources[0])
    partial_sums = _allocate_partial_sums(batch, draw, layout) if transform.contrast else None
    kernels = backends.get_kernels("paired_batch", draw.device)
    kernels.paired_batch((sources, draw.contiguous()), (batch, partial_sums), layout, transform)
    return batch


def _allocate_sources(batch: Tensor, layout: BatchLayout) -> list[Tensor]:
    return [allocate_images(sample_count, batch) for sample_count in layout.sample_counts]


def _run_adjoint(batch: Tensor, draw: Tensor, layout: BatchLayout, transform: Transform) -> list[Tensor]:
    sources = _allocate_sources(batch, layout)
    partial_sums = _allocate_partial_sums(batch, draw, layout) if transform.contrast else None
    kernels = backends.get_kernels("paired_batch", draw.device)
    kernels.paired_batch_adjoint((batch, draw.contiguous()), (sources, partial_sums), layout, transform)
    return sources


def _select_sources(layout: BatchLayout, is_selected: Sequence[bool]) -> BatchLayout:
    sample_counts, plain_rows, transformed_rows, draw_rows = (list(compress(x, is_selected)) for x in layout[:4])
    return BatchLayout(sample_counts, plain_rows, transformed_rows, draw_rows, layout.row_step, layout.row_count)


def _save_context(ctx: Any, draw: Tensor, layout: BatchLayout, transform: Transform) -> None:
    ctx.save_for_backward(draw)
    ctx.set_materialize_grads(False)
    ctx.layout, ctx.transform = layout, transform


def _compute_source_gradients(ctx: Any, grad_batch: Tensor | None, needs_source_grad: Sequence[bool]) -> Gradients:
    if grad_batch is None:
        return [None] * len(needs_source_grad)
    (draw,), layout, transform = ctx.saved_tensors, ctx.layout, ctx.transform
    if False in needs_source_grad:
        layout = _select_sources(layout, needs_source_grad)
    if needs_dispatcher((grad_batch, draw)):
        gradients = _adjoint_operator(grad_batch, draw, *layout, *transform)
    elif torch.is_grad_enabled():
        gradients = PairedBatchAdjoint.apply(grad_batch, draw, layout, transform)
    else:
        gradients = _run_adjoint(grad_batch, draw, layout, transform)
    return scatter_gradients(gradients, needs_source_grad)


def _compute_batch_gradient(ctx: Any, grad_sources: Gradients) -> Tensor | None:
    """Apply the forward's linear part. The rows of a source without a gradient are zero."""
    sources = [gradient for gradient in grad_sources if gradient is not None]
    if not sources:
        return None
    (draw,), transform = ctx.saved_tensors, ctx.transform._replace(brightness=0.0, noise=0.0)
    layout = _select_sources(ctx.layout, [gradient is not None for gradient in grad_sources])

    def apply_forward(sources: Sequence[Tensor], layout: BatchLayout) -> Tensor:
        if needs_dispatcher((*sources, draw)):
            return _forward_operator(sources, draw, *layout, *transform)
        return PairedBatch.apply(draw, layout, transform, *sources)

    views = zip((*layout.plain_rows, *layout.transformed_rows), (*layout.sample_counts, *layout.sample_counts))
    if sum(sample_count for first_row, sample_count in views if first_row != ABSENT) == layout.row_count:
        return apply_forward(sources, layout)
    batch = sources[0].new_zeros(layout.row_count, *sources[0].shape[1:])
    for source, sample_count, plain_row, transformed_row, draw_row in zip(sources, *layout[:4]):
        if plain_row != ABSENT:
            batch[plain_row :: layout.row_step][:sample_count] = source
        if transformed_row != ABSENT:
            view_layout = BatchLayout([sample_count], [ABSENT], [0], [draw_row], 1, sample_count)
            batch[transformed_row :: layout.row_step][:sample_count] = apply_forward([source], view_layout)
    return batch


class PairedBatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, draw: Tensor, layout: BatchLayout, transform: Transform, *sources: Tensor) -> Tensor:
        _save_context(ctx, draw, layout, transform)
        return _run_forward(sources, draw, layout, transform)

    @staticmethod
    def backward(ctx: Any, grad_batch: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *_compute_source_gradients(ctx, grad_batch, ctx.needs_input_grad[3:])


class PairedBatchAdjoint(torch.autograd.Function):
    """The adjoint of the forward's linear part. It ignores brightness and noise, which only add."""

    @staticmethod
    def forward(ctx: Any, batch: Tensor, draw: Tensor, layout: BatchLayout, transform: Transform) -> tuple[Tensor, ...]:
        _save_context(ctx, draw, layout, transform)
        return tuple(_run_adjoint(batch, draw, layout, transform))

    @staticmethod
    def backward(ctx: Any, *grad_sources: Tensor | None) -> tuple[Tensor | None, ...]:
        return _compute_batch_gradient(ctx, grad_sources), None, None, None


# A schema has no structs, so the operators take the fields of a BatchLayout and a Transform one by one.
_FIELDS_SCHEMA = (
    "SymInt[] sample_counts, SymInt[] plain_rows, SymInt[] transformed_rows, SymInt[] draw_rows, SymInt row_step, "
    "SymInt row_count, SymInt border, SymInt shift_y, SymInt shift_x, SymInt cutout_height, SymInt cutout_width, "
    "float flip, float brightness, float saturation, float contrast, float noise, float probability"
)


def _group_fields(fields: Sequence[Any]) -> tuple[BatchLayout, Transform]:
    layout_size = len(BatchLayout._fields)
    return BatchLayout(*fields[:layout_size]), Transform(*fields[layout_size:])


def _setup_operator_context(ctx: Any, output: Any, images: Any, draw: Tensor, *fields: Any) -> None:
    _save_context(ctx, draw, *_group_fields(fields))


_forward_operator: Callable[..., Tensor] = register_operator(
    f"paired_batch(Tensor[] sources, Tensor draw, {_FIELDS_SCHEMA}) -> Tensor",
    lambda sources, draw, *fields: _run_forward(sources, draw, *_group_fields(fields)),
    lambda sources, draw, *fields: allocate_images(_group_fields(fields)[0].row_count, sources[0]),
    setup_context=_setup_operator_context,
    backward=lambda ctx, grad_batch: [_compute_source_gradients(ctx, grad_batch, ctx.needs_input_grad[0])],
)
_adjoint_operator: Callable[..., list[Tensor]] = register_operator(
    f"paired_batch_adjoint(Tensor batch, Tensor draw, {_FIELDS_SCHEMA}) -> Tensor[]",
    lambda batch, draw, *fields: _run_adjoint(batch, draw, *_group_fields(fields)),
    lambda batch, draw, *fields: _allocate_sources(batch, _group_fields(fields)[0]),
    setup_context=_setup_operator_context,
    backward=lambda ctx, grad_sources: [_compute_batch_gradient(ctx, grad_sources)],
)
