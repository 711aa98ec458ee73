"""The policies of adaptive discriminator augmentation, and the probability multipliers that they stand for."""

import itertools
from collections.abc import Mapping

from pyccr import checks
from pyccr.reference.ada_matrices import COLOR_STEPS, MATRIX_STEPS

TRANSFORMS = (*dict.fromkeys(MATRIX_STEPS), "noise", "cutout")
_GROUPS = {
    "blit": ("xflip", "rotate90", "xint"),
    "geom": ("scale", "rotate", "aniso", "xfrac"),
    "color": COLOR_STEPS,
    "noise": ("noise",),
    "cutout": ("cutout",),
}
_BAND_FILTER_ERROR = "the band filter ('f' in a policy, or 'imgfilter'), which ADA does not implement"


def _list_policies() -> dict[str, dict[str, float]]:
    policies = {name: [name] for name in _GROUPS}
    for is_included in itertools.product((False, True), repeat=len(_GROUPS)):
        names = list(itertools.compress(_GROUPS, is_included))
        if "noise" in names or "cutout" not in names:  # only after "n" does "c" mean cutout
            policies["".join(name[0] for name in names)] = names
    return {
        policy: {transform: float(any(transform in _GROUPS[name] for name in names)) for transform in TRANSFORMS}
        for policy, names in policies.items()
    }


# For each policy, the multiplier of each transform.
POLICIES = _list_policies()


def validate_policy(name: str, policy: object) -> str:
    if not isinstance(policy, str):
        raise TypeError(f"{name} must be a string, got {policy!r}")
    if policy in POLICIES:
        return policy
    if policy == "filter" or ("f" in policy and policy.replace("f", "") in POLICIES):
        raise ValueError(f"{name} {policy!r} includes {_BAND_FILTER_ERROR}")
    unknown_letters = [letter for letter in policy if letter not in "bgcn"]
    raise ValueError(
        f"{name} must be one of {', '.join(map(repr, _GROUPS))}, or some of their initials in the order 'bgcnc', got "
        f"{policy!r}" + (f" with the unknown letter {unknown_letters[0]!r}" if unknown_letters else "")
    )


def validate_multipliers(name: str, multipliers: object) -> dict[str, float]:
    if multipliers is None:
        return {}
    if not isinstance(multipliers, Mapping):
        raise TypeError(f"{name} must be a mapping from a transform's name to a number, got {multipliers!r}")
    for key, value in multipliers.items():
        if key == "imgfilter" and value != 0:
            raise ValueError(f"{name} enables {_BAND_FILTER_ERROR}")
        if key not in (*TRANSFORMS, "imgfilter"):
            raise ValueError(f"{name} has the unknown key {key!r}, expected some of {', '.join(TRANSFORMS)}")
    return {key: checks.number(f"{name}[{key!r}]", value) for key, value in multipliers.items() if key in TRANSFORMS}
