"""CR, bCR, zCR and ICR: one implementation behind four names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pyccr import checks, ops
from pyccr.augment import Augment
from pyccr.gan.scores import Scorer
from pyccr.gan.transformed_views import create_transformed_views
from pyccr.ops.paired_batch import IMAGE_DTYPES
from pyccr.output_selection import Selector, check_selector, select_output_tensors
from pyccr.pairing import Augmentation, Pairing, View
from pyccr.pairing.executor import call_network

_WEIGHTS = ("lambda_real", "lambda_fake", "sigma", "lambda_dis", "lambda_gen")
PRESETS = {
    "sndcgan": (10, 10, 0.03, 5, 0.5),
    "resnet": (10, 5, 0.07, 20, 0.5),
    "biggan": (10, 10, 0.05, 20, 0.5),
    "stylegan2": (10, 10, 0.1, 0.2, 0.02),
}


class DiscriminatorResult(NamedTuple):
    real: Any  # what D(real, ...) returns; None without real images
    fake: Any  # what D(fake, ...) returns; None without fake images
    penalty: Tensor  # for D's loss
    terms: dict[str, Tensor]  # "real", "fake" and "dis", where their weight is not 0: detached and unweighted


class GeneratorResult(NamedTuple):
    fake: Tensor  # the images of G(z, ...)
    neighbor: Tensor | None  # those of G(z + noise, ...); None if no term needs them
    penalty: Tensor  # for G's loss
    terms: dict[str, Tensor]  # "gen", which is negative
    output: Any  # all that G(z, ...) returned


def _validate_callable(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {value!r}")
    return value


class ICR(checks.Checked):
    """Improved consistency regularization: bCR and zCR together. Every setting may be reassigned between steps."""

    settings: ClassVar[Mapping[str, checks.Check]] = {
        **dict.fromkeys(_WEIGHTS, checks.number),
        "select": check_selector,
        "select_images": check_selector,
        "shared_noise": checks.one_of(False, True),
        "slice_size": checks.optional(checks.integer),
        "pair": checks.one_of(False, True, "concat", "interleave"),
        "spatial_conditions": checks.one_of(False, True),
        "patch_scores": checks.one_of(None, False, True),
    }

    def __init__(
        self,
        lambda_real: float = 10,
        lambda_fake: float = 10,
        sigma: float = 0.03,
        lambda_dis: float = 5,
        lambda_gen: float = 0.5,
        *,
        augment: Augmentation | None = None,
        select: Selector = None,
        select_images: Selector = None,
        shared_noise: bool = True,
        slice_size: int | None = None,
        pair: bool | Literal["concat", "interleave"] = True,
        spatial_conditions: bool = True,
        patch_scores: bool | None = None,
    ) -> None:
        super().__init__()
        self.lambda_real = lambda_real
        self.lambda_fake = lambda_fake
        self.sigma = sigma
        self.lambda_dis = lambda_dis
        self.lambda_gen = lambda_gen
        self.augment: Augmentation = Augment() if augment is None else augment
        self.select = select
        self.select_images = select_images
        self.shared_noise = shared_noise
        self.slice_size = slice_size
        self.pair = pair
        self.spatial_conditions = spatial_conditions
        self.patch_scores = patch_scores
        self._discriminator_pass, self._generator_pass = Pairing(), Pairing()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 lacks these settings. It took every 3-D score for a patch map.
        super().__setstate__({"spatial_conditions": True, "patch_scores": True} | state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "augment":
            value = Augment() if value is None else _validate_callable(name, value)
        super().__setattr__(name, value)

    @classmethod
    def preset(cls, name: str, **options: Any) -> Self:
        """Create the published setup "sndcgan", "resnet", "biggan" or "stylegan2". `options` override it."""
        weights: dict[str, Any] = dict(zip(_WEIGHTS, PRESETS[checks.one_of(*PRESETS)("preset", name)]))
        parameters = inspect.signature(cls).parameters
        settings = {key: value for key, value in weights.items() if key in parameters}
        if name == "stylegan2":
            settings["augment"] = Augment(flip=0, shift=1 / 32, round_shift=True)
        return cls(**settings | options)

    def explain(self) -> str:
        """How the last calls to D and G were made, and why."""
        return f"D: {self._discriminator_pass}\nG: {self._generator_pass}"

    def forward(
        self,
        D: Callable[..., Any],
        real: Tensor | None,
        fake: Tensor | None,
        neighbor: Tensor | None = None,
        *,
        real_args: Sequence[Any] = (),
        fake_args: Sequence[Any] = (),
        real_kwargs: Mapping[str, Any] | None = None,
        fake_kwargs: Mapping[str, Any] | None = None,
        real_output: Any = None,
        fake_output: Any = None,
    ) -> DiscriminatorResult:
        """Return D's outputs and its penalty.

        With `real=None` or `fake=None`, only the other side's output and terms are computed. `real_output` and
        `fake_output` take outputs that you have already.
        """
        _validate_callable("D", D)
        if fake is None and (real is None or neighbor is not None):
            raise ValueError(f"fake is None, so {'real must be given' if real is None else 'neighbor must be None'}")
        scorer, results = Scorer(self.select, self.patch_scores), {}
        views: dict[str, View] = {}
        sources: dict[str, View] = {}  # the views to transform
        terms: dict[str, tuple[str, str, float]] = {}  # the two views that each compares, and its weight
        for side, images, args, kwargs, output, weight in (
            ("real", real, real_args, real_kwargs, real_output, self.lambda_real),
            ("fake", fake, fake_args, fake_kwargs, fake_output, self.lambda_fake),
        ):
            if images is None:
                if output is not None:
                    raise ValueError(f"{side}_output needs {side}, the images that it was computed from, got None")
                continue
            _check_side(side, images, args, kwargs)
            view = View(images, args, kwargs)
            if output is None:
                views[side] = view
            else:
                results[side] = scorer.score_output(output, view.batch_size)
            if weight:
                sources[f"T({side})"], terms[side] = view, (side, f"T({side})", weight)
        returned_count = len(views)
        if sources:
            transformed_views = create_transformed_views(list(sources.values()), self.augment, self.spatial_conditions)
            views.update(zip(sources, transformed_views))
        if self.lambda_dis and fake is not None:
            if neighbor is None:
                raise ValueError(
                    f"lambda_dis is {self.lambda_dis}, so neighbor is needed: pass generate(G, z).neighbor"
                )
            checks.check_alike("neighbor", neighbor, "fake", fake)
            views["neighbor"] = View(neighbor, fake_args, fake_kwargs)
            terms["dis"] = "fake", "neighbor", self.lambda_dis
        if views:
            reason = self._find_reason_to_separate("dis" in terms)
            # A compiled step verifies D alone, so a callable select must not see a joint batch.
            selects_per_view = torch.compiler.is_compiling() and callable(self.select) and self.pair is True
            if selects_per_view and (
                not isinstance(D, nn.Module) or any(isinstance(m, nn.Sigmoid) for m in D.modules())
            ):
                # Only the scorer finds the logits before an nn.Sigmoid.
                selects_per_view, reason = False, reason or "a compiled step cannot verify a callable select for this D"
            view_results = self._discriminator_pass(
                D,
                list(views.values()),
                layout=self.pair if isinstance(self.pair, str) else None,
                reason_to_separate=reason,
                returned_count=returned_count,
                slice_size=self.slice_size,
                caller=call_network if selects_per_view else scorer.call_discriminator,
                is_continued=bool(results),
            )
            for (name, view), result in zip(views.items(), view_results):
                results[name] = scorer.score_output(result[0], view.batch_size) if selects_per_view else result
        pairs = {name: list(zip(results[a][1], results[b][1], strict=True)) for name, (a, b, _) in terms.items()}
        weights = [weight for _, _, weight in terms.values()]
        penalty, means = _compute_weighted_penalty(pairs, weights, view.first_tensor)
        real_output, fake_output = (results[side][0] if side in results else None for side in ("real", "fake"))
        return DiscriminatorResult(real_output, fake_output, penalty, means)

    def generate(self, G: Callable[..., Any], z: Any, /, *args: Any, **kwargs: Any) -> GeneratorResult:
        """G(z, ...), G(z + sigma * noise, ...), and G's penalty. z is a tensor, or a list of them."""
        _validate_callable("G", G)
        latents = [leaf for leaf in pytree.tree_leaves(z) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        if not latents or latents[0].ndim == 0:
            got = checks.describe(z) if isinstance(z, Tensor) else repr(z)
            raise TypeError(f"z must be a batch of floating-point latents, or a list of such batches, got {got}")
        views = [View(z, args, kwargs)]
        if self.lambda_dis or self.lambda_gen:
            views.append(View(pytree.tree_map_only(Tensor, self._perturb_latent, z), args, kwargs))
            reason = self._find_reason_to_separate(True)
            results = self._generator_pass(G, views, share_draws=self.shared_noise, reason_to_separate=reason)
            outputs = [output for output, _ in results]
        else:
            outputs = [G(z, *args, **kwargs)]
        images = [self._select_images(output, views[0].batch_size) for output in outputs]
        pairs = {"gen": [(images[0], images[1])]} if self.lambda_gen else {}
        penalty, means = _compute_weighted_penalty(pairs, [-self.lambda_gen], images[0])
        neighbor = images[1] if len(images) > 1 else None
        return GeneratorResult(images[0], neighbor, penalty, {name: -mean for name, mean in means.items()}, outputs[0])

    def _perturb_latent(self, latent: Tensor) -> Tensor:
        return latent.add(torch.randn_like(latent), alpha=self.sigma) if latent.is_floating_point() else latent

    def _select_images(self, output: Any, batch_size: int) -> Tensor:
        selected = select_output_tensors(output, batch_size, self.select_images, "G", "select_images")
        if len(selected) != 1:
            raise ValueError(f"select_images must give one tensor, got {len(selected)}")
        return selected[0]

    def _find_reason_to_separate(self, has_neighbor: bool) -> str | None:
        if has_neighbor and self.sigma == 0:
            return "with sigma 0 the neighbor must match to the bit, and rows of one batch may round differently"
        return None if self.pair else "pair is False"


class BCR(ICR):
    """Balanced consistency regularization: D should score real and fake images as it scores their transforms."""

    def __init__(self, lambda_real: float = 10, lambda_fake: float = 10, **options: Any) -> None:
        super().__init__(lambda_real, lambda_fake, lambda_dis=0, lambda_gen=0, **options)


class CR(ICR):
    """Consistency regularization on real images only."""

    def __init__(self, lambda_real: float = 10, **options: Any) -> None:
        super().__init__(lambda_real, 0, lambda_dis=0, lambda_gen=0, **options)


class ZCR(ICR):
    """Latent consistency regularization: near latents should give one score, but different images."""

    def __init__(self, sigma: float = 0.03, lambda_dis: float = 5, lambda_gen: float = 0.5, **options: Any) -> None:
        super().__init__(0, 0, sigma, lambda_dis, lambda_gen, **options)


def _check_side(side: str, images: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
    checks.check_tensor(side, images, IMAGE_DTYPES)
    if images.ndim == 0:
        raise ValueError(f"{side} must be a batch, got {checks.describe(images)}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"{side}_args must be a tuple such as (labels,), got {type(args).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"{side}_kwargs must be a dict, got {type(kwargs).__name__}")


def _compute_weighted_penalty(
    pairs: Mapping[str, Sequence[tuple[Tensor, Tensor]]], weights: Sequence[float], like: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The penalty in one launch, and each term: the sum of its pairs' means."""
    if not pairs:
        return like.new_zeros((), dtype=torch.promote_types(like.dtype, torch.float32)), {}
    pair_weights = [weight for term_pairs, weight in zip(pairs.values(), weights) for _ in term_pairs]
    total, means = ops.l2_terms([pair for term_pairs in pairs.values() for pair in term_pairs], pair_weights)
    if len(pair_weights) > len(pairs):
        means = torch.stack([part.sum() for part in means.split([len(term_pairs) for term_pairs in pairs.values()])])
    return total, dict(zip(pairs, means.unbind()))
