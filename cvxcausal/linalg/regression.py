"""Weighted least squares, and the leverages that go with it."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cvxcausal.linalg.arrays import Array, Index, max_norm
from cvxcausal.linalg.blocks import weighted_sample
from cvxcausal.linalg.features import Features, as_features
from cvxcausal.linalg.whitening import DesignMatrix, whiten

#: Leverages that cannot move a variance by this share of itself are not worth a pass over the data.
_NEGLIGIBLE = 0.005
#: Under this leverage, the two definitions of it are too close to tell apart.
_SLIGHT = 0.02
_VERY_TALL = 200_000


def group_sums(groups: Index, n_groups: int, weights: Array | None = None) -> sparse.csc_array:
    """Make the matrix that adds up rows, each times its weight, within `groups`."""
    weights = np.ones(len(groups)) if weights is None else weights
    return sparse.csc_array((weights, groups, np.arange(len(groups) + 1)), (n_groups, len(groups)))


def ratio(numerator: Any, denominator: Any) -> Array:
    """Divide, and give 0 where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


class WeightedRegression:
    """Least squares on an intercept and some `columns` of `features`, under nonnegative weights.

    Coefficients are those of the whitened `design`, in which the normal equations are the identity.
    """

    def __init__(self, features: Features, weights: Array, columns: Any = None) -> None:
        self.design = whiten(features, weights, columns)
        self.shares = weights / weights.sum()

    def coefficients(self, values: Array) -> Array:
        """Regress each column of `values`."""
        return self.design.rmatvec(self.shares[:, None] * values)

    def slopes(self, coefficients: Array) -> Array:
        """Give the coefficients of the raw features."""
        return self.design.basis @ coefficients[1:]

    def _noise(self, design: DesignMatrix) -> Array:
        """The Gram matrix under the squared weights, from a sample if the data are very tall."""
        squares = self.shares**2
        if len(squares) < _VERY_TALL or not (
            drawn := weighted_sample(design.shape, squares, squares)
        ):
            return design.gram(squares)
        return design.on_rows(drawn[0]).gram(drawn[1])

    def leverage(self, clusters: Index | None = None) -> Array:
        """Give the share of each row's variance that the fit takes out of its residual.

        For equally noisy rows and the hat matrix ``H``, that is ``2 H[i, i] - sum(H[i]**2)``. Under
        equal weights it is the usual ``H[i, i]``, and for a heavy row it is more.

        With `clusters`, each row gets the leverage of its cluster's mean row at the cluster's total
        weight. That is the share which the fit takes out of the cluster's weighted residual.
        """
        design: DesignMatrix = self.design
        totals, row_squares = self.shares, self.shares**2
        squares = row_squares
        groups, averaging = np.s_[:], None
        if clusters is not None:
            groups = pd.factorize(clusters)[0]
            totals, squares = np.bincount(groups, totals), np.bincount(groups, squares)
            averaging = group_sums(groups, len(totals), ratio(self.shares, totals[groups]))
        if (hats := design.hats(row_squares, averaging)) is not None:
            return (2 * totals * hats[0] - ratio(totals**2, squares) * hats[1]).clip(0, 1)[groups]
        if averaging is None:
            measured = design = design.for_many_products()
        else:
            means = as_features(averaging @ design.features.to_matrix())
            measured = DesignMatrix(means, design.centre, design.basis, design.size)
        # Leverages sum to the number of coefficients. So on tall data those of the light rows
        # cannot matter, whichever of them has which, and each gets its share of that sum.
        leverage = totals * design.shape[1]
        rows: Any = np.s_[:]
        is_heavy = squares > _NEGLIGIBLE * squares.sum() / design.shape[1]
        if 4 * np.count_nonzero(is_heavy) < len(totals):
            measured = measured.on_rows(rows := np.flatnonzero(is_heavy))
        hat = totals[rows] * measured.row_norms()
        if max_norm(hat) > _SLIGHT:
            fitted = measured.quadratic_forms(self._noise(design))
            hat = 2 * hat - fitted * (1 if clusters is None else ratio(totals**2, squares)[rows])
        leverage[rows] = hat
        return leverage.clip(0, 1)[groups]
