import pytest
import torch
from torch import nn

from pyccr import TemporalEnsemble, ops
from tests.semi.networks import assert_identical, copy_state_dict


def test_the_second_visit_is_compared_with_the_first(device):
    ensemble, indices = TemporalEnsemble(10, 3).to(device), torch.tensor([7, 2])
    first, second = torch.randn(2, 2, 3, device=device)
    assert ensemble(first, indices).penalty == 0
    torch.testing.assert_close(ensemble(second, indices).penalty, ops.softmax_mse(second, first))
    expected = (0.24 * first.softmax(1) + 0.4 * second.softmax(1)) / (1 - 0.6**2)
    torch.testing.assert_close(ensemble.targets()[indices], expected)
    assert ensemble.targets().any(1).sum() == 2


def test_eval_mode_only_reads():
    ensemble, indices = TemporalEnsemble(4, 3), torch.arange(4)
    ensemble(torch.randn(4, 3), indices)
    before = copy_state_dict(ensemble)
    assert ensemble.eval()(torch.randn(4, 3), indices).penalty > 0
    assert_identical(ensemble.state_dict(), before)


def test_a_later_call_does_not_change_an_earlier_gradient():
    ensemble, indices, logits = TemporalEnsemble(4, 3), torch.arange(4), torch.randn(4, 3, requires_grad=True)
    ensemble(torch.randn(4, 3), indices)
    penalty = ensemble(logits, indices).penalty
    before = torch.autograd.grad(penalty, logits, retain_graph=True)
    ensemble(torch.randn(4, 3), indices)
    assert_identical(torch.autograd.grad(penalty, logits), before)


def test_resumes_exactly_even_after_a_cast_to_half():
    ensemble, loaded = TemporalEnsemble(6, 3), TemporalEnsemble(6, 3)
    batches = [(torch.randn(4, 3).bfloat16(), torch.randint(6, (4,))) for _ in range(6)]
    for batch in batches[:3]:
        ensemble(*batch)
    loaded.load_state_dict(ensemble.state_dict())
    nn.Sequential(loaded).bfloat16()
    for batch in batches[3:]:
        assert_identical(loaded(*batch), ensemble(*batch))
    assert_identical(loaded.state_dict(), ensemble.state_dict())


def test_compiles_as_one_graph(compiler):
    ensemble, reference = TemporalEnsemble(6, 3), TemporalEnsemble(6, 3)
    compiled = compiler(reference, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        batch = torch.randn(4, 3), torch.randint(6, (4,))
        assert_identical(compiled(*batch), ensemble(*batch))


def test_bad_input():
    with pytest.raises(ValueError, match="alpha must be below 1"):
        TemporalEnsemble(5, 3, alpha=1)
    with pytest.raises(ValueError, match="num_classes must be at least 2"):
        TemporalEnsemble(5, 1)
    with pytest.raises(ValueError, match="between 0 and 4, got 5"):
        TemporalEnsemble(5, 3)(torch.zeros(1, 3), torch.tensor([5]))
