"""What a ridge changes in the derivatives of balancing weights.

At the optimum a term's imbalance beyond its tolerance is ``-ridge * scale**2 * theta``. So the
regression behind the weights' response is a ridge regression, and the terms' scale matters too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cvxcausal.linalg.arrays import Array, Mask
from cvxcausal.linalg.curvature import inverse_root
from cvxcausal.linalg.features import Features, as_features, require_dense
from cvxcausal.linalg.moments import Moments, pool, weighted_moments
from cvxcausal.linalg.regression import WeightedRegression
from cvxcausal.linalg.whitening import DesignMatrix, whiten
from cvxcausal.weighting.base import Cell, Solved, WeightFit


class RidgeRegression(WeightedRegression):
    """Minimise ``sum(weights * residuals**2) + sum(penalties * slopes**2)``.

    The `design` makes the penalised normal equations the identity, so the rest is inherited.
    """

    design: Any

    def __init__(self, features: Features, weights: Array, columns: Mask, penalties: Array) -> None:
        self.shares = weights / weights.sum()
        exact = whiten(features, weights, columns & (penalties == 0))
        soft = np.flatnonzero(columns & (penalties > 0))
        require_dense(len(columns), len(soft), copies=6)
        # In these units every penalty is 1.
        axes = np.equal.outer(np.arange(len(columns)), soft) / np.sqrt(
            penalties[soft] / weights.sum()
        )
        both = DesignMatrix(features, exact.centre, np.c_[exact.basis, axes], exact.size)
        gram, split = both.gram(self.shares)[1:, 1:], exact.rank
        explained = gram[:split, split:]
        normal = gram[split:, split:] - explained.T @ explained
        normal[np.diag_indices(len(soft))] += 1
        root = inverse_root(normal, np.inf) if len(soft) else normal
        if root is None:  # Rounding has outweighed a tiny penalty.
            variances, turn = np.linalg.eigh(normal)
            root = turn / np.sqrt(variances.clip(1))
        basis = (axes - exact.basis @ explained) @ root
        self.design = DesignMatrix(features, exact.centre, np.c_[exact.basis, basis], exact.size)


def cell_regression(solved: Solved, features: Features, curvature: Array) -> WeightedRegression:
    """Give the regression on the terms that bind, by which a cell's weights respond to the data."""
    problem, solution = solved
    binding = (problem.tolerance == 0) | (solution.multipliers != 0)
    if not problem.ridge.any():
        return WeightedRegression(features, curvature, binding)
    return RidgeRegression(features, curvature, binding, problem.ridge * problem.scale**2)


def through_scale(fit: WeightFit, slopes: Mapping[Cell, Array]) -> Array:
    """Give the derivatives in the log sampling weights, in sample order, that the scale carries.

    `slopes` are each cell's derivatives in its target. A wider scale acts as a moved target.
    """
    sample, design = fit.sample, fit.sample.design
    moves = [
        -(problem.ridge * problem.scale**2 * solution.multipliers)[:, None] * slopes[cell]
        for cell, (problem, solution) in fit.solved.items()
    ]
    # With a continuous treatment only the products have a ridge, and they come last.
    on_log_variances = np.sum(moves, axis=0)[-len(sample.terms.names) :]
    on_variances = on_log_variances / sample.scale[:, None] ** 2
    on_logs = np.zeros((len(sample.sampling), on_variances.shape[1]))
    corrected = ~sample.terms.two_valued & (design.dose is None)

    def add(arms: Sequence[int], on_unbiased: Array) -> None:
        moments = pool([sample.arm_moments(arm) for arm in arms])
        for cell in ((cohort, arm) for cohort in sample.cohorts for arm in arms):
            rows = sample.cell(*cell)
            on_logs[rows] += _through_variances(
                sample.block(*cell), sample.sampling[rows], moments, corrected, on_unbiased
            )

    # A term that is constant in the target is measured in the SD of all rows.
    is_flat = np.all([sample.arm_moments(a).variance == 0 for a in design.target_arms], axis=0)
    for arm in design.target_arms:
        add([arm], on_variances * ~is_flat[:, None] / len(design.target_arms))
    if is_flat.any():
        add(design.arms, on_variances * is_flat[:, None])
    if design.dose is not None:
        dose = as_features(sample.dose[:, None])
        moments = weighted_moments(dose, sample.sampling)
        on_variance = on_log_variances.sum(axis=0, keepdims=True) / moments.variance
        on_logs += _through_variances(dose, sample.sampling, moments, corrected[:1], on_variance)
    return on_logs


def _through_variances(
    block: Features, sampling: Array, moments: Moments, corrected: Mask, on_unbiased: Array
) -> Array:
    """Differentiate a group's `Moments.unbiased_variance` in some of its rows' log weights."""
    shares, concentration = sampling / moments.total, moments.squares / moments.total**2
    freedom = 1 - concentration or 1.0
    on_plain = on_unbiased / np.where(corrected, freedom, 1)[:, None]
    moves = block.centred(moments.mean).squared().matvec(on_plain) - moments.variance @ on_plain
    on_concentration = (corrected * moments.variance) @ on_plain / freedom
    return shares[:, None] * (moves + 2 * np.outer(shares - concentration, on_concentration))
