"""The activations' parameters. Their formulas are in templates/common/activations.hpp."""

REQUIRED = None
PARAMETERS = ("alpha", "beta", "gamma")

# Each parameter that a mode uses, with its default. The order is that of the C enumeration.
ACTIVATIONS: dict[str, dict[str, float | None]] = {
    "identity": {},
    "relu": {},
    "clipped_relu": {"alpha": REQUIRED},
    "clamp": {"alpha": REQUIRED, "beta": REQUIRED},
    "leaky_relu": {"alpha": 0.01},
    "elu": {"alpha": 1.0},
    "sigmoid": {},
    "tanh": {"alpha": 1.0, "beta": 1.0},
    "softplus": {},
    "abs": {},
    "power": {"alpha": REQUIRED, "beta": REQUIRED, "gamma": REQUIRED},
    "silu": {},
}
