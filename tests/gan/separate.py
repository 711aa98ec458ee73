"""ICR written out with separate calls, and its comparison with the regularizer."""

import copy
import random
import re

import torch


def calls_made(regularizer, network="D"):
    return int(re.search(rf"{network}: \w+, \d+ views in (\d+) call", regularizer.explain())[1])


def by_hand(reg, D, real, fake, neighbor, real_args=(), fake_args=(), real_kwargs=None, fake_kwargs=None, score=None):
    """(real output, fake output, penalty). torch's spectral norms advance once; nothing else is special."""
    draw = torch.rand(len(real) + len(fake), 10, device=real.device)
    images = [real, fake, reg.augment(real, draw[: len(real)]), reg.augment(fake, draw[len(real) :]), neighbor]
    vectors = {name: b.clone() for name, b in D.named_buffers() if name.endswith(("_u", "_v"))}
    outputs = []
    for x, is_real in zip(images, (True, False, True, False, False)):
        for name, start in vectors.items():
            D.get_buffer(name).data.copy_(start)
        outputs.append(D(x, *real_args, **real_kwargs or {}) if is_real else D(x, *fake_args, **fake_kwargs or {}))
    scores = [score(output) if score else [output] for output in outputs]
    terms = (reg.lambda_real, 0, 2), (reg.lambda_fake, 1, 3), (reg.lambda_dis, 1, 4)
    penalty = sum(
        w * (a.float() - b.float()).square().mean() for w, i, j in terms for a, b in zip(scores[i], scores[j])
    )
    return outputs[0], outputs[1], penalty


def batches(real=4, fake=4, shape=(3, 8, 8), device="cpu"):
    fakes = torch.randn(fake, *shape, device=device) * 2 + 1
    return torch.randn(real, *shape, device=device), fakes, fakes + 0.3 * torch.randn_like(fakes)


def train_once(D, call, score=None):
    """The outputs, the penalty, the gradients and the state after one step from fixed seeds."""
    torch.manual_seed(1)
    random.seed(1)
    D.zero_grad()
    real, fake, penalty = call(D)[:3]
    on_real, on_fake = (score(output)[0] if score else output for output in (real, fake))
    with torch.autocast(penalty.device.type, enabled=False):
        (on_fake.float().exp().mean() - on_real.float().mean() + penalty).backward()
    gradients = {name: p.grad for name, p in D.named_parameters()}
    return real, fake, penalty, gradients, copy.deepcopy(D.state_dict()), torch.rand(()), random.random()


def assert_same_step(actual, expected, tolerance=1e-4):
    """To a tolerance relative to each part's largest value, since a gradient may be all cancellation."""
    for ours, theirs in zip(actual, expected, strict=True):
        leaves = torch.utils._pytree.tree_leaves(theirs)
        scale = max([x.abs().max().item() for x in leaves if torch.is_tensor(x) and x.is_floating_point()], default=0)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


def assert_equals_separate_calls(reg, D, twin, images, score=None, tolerance=1e-4, **arguments):
    """`twin` is a copy of D for the separate calls."""
    expected = train_once(twin, lambda net: by_hand(reg, net, *images, **arguments, score=score), score)
    assert_same_step(train_once(D, lambda net: reg(net, *images, **arguments), score), expected, tolerance)


def twins(make, device="cpu"):
    nets = []
    for _ in range(2):
        torch.manual_seed(2)
        nets.append(make().to(device))
    return nets
