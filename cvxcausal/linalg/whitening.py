"""Whitening, and with it the package's one rule for which combinations of terms are constant."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from cvxcausal.linalg.arrays import Array, Index, every
from cvxcausal.linalg.blocks import SMALL_CELLS, gram_cells, inner
from cvxcausal.linalg.curvature import inverse_root
from cvxcausal.linalg.design_matrix import DesignMatrix, as_array
from cvxcausal.linalg.factors import LevelBasis, large_factor
from cvxcausal.linalg.features import DenseFeatures, Features, require_dense
from cvxcausal.linalg.independence import seem_uncorrelated
from cvxcausal.linalg.moments import RESOLUTION, Moments, weighted_moments

__all__ = ["RESOLUTION", "DesignMatrix", "Whitened", "whiten"]


class Whitened(DesignMatrix):
    """A design matrix whose columns are orthonormal under the weights that it was made with.

    Attributes
    ----------
    centre : ndarray of shape (p,)
        The weighted means.
    basis : ndarray of shape (p, rank)
        With a large factor it is a SciPy sparse array.
    rank : int
    flat : ndarray of shape (p, number of columns whitened - rank)
        The combinations of those columns that are constant, in raw units.
    """

    def __init__(self, features: Features, moments: Moments, basis: Any, flat: Array) -> None:
        super().__init__(features, moments.mean, basis, moments.sd)
        self.rank, self.flat = basis.shape[1], flat

    def coordinates_of(self, slopes: Array, sd: Array) -> Array:
        """A `c` for which ``basis @ c`` is near some raw `slopes`."""
        columns = self.basis * sd[:, None]
        sizes = np.linalg.norm(columns, axis=0) + 1e-300
        columns /= sizes
        normal = columns.T @ columns + 1e-14 * np.eye(self.rank)
        return np.linalg.solve(normal, (slopes * sd) @ columns) / sizes


class _WhitenedFactor(Whitened):
    """A large factor, followed by the `rest` of the columns within its levels."""

    def __init__(
        self, features: Features, shares: Array, moments: Moments, factor: LevelBasis
    ) -> None:
        others = factor.others
        own = moments._replace(
            total=1.0, mean=moments.mean[others], variance=moments.variance[others]
        )
        # With their own means and SDs, the residuals face the same rank rule as the columns would.
        rest = whiten(DenseFeatures(factor.residuals + own.mean), shares, moments=own)
        basis = sparse.hstack(
            [factor.basis, sparse.csc_array(factor.to_residuals @ rest.basis)], "csc"
        )
        flat = np.hstack([as_array(factor.flat), factor.to_residuals @ rest.flat])
        super().__init__(features, moments, basis, flat)
        self._shares, self._by_level = shares, factor.by_level
        self._rest = factor.residuals @ rest.basis

    def coordinates_of(self, slopes: Array, sd: Array) -> Array:
        scores = self.features.matvec(slopes) - self.centre @ slopes
        return self.rmatvec(self._shares * scores)[1:]

    def row_norms(self) -> Array:
        return (self._by_level * self._by_level).sum(axis=1) + (self._rest * self._rest).sum(axis=1)

    def hats(self, w: Array, averaging: Any = None) -> tuple[Array, Array]:
        local, rest = self._by_level, self._rest
        weighted = (local * w[:, None]).T.tocsr()
        within, across, outside = weighted @ local, weighted @ rest, (rest.T * w) @ rest
        if averaging is not None:
            local, rest = (averaging @ local).tocsr(), averaging @ rest
        forms = ((local @ within) * local).sum(axis=1)
        forms += ((2 * (local @ across) + rest @ outside) * rest).sum(axis=1)
        return (local * local).sum(axis=1) + (rest * rest).sum(axis=1), forms


def whiten(
    features: Features,
    weights: Array,
    columns: Any = None,
    *,
    moments: Moments | None = None,
    rough: bool = False,
    sample: tuple[Features, Array] | None = None,
) -> Whitened:
    """Find uncorrelated combinations of columns with variance 1, and those that are constant.

    Parameters
    ----------
    features : Features
    weights : ndarray of shape (n,)
        Nonnegative, on any scale.
    columns : positions or mask, optional
        The columns to use; by default all.
    moments : Moments, optional
        Those of `features` under `weights`, if they are known already.
    rough : bool
        Whether a sample of the rows may estimate the covariance. The rank is exact either way.
    sample : (Features, ndarray), optional
        That sample, from ``features.sampled(weights)``, if it has been drawn already.
    """
    n_columns, covariance = features.shape[1], None
    everything = np.arange(n_columns)
    chosen = everything if columns is None else everything[columns]
    if (
        moments is None
        and features.is_dense
        and not rough
        and len(chosen) == n_columns < len(weights)
    ):
        moments, covariance = _in_one_pass(features, weights)
    moments = weighted_moments(features, weights) if moments is None else moments
    if not len(chosen):
        return Whitened(features, moments, np.empty((n_columns, 0)), np.empty((n_columns, 0)))
    varying, shares = chosen[~moments.constant[chosen]], weights / moments.total
    if (factor := large_factor(features, shares, chosen, moments)) is not None:
        return _WhitenedFactor(features, shares, moments, factor)
    require_dense(n_columns, len(chosen), copies=6)
    is_whole = len(varying) == n_columns and every(varying == everything)
    at = slice(None) if is_whole else varying
    rough = rough and features.n_stored == features.shape[0] * n_columns
    if rough and is_whole and seem_uncorrelated(features, shares, moments):
        return Whitened(features, moments, np.diag(1 / moments.sd), np.empty((n_columns, 0)))
    sample = (sample or features.sampled(weights)) if rough else None
    sample = (features, shares) if sample is None else (sample[0], sample[1] / moments.total)
    sd = moments.sd[at, None]
    if covariance is not None:
        covariance = covariance[at][:, at]
    elif rough and is_whole and features.n_stored <= SMALL_CELLS and sample[0] is features:
        covariance = features.centred(moments.mean).gram(shares)
    else:
        covariance, digits = _covariance(*sample, at, moments.mean[at])
        if not rough:
            moments = moments._replace(mean=moments.mean + np.bincount(varying, digits, n_columns))
    basis, flat = _axes(covariance / (sd * sd.T))
    basis, flat = basis / sd, flat / sd
    if not is_whole:
        basis, flat = (_on_rows(each, varying, n_columns) for each in (basis, flat))
    if flat.size:
        small, flat = _resolve(features, shares, sample, moments, basis, flat)
        basis = np.hstack([basis, small])
    if len(varying) < len(chosen):
        flat = np.hstack([flat, np.equal.outer(everything, chosen[moments.constant[chosen]])])
    return Whitened(features, moments, basis, flat)


def _covariance(
    features: Features, shares: Array, columns: Index | slice, mean: Array
) -> tuple[Array, Array]:
    """The covariance matrix of some columns, and the last digits that their `mean` lacks."""

    def products(rows: slice, block: Features) -> Array:
        block = block if isinstance(columns, slice) else block.take_columns(columns)
        return block.bordered_gram(shares[rows], mean)

    sums = features.sum_blocks(products, gram_cells(len(mean)))
    return sums[1:, 1:] - sums[0, 1:] * sums[1:, :1], sums[0, 1:]


def _axes(correlation: Array) -> tuple[Array, Array]:
    """Combinations with variance 1, and the directions in which the variance is too small to read.

    A correlation matrix squares the data, so it cannot tell small directions from none.
    """
    if correlation.size and (axes := inverse_root(correlation, 1e5)) is not None:
        return axes, axes[:, :0]
    variances, turn = np.linalg.eigh(correlation)
    first = int(variances.searchsorted(1e-6))
    return turn[:, first:] / np.sqrt(variances[first:]), turn[:, :first]


def _on_rows(matrix: Array, rows: Index, n_rows: int) -> Array:
    full = np.zeros((n_rows, matrix.shape[1]))
    full[rows] = matrix
    return full


def _in_one_pass(features: Features, weights: Array) -> tuple[Moments, Array] | tuple[None, None]:
    """The moments and the covariance matrix, from sums around the mean of a few rows.

    Both are None if that centre proves so far off that the sums have lost digits.
    """
    require_dense(features.shape[1], features.shape[1], copies=6)
    rows = slice(None, None, 1 + len(weights) // 500)
    few, shares = features.take_rows(rows).to_dense(), weights[rows]
    with np.errstate(all="ignore"):
        origin = few[shares.argmax()]  # A constant stays exact around one of its own values.
        centre = origin + shares @ (few - origin) / shares.sum()
        sums = features.sum_blocks(
            lambda at, block: block.bordered_gram(weights[at], centre), gram_cells(len(centre))
        )
        shift = sums[0, 1:] / sums[0, 0]
        covariance = sums[1:, 1:] / sums[0, 0] - shift * shift[:, None]
        if not every(shift * shift <= covariance.diagonal()):
            return None, None
    variance = covariance.diagonal().copy()
    return Moments(float(sums[0, 0]), inner(weights, weights), centre + shift, variance), covariance


def _resolve(
    features: Features,
    shares: Array,
    sample: tuple[Features, Array],
    moments: Moments,
    basis: Array,
    doubtful: Array,
) -> tuple[Array, Array]:
    """Measure `doubtful` directions on every row. Whiten those that vary, and list the others."""
    require_dense(features.shape[0], doubtful.shape[1], copies=3)

    def values(matrix: Features, weights: Array) -> Array:
        product = np.empty((matrix.shape[0], doubtful.shape[1]))

        def fill(rows: slice, block: Features) -> Array:
            product[rows] = block.centred(moments.mean).matvec(doubtful)
            return weights[rows] @ product[rows]

        product -= matrix.sum_blocks(fill)
        return product

    # Remove the traces of the clear directions that rounding has left in the doubtful ones.
    weighted = values(*sample) * sample[1][:, None]
    traces = sample[0].sum_blocks(lambda rows, x: x.centred(moments.mean).rmatvec(weighted[rows]))
    doubtful = doubtful - basis @ (basis.T @ traces)
    rooted = values(features, shares) * np.sqrt(shares)[:, None]
    noise = RESOLUTION * np.hypot(moments.mean, moments.sd)
    if np.einsum("ij,ij->", rooted, rooted) <= (RESOLUTION / 2) ** 2:
        return doubtful[:, :0], doubtful

    noise = np.maximum(noise, _storage_noise(features, np.flatnonzero(shares), moments))
    in_noise = solve_triangular(
        np.linalg.qr(noise[:, None] * doubtful, "r"), np.eye(rooted.shape[1])
    )
    _, sizes, turn = np.linalg.svd(np.linalg.qr(rooted, "r") @ in_noise)
    directions, rank = doubtful @ in_noise @ turn.T, np.count_nonzero(sizes > 1)
    return directions[:, :rank] / sizes[:rank], directions[:, rank:]


def _storage_noise(features: Features, rows: Index, moments: Moments) -> Array:
    """The rounding in columns that were stored as float32, or with six to twelve decimals.

    Whole numbers are exact. The result stays under a millionth of an SD, so that no term is left
    visibly out of balance because of it.
    """
    values = features.take_rows(rows[:: max(len(rows) // 200, 1)]).to_dense()
    with np.errstate(over="ignore"):
        is_single = (values.astype(np.float32) == values).all(axis=0)
    noise = np.zeros(len(is_single))
    for decimals in range(12, 5, -1):
        noise[(values.round(decimals) == values).all(axis=0)] = 10.0**-decimals
    noise[is_single] = 2.5e-7 * np.hypot(moments.mean, moments.sd)[is_single]
    noise[(values.round() == values).all(axis=0)] = 0.0
    return np.minimum(noise, 5e-7 * moments.sd)
