"""The table of cases that `gpu_check` times."""

from dataclasses import dataclass

STEP = "icr_step"
SOFTMAX_LOSSES = ("softmax_kl", "softmax_mse", "entropy")

OP_IMPLEMENTATIONS = ("pyccr", "compile", "eager", "copy")
STEP_IMPLEMENTATIONS = ("pyccr", "pyccr compiled", "cat", "cat compiled", "separate")
# What remains without the baselines. None of these needs torch.compile.
QUICK_IMPLEMENTATIONS = ("pyccr", "copy")


@dataclass(frozen=True)
class Case:
    """One op or step on one input.

    Attributes:
        op: The op's name, or `STEP`.
        shape: The input's shape. With `network` it is `(width,)` for `spectral_norm`, and `(batch_size,)` for a step.
        dtype: "fp32", "bf16", "fp16" or "uint8". A step uses it for autocast.
        channels_last: Whether the input has that memory format.
        group: "large", "small", "held_out" or "step". Kernels must not be tuned on the held-out shapes.
        network: The prefix of a class name in `pyccr.models`.
    """

    op: str
    shape: tuple[int, ...]
    dtype: str = "fp32"
    channels_last: bool = False
    group: str = "large"
    network: str = ""

    @property
    def name(self):
        size = "-".join(filter(None, [self.network, "x".join(map(str, self.shape))]))
        return f"{self.op} {size} {self.dtype}" + " nhwc" * self.channels_last


def make_variants(op, shape, network=""):
    """Return the large case in fp32 and bf16, and in both memory formats if it has 4-D tensors."""
    layouts = (False, True) if len(shape) == 4 or network else (False,)
    return [Case(op, shape, dtype, layout, network=network) for layout in layouts for dtype in ("fp32", "bf16")]


LARGE_INPUTS = [
    ("paired_batch", (128, 3, 256, 256)),
    ("diffaugment", (128, 3, 256, 256)),
    ("rand_augment", (448, 3, 224, 224)),
    *[("modulate", shape) for shape in [(2048, 2048, 3, 3), (2048, 1024, 4, 4), (2048, 1024, 5, 5), (8192, 4096)]],
    *[("spectral_norm", (width,), "SNDCGAN") for width in (64, 192)],
    ("l2_consistency", (128, 3, 256, 256)),
    *[(op, shape) for op in SOFTMAX_LOSSES for shape in [(32768, 1000), (2048, 50257), (8, 21, 512, 512)]],
    *[("pseudo_label_loss", shape) for shape in [(32768, 1000), (2048, 50257), (8, 21, 512, 512)]],
    ("normalize_add", (256, 3, 224, 224)),
]
SMALL_CASES = [
    Case("paired_batch", (64, 3, 32, 32), group="small"),
    Case("diffaugment", (64, 3, 32, 32), group="small"),
    Case("rand_augment", (448, 3, 32, 32), "uint8", group="small"),
    Case("modulate", (256, 256, 3, 3), group="small"),
    Case("spectral_norm", (16,), group="small", network="SNDCGAN"),
    Case("l2_consistency", (64, 1), group="small"),
    Case("l2_consistency", (64, 3, 32, 32), group="small"),
    *[Case(op, (100, 10), group="small") for op in SOFTMAX_LOSSES],
    Case("pseudo_label_loss", (448, 10), group="small"),
    Case("normalize_add", (100, 3, 32, 32), group="small"),
    Case("temporal_ensemble", (100, 10), group="small"),
]
HELD_OUT_CASES = [
    Case("paired_batch", (97, 3, 251, 317), "bf16", group="held_out"),
    Case("diffaugment", (75, 4, 299, 301), "fp16", True, "held_out"),
    Case("rand_augment", (61, 3, 513, 511), "uint8", True, "held_out"),
    Case("modulate", (1000, 731, 7, 7), group="held_out"),
    Case("modulate", (3001, 1537, 3, 3), "bf16", True, "held_out"),
    Case("spectral_norm", (391,), group="held_out", network="ResNet"),
    Case("l2_consistency", (131, 5, 227, 229), "fp16", group="held_out"),
    Case("softmax_kl", (100003, 365), "bf16", group="held_out"),
    Case("softmax_mse", (7, 19, 513, 511), group="held_out"),
    Case("entropy", (2999, 21843), "fp16", group="held_out"),
    Case("normalize_add", (37, 3, 599, 601), "bf16", group="held_out"),
]
OP_CASES = [*(case for arguments in LARGE_INPUTS for case in make_variants(*arguments)), *SMALL_CASES, *HELD_OUT_CASES]
STEP_CASES = [
    Case(STEP, (64,), dtype, dtype == "bf16", "step", network)
    for network in ("SNDCGAN", "ResNet")
    for dtype in ("fp32", "bf16")
] + [Case(STEP, (64,), "bf16", True, "step", "BigGAN")]
CASES_BY_NAME = {case.name: case for case in (*OP_CASES, *STEP_CASES)}


def select_cases(cases, patterns):
    """Return the cases whose name and group contain every word of at least one pattern. No pattern selects all."""
    return [
        case
        for case in cases
        if any(all(word in f"{case.name} {case.group}" for word in pattern.split()) for pattern in patterns or [""])
    ]
