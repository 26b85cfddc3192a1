"""How one cell's kernel weights respond to the data: as a kernel ridge regression does.

The program itself nearly interpolates. Counting a row twice just splits its weight in two, so its
exact derivative, and a bootstrap that solves it again, both miss most of that row's noise. What
the weights estimate moves as under a smoother fit, in which each row has a residual.

So a replicate starts from the fitted weights times the row weights, and balances them again on the
kernel's leading directions, back to the imbalance that the fit left. That map returns the fit at
row weights of 1, and its derivative is a weighted kernel ridge regression.
"""

import numpy as np
from scipy.optimize import brentq

from cvxcausal.errors import SolveError
from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.features import as_features
from cvxcausal.linalg.moments import effective_size
from cvxcausal.linalg.regression import WeightedRegression
from cvxcausal.linalg.threads import borrowed_threads
from cvxcausal.linalg.whitening import DesignMatrix
from cvxcausal.problems.kernels.hessians import LowRankHessian
from cvxcausal.problems.kernels.quadratic import QuadraticProgram
from cvxcausal.problems.kernels.search import Search

#: The regression spends at most one degree of freedom on this many effective rows. Fewer leave the
#: outcome's curvature in the residuals, and more add their own noise to the predictions.
ROWS_PER_FREEDOM = 3.0


class KernelSmoother(WeightedRegression):
    """Regression under a cell's fitted `shares`, on its terms and its kernel coordinates.

    `columns` has the centred terms and then the coordinates. `exact` whitens the terms that bind,
    which are not penalised. The coordinates are, by at least the program's own `least_penalty`.
    """

    design: DesignMatrix  # type: ignore[assignment]

    def __init__(self, columns: Array, shares: Array, exact: Array, least_penalty: float) -> None:
        self.shares, self._columns, self._exact, n_terms = shares, columns, exact, len(exact)
        features, centre = as_features(columns), shares @ columns
        covariance = features.sum_blocks(
            lambda rows, block: block.centred(centre).gram(shares[rows])
        )
        explained = exact.T @ covariance[:n_terms, n_terms:]
        # The coordinates, less what the binding terms explain of them.
        rest = np.r_[-exact @ explained, np.eye(len(centre) - n_terms)]
        variances, axes = np.linalg.eigh(covariance[n_terms:, n_terms:] - explained.T @ explained)
        variances = variances.clip(0)
        freedom = max(effective_size(shares) / ROWS_PER_FREEDOM - exact.shape[1], 1)
        self._penalty = _penalty_for(variances, freedom, least_penalty)
        shrunk = rest @ axes / np.sqrt(variances + self._penalty)
        basis = np.c_[np.pad(exact, ((0, len(axes)), (0, 0))), shrunk]
        self.design = DesignMatrix(features, centre, basis, np.sqrt(covariance.diagonal().clip(0)))

    def rebalanced(self, factors: Array, shift: Array, accuracy: float) -> Array:
        """Give the shares when the rows count `factors` times, and the target moves by `shift`."""
        start = self.shares * factors
        if not len(rows := np.flatnonzero(start > 0)):
            raise SolveError("A group drew none of the rows that carry its weight.")
        base, gaps = start[rows] / start.sum(), self._columns[rows] - (self.design.centre + shift)
        terms, coordinates = np.hsplit(gaps, [len(self._exact)])
        conditions = np.c_[np.ones(len(rows)), terms @ self._exact]
        level = 1.0 * (np.arange(conditions.shape[1]) == 0)
        hessian = LowRankHessian(coordinates, [slice(None)], np.ones((1, 1)))
        limits = 0 * level, 0 * base, np.inf * base
        program = QuadraticProgram(hessian, self._penalty / base, conditions, level, *limits, base)
        search = Search(program, accuracy)
        with np.errstate(all="ignore"), borrowed_threads():
            if not search.active_set(base):
                search.safeguarded()
        if search.best is None or not search.best[1].error <= 20 * accuracy:
            raise SolveError("No weights were found that keep the binding terms balanced.")
        shares = np.zeros(len(start))
        shares[rows] = search.best[0].weights
        return shares


def _penalty_for(variances: Array, freedom: float, least: float) -> float:
    """Find the least ridge, from `least` up, that leaves at most `freedom` degrees of freedom."""

    def excess(log_penalty: float) -> float:
        return float((variances / (variances + np.exp(log_penalty))).sum()) - freedom

    least = max(least, 1e-9 * variances.sum())
    if excess(np.log(least)) <= 0:
        return least
    return float(np.exp(brentq(excess, np.log(least), np.log(2 * variances.sum()))))
