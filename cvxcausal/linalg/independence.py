"""Quick tests that no combination of some columns is constant. Their False proves nothing."""

import numpy as np
from scipy.linalg.lapack import dpotrf, spotrf
from scipy.sparse.linalg import LinearOperator, cg

from cvxcausal.linalg.arrays import Array, Index
from cvxcausal.linalg.blocks import gram
from cvxcausal.linalg.factors import LEAST_LEVELS
from cvxcausal.linalg.features import Features
from cvxcausal.linalg.moments import Moments

#: From this many columns on, a covariance matrix costs several passes over the data.
_MANY_COLUMNS = 40
#: From this many on, a sparse one costs more than `_MOST_PRODUCTS` passes.
_VERY_MANY_COLUMNS, _MOST_PRODUCTS = 500, 60


def are_independent(features: Features, weights: Array, columns: Index, moments: Moments) -> bool:
    """Test some `columns`. What varies on a few of the rows varies on all of them."""
    if len(columns) >= len(weights) or moments.constant[columns].any():
        return False
    if not features.is_dense and len(columns) >= _VERY_MANY_COLUMNS:
        own = moments.mean[columns], moments.sd[columns]
        return _span_a_random_vector(features.take_columns(columns), weights / moments.total, *own)
    if not features.is_dense and len(columns) >= LEAST_LEVELS:
        return False  # Whitening may find a factor, which is quicker.
    rows = slice(None, None, max(len(weights) // (2 * len(columns) + 50), 1))
    few = (features.take_rows(rows) if features.is_dense else features).take_columns(columns)
    shares = (weights[rows] if features.is_dense else weights) / moments.total
    sums, sd = few.bordered_gram(shares, moments.mean[columns]), np.r_[1, moments.sd[columns]]
    sums /= sd * sd[:, None]
    sums.ravel()[len(sums) + 1 :: len(sums) + 1] -= 1e-6
    return bool(np.isfinite(sums.sum())) and dpotrf(sums.T, overwrite_a=True, clean=False)[1] == 0


def _span_a_random_vector(features: Features, shares: Array, mean: Array, sd: Array) -> bool:
    """Whether conjugate gradients solve a random system in the correlation matrix.

    Under a singular matrix, all but about one in 1e8 such systems leave a larger residual.
    """

    def times_correlation(x: Array) -> Array:
        scores = features.matvec(x / sd) - mean @ (x / sd)
        return features.rmatvec(shares * (scores - shares @ scores)) / sd

    right = np.random.default_rng(0).standard_normal(len(sd))
    matrix = LinearOperator((len(sd), len(sd)), times_correlation, dtype=float)
    with np.errstate(all="ignore"):
        found = cg(matrix, right, rtol=0, atol=5e-9, maxiter=_MOST_PRODUCTS)[0]
        return bool(np.linalg.norm(times_correlation(found) - right) < 1e-8)


def seem_uncorrelated(features: Features, shares: Array, moments: Moments) -> bool:
    """Whether many columns show little more correlation than chance on a few rows, and full rank.

    Their SDs then whiten them better than the noisy covariances of a sample would.
    """
    n_rows, n_columns = features.shape
    if n_columns < _MANY_COLUMNS or (stride := n_rows // (3 * n_columns)) < 2:
        return False
    few, own = features.take_rows(np.s_[::stride]).to_dense(), shares[::stride]
    with np.errstate(all="ignore"):
        scaled = np.multiply(few - moments.mean, 1 / moments.sd, out=np.empty(few.shape, "f"))
        correlation = gram(scaled, (own / own.sum()).astype("f"))
    correlation.ravel()[:: n_columns + 1] -= 1
    if not np.vdot(correlation, correlation) < 1.3 * n_columns**2 / len(own):
        return False
    # By chance alone the least eigenvalue would be about 0.18.
    correlation.ravel()[:: n_columns + 1] += 1 - 0.07
    return spotrf(correlation)[1] == 0
