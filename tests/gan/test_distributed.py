"""Two ranks give the mean of the one-process gradients, also when they choose different plans."""

import contextlib

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pyccr
from tests.distributed import run_on_two_ranks
from tests.gan import hosts
from tests.gan.hosts import DISCRIMINATORS
from tests.gan.separate import assert_same_step, batches, by_hand, calls_made, twins

NAMES = ["spectral norm hook", "batch norm", "minibatch deviation", "batch deviation"]
# For each step, the batch on each rank. Only rank 1 meets a new shape at the end, and cannot pair StyleGAN's there.
STEPS = [(4, 4), (4, 4), (4, 2)]


def backward(call, step, rank):
    torch.manual_seed(10 * step + rank)
    real, fake, penalty = call(*batches(STEPS[step][rank], STEPS[step][rank]))[:3]
    (fake.mean() - real.mean() + penalty).backward()


def one_process_gradients(make, icr):
    nets = twins(make)
    for rank, D in enumerate(nets):
        for step in range(len(STEPS)):
            backward(lambda *images: by_hand(icr, D, *images), step, rank)  # noqa: B023
    return [(a.grad + b.grad) / 2 for a, b in zip(*[D.parameters() for D in nets])]


def check_ddp(rank):
    for name in NAMES:
        make, calls = DISCRIMINATORS[name]
        for accumulate in (False, True):
            icr, D = pyccr.ICR(), DistributedDataParallel(twins(make)[0])
            for step in range(len(STEPS)):
                with D.no_sync() if accumulate and step < 2 else contextlib.nullcontext():
                    backward(lambda *images: icr(D, *images), step, rank)  # noqa: B023
                assert step == 2 or calls_made(icr) == calls, icr.explain()
            assert_same_step([[p.grad for p in D.parameters()]], [one_process_gradients(make, icr)])


def check_host_calls_and_generation(rank):
    icr, G, D = (
        pyccr.ICR(),
        DistributedDataParallel(hosts.dcgan_generator()),
        DistributedDataParallel(hosts.DCGAN().main[:-1]),
    )
    torch.manual_seed(rank)
    for icr.pair in (True, False):
        gen, real = icr.generate(G, torch.randn(4, 4, 1, 1)), batches()[0]
        out = icr(lambda x: D(x), real, gen.fake.detach(), gen.neighbor.detach(), real_output=D(real))
        (out.real.mean() + out.penalty + gen.penalty).backward()
        (D(real).mean() + icr(D, real, real, real).penalty).backward()  # as for a gradient penalty
        (icr(D, real, real, real).penalty + D(real).mean()).backward()
        for parameter in [*G.parameters(), *D.parameters()]:
            other = parameter.grad.clone()
            torch.distributed.broadcast(other, 0)
            assert torch.equal(other, parameter.grad)


def check_change_on_one_rank(rank):
    """Only rank 1 discards a call and verifies again."""
    settings = {"enabled": False}

    def make():
        return hosts.critic(torch.nn.BatchNorm2d(6), lambda x: x - x.mean(0) / 2 if settings["enabled"] else x)

    icr, (D, twin) = pyccr.ICR(), map(DistributedDataParallel, twins(make))
    for step in range(2):
        settings["enabled"] = step == rank == 1
        backward(lambda *images: icr(D, *images), step, rank)
        backward(lambda *images: pyccr.ICR(pair=False)(twin, *images), step, rank)
        assert calls_made(icr) == (5 if settings["enabled"] else 1)
    assert_same_step(*[[[p.grad for p in network.parameters()], network.state_dict()] for network in (D, twin)])


def check_fsdp(rank):
    for name in ["plain", *NAMES]:
        make, icr = DISCRIMINATORS[name][0], pyccr.ICR()
        D, mesh = twins(make)[0], init_device_mesh("cpu", (2,))
        fully_shard(D[0], mesh=mesh)
        fully_shard(D, mesh=mesh)
        for step in range(len(STEPS)):
            D.set_requires_gradient_sync(step != 0)
            backward(lambda *images: icr(D, *images), step, rank)  # noqa: B023
        assert_same_step([[p.grad.full_tensor() for p in D.parameters()]], [one_process_gradients(make, icr)])


def check_all(rank):
    check_ddp(rank)
    check_host_calls_and_generation(rank)
    check_change_on_one_rank(rank)
    check_fsdp(rank)


def test_ddp_and_fsdp2(tmp_path):
    run_on_two_ranks(check_all, tmp_path)
