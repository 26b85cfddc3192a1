"""Targets on the boundary of the hull: find the face that holds them, and the rows off it."""

import math
from time import perf_counter

import numpy as np
from scipy.optimize import linprog

from cvxcausal.linalg.arrays import Array, Index, every
from cvxcausal.linalg.design_matrix import as_array
from cvxcausal.linalg.features import require_dense
from cvxcausal.linalg.moments import EPS
from cvxcausal.problems.balancing.data import BalancingData
from cvxcausal.problems.balancing.heavy_rows import heavy_scales
from cvxcausal.problems.conditioning import resistant_sds

#: A row this close to a supporting hyperplane, in SDs, is on it.
ON_FACE = 1e-9


def single_term_face(data: BalancingData) -> BalancingData | None:
    """Drop rows where a term must take its least or greatest value, as for an absent level."""
    if data.link.low != 0:
        return None
    gap = data.target - data.moments.mean
    side, rounding = np.sign(gap), 4 * EPS * np.abs(data.target)
    limit = 1e-12 * data.sd + rounding
    # One row beyond the target clears a term, and a few rows of the data usually have one.
    few = data.features.take_rows(slice(None, None, max(len(data.base) // 32, 1))).to_dense()
    if every(is_clear := ((few - data.target) * side).max(axis=0) > limit):
        return None
    suspect = ~is_clear & (np.abs(gap) > data.limit)
    if not suspect.any():
        return None
    edge = data.target - side * np.minimum(data.limit, 1e300)  # The nearest mean allowed.
    stride = max(len(data.base) // 8192, 1) if data.features.is_dense else 1
    ends = data.features.take_rows(slice(None, None, stride)).take_columns(suspect).extremes()
    suspect[suspect] = ((ends - edge[suspect]) * side[suspect]).max(axis=0) <= limit[suspect]
    if not suspect.any():
        return None
    keep, direction = np.ones(len(data.base), bool), np.zeros(len(edge))
    for term in np.flatnonzero(suspect & ~data.moments.constant):
        heights = side[term] * (data.features.column(term) - edge[term])
        if abs(top := heights.max()) <= limit[term]:
            sd = _safe_sds(data, np.array([term]))[0]
            on_edge = heights >= -ON_FACE * sd - rounding[term]
            if abs(top) <= 1e-12 * sd + rounding[term] and not on_edge.all():
                keep &= on_edge
                direction[term] = side[term] / data.sd[term]
    return data.keeping(keep, direction) if keep.any() and not keep.all() else None


def _safe_sds(data: BalancingData, terms: Index) -> Array:
    """Beside one huge value all the other rows look equal, so closeness is judged in these."""
    return np.minimum(data.sd[terms], resistant_sds(data.features.take_columns(terms), data.base))


def general_face(
    data: BalancingData, weights: Array | None, deadline: float = math.inf
) -> BalancingData | None:
    """Search for a supporting hyperplane through the target, by linear programming.

    Given near-optimal `weights`, only directions in which their heavy rows are constant qualify,
    and usually there are none.
    """
    if data.link.low != 0 or not data.exact.rank:
        return None
    if weights is None:
        basis = as_array(data.exact.basis)
        basis = basis / np.linalg.norm(basis * data.sd[:, None], axis=0)
    else:
        on_heavy = heavy_scales(data, data.gather(weights)).exact
        if on_heavy.rank >= data.exact.rank:
            return None
        # Of the directions that are constant on the heavy rows, keep those that vary on the others.
        flat, known = (np.linalg.qr(x.flat * data.sd[:, None])[0] for x in (on_heavy, data.exact))
        turn, sizes, _ = np.linalg.svd(flat - known @ (known.T @ flat), full_matrices=False)
        basis = turn[:, sizes > 0.5] / data.sd[:, None]
    require_dense(len(data.base), basis.shape[1], copies=2)
    points = data.features.centred(data.target).matvec(basis)
    normal = _supporting_normal(points, deadline)
    if normal is None:
        return None
    heights, direction = points @ normal, basis @ normal
    keep, terms = heights >= -ON_FACE, np.flatnonzero(direction)
    thickness = 10 * ON_FACE * _safe_sds(data, terms) @ np.abs(direction[terms])
    if np.abs(heights[keep]).max() > thickness:
        return None
    face = data.keeping(keep, direction)
    return face if face.exact.rank < data.exact.rank else None


def _supporting_normal(points: Array, deadline: float) -> Array | None:
    """A unit vector with ``points @ normal <= 0``, zero on some rows and negative on others."""
    rows = np.arange(0, len(points), max(len(points) // 200, 1))
    mean = points.mean(axis=0)[None]
    for _ in range(50):
        cuts = points[rows]
        if (seconds := deadline - perf_counter()) <= 0:
            return None
        found = linprog(
            *(np.zeros(points.shape[1]), cuts, np.zeros(len(cuts)), mean, [-1.0], (None, None)),
            options={"time_limit": seconds},
        )
        if found.x is None:
            return None
        normal = found.x / np.linalg.norm(found.x)
        heights = points @ normal
        above = np.setdiff1d(np.flatnonzero(heights > 1e-7), rows)
        if not len(above):
            break
        rows = np.concatenate([rows, above[np.argsort(-heights[above])[:200]]])
    touching = points[heights > -1e-7]
    if len(touching):  # remove the linear program's own tolerance
        _, sizes, axes = np.linalg.svd(touching / np.sqrt(len(touching)), full_matrices=False)
        normal -= axes[sizes > 1e-6].T @ (axes[sizes > 1e-6] @ normal)
    heights = points @ normal
    supports = abs(heights.max()) <= ON_FACE and heights.min() < -1e-6
    return normal if supports and np.linalg.norm(normal) > 0.5 else None
