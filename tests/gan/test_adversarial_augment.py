"""`adversarial_augment`: the adversarial loss sees A(x), and the penalty compares that with T of the raw x."""

import copy
import pickle

import pytest
import torch
from torch import nn

import pyccr
from tests.gan.hosts import DISCRIMINATORS, critic
from tests.gan.separate import assert_same_step, batches, calls_made, train_once, twins
from tests.gan.test_options import score_alignment
from tests.gan.test_training_stack import squared_gradient


class RandomGain(nn.Module):
    """Has ADA's interface and a state, and a draw that is no tensor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("p", torch.tensor(0.5))

    def draw(self, x):
        return {"gain": 1 + self.p * torch.rand(len(x), 1, 1, 1)}

    def forward(self, x, draw=None):
        return (x * (draw or self.draw(x))["gain"]).tanh()


def create_diffaugment():
    return pyccr.Augment.from_policy("color,translation,cutout")


def compute_reference_icr(icr, D, real, fake, neighbor):
    A = icr.adversarial_augment
    augmented = [A(real)]
    draws = [A.draw(fake)] if hasattr(A, "draw") else []
    augmented += A(fake, *draws), A(neighbor, *draws)
    transformed = icr.augment(torch.cat([real, fake])).chunk(2)
    scores = [D(images) for images in (*augmented[:2], *transformed, augmented[2])]
    terms = (icr.lambda_real, 0, 2), (icr.lambda_fake, 1, 3), (icr.lambda_dis, 1, 4)
    return scores[0], scores[1], sum(weight * (scores[i] - scores[j]).square().mean() for weight, i, j in terms)


@pytest.mark.parametrize(("pair", "call_count"), [(True, 1), (False, 5), ("interleave", 1)])
@pytest.mark.parametrize("create_augment", [create_diffaugment, RandomGain, lambda: RandomGain().forward])
def test_a_step_equals_its_definition(create_augment, pair, call_count):
    icr, images = pyccr.ICR(adversarial_augment=create_augment(), pair=pair), batches()
    D, twin = twins(DISCRIMINATORS["minibatch deviation and batch norm"][0])
    expected = train_once(twin, lambda net: compute_reference_icr(icr, net, *images))
    assert_same_step(train_once(D, lambda net: icr(net, *images)), expected)
    assert calls_made(icr) == call_count


def test_r1_crosses_it():
    icr, (D, twin), images = pyccr.ICR(adversarial_augment=create_diffaugment()), twins(critic), batches()
    images[0].requires_grad_()

    def add_r1(out):
        return out[0], out[1], out[2] + 100 * squared_gradient(out[0], images[0])

    expected = train_once(twin, lambda net: add_r1(compute_reference_icr(icr, net, *images)))
    assert_same_step(train_once(D, lambda net: add_r1(icr(net, *images))), expected)
    assert calls_made(icr) == 2


@pytest.mark.parametrize("regularizer_type", [pyccr.CR, pyccr.BCR, pyccr.ZCR, pyccr.ICR])
def test_every_regularizer_applies_it_to_one_side_at_a_time(regularizer_type):
    regularizer, D = regularizer_type.preset("resnet", adversarial_augment=torch.neg), critic()
    real, fake, neighbor = batches()
    torch.testing.assert_close(regularizer(D, real, None).real, D(-real))
    torch.testing.assert_close(regularizer(D, None, fake, neighbor).fake, D(-fake))


def test_a_given_output_is_compared_as_it_is():
    cr, D, real = pyccr.CR(1, augment=torch.abs, adversarial_augment=torch.neg), critic(), batches()[0]
    torch.testing.assert_close(cr(D, real, None, real_output=D(-real)), cr(D, real, None))


def test_spatial_conditions_follow_each_transform():
    icr = pyccr.ICR(adversarial_augment=pyccr.Augment())
    real, fake = torch.randint(9, (2, 4, 1, 16, 12)).float()
    out = icr(score_alignment, real, fake, fake.clone(), real_args=(real,), fake_kwargs={"condition": fake})
    assert not (out.real.any() or out.fake.any() or out.penalty)
    assert not icr.score_images(score_alignment, fake, condition=fake).any()
    icr.spatial_conditions = False
    assert icr.score_images(score_alignment, fake, fake).any()


def test_signals_share_a_draw():
    zcr, signals = pyccr.ZCR(adversarial_augment=pyccr.Augment(spatial_dims=1)), torch.randn(4, 16)
    out = zcr(nn.Linear(16, 1), None, signals, signals.clone())
    assert out.penalty < 1e-10 and out.fake.shape == (4, 1)


def test_the_generators_step_differentiates_through_it():
    bcr, D, fake = pyccr.BCR(), critic(), batches()[1].requires_grad_()
    torch.testing.assert_close(bcr.score_images(D, fake), D(fake))
    bcr.adversarial_augment = torch.sin
    gradients = [torch.autograd.grad(scores.sum(), fake) for scores in (bcr.score_images(D, fake), D(fake.sin()))]
    torch.testing.assert_close(*gradients)


def test_a_compiled_step_is_one_graph(compiler):
    icr, (D, twin), images = pyccr.ICR(adversarial_augment=create_diffaugment()), twins(critic), batches()
    step = compiler(lambda net: icr(net, *images), fullgraph=True, backend="aot_eager")
    assert_same_step(train_once(D, step), train_once(twin, lambda net: compute_reference_icr(icr, net, *images)))
    assert calls_made(icr) == 1


def test_its_state_is_saved_and_an_old_pickle_has_none():
    bcr = pyccr.BCR(adversarial_augment=RandomGain())
    bcr.adversarial_augment.p.fill_(0.25)
    assert bcr.state_dict() == {"adversarial_augment.p": 0.25}
    assert pickle.loads(pickle.dumps(bcr)).adversarial_augment.p == 0.25
    bcr.adversarial_augment = None
    assert not bcr.state_dict()
    del bcr.adversarial_augment
    assert copy.deepcopy(bcr).adversarial_augment is None


def test_the_penaltys_transform_may_not_work_in_place_either():
    with pytest.raises(ValueError, match=r"^augment modified its input in place"):
        pyccr.CR(augment=torch.Tensor.neg_)(critic(), batches()[0], None)


@pytest.mark.parametrize(
    ("augment", "create_options", "message"),
    [
        ("color", lambda x: {}, "adversarial_augment must be callable, got 'color'"),
        (lambda x: x[:1], lambda x: {}, "adversarial_augment must return one image for each"),
        (torch.Tensor.neg_, lambda x: {}, "adversarial_augment modified its input in place"),
        (RandomGain(), lambda x: {"fake_output": torch.zeros(4, 1)}, "neighbor must share fake's draw"),
        (RandomGain(), lambda x: {"real_args": (x,)}, "so that adversarial_augment transforms both"),
    ],
)
def test_bad_input(augment, create_options, message):
    images = batches()
    with pytest.raises((TypeError, ValueError), match=message):
        pyccr.ICR(adversarial_augment=augment)(critic(), *images, **create_options(images[0]))
