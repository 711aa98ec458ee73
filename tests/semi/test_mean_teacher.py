import copy
import functools
import math
import pickle

import pytest
import torch
from torch import nn

from pyccr import EMA, Augment, MeanTeacher, fuse_spectral_norm, ops, warmed_decay
from tests.semi.networks import (
    Conditional,
    assert_identical,
    compute_gradients,
    copy_state_dict,
    create_classifier,
    create_images,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_follows_the_closed_form(device, dtype):
    student = nn.Linear(3, 2).to(device, dtype)
    pair, start = MeanTeacher(student), student.weight.detach().double().clone()
    student.weight.data.add_(1)
    for _ in range(1000):
        pair.update()
    expected = student.weight.double().lerp(start, 0.999**1000)
    assert pair.teacher.weight.dtype == torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(pair.teacher.weight.double(), expected, rtol=0, atol=1e-5)


def test_compares_the_student_with_the_teacher_and_trains_the_student_alone(device):
    student, x, augment = create_classifier(dropout=0).to(device), create_images(device=device), Augment()
    pair = MeanTeacher(student, augment=augment)
    student[0].weight.data.mul_(2)
    pair.requires_grad_(True)
    torch.manual_seed(1)
    out = pair(x)
    torch.manual_seed(1)
    expected = ops.softmax_mse(student(augment(x)), pair.teacher(augment(x)).detach())
    out.penalty.backward()
    assert out.penalty == expected > 0 and all(p.grad is None for p in pair.teacher.parameters())
    assert_identical([p.grad for p in student.parameters()], list(compute_gradients(expected, student)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cast_to_half_keeps_the_teacher_in_fp32(dtype):
    pair = MeanTeacher(Conditional())
    before = copy_state_dict(pair.teacher)
    nn.Sequential(pair).to(dtype)
    assert_identical(pair.teacher.state_dict(), before)
    out = pair(create_images().to(dtype), torch.ones(6, 4, dtype=dtype), gain=2)
    assert out.logits.dtype == dtype and out.target_logits.dtype == out.penalty.dtype == torch.float32


def test_dense_logits_under_autocast():
    pair = MeanTeacher(create_classifier(dense=True))
    with torch.autocast("cpu"):
        out = pair(create_images())
    assert out.logits.shape == (6, 4, 8, 8) and compute_gradients(out.penalty, pair.student)[0].any()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_is_built_from_a_student_that_has_run(norm, fused):
    student, x = create_classifier(dropout=0), create_images()
    norm(student[0])
    if fused:
        fuse_spectral_norm(student)
    student.kept = {"logits": [student(x)]}
    student(x).sum().backward()
    teacher = MeanTeacher(torch.compile(student, backend="eager")).teacher
    assert type(teacher) is type(student) and not any(
        p.requires_grad or p.grad is not None for p in teacher.parameters()
    )
    assert_identical(teacher(x), student(x))


def test_the_teacher_runs_in_the_students_mode_and_keeps_its_own():
    pair = MeanTeacher(create_classifier())
    pair.teacher.eval()
    pair(create_images())
    assert pair.teacher[1].num_batches_tracked == 1 and not pair.teacher[1].training
    pair.train().student[1].eval()
    pair(create_images())
    assert pair.teacher[1].num_batches_tracked == 1 and pair.teacher[1].training


@pytest.mark.parametrize(("buffers", "mean", "count"), [("own", 0, 0), ("copy", 4, 7), ("average", 1, 7)])
def test_buffers(buffers, mean, count):
    norm = nn.BatchNorm1d(1)
    norm.register_buffer("mask", torch.tensor(-math.inf))
    ema = EMA(norm, 0.75, buffers=buffers)
    norm.running_mean += 4
    norm.num_batches_tracked += 7
    ema.update()
    assert (ema.average.running_mean, ema.average.num_batches_tracked, ema.average.mask) == (mean, count, -math.inf)


def test_ema_state_excludes_the_model():
    generator = nn.Linear(1, 1, bias=False)
    ema = EMA(generator, warmed_decay).eval()
    for value in 1, 2, 6:
        generator.weight.data.fill_(value)
        ema.update()
    assert ema(torch.ones(1)).item() == pytest.approx(3)
    assert generator.training and set(ema.state_dict()) == {"average.weight", "_extra_state"}


def run_steps(pair, steps):
    for step in steps:
        torch.manual_seed(step)
        out = pair(create_images())
        for p, gradient in zip(
            pair.student.parameters(), compute_gradients(out.penalty + out.logits.mean(), pair.student)
        ):
            p.data.sub_(gradient)
        pair.update()
    return pair


def test_resumes_exactly():
    def create_pair():
        return MeanTeacher(create_classifier(), functools.partial(warmed_decay, decay=0.9), Augment())

    pair, loaded = run_steps(create_pair(), range(3)), create_pair()
    loaded.load_state_dict(copy_state_dict(pair))
    copies = loaded, copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))
    run_steps(pair, range(3, 6))
    for other in copies:
        assert_identical(run_steps(other, range(3, 6)).state_dict(), pair.state_dict())


def test_the_decay_can_be_changed():
    pair = MeanTeacher(nn.Linear(2, 2))
    pair.student.weight.data.zero_()
    pair.decay = 0
    pair.update()
    assert not pair.teacher.weight.any()


def test_compiles_as_one_graph(compiler):
    pair = MeanTeacher(create_classifier(dropout=0), 0.5, Augment())
    reference = copy.deepcopy(pair)
    run_steps(compiler(reference, fullgraph=True, backend="aot_eager"), range(2))
    torch.testing.assert_close(reference.state_dict(), run_steps(pair, range(2)).state_dict())


def test_bad_input_changes_nothing():
    with pytest.raises(ValueError, match="decay must be between 0 and 1"):
        MeanTeacher(create_classifier(), decay=99)
    with pytest.raises(ValueError, match="buffers must be one of"):
        MeanTeacher(create_classifier(), buffers="ignore")
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        MeanTeacher(torch.tanh)
    with pytest.raises(ValueError, match="run it once"):
        MeanTeacher(nn.LazyLinear(3))
    pair = MeanTeacher(create_classifier(), 0.5)
    before = copy_state_dict(pair.ema)
    pair.student[0].weight.data.add_(1)
    pair.student[-1] = nn.Linear(384, 9)
    with pytest.raises(ValueError, match=r"5.weight is \[9, 384\] in the model but \[4, 384\]"):
        pair.update()
    assert_identical(pair.ema.state_dict(), before)
    pair.teacher.half()
    with pytest.raises(TypeError, match="loses updates"):
        pair.update()
