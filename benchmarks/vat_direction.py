"""Prints the cosine of VAT's direction with the exact one in float64, on a ConvLarge that it trains on digits."""

import copy
import statistics

import torch
import torch.nn.functional as F

from examples.common import data
from pyccr import VAT
from pyccr.models import ConvLarge

# The mean and the standard deviation of the pixels.
INPUTS = {"standardized": (0, 1), "0-1": (0.3, 0.35), "0-255": (77, 90)}
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def trained(width=16, steps=500):
    """The network, and standardized images that it has not seen."""
    torch.manual_seed(0)
    images, labels = data.digits()
    images, model = (images - images.mean()) / images.std(), ConvLarge(channels=1, width=width, noise=0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(1500, (steps, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model, images[1500:]


def exact_direction(model, x, start):
    """KL's Hessian times the unit start, by double backward."""
    x = x.double().requires_grad_()
    logits = copy.deepcopy(model).double()(x)
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits, logits.detach().softmax(1)), x, create_graph=True)
    return torch.autograd.grad(gradient, x, F.normalize(start.double().flatten(1)).view_as(x))[0]


def cosine(model, x, inputs, dtype):
    """The mean over samples, for a network that takes pixels on the scale of `inputs` under autocast to `dtype`."""
    (mean, deviation), start = INPUTS[inputs], torch.randn_like(x)
    with torch.random.fork_rng([]):  # both get the same dropout masks
        exact = exact_direction(model, x, start)

    def network(pixels):
        # As if the first convolution had absorbed the scale: raw pixels are rounded before they are standardized.
        rounded = pixels.to(dtype).float() if dtype else pixels
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return model((rounded - mean) / deviation).float()

    with torch.no_grad():
        ours = VAT(1)(network, x * deviation + mean, direction=start).perturbation
    return F.cosine_similarity(ours.double().flatten(1), exact.flatten(1), eps=1e-300).mean().item()


def mean_cosine(model, x, inputs, dtype, starts=4):
    """Over batches of 99 and several starts: BatchNorm lets one unsure sample set the direction of a whole batch."""
    return statistics.mean(cosine(model, batch, inputs, dtype) for batch in x.split(99) for _ in range(starts))


def main():
    model, x = trained()
    print(f"| Mode | Inputs | {' | '.join(PRECISIONS)} |\n|{'---|' * (2 + len(PRECISIONS))}")
    for mode in "train", "eval":
        for inputs in INPUTS:
            cosines = (mean_cosine(model.train(mode == "train"), x, inputs, dtype) for dtype in PRECISIONS.values())
            print(f"| {mode} | {inputs} | {' | '.join(f'{value:.3f}' for value in cosines)} |")


if __name__ == "__main__":
    main()
