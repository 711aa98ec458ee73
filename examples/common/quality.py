"""FID and Inception Score, by torchmetrics, on the features of a small classifier or of Inception."""

import functools
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.inception import InceptionScore
from tqdm import tqdm

import pyccr
from examples.common import classifiers, cli
from examples.common.runs import Run

INCEPTION = "timm/inception_v3.tv_in1k"
BATCH = 100
CLASSIFIER_WIDTH = 32


def add_options(parser):
    group = parser.add_argument_group("scores")
    group.add_argument(
        "--features",
        choices=["classifier", "inception", "none"],
        help=f"the extractor: a small classifier trained on the data's classes, or {INCEPTION}, which is not the "
        "standard FID network; by default the classifier if there are classes, and otherwise no scores",
    )
    group.add_argument("--classifier-steps", type=cli.positive, default=6000, help="training steps of that classifier")
    group.add_argument("--samples", type=cli.plural, default=10_000, help="generated images for each score")


def scoring(options):
    """All that decides a score."""
    return repr((options.features or "classifier", options.classifier_steps, options.samples))


class Extractor:
    """`body` maps images to features, and `head` those to logits."""

    def __init__(self, name, body, head):
        self.name, self.body, self.head = name, body.eval(), head.eval()

    @torch.no_grad()
    def features(self, batches):
        return torch.cat([self.body(batch) for batch in tqdm(batches, "features", leave=False, delay=5)])


def extractor(options, dataset):
    """The chosen one, or None."""
    choice = options.features or ("classifier" if len(dataset.classes) > 1 else "none")
    if choice == "none":
        print("No FID: that needs class folders and --features classifier, or --features inception")
        return None
    return _classifier(options, dataset) if choice == "classifier" else _inception(dataset.train.pixels.device)


def _classifier(options, dataset):
    dataset.require_classes("--features classifier")
    steps, labelled = options.classifier_steps, dataset.train.of_classes(range(len(dataset.classes)))
    run = Run(options.out, "extractor", 0, {"images": dataset.fingerprint, "steps": steps})
    model = classifiers.small_network(labelled.pixels, len(dataset.classes), CLASSIFIER_WIDTH, dropout=0.1)
    augment = pyccr.Augment(flip=0.5 if options.data else 0, shift=1 / 16)
    classifiers.fit(run, model, lambda: labelled.draw(BATCH), augment, steps, rate=3e-3)
    accuracy = 100 - classifiers.error(model, dataset.test)
    return Extractor(f"a small classifier ({accuracy:.1f}% test accuracy)", model[:-1], model[-1])


class _InceptionInput(nn.Module):
    """torchvision's weights were trained on 299 pixels in -1..1."""

    def forward(self, images):
        return F.interpolate(images.expand(-1, 3, -1, -1), 299, mode="bilinear", antialias=True)


def _inception(device):
    import timm  # slow to import

    model = timm.create_model(f"hf-hub:{INCEPTION}", pretrained=True).to(device)
    head = model.get_classifier()
    model.reset_classifier(0)
    return Extractor(INCEPTION, nn.Sequential(_InceptionInput(), model), head)


class Judge:
    """Scores generators against one set of real images."""

    def __init__(self, extractor, real, samples):
        if len(real) < 2:
            raise SystemExit(f"FID needs two test images and the data gives {len(real)}; add --features none")
        self.extractor, self.images, self.samples = extractor, real, samples

    @functools.cached_property
    def real(self):
        return self.extractor.features(self.images.split(BATCH))

    def __call__(self, generate):
        """`generate(n)` returns n fresh images."""
        sizes = [len(part) for part in torch.arange(self.samples).split(BATCH)]
        features = self.extractor.features(map(generate, sizes))
        identity = nn.Identity()
        identity.num_features = features.shape[1]
        fid = FrechetInceptionDistance(identity, sync_on_compute=False)
        fid.update(self.real.cpu(), real=True)
        fid.update(features.cpu(), real=False)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # it warns of its memory and of one split
            score = InceptionScore(identity, splits=min(10, 1 + self.samples // 1000), sync_on_compute=False)
            score.update(self.extractor.head(features).double().cpu())
            return {"FID": fid.compute().item(), "IS": score.compute()[0].item()}
