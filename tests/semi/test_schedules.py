import math

import pytest

from pyccr import ramp_down, ramp_up, stepped_decay, warmed_decay


def test_ramps():
    assert [ramp_up(t, 80) for t in (0, 40, 80, 99)] == pytest.approx([math.exp(-5), math.exp(-1.25), 1, 1])
    down = [1, 1, math.exp(-3.125), math.exp(-12.5), math.exp(-12.5)]
    assert [ramp_down(t, 300, 50) for t in (0, 250, 275, 300, 400)] == pytest.approx(down)
    assert ramp_up(0, 0) == ramp_down(5, 5, 0) == 1


def test_decays():
    assert [warmed_decay(t, 0.8) for t in (0, 1, 3, 100)] == [0, 0.5, 0.75, 0.8]
    assert [stepped_decay(t, 10) for t in (9, 10)] == [0.99, 0.999]


def test_bad_input():
    with pytest.raises(ValueError, match="step must be finite and at least 0, got -1"):
        ramp_up(-1, 10)
    with pytest.raises(ValueError, match="length must be between 0 and 10"):
        ramp_down(0, 10, 20)
