"""Every kernel against its reference on random shapes, strides, dtypes, empty batches, NaN and inf."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from pyccr import Augment, ops

EXAMPLES = int(os.environ.get("PYCCR_EXAMPLES", 25))
SIDES = st.integers(1, 5) | st.sampled_from([7, 8, 9, 15, 16, 17, 33])
BATCHES = st.integers(0, 4)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def property_test(test):
    chosen = settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    return chosen(given(data=st.data())(test))


def tensor(data, shape, dtype, device, offset=0.0, special=True, grad=True):
    """Normal values in any order of axes, perhaps with gaps, a misaligned start, and one NaN or inf."""
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99), label="seed"))
    values = torch.randn(shape, generator=generator) + offset
    odd = data.draw(st.sampled_from([None, None, None, "nan", "inf", "-inf"]), label="special") if special else None
    if odd and values.numel():
        values.view(-1)[torch.randint(values.numel(), (), generator=generator)] = float(odd)
    order = data.draw(st.just(list(range(len(shape)))) | st.permutations(range(len(shape))), label="order")
    strides, extent = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = extent * data.draw(st.sampled_from([1, 1, 1, 1, 2]), label="gap")
        extent = strides[axis] * max(shape[axis], 1)
    memory = torch.empty(extent + 1, dtype=dtype, device=device)
    return (
        memory.as_strided(shape, strides, data.draw(st.integers(0, 1), label="start"))
        .copy_(values)
        .requires_grad_(grad)
    )


def assert_agrees(data, op, inputs):
    """Finite exactly where the float64 reference is, and close to it there."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    output, exact = op(*inputs), op(*wide)
    upstream = tensor(data, output.shape, output.dtype, output.device, special=False, grad=False)
    actuals = [output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream)]
    exacts = [exact, *torch.autograd.grad(exact, [x for x in wide if x.requires_grad], upstream.double())]
    for actual, expected in zip(actuals, exacts, strict=True):
        finite = expected.isfinite()
        assert torch.equal(actual.isfinite(), finite)
        scale = max([1.0, *expected[finite].abs().tolist()])
        tolerances = {"rtol": torch.finfo(actual.dtype).eps, "atol": 1e-5 * scale}
        torch.testing.assert_close(actual[finite].double(), expected[finite], **tolerances)


class TestPairedBatch:
    OP = "paired_batch"

    @property_test
    def test_agrees(self, backend, data):
        shape, dtype = data.draw(st.tuples(st.integers(1, 6), SIDES, SIDES)), data.draw(DTYPES)
        interleave, amount = data.draw(st.booleans()), st.sampled_from([0, 0, 1])
        sizes = [data.draw(BATCHES)] * 3 if interleave else [data.draw(BATCHES) for _ in range(3)]
        augment = Augment(
            shift=data.draw(st.floats(0, 0.95)),
            border=data.draw(st.sampled_from(["reflect", "zeros", "symmetric"])),
            cutout=data.draw(st.floats(0, 1)),
            **{name: data.draw(amount, label=name) for name in ("brightness", "saturation", "contrast", "noise")},
        )
        sources = [tensor(data, (n, *shape), dtype, backend) for n in sizes]
        draw = torch.rand(sizes[0] + sizes[1], 10, generator=torch.Generator().manual_seed(sum(shape))).to(backend)

        def op(real, fake, neighbor):
            return ops.paired_batch(real, fake, augment, neighbor=neighbor, draw=draw, interleave=interleave)

        assert_agrees(data, op, sources)


class TestL2Consistency:
    OP = "l2_consistency"

    @property_test
    def test_agrees(self, backend, data):
        shape, dtype = (data.draw(BATCHES), *data.draw(st.lists(SIDES, max_size=3))), data.draw(DTYPES)
        assert_agrees(data, ops.l2_consistency, [tensor(data, shape, dtype, backend) for _ in range(2)])


class TestModulate:
    OP = "modulate"

    @property_test
    def test_agrees(self, backend, data):
        window = data.draw(st.sampled_from([(1, 3), (2, 2), (3, 3), (3, 3), (4, 4), (7, 7), (9, 9), (5,), (3, 1, 3)]))
        shape, dtype = (data.draw(BATCHES), data.draw(SIDES), *window), data.draw(DTYPES)
        ramp = 4 * torch.arange(torch.Size(window).numel()).view(window) % 12  # keeps each deviation well above zero
        weight, axes = tensor(data, shape, dtype, backend, ramp), data.draw(st.sampled_from([1, 2]))
        assert_agrees(data, ops.modulate, [weight, *(tensor(data, shape[:axes], dtype, backend) for _ in range(2))])


class TestSpectralNorm:
    OP = "spectral_norm"

    @property_test
    def test_agrees(self, backend, data):
        shape = (data.draw(SIDES), data.draw(SIDES), *data.draw(st.lists(st.integers(1, 3), max_size=2)))
        dtype, schedule = data.draw(DTYPES), (data.draw(st.integers(0, 2)), data.draw(st.booleans()))
        weight = tensor(data, shape, dtype, backend, offset=4)
        vectors = [
            tensor(data, (n,), dtype, backend, 4, special=False, grad=False) / 8 for n in weight.flatten(1).shape
        ]
        assert_agrees(data, lambda *layer: ops.spectral_norm([layer], *schedule).weights[0], [weight, *vectors])


class TestSoftmaxLosses:
    OP = "softmax_losses"

    @pytest.mark.parametrize(("op", "operands"), [(ops.softmax_mse, 2), (ops.softmax_kl, 2), (ops.entropy, 1)])
    @property_test
    def test_agrees(self, backend, op, operands, data):
        shape = (data.draw(BATCHES), data.draw(SIDES), *data.draw(st.lists(st.integers(1, 5), max_size=2)))
        dtype = data.draw(DTYPES)
        assert_agrees(data, op, [tensor(data, shape, dtype, backend) for _ in range(operands)])


class TestNormalizeAdd:
    OP = "normalize_add"

    @property_test
    def test_agrees(self, backend, data):
        shape, dtype = (data.draw(BATCHES), *data.draw(st.lists(SIDES, max_size=3))), data.draw(DTYPES)
        inputs = [tensor(data, shape, dtype, backend), tensor(data, shape, dtype, backend, grad=False)]
        assert_agrees(data, lambda x, direction: ops.normalize_add(x, direction, 3).x, inputs)


class TestTemporalEnsemble:
    OP = "temporal_ensemble"

    @property_test
    def test_agrees(self, backend, data):
        indices = torch.tensor(data.draw(st.lists(st.integers(0, 4), max_size=6)), dtype=torch.int64, device=backend)
        logits, tables = tensor(data, (len(indices), data.draw(SIDES)), data.draw(DTYPES), backend), []
        start = tensor(data, (5, logits.shape[1]), torch.float32, backend, special=False, grad=False).softmax(1) / 2
        start[0] = 0

        def op(logits):
            tables.append(start.to(torch.promote_types(logits.dtype, torch.float32), copy=True))
            return ops.temporal_ensemble(tables[-1], logits, indices, 0.6)

        assert_agrees(data, op, [logits])
        torch.testing.assert_close(tables[0], tables[1].float(), equal_nan=True)
