"""Every op over dtypes, layouts, thread counts and shapes. The held-out shapes were not looked at while tuning."""

import pytest
import torch

import pyccr
from benchmarks import bench_augment, bench_l2_consistency, bench_spectral_norm, peers
from benchmarks.cases import Images as Case

BF16, FP32 = torch.bfloat16, torch.float32

# (shape, dtype, channels_last, one thread) for the grid, then for the held-out cases
IMAGES = (
    [
        Case((1, 3, 8, 8)),
        Case((512, 1, 28, 28), FP32, False, True),
        Case((64, 3, 32, 32), BF16),
        Case((64, 3, 32, 32), FP32, True),
        Case((16, 6, 64, 63), BF16, True, True),
        Case((8, 3, 256, 256), BF16, True),
        Case((1, 3, 1024, 1024)),
    ],
    [Case((7, 3, 95, 97)), Case((200, 6, 16, 16), BF16), Case((3, 3, 512, 384), FP32, True, True)],
)
WEIGHTS = (
    [
        Case((512, 512, 1, 1)),
        Case((32, 32, 3, 3)),
        Case((256, 256, 3, 3), BF16),
        Case((256, 256, 3, 3), FP32, True),
        Case((256, 128, 4, 4), FP32, False, True),
        Case((128, 128, 5, 5), BF16, True),
        Case((64, 64, 7, 7)),
    ],
    [Case((200, 150, 2, 2)), Case((96, 3, 7, 7), BF16), Case((384, 192, 3, 3), FP32, True, True)],
)
LOGITS = (
    [Case((1, 10)), Case((512, 100), BF16), Case((512, 1000), FP32, False, True), Case((4, 21, 64, 64))],
    [Case((77, 365)), Case((2, 19, 97, 97), BF16, True)],
)


def modulate(compare, device, case):
    weight = case.make(device)
    rows = weight.shape[2:] == (1, 1)
    styles = [torch.randn(weight.shape[: 1 if rows else 2], device=device, requires_grad=True) for _ in range(2)]
    normalized = pyccr.ops.modulate(weight, torch.ones_like(styles[0]), torch.zeros_like(styles[0]))

    def eager(normalized, *styles):
        return peers.best_modulate(normalized, *(x[:, None] if rows else x for x in styles)).to(weight.dtype)

    others = {"eager": eager, "compile": torch.compile(eager)}
    compare(
        "",
        peers.with_backward(pyccr.ops.modulate, weight, *styles),
        {name: peers.with_backward(peer, normalized, *styles) for name, peer in others.items()},
        moved_bytes=4 * (weight.nbytes + styles[0].nbytes),
    )


def softmax_loss(name):
    def contest(compare, device, case):
        inputs = [case.make(device).requires_grad_(), *[case.make(device)] * (name != "entropy")]
        eager = peers.USUAL_SOFTMAX_LOSSES[name]
        others = {"eager": eager, "compile": torch.compile(eager)}
        compare(
            "",
            peers.with_backward(getattr(pyccr.ops, name), *inputs),
            {label: peers.with_backward(peer, *inputs) for label, peer in others.items()},
            moved_bytes=(2 * len(inputs) + 1) * inputs[0].nbytes,
        )

    return contest


def normalize_add(compare, device, case):
    x, direction, eager = case.make(device), case.make(device), peers.usual_normalize_add
    compiled = torch.compile(eager)
    others = {"eager": lambda: eager(x, direction, 8.0), "compile": lambda: compiled(x, direction, 8.0)}
    compare("", lambda: pyccr.ops.normalize_add(x, direction, 8.0), others, moved_bytes=4 * x.nbytes)


def spectral_norm(compare, device, case):
    bench_spectral_norm.contest(compare, [case.make(device) for _ in range(4)])


# op: (contest, cases, target, the usual size)
OPS = {
    "paired_batch": (bench_augment.test_paired_batch, IMAGES, 5, (64, 3, 64, 64)),
    "Augment": (bench_augment.test_diffaugment, IMAGES, 5, (64, 3, 64, 64)),
    "l2_consistency": (bench_l2_consistency.test_l2_consistency, IMAGES, 2, (64, 3, 64, 64)),
    "normalize_add": (normalize_add, IMAGES, 2, (64, 3, 64, 64)),
    "modulate": (modulate, WEIGHTS, 2, (256, 256, 3, 3)),
    "spectral_norm": (spectral_norm, WEIGHTS, 2, (128, 128, 3, 3)),
    **{name: (softmax_loss(name), LOGITS, 2, (512, 1000)) for name in peers.USUAL_SOFTMAX_LOSSES},
}


def cells(part):
    return [pytest.param(op, case, id=f"{op} {case}") for op, entry in OPS.items() for case in entry[1][part]]


def run(compare, device, suite, op, case, **options):
    contest, _, target, _ = OPS[op]
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if case.one_thread else threads)
    try:
        contest(lambda _, *calls, **own: compare(suite, *calls, **own | {"target": target} | options), device, case)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("op", "case"), cells(0))
def test_tuned(compare, device, op, case):
    run(compare, device, f"grid: {op}", op, case)


@pytest.mark.parametrize(("op", "case"), cells(1))
def test_held_out(compare, device, op, case):
    run(compare, device, f"held out: {op}", op, case)


@pytest.mark.parametrize("times", [1, 10], ids="{}x".format)
@pytest.mark.parametrize("op", OPS)
def test_growth(compare, device, op, times):
    first, *rest = OPS[op][3]

    def against_eager(suite, ours, others, **options):
        compare(suite, ours, {name: peer for name, peer in others.items() if "eager" in name}, **options)

    run(
        against_eager, device, "usual size and ten times it", op, Case((times * first, *rest)), memory=True, target=None
    )
