"""Reference activations, each with its derivative and the points where that jumps."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .tolerance import Expected


@dataclass(frozen=True)
class Activation:
    mode: str
    function: Callable
    derivative: Callable
    kinks: tuple = ()
    parameters: dict = field(default_factory=dict)

    def apply(self, before, unit):
        return _through(self.function, before, unit)

    def slope(self, before, unit):
        slope = _through(self.derivative, before, unit)
        # Derivatives such as 1 - tanh^2 cancel, so their error does not shrink with them.
        return Expected(slope.value, slope.slack + 8 * unit * (1 + np.abs(before.value)))

    def near_a_kink(self, before):
        """Where rounding may put the input on either side of a kink."""
        near = np.zeros(before.value.shape, bool)
        for kink in self.kinks:
            near |= np.abs(before.value - kink) <= before.slack
        return near


def _through(function, before, unit):
    with np.errstate(all="ignore"):
        value = function(before.value)
        below, above = function(before.value - before.slack), function(before.value + before.slack)
        moved = np.maximum(np.abs(below - value), np.abs(above - value))
        return Expected(value, moved + 8 * unit * np.abs(value))


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def activation(mode, **given):
    defaults = {"leaky_relu": {"alpha": 0.01}}.get(mode, {"alpha": 1.0, "beta": 1.0})
    a, b, c = ((defaults | given).get(name) for name in ("alpha", "beta", "gamma"))
    function, derivative, kinks = {
        "relu": (lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0), (0,)),
        "clipped_relu": (lambda x: np.clip(x, 0, a), lambda x: 1.0 * ((x > 0) & (x < a)), (0, a)),
        "clamp": (lambda x: np.clip(x, a, b), lambda x: 1.0 * ((x >= a) & (x <= b)), (a, b)),
        "leaky_relu": (lambda x: np.where(x > 0, x, a * x), lambda x: np.where(x > 0, 1, a), (0,)),
        "elu": (
            lambda x: np.where(x > 0, x, a * np.expm1(x)),
            lambda x: np.where(x > 0, 1, a * np.exp(x)),
            (0,),
        ),
        "sigmoid": (_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x), ()),
        "tanh": (lambda x: b * np.tanh(a * x), lambda x: a * b / np.cosh(a * x) ** 2, ()),
        "softplus": (lambda x: np.logaddexp(0, x), _sigmoid, ()),
        "abs": (np.abs, np.sign, (0,)),
        "power": (lambda x: (a + b * x) ** c, lambda x: c * b * (a + b * x) ** (c - 1), ()),
        "silu": (lambda x: x * _sigmoid(x), lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)), ()),
    }[mode]
    return Activation(mode, function, derivative, kinks, given)


RELU = activation("relu")
# Every other mode, with parameters that differ from one another and from their defaults.
OTHER_ACTIVATIONS = (
    activation("leaky_relu", alpha=0.25),
    activation("silu"),
    activation("clipped_relu", alpha=1.5),
    activation("tanh", alpha=0.5, beta=1.75),
    activation("clamp", alpha=-0.5, beta=0.75),
    activation("elu", alpha=0.75),
    activation("power", alpha=0.5, beta=0.25, gamma=3.0),
    activation("sigmoid"),
    activation("softplus"),
    activation("abs"),
)
