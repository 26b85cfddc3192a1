"""A plane between all weighted means and a set that can be projected onto."""

from time import perf_counter

import numpy as np
from scipy.special import softmax

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.features import Features
from cvxcausal.problems.balancing.closed_forms.cost import ImbalanceCost

_MOST_STEPS = 300
#: In SDs. A smaller gap is left to a conic solver.
_LEAST_GAP = 1e-6


def separation(
    gaps: Features, scale: Array, allowed: ImbalanceCost, deadline: float
) -> tuple[float, Array] | None:
    """Find a direction along which every row of ``gaps / scale`` is beyond all that is `allowed`.

    Gives the margin, and the direction with an L1 norm of 1. Exponentiated gradient steps shorten
    the distance from a weighted mean to its projection, and the line between them is the guess.
    """
    logs, length = np.zeros(gaps.shape[0]), 1.0
    least, scores = np.inf, np.zeros(gaps.shape[0])
    for _ in range(_MOST_STEPS):
        trial = logs - length * scores
        nearest = allowed.proximal(gaps.rmatvec(softmax(trial)) / scale)
        size, distance = np.abs(nearest.slope).sum(), float(nearest.slope @ nearest.slope)
        if not distance > _LEAST_GAP**2 or perf_counter() >= deadline:
            break
        if distance >= least:
            length /= 3
            continue
        logs, least, length = trial, distance, 1.5 * length
        scores = gaps.matvec(nearest.slope / scale)
        margin = (scores.min() - nearest.slope @ nearest.u) / size
        if margin > _LEAST_GAP:
            return float(margin), nearest.slope / size
    return None
