"""The scales and the coordinates in which solvers and certificates see the terms."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index, every, largest
from cvxcausal.linalg.blocks import SMALL_CELLS
from cvxcausal.linalg.design_matrix import SAFE_CANCELLATION, as_array
from cvxcausal.linalg.features import Features, require_dense
from cvxcausal.linalg.moments import EPS, Moments, weighted_moments
from cvxcausal.linalg.whitening import Whitened
from cvxcausal.problems.inputs import label_of, require_finite


def checked_moments(
    features: Features, shares: Array, rows: Any, columns: Any, distances: Array | None = None
) -> Moments:
    """Means and variances, from a pass that also refuses NaN and infinity by row and column."""
    moments = weighted_moments(features, shares, distances)
    if not every(np.isfinite(moments.variance)):
        bad = np.flatnonzero(~np.isfinite(moments.variance))[:20]
        labels = bad if columns is None else columns[bad]
        require_finite(features.take_columns(bad).to_dense(), "features", rows, labels)
        column = label_of(columns, bad[0])
        raise InputError(f"Column {column!r} of features is too large to square. Rescale it.")
    return moments


def term_sds(moments: Moments) -> Array:
    """Each term's SD, with 1 for a constant so that it can be divided by."""
    return np.where(moments.constant, 1.0, moments.sd)


def resistant_sds(features: Features, shares: Array) -> Array:
    """A generous stand-in for each term's SD that huge values cannot inflate; 1 for a constant.

    It is ten times the lower quartile of the nonzero distances from the median, which is three SDs
    for a normal column. Use it as a cap on the SD.
    """

    def lower_quantile(values: Array, level: float) -> float:
        place = int(level * (len(values) - 1))
        return float(np.partition(values, place)[place])

    def distances(values: Array, middle: float) -> Array:
        gaps = np.abs(values - middle)
        return gaps[gaps > 4 * EPS * abs(middle)]

    sizes, used = np.ones(features.shape[1]), np.flatnonzero(shares)
    stride = 1 + len(used) // 2000
    sample = features.take_rows(used[::stride])
    for j in range(len(sizes)):
        middle = lower_quantile(values := sample.column(j), 0.5)
        gaps = distances(values, middle)
        if stride > 1 and len(gaps) < 100:  # The sample shows too little of a rare value.
            gaps = distances(features.column(j)[used], middle)
        if len(gaps):
            sizes[j] = 10 * lower_quantile(gaps, 0.25)
    return sizes


def is_far(target: Array, sd: Array, basis: Array) -> bool:
    """Whether the target is many SDs from zero, in one term or in a whitened combination."""
    squares = target * target
    sizes = np.concatenate([squares / (sd * sd), squares @ (basis * basis)])
    return largest(sizes) > SAFE_CANCELLATION**2


class Coordinates(NamedTuple):
    """The terms as solvers see them: ``z = basis'(x - target)`` and ``theta = basis @ phi``.

    The terms that must balance exactly come first, whitened together, which drops collinear ones.
    A tolerance belongs to one term, so each `loose` term follows alone, with ``|z| <= radius``.
    """

    basis: Array
    radius: Array
    loose: Index

    @classmethod
    def of(cls, exact: Whitened, loose: Index, tolerance: Array, sd: Array) -> "Coordinates":
        """The coordinates as arrays, for the conic programs."""
        require_dense(len(sd), exact.rank + len(loose), copies=6)
        basis = joint_basis(exact, loose, sd)
        radius = np.zeros(basis.shape[1])
        radius[exact.rank : exact.rank + len(loose)] = tolerance[loose] / sd[loose]
        return cls(as_array(basis), radius, loose)


def joint_basis(exact: Whitened, loose: Index, sd: Array) -> Any:
    """Join the whitened exact terms and the standardised loose ones. A large basis is sparse."""
    if exact.rank and not len(loose):
        return exact.basis
    places = np.arange(len(loose))
    if len(sd) * len(loose) > SMALL_CELLS or sparse.issparse(exact.basis):
        own = sparse.csc_array((1 / sd[loose], (loose, places)), (len(sd), len(loose)))
        return sparse.hstack([sparse.csc_array(exact.basis), own], "csc") if exact.rank else own
    basis = np.zeros((len(sd), max(exact.rank + len(loose), 1)))  # cvxpy has no empty variables.
    basis[:, : exact.rank] = exact.basis
    basis[loose, exact.rank + places] = 1 / sd[loose]
    return basis
