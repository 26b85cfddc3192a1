"""The package's one weighted mean and standard deviation."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cvxcausal.linalg.arrays import Array, Mask
from cvxcausal.linalg.blocks import inner
from cvxcausal.linalg.features import Features

EPS = float(np.finfo(float).eps)
#: A combination of terms is constant if it varies by less than this share of its parts' size.
#: That is some 500 roundings, which leaves room for the arithmetic that made the terms.
RESOLUTION = 1e-13


class _MomentFields(NamedTuple):
    total: float
    squares: float
    mean: Array
    variance: Array


class Moments(_MomentFields):
    """The `total` of some weights, their sum of `squares`, and each column's `mean` and `variance`.

    The variance is the weighted mean square about the mean, with no correction.
    """

    @cached_property
    def sd(self) -> Array:
        """The square root of `variance`. Do not write to it."""
        return np.sqrt(self.variance)

    @cached_property
    def constant(self) -> Mask:
        """Which columns vary by no more than rounding. Do not write to it."""
        return self.sd <= 2 * EPS * np.abs(self.mean)

    def unbiased_variance(self, two_valued: Mask) -> Array:
        """Correct the variance for the estimated mean, except on binary terms, as cobalt does."""
        freedom = 1 - self.squares / self.total**2
        if freedom <= 0:
            return self.variance
        return np.where(two_valued, self.variance, self.variance / freedom)


@np.errstate(over="ignore", invalid="ignore")
def weighted_moments(features: Features, weights: Array, distances: Array | None = None) -> Moments:
    """Summarise every column in one pass, without a copy. A constant's variance is exactly 0.

    A column that holds NaN or infinity, or is too large to square, gets a variance that is not
    finite. The same pass fills `distances`, if given, with numbers that rank the rows by their
    rough distance from the mean, in SDs.
    """

    def sums(rows: slice, block: Features) -> Array:
        squares = block.squared()
        if distances is not None:
            np.subtract(squares.matvec(precision), block.matvec(pull), out=distances[rows])
        return np.array([block.rmatvec(weights[rows]), squares.rmatvec(weights[rows])])

    total = float(weights.sum())
    if distances is not None:
        few = features.take_rows(slice(None, None, 1 + len(weights) // 300)).to_dense()
        middle, spread = few.mean(axis=0), few.var(axis=0)
        precision = 1 / np.where(spread > 1e-16 * middle**2, spread, 1e-3 * (1 + middle**2))
        pull = 2 * precision * middle
    both = features.sum_blocks(sums) / total
    mean, square = both[0], both[1]
    variance = square - mean * mean
    # Far from zero that difference has lost its digits, so such a column is measured again from
    # one of its own values.
    for j in (variance < 1e-4 * square).nonzero()[0].tolist():
        column = features.column(j)
        origin = column[weights.argmax()]
        column = column - origin
        shift = inner(weights, column) / total
        column -= shift
        mean[j], variance[j] = origin + shift, max(inner(weights, column**2) / total, 0)
    return Moments(total, inner(weights, weights), mean, variance)


def pool(groups: Sequence[Moments]) -> Moments:
    """Give the moments of several groups' rows together."""
    if len(groups) == 1:
        return groups[0]
    totals, squares, means, variances = map(np.array, zip(*groups, strict=True))
    total, origin = float(totals.sum()), means[totals.argmax()]
    shares = totals / total
    # Around one group's means, a constant stays exact.
    shift = shares.dot(means - origin)
    variance = shares.dot(variances + (means - origin - shift) ** 2)
    return Moments(total, squares.sum(), origin + shift, variance)


def effective_size(weights: Array) -> float:
    """Give Kish's effective sample size."""
    return float(weights.sum() ** 2 / inner(weights, weights))
