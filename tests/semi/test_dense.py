"""Dense logits, the class axis, penalty weights and the teacher's rows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from pyccr import VAT, AdversarialTraining, Augment, MeanTeacher, PiModel, TemporalEnsemble
from tests.semi.networks import Conditional, assert_identical, compute_gradients, create_classifier, create_images


@pytest.fixture(params=["pi_model", "mean_teacher"])
def create_method(request):
    """Return a function of (model, augment, **options), which returns the method as a function of the batch."""

    def create(model, augment, **options):
        if request.param == "mean_teacher":
            return MeanTeacher(model, augment=augment, **options)
        pi_model = PiModel(augment, **options)
        return lambda *args, **kwargs: pi_model(model, *args, **kwargs)

    return create


def compute_position_losses(loss, logits, target):
    if loss == "mse":
        return (logits.softmax(1) - target.softmax(1)).square().mean(1)
    return (target.softmax(1) * (target.log_softmax(1) - logits.log_softmax(1))).sum(1)


class PixelTracer(nn.Module):
    """Returns its input as the last two classes. Channel 0 holds each pixel's row and channel 1 its column, from 1."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3, padding=1)

    def forward(self, x):
        return {"logits": torch.cat([5 * self.conv(x.sin()) + 5, x], 1)}


def locate_pixels(coordinates):
    """Return the position of each (row, column) in a view. The true copy is the one in the largest ordered block."""
    rows, columns = coordinates[0].amax(1).tolist(), coordinates[1].amax(0).tolist()

    def locate(values):
        blocks = [
            range(start, end)
            for start in range(len(values))
            for end in range(start + 1, len(values) + 1)
            if min(values[start:end]) > 0 and {values[k + 1] - values[k] for k in range(start, end - 1)} in ({1}, {-1})
        ]
        return {int(values[k]) - 1: k for k in max(blocks, key=len)}

    return {(r, c): (i, j) for r, i in locate(rows).items() for c, j in locate(columns).items()}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("border", "loss"), [("zeros", "mse"), ("reflect", "kl"), ("symmetric", "mse")])
def test_penalty_is_the_mean_over_pixels_in_both_views(device, create_method, border, loss, weighted):
    model, weights = PixelTracer().to(device), torch.rand(4, 7, 9, device=device)
    x = torch.stack(torch.meshgrid(torch.arange(1.0, 8), torch.arange(1.0, 10), indexing="ij")).repeat(4, 1, 1, 1)
    method = create_method(model, Augment(shift=2, border=border), loss=loss)
    out, terms = method(x.to(device), penalty_weights=weights if weighted else None), []
    for logits, target, sample_weights in zip(out.logits, out.target_logits, weights):
        positions, target_positions = locate_pixels(logits[3:]), locate_pixels(target[3:])
        shared = sorted(positions.keys() & target_positions.keys())
        pairs = [
            maps[:, *torch.tensor([index[pixel] for pixel in shared]).T].T
            for maps, index in ((logits, positions), (target, target_positions))
        ]
        terms.append(
            compute_position_losses(loss, *pairs) * (sample_weights[*torch.tensor(shared).T] if weighted else 1)
        )
    expected = torch.cat(terms).mean()
    assert_close(out.penalty, expected)
    actual_gradients = torch.autograd.grad(out.penalty, out.logits, retain_graph=True)
    assert_close(actual_gradients, torch.autograd.grad(expected, out.logits))


ALIGNED_TRANSFORMS = {
    "augment": lambda: {"augment": Augment()},
    "sequential": lambda: {"augment": nn.Sequential(nn.Tanh(), nn.Sequential(Augment()), Augment(0, 0))},
    "compiled": lambda: {"augment": torch.compile(Augment(), backend="eager")},
    "target_only": lambda: {"augment": None, "target_augment": Augment()},
    "student_only": lambda: {"augment": Augment(), "target_augment": nn.Identity()},
    "different": lambda: {"augment": Augment(1, 0), "target_augment": Augment(0, 3, "zeros")},
}


@pytest.mark.parametrize("name", ALIGNED_TRANSFORMS)
def test_pointwise_model_has_no_penalty(create_method, name):
    out = create_method(nn.Conv2d(1, 4, 1), **ALIGNED_TRANSFORMS[name]())(create_images())
    assert out.penalty < 1e-12 and not torch.allclose(out.logits, out.target_logits)


@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv1d, (5, 2, 16)), (nn.Conv3d, (5, 2, 3, 8, 6))])
def test_signals_and_volumes_are_aligned(create_method, layer, shape):
    augment = Augment(shift=2, spatial_dims=len(shape) - 2)
    out = create_method(layer(2, 4, 1), augment, class_dim=1)(torch.randn(shape))
    assert out.penalty < 1e-12 and not torch.allclose(out.logits, out.target_logits)


def test_three_dimensional_batch_is_not_taken_for_one_image(create_method):
    with pytest.raises(ValueError, match=r"got \[8, 3, 16\]"):
        create_method(nn.Sequential(nn.Flatten(), nn.Linear(48, 4)), Augment())(torch.randn(8, 3, 16))


def test_draw_moves_labels_into_the_frame_of_the_logits(create_method):
    augment, labels = Augment(shift=2, border="zeros"), torch.randint(3, (6, 8, 8))
    out = create_method(nn.Identity(), augment)(F.one_hot(labels).movedim(3, 1).float())
    expected = out.logits.argmax(1).masked_fill(out.logits.sum(1) == 0, -100)
    assert torch.equal(augment.apply_geometry(labels, out.draw, fill=-100), expected)


def test_flip_aligns_logits_of_a_lower_resolution(create_method):
    model = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(1, 4, 1))
    assert create_method(model, Augment(shift=0))(create_images()).penalty < 1e-12


@pytest.mark.parametrize(
    ("head", "augment", "message"),
    [
        (nn.Flatten(2), Augment(), r"do not end in the size \[8, 8\]"),
        (nn.AvgPool2d(2), Augment(), r"do not end in the size \[8, 8\]"),
        (nn.Identity(), lambda x, augment=Augment(): augment(x), "Augment whose draw is not known"),  # noqa: B008
        (nn.Identity(), nn.Sequential(Augment(), Augment()), "Augment whose draw is not known"),
    ],
)
def test_logits_that_cannot_be_aligned_are_an_error(create_method, head, augment, message):
    model = nn.Sequential(nn.Conv2d(1, 4, 1), head)
    with pytest.raises(ValueError, match=message):
        create_method(model, augment, class_dim=1)(create_images())
    out = create_method(model, augment, class_dim=1, spatial_logits=False)(create_images())
    assert_close(out.penalty, compute_position_losses("mse", out.logits, out.target_logits).mean())


@pytest.mark.parametrize("target_augment", [None, nn.Identity(), torch.sin])
def test_compiles_as_one_graph(compiler, target_augment):
    pair = MeanTeacher(create_classifier(dropout=0, dense=True), augment=Augment(), target_augment=target_augment)
    x, weights, results = create_images(), torch.rand(6, 8, 8), []
    for call in compiler(copy.deepcopy(pair), fullgraph=True, backend="aot_eager"), pair:
        torch.manual_seed(1)
        results.append(call(x, unlabeled=slice(2, None), penalty_weights=weights).penalty)
    assert_close(*results)


@pytest.mark.parametrize("augment", [lambda x: x.add_(torch.randn_like(x)), nn.Dropout(inplace=True)])
def test_in_place_transform_leaves_the_batch_unchanged(create_method, augment):
    x = create_images()
    expected = x.clone()
    assert create_method(create_classifier(dropout=0), augment)(x).penalty > 0
    assert torch.equal(x, expected)


def test_model_that_overwrites_its_input(create_method):
    model = nn.Sequential(nn.LeakyReLU(inplace=True), create_classifier(dropout=0))
    assert create_method(model, None)(create_images()).penalty < 1e-12


def run_method(name, model, x, labels, weights=None, **options):
    torch.manual_seed(1)
    if name == "pi_model":
        return PiModel(lambda x: x + torch.randn_like(x), **options)(model, x, penalty_weights=weights).penalty
    if name == "mean_teacher":
        pair = MeanTeacher(model, augment=lambda x: x + torch.randn_like(x), loss="kl", **options)
        return pair(x, penalty_weights=weights).penalty
    if name == "vat":
        return VAT(1, entropy=1, **options)(model, x, penalty_weights=weights).penalty
    return AdversarialTraining(1, **options)(model, x, labels, penalty_weights=weights).penalty


class TokenClassifier(nn.Module):
    def __init__(self, postprocess=lambda logits: logits):
        super().__init__()
        torch.manual_seed(2)
        self.layers, self.postprocess = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4)).double(), postprocess

    def forward(self, x):
        return {"logits": self.postprocess(self.layers(x))}


METHODS = ["pi_model", "mean_teacher", "vat", "adversarial", "adversarial_soft"]


def create_tokens(name):
    x = torch.randn(3, 5, 6, dtype=torch.float64)
    return x, x[..., :4].softmax(2) if name == "adversarial_soft" else torch.randint(4, (3, 5))


@pytest.mark.parametrize("name", METHODS)
def test_class_dim(name):
    x, labels = create_tokens(name)
    channels_first = TokenClassifier(lambda logits: logits.mT)
    expected = run_method(name, channels_first, x, labels.mT if labels.ndim == 3 else labels, class_dim=1)
    assert_close([run_method(name, TokenClassifier(), x, labels, class_dim=dim) for dim in (-1, 2)], [expected] * 2)
    with pytest.raises(ValueError, match=r"class axis of the logits \[3, 5, 4\] is ambiguous"):
        run_method(name, TokenClassifier(), x, labels)
    with pytest.raises(ValueError, match="class_dim=-3 is not a class axis"):
        run_method(name, TokenClassifier(), x, labels, class_dim=-3)


@pytest.mark.parametrize("name", METHODS)
def test_positions_of_weight_zero_are_ignored(name):
    (x, labels), is_token = create_tokens(name), (torch.arange(5) < 3).expand(3, 5)
    padded = TokenClassifier(lambda logits: logits.masked_fill(~is_token[..., None], -torch.inf))
    truncated = TokenClassifier(lambda logits: logits[:, :3])
    actual = run_method(name, padded, x, labels, 2.0 * is_token, class_dim=-1)
    expected = 2 * 3 / 5 * run_method(name, truncated, x, labels[:, :3], class_dim=-1)
    assert_close((actual, compute_gradients(actual, padded)), (expected, compute_gradients(expected, truncated)))


@pytest.mark.parametrize("name", METHODS)
def test_penalty_is_linear_in_sample_weights(name):
    (x, labels), model, weights = create_tokens(name), TokenClassifier(), torch.tensor([0.5, 0, 3])
    parts = [run_method(name, model, x, labels, mask, class_dim=-1) for mask in torch.eye(3, dtype=torch.bool)]
    assert_close(sum(parts), run_method(name, model, x, labels, class_dim=-1))
    assert_close(run_method(name, model, x, labels, weights, class_dim=-1), 0.5 * parts[0] + 3 * parts[2])
    with pytest.raises(ValueError, match=r"must be \[3\] with a weight for each sample, or \[3, 5\].* got \[5\]"):
        run_method(name, model, x, labels, torch.ones(5), class_dim=-1)


def test_ensemble_weights():
    ensemble, (first, second), weights = TemporalEnsemble(4, 3), torch.randn(2, 4, 3), torch.rand(4)
    ensemble(first[:3], torch.arange(3))
    expected = (compute_position_losses("mse", second, first) * weights)[:3].sum() / 4
    assert_close(ensemble(second, torch.arange(4), penalty_weights=weights).penalty, expected)


@pytest.mark.parametrize("rows", [slice(2, None), torch.tensor([True, False, True, True, False, True])])
def test_teacher_gets_only_the_unlabeled_rows(rows):
    pair = MeanTeacher(Conditional(), target_augment=lambda x: 2 * x)
    x, offsets, weights = create_images(), torch.randn(6, 4), torch.rand(6)
    logits, target = pair.student(x, offsets, gain=2), pair.teacher(2 * x[rows], offsets[rows], gain=2)
    expected = (compute_position_losses("mse", logits["logits"][rows], target["logits"]) * weights[rows]).mean()
    for penalty_weights in weights, weights[rows]:
        out = pair(x, offsets, gain=2, unlabeled=rows, penalty_weights=penalty_weights)
        assert_close([out.logits, out.target_logits, out.penalty], [logits["logits"], target["logits"], expected])


def test_unlabeled_rows_are_aligned():
    out = MeanTeacher(nn.Conv2d(1, 4, 1), augment=Augment())(create_images(), unlabeled=torch.arange(6) % 2 == 1)
    assert out.penalty < 1e-12 and len(out.target_logits) == 3 and len(out.logits) == len(out.draw) == 6


def test_batch_without_unlabeled_rows_skips_the_teacher():
    pair = MeanTeacher(create_classifier(dense=True), augment=Augment())
    out = pair(create_images(), unlabeled=torch.zeros(6, dtype=torch.bool))
    assert out.penalty == 0 and pair.teacher[1].num_batches_tracked == 0
    assert_identical(compute_gradients(out.penalty, pair.student)[0], torch.zeros(6, 1, 3, 3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"unlabeled": 2}, TypeError, "unlabeled must be a slice or a boolean mask, got 2"),
        ({"unlabeled": torch.arange(6)}, TypeError, r"boolean mask, got int64 \[6\]"),
        ({"unlabeled": torch.ones(5, dtype=torch.bool)}, ValueError, r"unlabeled must be \[6\]"),
        ({"penalty_weights": 0.5}, TypeError, "penalty_weights must be a tensor, got float"),
    ],
)
def test_bad_call(options, error, message):
    with pytest.raises(error, match=message):
        MeanTeacher(create_classifier())(create_images(), **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"class_dim": 0}, ValueError, "class_dim must not be 0"),
        ({"class_dim": 1.0}, TypeError, "class_dim must be an integer"),
        ({"target_augment": Augment}, TypeError, "target_augment must be a function or a module"),
    ],
)
def test_bad_options(create_method, options, error, message):
    with pytest.raises(error, match=message):
        create_method(create_classifier(), None, **options)
