import copy

import pytest
import torch
import torch.nn.functional as F

from pyccr import Augment, PiModel, ops
from tests.semi.networks import Conditional, compute_gradients, create_classifier, create_images


def test_equals_two_separate_calls(device):
    model, x, augment = create_classifier(dropout=0).to(device), create_images(device=device), Augment(noise=0.3)
    reference = copy.deepcopy(model)
    torch.manual_seed(1)
    out = PiModel(augment)(model, x)
    torch.manual_seed(1)
    first, second = (reference(view) for view in augment(torch.cat([x, x])).chunk(2))
    expected = F.mse_loss(first.softmax(1), second.softmax(1))
    torch.testing.assert_close([out.logits, out.target_logits, out.penalty], [first, second, expected])
    torch.testing.assert_close(compute_gradients(out.penalty, model), compute_gradients(expected, reference))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_dropout_alone_gives_a_penalty():
    assert PiModel(None)(create_classifier(), create_images()).penalty > 0


def test_extra_arguments_and_structured_outputs():
    model, x, offsets = Conditional(), create_images(), torch.randn(6, 4)
    out = PiModel(lambda x: x + 1)(model, x, offsets, gain=2)
    torch.testing.assert_close(out.output, model(x + 1, offsets, gain=2))
    assert out.logits is out.output["logits"]
    assert PiModel(None, select="features")(model, x, offsets, gain=2).logits.shape == (6, 64)


def test_dense_logits_without_geometric_transform():
    model, x = create_classifier(dense=True), create_images()
    out = PiModel(Augment(flip=0, shift=0, noise=0.1), loss="kl")(model, x)
    assert out.logits.shape == (6, 4, 8, 8) and out.penalty == ops.softmax_kl(out.logits, out.target_logits) > 0


def test_compiles_as_one_graph(compiler):
    model, x, pi = create_classifier(dropout=0), create_images(), PiModel(Augment())
    results = []
    for call in compiler(pi, fullgraph=True, backend="aot_eager"), pi:
        torch.manual_seed(1)
        results.append(compute_gradients(call(model, x).penalty, model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PiModel(Augment), TypeError, "augment must be a function or a module"),
        (lambda: PiModel(None, loss="l1"), ValueError, "loss must be one of 'mse', 'kl'"),
        (
            lambda: PiModel(None)(create_images(), create_classifier()),
            TypeError,
            "model must be a function or a module",
        ),
        (lambda: PiModel(None)(create_classifier(), [create_images()]), TypeError, "x must be a tensor, got list"),
        (
            lambda: PiModel(None)(lambda x: x[:, 0, 0, :1], create_images()),
            ValueError,
            r"two classes or more, got \[6, 1\]",
        ),
        (lambda: PiModel(None)(lambda x: (x, x), create_images()), ValueError, "Pass select="),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
