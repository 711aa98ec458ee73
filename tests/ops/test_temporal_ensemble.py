import importlib
import math

import pytest
import torch

from pyccr import ops
from tests.ops.compare import LAYOUTS, KernelCalls, assert_higher_derivatives_match, assert_rounds_to

OP = "temporal_ensemble"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on inf - inf


class Paper:
    """The paper's formulas, a sample at a time in float64."""

    def __init__(self, samples, classes, alpha):
        self.table, self.visits, self.alpha = torch.zeros(samples, classes).double(), [0] * samples, alpha

    def step(self, logits, indices):
        p, loss = logits.softmax(1), 0 * logits.sum()
        for row, index in zip(p, indices.tolist()):
            if self.visits[index]:
                loss = loss + (row - self.table[index] / (1 - self.alpha ** self.visits[index])).square().sum()
        for index in set(indices.tolist()):
            self.table[index] = self.alpha * self.table[index] + (1 - self.alpha) * p[indices == index].detach().mean(0)
            self.visits[index] += 1
        return loss / logits.numel()


def assert_follows_the_paper(device, samples, batch, classes, dtype=torch.float32, layout="contiguous"):
    memory = torch.full((samples + 2, classes + 2), 7.0, device=device)
    table, paper = memory[1:-1, 1:-1].zero_(), Paper(samples, classes, 0.6)
    for _ in range(3):
        logits = LAYOUTS[layout](2 * torch.randn(batch, classes, device=device).to(dtype)).requires_grad_()
        indices = LAYOUTS[layout](torch.randint(samples, (batch,), device=device))
        exact = logits.detach().double().cpu().requires_grad_()
        loss, expected = ops.temporal_ensemble(table, logits, indices, 0.6), paper.step(exact, indices.cpu())
        assert_rounds_to(loss, expected)
        assert_rounds_to(torch.autograd.grad(loss, logits)[0], torch.autograd.grad(expected, exact)[0])
        assert_rounds_to(table, paper.table)
    assert memory.eq(7).sum() == memory.numel() - table.numel()


def test_follows_the_paper_with_repeats_and_unvisited_rows(backend, dtype):
    assert_follows_the_paper(backend, 12, 9, 10, dtype)


@pytest.mark.parametrize(("classes", "layout"), [(2, "permuted"), (37, "sliced"), (1100, "contiguous")])
def test_shapes_and_layouts(backend, classes, layout):
    assert_follows_the_paper(backend, 5, 4, classes, layout=layout)


def test_any_thread_count_gives_the_same_bits():
    logits, indices, threads, tables = torch.randn(500, 100), torch.randint(200, (500,)), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            tables.append(torch.zeros(200, 100))
            ops.temporal_ensemble(tables[-1], logits, indices, 0.6)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*tables)


def test_a_prediction_that_is_not_finite_is_left_out_of_the_table(backend):
    table = torch.zeros(3, 2, device=backend)
    logits = torch.tensor([[math.inf, 0], [0, 0], [math.nan, 0], [-math.inf, 0]], device=backend)
    assert ops.temporal_ensemble(table, logits, torch.tensor([0, 0, 1, 2]), 0.5).isnan()
    assert table.tolist() == [[0.25, 0.25], [0, 0], [0, 0.5]]


def test_alpha_of_one_only_reads_and_has_higher_derivatives(backend):
    table = torch.rand(4, 3, device=backend)
    table[1] = 0
    before, indices = table.clone(), torch.tensor([3, 1, 0], dtype=torch.int32)
    logits = torch.randn(3, 3, device=backend, requires_grad=True)
    assert_higher_derivatives_match(lambda x: ops.temporal_ensemble(table, x.square(), indices, 1), [logits])
    assert torch.equal(table, before)


def test_an_empty_batch_gives_zero(backend):
    table = torch.zeros(4, 3, device=backend)
    assert ops.temporal_ensemble(table, table[:0] + 1, torch.zeros(0).long(), 0.6) == 0


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_an_index_out_of_range_raises_before_any_write(backend, index):
    table = torch.zeros(4, 3, device=backend)
    with pytest.raises(ValueError, match=f"between 0 and 3, got {index}"):
        ops.temporal_ensemble(table, torch.randn(2, 3, device=backend), torch.tensor([0, index]), 0.6)
    assert not table.any()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion ends the CUDA context")
@pytest.mark.parametrize("index", [-1, 4])
def test_the_triton_kernel_asserts_and_skips_an_index_out_of_range(index, monkeypatch):
    language, asserted = pytest.importorskip("triton.language"), []
    monkeypatch.setattr(language, "device_assert", lambda holds, message: asserted.append(bool(holds)))
    memory = torch.zeros(6, 3)
    inputs = memory[1:5], torch.zeros(2, 3), torch.tensor([0, index])
    importlib.import_module(f"pyccr.kernels.{OP}").temporal_ensemble(inputs, (torch.empty(2, 3),), 0.5)
    assert asserted == [True, False] and memory.any(1).tolist() == [False, True, False, False, False, False]


def test_opcheck(device):
    with KernelCalls() as kernels:
        ops.temporal_ensemble(torch.rand(5, 3, device=device), torch.randn(3, 3, device=device), torch.arange(3), 0.6)
    assert kernels.names == ["temporal_ensemble", "softmax_losses"]
    assert set(torch.library.opcheck(*kernels.calls[0]).values()) == {"SUCCESS"}


def test_compiles_as_one_graph(device, compiler):
    compiled, results = compiler(ops.temporal_ensemble, fullgraph=True), []
    batches = [(torch.randn(4, 3, device=device, requires_grad=True), torch.randint(5, (4,))) for _ in range(3)]
    for op in ops.temporal_ensemble, compiled:
        table = torch.zeros(5, 3, device=device)
        losses = [op(table, logits, indices, 0.6) for logits, indices in batches]
        results.append([table, losses, torch.autograd.grad(sum(losses), [logits for logits, _ in batches])])
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="between 0 and 4, got 7"):
        compiled(table, batches[0][0], torch.tensor([0, 1, 7, 2]), 0.6)


@pytest.mark.parametrize(
    ("logits", "indices", "error", "message"),
    [
        (torch.zeros(2, 4), torch.arange(2), ValueError, r"logits must be \[N, 3\].*got \[2, 4\]"),
        (torch.zeros(2, 3, 5), torch.arange(2), ValueError, "one row a sample"),
        (torch.zeros(2, 3), torch.arange(3), ValueError, r"indices must be \[2\].*got \[3\]"),
        (torch.zeros(2, 3), torch.ones(2), TypeError, "indices must have one of"),
        (torch.zeros(2, 3, device="meta"), torch.arange(2), ValueError, "logits is on meta but the ensemble is on cpu"),
    ],
)
def test_bad_input(logits, indices, error, message):
    with pytest.raises(error, match=message):
        ops.temporal_ensemble(torch.zeros(5, 3), logits, indices, 0.6)


@pytest.mark.gpu
def test_pinned_indices_may_be_overwritten_after_the_call():
    table, logits = torch.zeros(12, 3, device="cuda"), torch.randn(4, 3, device="cuda")
    indices = torch.arange(4).pin_memory()
    ops.temporal_ensemble(table.clone(), logits, indices, 0.6)  # compiles the kernels
    torch.cuda._sleep(200_000_000)  # the transfers queue up behind it
    for first_index in 0, 4, 8:
        indices.copy_(torch.arange(first_index, first_index + 4))
        ops.temporal_ensemble(table, logits, indices, 0.6)
    assert table.any(1).all()
