"""The papers' schedules, as functions of the step or the epoch."""

import math

from pyccr.checks import fraction, number


def ramp_up(step: float, length: float) -> float:
    """exp(-5 (1 - step / length)^2), and 1 from `length` on."""
    step, length = number("step", step), number("length", length)
    return 1.0 if step >= length else math.exp(-5 * (1 - step / length) ** 2)


def ramp_down(step: float, total: float, length: float) -> float:
    """1, then exp(-12.5 s^2) while s goes from 0 to 1 over the last `length` of `total` steps."""
    step, total = number("step", step), number("total", total)
    length = number("length", length, high=total)
    return math.exp(-12.5 * (1 - min(max(total - step, 0) / length, 1)) ** 2) if length else 1.0


def warmed_decay(step: int, decay: float = 0.999) -> float:
    """A teacher's decay that gives the plain mean of all students so far, until it reaches `decay`."""
    return min(fraction("decay", decay), 1 - 1 / (number("step", step) + 1))


def stepped_decay(step: int, switch: int, before: float = 0.99, after: float = 0.999) -> float:
    """A teacher's decay that is `before` for the first `switch` updates, and then `after`."""
    before, after = fraction("before", before), fraction("after", after)
    return before if number("step", step) < number("switch", switch) else after
