import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pyccr import VAT, AdversarialTraining, fuse_spectral_norm, ops
from tests.semi.networks import (
    Conditional,
    assert_identical,
    compute_gradients,
    copy_state_dict,
    create_classifier,
    create_images,
)


def normalize_samples(d):
    return F.normalize(d.flatten(1), eps=1e-300).view_as(d)


def call_seeded(model, x):
    torch.manual_seed(1)
    return model(x)


def compute_reference_vat(model, x, d, eps, iterations=1):
    target = call_seeded(model, x).detach().softmax(1)

    def compute_kl(r):
        return (target * (target.log() - call_seeded(model, x + r).log_softmax(1))).sum(1).mean()

    for _ in range(iterations):
        r = (1e-6 * normalize_samples(d)).requires_grad_()
        (d,) = torch.autograd.grad(compute_kl(r), r)
    return compute_kl(eps * normalize_samples(d)), eps * normalize_samples(d)


def count_calls(model):
    calls = []
    model.register_forward_pre_hook(lambda module, args: calls.append(module))
    return calls


@pytest.fixture(params=["vat", "adversarial"])
def method(request):
    """Either, as a function of (model, x, ...)."""
    if request.param == "vat":
        return VAT(1.5, entropy=1)
    attack = AdversarialTraining(1.5)
    return lambda model, x, *args, **kwargs: attack(model, x, torch.arange(len(x)) % 4, *args, **kwargs)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("iterations", [0, 1, 3])
def test_vat_equals_the_paper_in_float64(device, dense, iterations):
    model, x, d = (
        create_classifier(dense=dense).to(device).double(),
        create_images(6, device).double(),
        create_images(6, device).double(),
    )
    penalty, r = compute_reference_vat(model, x, d, 2, iterations)
    torch.manual_seed(1)
    out = VAT(2, iterations=iterations)(model, x, direction=d)
    actual = out.penalty, out.perturbation, compute_gradients(out.penalty, model)
    torch.testing.assert_close(actual, (penalty, r, compute_gradients(penalty, model)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("norm", ["l2", "sign"])
@pytest.mark.parametrize("soft", [False, True])
def test_adversarial_training_equals_the_paper(device, dense, norm, soft):
    model, x = create_classifier(dense=dense).to(device).double(), create_images(6, device).double().requires_grad_()
    y = torch.randn_like(model(x)).softmax(1)
    if not soft:
        y = y.argmax(1)
        y[0] = -100
    (g,) = torch.autograd.grad(F.cross_entropy(call_seeded(model, x), y), x)
    r = 0.5 * (normalize_samples(g) if norm == "l2" else g.sign())
    penalty = F.cross_entropy(call_seeded(model, x + r), y)
    torch.manual_seed(1)
    out = AdversarialTraining(0.5, norm)(model, x, y)
    torch.testing.assert_close((out.penalty, out.perturbation), (penalty, r))
    torch.testing.assert_close(*(torch.autograd.grad(loss, [x, model[0].weight]) for loss in (out.penalty, penalty)))


def test_entropy_is_of_the_clean_prediction_and_has_a_gradient():
    model, x, d = create_classifier(dropout=0), create_images(), create_images()
    expected = VAT(1)(model, x, direction=d).penalty + 0.5 * ops.entropy(model(x))
    expected_gradients = compute_gradients(expected, model)
    for logits in None, model(x), model(x).detach():
        out = VAT(1, entropy=0.5)(model, x, direction=d, logits=logits)
        torch.testing.assert_close(out.terms["vat"] + 0.5 * out.terms["entropy"], out.penalty)
        torch.testing.assert_close(
            (out.penalty, compute_gradients(out.penalty, model)), (expected, expected_gradients), rtol=0, atol=1e-3
        )


def test_preserves_gradients_and_buffers_between_two_backwards(method):
    model, x = create_classifier(), create_images()
    nn.utils.spectral_norm(model[0])
    model[-1].bias.requires_grad_(False)
    model(x).sum().backward()
    pending, hook_calls = model(x).sum(), []
    model[1].weight.register_hook(hook_calls.append)
    before = copy_state_dict(model), copy.deepcopy([p.grad for p in model.parameters()])
    out = method(model, x)
    assert_identical((model.state_dict(), [p.grad for p in model.parameters()]), before)
    assert not hook_calls and not model[-1].bias.requires_grad
    (pending + out.penalty).backward()


def test_probing_computes_no_weight_gradient_even_in_a_custom_function(method):
    needs_input_grad = []

    class Gain(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, gain: x * 1)
        backward = staticmethod(lambda ctx, grad: needs_input_grad.append(ctx.needs_input_grad) or (grad, None))

    model = create_classifier()
    method(lambda x: Gain.apply(model(x), model[-1].bias), create_images())
    assert needs_input_grad == [(True, False)]


def test_passes_share_every_random_draw_and_calls_do_not():
    model, draws = create_classifier(), []

    def run_noisy(x):
        draws.append((random.random(), torch.rand(1).item()))
        return model(x) * sum(draws[-1])

    assert VAT(0)(run_noisy, create_images()).penalty == VAT(0)(run_noisy, create_images()).penalty == 0
    assert len(draws) == 6 and len(set(draws[:3])) == 1 and len(set(draws)) == 2


@pytest.mark.parametrize(
    ("dropout", "extra_rows", "passes"), [(0, 0, 2), (0.3, 0, 3), (0, 3, 3)], ids=["repeatable", "dropout", "slice"]
)
def test_the_callers_logits_save_a_pass_and_never_change_the_result(dropout, extra_rows, passes):
    model, x, d = create_classifier(dropout=dropout), create_images(), create_images()
    logits = model(torch.cat([x, create_images(extra_rows)]))[:6]
    penalty, r = compute_reference_vat(copy.deepcopy(model).double(), x.double(), d.double(), 1)
    calls = count_calls(model)
    torch.manual_seed(1)
    out = VAT(1)(model, x, logits=logits, direction=d)
    assert len(calls) == passes
    assert F.cosine_similarity(out.perturbation.flatten(1), r.flatten(1)).min() > 0.99
    assert out.penalty.item() == pytest.approx(penalty.item(), rel=0.01)


ROW_SELECTIONS = {
    "mask": lambda model, batch: model(batch)[torch.arange(9) < 6],
    "clone": lambda model, batch: model(batch)[:6].clone(),
    "detached": lambda model, batch: model(batch)[:6].detach().clone(),
    "features": lambda model, batch: model[-1](model[:-1](batch).index_select(0, torch.arange(6))),
}


@pytest.mark.parametrize("name", ROW_SELECTIONS)
def test_logits_from_a_larger_batch_do_not_change_the_result(name):
    model, batch, d = create_classifier(dropout=0), create_images(9), create_images()
    expected = VAT(1)(model, batch[:6], direction=d)
    actual = VAT(1)(model, batch[:6], direction=d, logits=ROW_SELECTIONS[name](model, batch))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_confident_samples_keep_their_perturbation(method, dtype):
    model = create_classifier(norm=False, dropout=0).to(dtype)
    offsets = torch.eye(4, dtype=dtype)[torch.arange(6) % 4] * torch.tensor([[0], [5], [20], [60], [200], [1000]])
    out = method(lambda x: model(x) + offsets, create_images().to(dtype))
    assert out.penalty.isfinite() and out.perturbation.dtype == dtype
    torch.testing.assert_close(
        out.perturbation.float().flatten(1).norm(dim=1), torch.full((6,), 1.5), rtol=0.01, atol=0
    )


def test_masked_classes_and_blank_inputs():
    model, mask = create_classifier(norm=False), torch.tensor([0, 0, -torch.inf, 0])
    out = VAT(1, entropy=1)(lambda x: model(x) + mask, torch.zeros(3, 1, 8, 8))
    assert all(gradient.isfinite().all() for gradient in compute_gradients(out.penalty, model))
    torch.testing.assert_close(out.perturbation.flatten(1).norm(dim=1), torch.ones(3))


def test_autocast_gives_every_weight_its_gradient(method):
    model = create_classifier()
    with torch.autocast("cpu"):
        loss = method(model, create_images()).penalty
    assert loss.dtype == torch.float32 and all(gradient.any() for gradient in compute_gradients(loss, model))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_without_gradients(method, mode):
    model, x = create_classifier(), create_images()
    expected = call_seeded(lambda x: method(model, x), x)
    with mode():
        out = call_seeded(lambda x: method(model, x.clone()), x)
    assert_identical(out, expected)
    assert not out.penalty.requires_grad and all(p.requires_grad for p in model.parameters())


def test_inference_tensors_in_arguments_and_closures(method):
    model, results = create_classifier(), []
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            torch.manual_seed(1)
            x, masks, gain = create_images(), {"input": create_images()}, torch.rand(4)
            results.append(method(lambda x, masks, gain=gain: model(x * masks["input"]) * gain, x, masks))
    assert_identical(*results)


def test_backward_hooks_see_only_the_callers_backward(method):
    model, calls = create_classifier(), []
    model[-1].register_forward_hook(lambda layer, *_: calls.append("forward") if layer.weight.requires_grad else None)
    model[-1].register_full_backward_pre_hook(lambda *_: calls.append("before"))
    model[-1].register_full_backward_hook(lambda *_: calls.append("after"))
    method(model, create_images()).penalty.backward()
    assert calls.count("forward") == calls.count("before") == calls.count("after") > 0


def test_extra_arguments_and_a_model_that_overwrites_its_input(method):
    model, x, offsets = Conditional(), create_images(), torch.randn(6, 4)
    expected = call_seeded(lambda x: method(lambda x: 2 * model.body(x + 1) + offsets, x), x)
    model.register_forward_pre_hook(lambda module, args: (args[0].add_(1), args[1]))
    assert_identical(call_seeded(lambda x: method(model, x, offsets, gain=2), x), expected)


def test_a_fused_spectral_norm_acts_like_torchs(method):
    model, x, results = create_classifier(), create_images(), []
    for layer in model[0], model[-1]:
        nn.utils.parametrizations.spectral_norm(layer)
    for variant in model, fuse_spectral_norm(copy.deepcopy(model)):
        variant(x)
        penalty = call_seeded(functools.partial(method, variant), x).penalty
        penalty.backward()
        results.append([penalty, variant.state_dict(), {name: p.grad for name, p in variant.named_parameters()}])
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


def test_a_checkpointed_model(method):
    model, x = create_classifier(), create_images()
    before, expected = copy_state_dict(model), call_seeded(lambda x: method(model, x), x)
    out = call_seeded(lambda x: method(lambda x: checkpoint(model, x, use_reentrant=False), x), x)
    assert_identical((out, model.state_dict()), (expected, before))
    assert_identical(compute_gradients(out.penalty, model), compute_gradients(expected.penalty, model))
    assert_identical(model.state_dict(), before)


def test_only_the_callers_checkpointed_pass_updates_statistics(method):
    def run_nested(x):
        return checkpoint(lambda x: model[2:](checkpoint(model[1], model[0](x), **options)), x, **options)

    model, x, options = create_classifier(), create_images(), {"use_reentrant": False}
    initial = copy_state_dict(model)
    run_nested(x).sum().backward()
    expected = copy_state_dict(model)
    model.load_state_dict(initial)
    (run_nested(x).sum() + method(run_nested, x).penalty).backward()
    assert_identical(model.state_dict(), expected)


def test_a_compiled_model_or_step(method, compiler):
    model, x = create_classifier(), create_images()

    def step(x, model=model):
        return method(model, x).penalty

    expected, compiled = compute_gradients(call_seeded(step, x), model), compiler(model, backend="aot_eager")
    for variant in compiler(step, backend="aot_eager"), lambda x: step(x, compiled):
        torch.testing.assert_close(compute_gradients(call_seeded(variant, x), model), expected, rtol=0, atol=1e-3)


def test_an_empty_batch_adds_nothing(method):
    assert method(create_classifier(), create_images(0)).penalty == 0


def test_error_in_the_model_preserves_its_state(method):
    model = create_classifier()
    before = copy_state_dict(model)
    with pytest.raises(ValueError, match="no gradient in x"):
        method(lambda x: model(x).detach(), create_images())
    assert_identical(model.state_dict(), before)
    assert all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model, x: VAT(-1), ValueError, "eps must be finite and at least 0"),
        (lambda model, x: VAT(1, xi=0), ValueError, "xi must be above 0"),
        (lambda model, x: VAT(1)(model, x.byte()), TypeError, "x must have one of .* got torch.uint8"),
        (lambda model, x: VAT(1)(model, x, logits=torch.zeros(5, 4)), ValueError, r"\[6, K\].*got \[5, 4\]"),
        (lambda model, x: VAT(1)(model, x, logits=torch.zeros(6, 3)), ValueError, r"\[6, 4\], got \[6, 3\]"),
        (lambda model, x: AdversarialTraining(1, "l1"), ValueError, "norm must be one of"),
        (lambda model, x: AdversarialTraining(1)(model, x, torch.arange(6)), ValueError, "between 0 and 3.*got 4"),
        (lambda model, x: AdversarialTraining(1)(model, x, torch.zeros(6, 1).long()), ValueError, r"y must be \[6\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(create_classifier(), create_images())
