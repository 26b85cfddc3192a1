"""matplotlib figures. Each function takes an optional ``Axes`` and returns the one it drew on."""

from cvxcausal.plots.balance import frontier, love, multipliers
from cvxcausal.plots.distributions import distribution, overlap, weights
from cvxcausal.plots.stacking import calibration_curve, stack_weights

__all__ = [
    "calibration_curve",
    "distribution",
    "frontier",
    "love",
    "multipliers",
    "overlap",
    "stack_weights",
    "weights",
]
