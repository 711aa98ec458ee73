import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pyccr import Augment, FixMatch, RandAugment


def create_model(device="cpu"):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(144, 3)
    return nn.Sequential(*layers).to(device)


@pytest.mark.parametrize("temperature", [None, 0.4])
def test_equals_the_usual_loop(device, temperature):
    model, x = create_model(device), torch.rand(16, 3, 8, 8, device=device)
    reference_model, weak, strong = copy.deepcopy(model), Augment(), nn.Sequential(Augment(), RandAugment())
    torch.manual_seed(1)
    result = FixMatch(weak, strong, 0.45, temperature=temperature)(model, x)
    torch.manual_seed(1)
    weak_x, strong_x = weak(x), strong(x)
    target_logits, logits = reference_model(weak_x).detach(), reference_model(strong_x)
    confidence, labels = target_logits.softmax(1).max(1)
    labels, mask = labels if temperature is None else (target_logits / temperature).softmax(1), confidence >= 0.45
    penalty = (F.cross_entropy(logits, labels, reduction="none") * mask).mean()
    assert 0 < mask.sum() < len(x)
    torch.testing.assert_close(result[:5], (logits, penalty, target_logits, mask, mask.float().mean()))
    gradients = torch.autograd.grad(result.penalty, list(model.parameters()))
    torch.testing.assert_close(gradients, torch.autograd.grad(penalty, list(reference_model.parameters())))
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_a_pair_of_views_gets_no_transform():
    model, (weak_x, strong_x) = create_model().eval(), torch.rand(2, 4, 3, 8, 8)
    result = FixMatch(Augment(), RandAugment(), 0)(model, [weak_x, strong_x])
    torch.testing.assert_close(result.penalty, F.cross_entropy(model(strong_x), model(weak_x).argmax(1)))


def test_transforms_and_models_may_work_in_place():
    linear, x = nn.Linear(4, 3), torch.randn(5, 4)
    expected = FixMatch(None, None, 0)(lambda x: linear(2 * x), (x, x + 1))
    result = FixMatch(None, lambda x: x.add_(1), 0)(lambda x: linear(x.mul_(2)), x)
    torch.testing.assert_close(result[:3], expected[:3])


def test_weights_get_their_gradient_under_autocast():
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    with torch.autocast("cpu", torch.bfloat16):
        result = FixMatch(None, torch.neg, 0)(model, x)
        assert torch.is_autocast_cache_enabled()
    assert result.penalty.dtype == torch.float32
    assert torch.autograd.grad(result.penalty, model.weight)[0].any()


def test_dense_logits_are_compared_pixel_by_pixel():
    model, x = nn.Conv2d(2, 3, 1), torch.randn(6, 2, 1, 1).expand(6, 2, 8, 8) + torch.randn(6, 2, 8, 8)
    augment = Augment(shift=2, border="zeros")
    torch.manual_seed(1)
    result = FixMatch(augment, augment, 0.5)(model, x)
    torch.manual_seed(1)
    weak_draw, strong_draw = augment.draw(x), augment.draw(x)
    pixels = torch.arange(64).view(1, 8, 8).expand(6, 8, 8)
    weak_pixels, strong_pixels = (augment.apply_geometry(pixels, draw, -1) for draw in (weak_draw, strong_draw))
    is_shared = torch.stack(list(map(torch.isin, strong_pixels, weak_pixels))) & (strong_pixels >= 0)
    confidence = result.logits.softmax(1).amax(1)  # a pointwise model predicts the same for a pixel in both views
    mask = is_shared & (confidence >= 0.5)
    assert torch.equal(result.confidence_mask, mask) and 0 < mask.sum() < is_shared.sum() < is_shared.numel()
    torch.testing.assert_close(result.penalty, -confidence.log()[mask].sum() / is_shared.sum())
    torch.testing.assert_close(result.mask_rate, mask.sum() / is_shared.sum())


def test_tokens_take_a_class_axis_and_weights():
    model, x, weights = nn.Linear(4, 5), torch.randn(3, 6, 4), torch.rand(3, 6)
    x[0, 0], weights[0, 0] = torch.inf, 0
    result = FixMatch(None, torch.neg, 0, class_dim=-1)(model, x, penalty_weights=weights)
    losses = F.cross_entropy(model(-x).mT, model(x).argmax(2), reduction="none") * weights
    torch.testing.assert_close(result.penalty, losses.nansum() / 18)
    assert torch.equal(result.confidence_mask, weights > 0)


def test_an_empty_batch_adds_no_loss():
    result = FixMatch(Augment(), RandAugment())(create_model().eval(), torch.rand(0, 3, 8, 8))
    assert (result.penalty.item(), result.mask_rate.item()) == (0, 0)


def test_compiles_as_one_graph_and_pickles(compiler):
    model, x = create_model(), torch.rand(8, 3, 8, 8)
    fixmatch = FixMatch(Augment(), nn.Sequential(Augment(), RandAugment()), 0.4)
    results = []
    for module in pickle.loads(pickle.dumps(fixmatch)), compiler(fixmatch, backend="aot_eager", fullgraph=True):
        torch.manual_seed(1)
        penalty = module(model, x).penalty
        results.append((penalty, torch.autograd.grad(penalty, list(model.parameters()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: FixMatch(None, None, 95), "threshold must be between 0 and 1"),
        (lambda x: FixMatch(None, RandAugment), "strong_augment must be a function or a module"),
        (lambda x: FixMatch(None, None)(create_model(), (x, x, x)), "pair .* got 3 items"),
        (lambda x: FixMatch(None, None)(create_model(), (x, x[1:])), "same batch size, got 4 and 3"),
        (lambda x: FixMatch(None, RandAugment())(nn.Conv2d(3, 3, 1), x), "moves pixels with a RandAugment"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.rand(4, 3, 8, 8))
