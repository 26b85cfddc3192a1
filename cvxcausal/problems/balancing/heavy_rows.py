"""The terms as the rows that carry weight see them.

One huge value inflates an SD so much that any imbalance looks small. The optimum gives such a row
next to no weight, so scales that are measured without the light rows cannot be fooled by it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cvxcausal.linalg.arrays import Array, Mask, smallest
from cvxcausal.linalg.moments import weighted_moments
from cvxcausal.linalg.whitening import DesignMatrix, Whitened, whiten
from cvxcausal.problems.balancing.data import BalancingData
from cvxcausal.problems.conditioning import is_far, joint_basis, resistant_sds


class Scales(NamedTuple):
    """The terms' SDs, the whitened exact terms, and whether the target is far from zero in them."""

    sd: Array
    exact: Whitened
    far: bool


def heavy_scales(data: BalancingData, weights: Array) -> Scales:
    """The scales of the rows that carry `weights`, or those of all rows if they are much alike."""
    plain = Scales(data.sd, data.exact, data.is_far)
    # A row can inflate an SD to sqrt(q) times its value, and adds w times that to the mean. So
    # above this limit, an imbalance of 1e-6 SD is a tenth of what the row itself adds.
    if smallest(weights) > 1e-5 * data.largest_base**0.5:
        return plain
    base = np.maximum(data.base, 0.01 / len(weights))  # No heavy row counts for nothing.
    heavy = weights * weights * 1e10 > base
    if heavy.all() or not heavy.any():
        return plain
    # The solver, the certificate and the search for a face all ask about the same rows.
    key = np.packbits(heavy).tobytes()
    if (scales := data.memo.get(key)) is None:
        base *= heavy
        is_plain = _hide_little(data, ~heavy) or _show_the_spread(data, base)
        scales = plain if is_plain else _measured(data, base)
        data.memo.clear()
        data.memo[key] = scales
    return scales


def _hide_little(data: BalancingData, light: Mask) -> bool:
    """Whether a few `light` rows hold under a third of the variance of any term or combination."""
    rows, exact = np.flatnonzero(light), data.exact
    base = data.base[rows]
    if 8 * len(rows) > len(light) or base.sum() > data.mass / 8:
        return False
    features = data.features.take_rows(rows)
    squares = features.centred(data.moments.mean).square_sums(base) / data.mass
    if not (3 * squares <= data.moments.variance).all():
        return False
    if not exact.rank:
        return True
    # The sum of a covariance matrix's eigenvalues bounds the largest.
    norms = DesignMatrix(features, exact.centre, exact.basis, data.sd).row_norms()
    return bool(3 * base @ norms <= data.mass)


def _show_the_spread(data: BalancingData, base: Array) -> bool:
    """Whether the rows with `base` weight have a third of the SD of every term and combination."""
    exact = data.exact
    features, base = data.features.sampled(base, data.distances) or (data.features, base)
    if not (9 * weighted_moments(features, base).variance >= data.moments.variance).all():
        return False
    if not exact.rank or sparse.issparse(exact.basis):
        return not exact.rank  # A large factor is quicker to measure again than to compare.
    at = data.limit == 0
    features = features if at.all() else features.take_columns(at)
    gram = DesignMatrix(features, exact.centre[at], exact.basis[at], data.sd[at]).gram(base)
    return bool(np.isfinite(gram).all() and 9 * np.linalg.eigvalsh(gram)[0] >= gram[0, 0])


def _measured(data: BalancingData, base: Array) -> Scales:
    moments = weighted_moments(data.features, base)
    sd = np.where(moments.constant, data.sd, moments.sd)
    if (lost := moments.constant & ~data.moments.constant).any():
        sd[lost] = resistant_sds(data.features.take_columns(lost), data.base)
    exact = whiten(data.features, base, data.limit == 0, moments=moments, rough=True)
    sd = np.minimum(sd, data.sd)
    return Scales(sd, exact, data.is_far or is_far(data.target, sd, exact.basis))


def reconditioned(data: BalancingData, weights: Array, residual: float) -> BalancingData | None:
    """The same problem in coordinates that suit the rows that carry `weights`.

    None if the present ones, in which a solver has reached `residual`, have hidden nothing.
    """
    heavy = heavy_scales(data, weights)
    if heavy.exact is data.exact:
        return None
    wild = heavy.sd < data.sd / 10
    if not (wild.any() and residual * (data.sd / heavy.sd).max() > 1e-8):
        joint = np.abs(data.imbalance(weights, heavy.far) @ heavy.exact.basis).max(initial=0)
        # A run that did not converge gets one try in other coordinates.
        explained = 0.0 if residual == np.inf and data.rewhitened is None else 100 * residual
        if not joint > max(explained, 1e-7):
            return None
    # Far rows count for less, but none for nothing, so that the rank stays as it is.
    basis = joint_basis(heavy.exact, data.loose, heavy.sd)
    distances = DesignMatrix(data.features, heavy.exact.centre, basis, heavy.sd).row_norms()
    tamed = data.base / np.maximum(distances / (10 * basis.shape[1]), 1)
    exact = whiten(data.features, tamed, data.limit == 0)
    if not sparse.issparse(exact.basis) and (wild := wild & exact.basis.any(axis=1)).any():
        exact.basis = _with_own_axes(exact.basis, wild)
    return replace(data, sd=heavy.sd, rewhitened=exact)


def _with_own_axes(basis: Array, wild: Mask) -> Array:
    """Turn a basis so that the `wild` terms' multipliers, which may be tiny, keep their digits.

    Each then rests on one coordinate, or on as few as possible if those terms are correlated.
    """
    turn, triangle = np.linalg.qr(basis[wild].T, "complete")
    basis, count = basis @ turn, min(triangle.shape)
    basis[wild] = triangle.T
    if count == wild.sum():
        sizes = np.linalg.norm(triangle, axis=0)
        if np.linalg.cond(mixing := triangle[:count] / sizes) < 10:
            basis[:, :count] = np.linalg.solve(mixing, basis[:, :count].T).T
            basis[wild, :count] = np.diag(sizes)
    return basis
