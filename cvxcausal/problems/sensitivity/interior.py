"""Weighted quantile regression by the Frisch-Newton interior-point method.

The program is ``max sum(q * y * a)`` over ``0 <= a <= 1`` with ``D' (q * (a - 1 + level)) = 0``.
Its multipliers are the coefficients of the quantile at `level`. A row's *rank* ``a`` is 1 above
that plane and 0 below it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.whitening import DesignMatrix

_MOST_STEPS = 200
_GAP, _ROUGH_GAP = 1e-12, 0.02
#: A step goes this share of the way to the boundary.
_REACH = 0.9995


class QuantilePlane(NamedTuple):
    """Each row's rank, and the coefficients of the design's columns."""

    ranks: Array
    coefficients: Array


@dataclass
class StepBudget:
    """The limits that all the programs of one run share, and the gap after each of their steps."""

    max_iter: float = np.inf
    deadline: float = np.inf
    trace: list[float] = field(default_factory=list)

    @property
    def limit_reached(self) -> str | None:
        if len(self.trace) >= self.max_iter:
            return "iteration limit"
        return "time limit" if perf_counter() > self.deadline else None


class ExtendedDesign(NamedTuple):
    """A design matrix with a few `extra` rows below it."""

    design: DesignMatrix
    extra: Array

    def matvec(self, c: Array) -> Array:
        return np.concatenate([self.design.matvec(c), self.extra @ c])

    def rmatvec(self, w: Array) -> Array:
        n_rows = self.design.shape[0]
        return self.design.rmatvec(w[:n_rows]) + w[n_rows:] @ self.extra

    def gram(self, w: Array) -> Array:
        n_rows = self.design.shape[0]
        return self.design.gram(w[:n_rows]) + (self.extra.T * w[n_rows:]) @ self.extra


def interior_point(
    design: DesignMatrix | ExtendedDesign,
    y: Array,
    q: Array,
    level: float,
    budget: StepBudget,
    rough: bool = False,
) -> QuantilePlane:
    """Take Mehrotra's steps from equal ranks, which are feasible.

    `y` should be residuals from a first guess, of size about 1. A `rough` answer places the
    plane to a small share of that size, in about half of the steps.
    """
    q, start = q / q.sum(), 1 - level
    # The two lines hold each rank's distances from 0 and from 1, and those bounds' multipliers.
    slacks = np.repeat([[start], [level]], len(y), axis=1)
    prices = np.maximum([-y, y], 0) + 0.5
    coefficients = np.zeros_like(design.rmatvec(q))
    gap = float(q @ np.einsum("ij,ij->j", slacks, prices))
    for _ in range(_MOST_STEPS):
        if budget.limit_reached or not gap > (_ROUGH_GAP if rough else _GAP) * start * level:
            break
        rates = prices / slacks
        give = 1 / (rates[0] + rates[1])
        gram = design.gram(q * give)
        # A sample, or the rows near the plane, need not span every column.
        gram.flat[:: len(gram) + 1] += 1e-14 * gram.diagonal().max()
        solve = _factorised(gram)
        residuals, drift = y - design.matvec(coefficients), slacks[0] - start

        # The predictor aims at a gap of zero. The corrector aims at what that showed to be in
        # reach, and makes up for the predictor's second-order error.
        aim = np.zeros((2, 1))
        for is_predictor in (True, False):
            pull = residuals + (aim[0] - aim[1])
            turn = solve(design.rmatvec(q * (give * pull + drift)))
            move = give * (pull - design.matvec(turn))
            moves = np.array([move, -move])
            changes = aim - prices - rates * moves
            primal, dual = _step_length(slacks, moves), _step_length(prices, changes)
            reached = slacks + primal * moves, prices + dual * changes
            new_gap = float(q @ np.einsum("ij,ij->j", *reached))
            if is_predictor:
                aim = (gap / 2 * (new_gap / gap) ** 3 - primal * dual * moves * changes) / slacks
        if not np.isfinite(new_gap):
            break
        (slacks, prices), gap = reached, new_gap
        coefficients += dual * turn
        budget.trace.append(gap)
    return QuantilePlane(slacks[0], coefficients)


def _factorised(gram: Array) -> Callable[[Array], Any]:
    """Give the solver of a step's two systems. Rounding can leave the matrix indefinite."""
    root, failed = dpotrf(gram.T, clean=False)
    return lambda right: np.linalg.solve(gram, right) if failed else dpotrs(root, right)[0]


def _step_length(values: Array, changes: Array) -> float:
    """Give the longest step, up to 1, that keeps the values positive."""
    return _REACH / max(-float((changes / values).min()), _REACH)
