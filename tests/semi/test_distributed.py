"""Each method on two gloo processes. One pair of processes runs all the checks, because starting them is slow."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from pyccr import EMA, VAT, AdversarialTraining, Augment, FixMatch, MeanTeacher, PiModel, TemporalEnsemble
from tests.distributed import run_on_two_ranks
from tests.semi.networks import assert_identical, compute_gradients, create_classifier, create_images


def gather_objects(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def check_teachers_stay_equal(rank):
    for wrap_student in True, False:
        torch.manual_seed(rank)  # the students start different, as in most scripts
        student = create_classifier()
        pair = MeanTeacher(DistributedDataParallel(student) if wrap_student else student, 0.9, Augment())
        run, optimizer = (
            pair if wrap_student else DistributedDataParallel(pair),
            torch.optim.SGD(student.parameters(), 1),
        )
        for _ in range(3):
            optimizer.zero_grad()
            out = run(create_images())
            labelled = pair.student(create_images()) if wrap_student else out.logits
            (labelled.square().mean() + out.penalty).backward()
            optimizer.step()
            pair.update()
            assert_identical(*gather_objects(pair.teacher.state_dict()))
        assert type(pair.teacher) is type(student) and pair.teacher[1].running_mean.any()
        assert student[1].num_batches_tracked == (6 if wrap_student else 3)


def check_the_ensemble_follows_samples_across_ranks(rank):
    torch.manual_seed(0)
    shared, local_ensemble = TemporalEnsemble(9, 3), TemporalEnsemble(9, 3, distributed=False)
    for sizes in (5, 5), (3, 7), (10, 0), (0, 0), (1, 1), (4, 6):
        logits, indices = torch.randn(sum(sizes), 3), torch.randint(9, (sum(sizes),))
        local_batch = logits.split(sizes)[rank], indices.split(sizes)[rank]
        assert_identical(shared(*local_batch), local_ensemble.eval()(*local_batch))
        local_ensemble.train()(logits, indices)
        assert_identical(shared.state_dict(), local_ensemble.state_dict())
    with pytest.raises(ValueError, match="got 9"):
        shared(torch.zeros(1, 3), torch.tensor([8 + rank]))


def check_gradients_are_the_mean_of_the_ranks(rank):
    penalties = [
        lambda model, x: PiModel(Augment())(model, x).penalty,
        lambda model, x: FixMatch(Augment(), Augment(), 0)(model, x).penalty,
        lambda model, x: VAT(1, entropy=1)(model, x).penalty,
        lambda model, x: AdversarialTraining(1)(model, x, torch.arange(6) % 4).penalty,
    ]
    for penalty in penalties:
        for terms in (penalty, lambda model, x: model(x).mean()), (lambda model, x: model(x).mean(), penalty):
            wrapped = DistributedDataParallel(create_classifier(dropout=0))
            plain = copy.deepcopy(wrapped.module)
            for step in range(2):
                losses = []
                for model in wrapped, plain:
                    torch.manual_seed(2 * step + rank)
                    losses.append(sum(term(model, create_images()) for term in terms))
                wrapped.zero_grad()
                losses[0].backward()
                expected = [(a + b) / 2 for a, b in zip(*gather_objects(compute_gradients(losses[1], plain)))]
                torch.testing.assert_close([p.grad for p in wrapped.parameters()], expected)


def check_process_group_is_shared():
    group = dist.new_group([0, 1])
    model = nn.Sequential(nn.SyncBatchNorm(4, process_group=group))
    model.options = {"reduce": functools.partial(dist.all_reduce, group=group)}
    average = EMA(model).average
    assert average[0].process_group is group and average.options["reduce"].keywords["group"] is group


def train_sharded_teacher(order):
    def shard(network):
        for unit in network[5], network:
            fully_shard(unit, mesh=mesh)

    torch.manual_seed(0)
    student, x, mesh = create_classifier(dropout=0), create_images(), dist.init_device_mesh("cpu", (2,))
    if order in ("before", "after_forward"):
        shard(student)
    if order == "after_forward":
        torch.no_grad()(student.eval())(x)
    pair = MeanTeacher(student.train(), 0.5)
    for network in {"after": [student, pair.teacher], "student": [student], "teacher": [pair.teacher]}.get(order, []):
        shard(network)
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for _ in range(3):
        result = pair(x)
        optimizer.zero_grad()
        (result.logits.square().mean() + result.penalty).backward()
        optimizer.step()
        pair.update()
    assert isinstance(pair.teacher[5].weight, DTensor) == (order not in (None, "student"))
    return pair.teacher(x), student(x)


def check_fsdp2():
    expected = train_sharded_teacher(None)
    for order in "before", "after_forward", "after", "student", "teacher":
        torch.testing.assert_close(train_sharded_teacher(order), expected)


def check_all(rank):
    check_process_group_is_shared()
    check_fsdp2()
    check_teachers_stay_equal(rank)
    check_the_ensemble_follows_samples_across_ranks(rank)
    check_gradients_are_the_mean_of_the_ranks(rank)


def test_two_ranks(tmp_path):
    run_on_two_ranks(check_all, tmp_path)
