"""The weighted mean that comes nearest to a box, by an interior-point method on dense arrays.

The linear program is: minimise ``t`` over weights ``low <= w <= high`` that sum to 1, such that
``|points'w| <= radius + t``. The simplex method needs minutes for it once hundreds of terms bind.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.blocks import gram

#: A Gram matrix of this many multiplications is worth building in single precision.
_DEAR_GRAM = 10**8


class NearMean(NamedTuple):
    """Allowed weights, a direction of L1 norm 1, and the score at which a row's weight is free."""

    weights: Array
    direction: Array
    pivot: float


def nearest_mean(points: Array, radius: Array, low: Array, high: Array) -> Iterator[NearMean]:
    """Yield the iterates of Mehrotra's predictor-corrector, until rounding stops them.

    The variables are ``x = (w - low, above, below)``, where ``points'w = above - below`` and
    ``above + below = radius + t``, and then ``high - w`` if that is finite. `low` must be finite.
    """
    n, p = points.shape
    design, span = np.c_[np.ones(n), points], high - low
    is_capped = bool(np.isfinite(span).all())
    w = (1 - low.sum()) * (span / span.sum() if is_capped else np.full(n, 1 / n))
    mean = (low + w) @ points
    width = radius + 1 + 2 * np.abs(mean).max()
    x = np.concatenate([w, (width + mean) / 2, (width - mean) / 2, (span - w)[: n * is_capped]])
    # The multipliers of the widths must sum to 1, and the steps keep that.
    on_rows = np.full(n, 1.0)
    y, z = np.zeros(1 + p), np.r_[on_rows, np.full(2 * p, 1 / p), on_rows[: n * is_capped]]
    y[0] = 0.0 if is_capped else -z[:n].mean()
    single = design.astype(np.float32) if n >= p and n * p * p > _DEAR_GRAM else None
    for count in range(80):
        # Early steps need not be exact, since each one mends what the last has left.
        rough = single if count < 15 and x @ z > 1e-4 else None
        solve = _newton_system(design, x, y, z, low, rough)
        if solve is None:
            return
        dx, dy, dz = solve(-x * z)
        gap = x @ z
        aim = (((x + _reach(x, dx) * dx) @ (z + _reach(z, dz) * dz)) / gap) ** 3 * gap / len(x)
        dx, dy, dz = solve(aim - x * z - dx * dz)
        x = x + 0.995 * _reach(x, dx) * dx
        y, z = y + (length := 0.995 * _reach(z, dz)) * dy, z + length * dz
        if not (gap > 1e-15 and np.isfinite(size := np.abs(y[1:]).sum()) and size > 0):
            return
        yield NearMean(low + x[:n] * ((1 - low.sum()) / x[:n].sum()), -y[1:] / size, y[0] / size)


def _reach(values: Array, move: Array) -> float:
    """The longest step, up to 1, that keeps positive values so."""
    return 1 / max((-move / values).max(), 1.0)


def _newton_system(
    design: Array, x: Array, y: Array, z: Array, low: Array, single: Any
) -> Callable[[Array], tuple[Array, Array, Array]] | None:
    """Factorise the optimality conditions, reduced to the multipliers `y` of the sum and the means.

    The result maps a wanted change in ``x * z`` to the steps in `x`, `y` and `z`. Its matrix
    is built from the design in `single` precision, if that is given and suffices.
    """
    n, p = len(design), len(y) - 1
    cuts = [n, n + p, n + 2 * p]
    (w, above, below, room), (z_w, z_above, z_below, z_room) = np.split(x, cuts), np.split(z, cuts)
    capped = slice(len(room))
    stiffness = z_w / w
    stiffness[capped] += z_room / room
    up, down = above / z_above, below / z_below
    both = up + down
    tilt, slack = (down - up) / both, (1 / both).sum()
    last, diagonal, inverse = np.r_[0.0, tilt], 4 * up * down / both, None
    if single is not None:
        matrix = gram(single, (1 / stiffness).astype(np.float32)) + np.outer(last, last / slack)
        inverse = _cholesky(matrix, np.r_[0.0, diagonal], least_pivot=2e-5)
    if inverse is None:
        # Rows that have lost their weight add nothing to the matrix but its cost.
        live = stiffness < 1e9 * np.partition(stiffness, min(p, n - 1))[min(p, n - 1)]
        rows = np.vstack([design[live], last])
        rows /= np.sqrt(np.r_[stiffness[live], slack])[:, None]
        inverse = (_by_rows if len(rows) < p / 2 else _by_terms)(rows, diagonal)
    if inverse is None:
        return None
    primal_error = np.r_[1.0, above - below] - (low + w) @ design
    dual_error = -(design @ y) - z_w
    dual_error[capped] += z_room

    def solve(wanted: Array) -> tuple[Array, Array, Array]:
        on_w, on_above, on_below, on_room = np.split(wanted / x, cuts)
        pull = on_w - dual_error
        pull[capped] -= on_room
        # The widths' multipliers and t are eliminated, and recovered below.
        free = (up * on_above + down * on_below) / both
        right = primal_error - (pull / stiffness) @ design
        right[1:] += (
            up * on_above - down * on_below + both * tilt * free - tilt * free.sum() / slack
        )
        dy = inverse(right)
        dt = (free.sum() + tilt @ dy[1:]) / slack
        d_width = dt / both - free - tilt * dy[1:]
        dw = (pull + design @ dy) / stiffness
        d_above, d_below = up * (on_above - dy[1:] + d_width), down * (on_below + dy[1:] + d_width)
        dx = np.concatenate([dw, d_above, d_below, -dw[capped]])
        return dx, dy, (wanted - z * dx) / x

    return solve


def _by_terms(rows: Array, diagonal: Array) -> Callable[[Array], Array] | None:
    """Solve with ``rows'rows + diag(0, diagonal)``."""
    return _cholesky(rows.T.dot(rows), np.r_[0.0, diagonal])


def _by_rows(rows: Array, diagonal: Array) -> Callable[[Array], Array] | None:
    """Do the same by Woodbury's identity, with a matrix that has the size of the rows."""
    first, roots = rows[:, 0], np.sqrt(diagonal)
    rest = rows[:, 1:] / roots
    inverse = _cholesky(rest.dot(rest.T), np.ones(len(rows)))
    if inverse is None:
        return None
    along = inverse(first)

    def solve(right: Array) -> Array:
        scaled = right[1:] / roots
        image = inverse(rest @ scaled)
        lead = (right[0] - first @ image) / (first @ along)
        return np.r_[lead, (scaled - (image + lead * along) @ rest) / roots]

    def refined(right: Array) -> Array:
        """The identity loses digits on the terms that bind, whose diagonal is tiny."""
        found = solve(right)
        return found + solve(right - (rows @ found) @ rows - np.r_[0.0, diagonal] * found)

    return refined


def _cholesky(
    matrix: Array, diagonal: Array, least_pivot: float = 0.0
) -> Callable[[Array], Array] | None:
    """Solve with ``matrix + diag(diagonal)``, which overwrites `matrix`.

    It fails if any pivot is under the share `least_pivot` of its entry.
    """
    np.fill_diagonal(matrix, whole := (matrix.diagonal() + diagonal) * (1 + 1e-14))
    root, failed = dpotrf(matrix.T, overwrite_a=True, clean=False)
    if failed or not (root.diagonal() ** 2 >= least_pivot * whole).all():
        return None
    return lambda right: dpotrs(root, right)[0]
