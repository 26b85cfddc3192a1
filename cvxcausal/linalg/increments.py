"""Products at a sequence of nearby points, as changes that are taken in single precision.

A pass in single precision takes less than half as long, and errs by some 1e-7 of what it computes.
On a change that is next to nothing. So a search needs only one pass in double precision, made once
it is near its end.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cvxcausal.linalg.arrays import Array, max_norm
from cvxcausal.linalg.blocks import LARGE_CELLS, sum_blocks
from cvxcausal.linalg.features import DenseFeatures, Features

#: Gives some rows' weights and a number from their scores, which it may overwrite.
Respond = Callable[[slice, Array], tuple[Array, float]]

_ROUNDING, _MOST_ERROR = 2e-7, 1e-5
#: After a shorter move than this, too few trips are left to pay for a copy.
_FAR_FROM_END = 1e-3


def raw_round_trip(matrix: Features, line: Array, respond: Respond) -> Array:
    """Sum the numbers, the weights and the weighted rows, at the scores ``[1, matrix] @ line``."""
    intercept, slopes = line[0], line[1:]

    def sums(rows: slice, block: Features) -> Array:
        scores = block.matvec(slopes)
        scores += intercept
        weights, number = respond(rows, scores)
        return np.concatenate([[number, weights.sum()], block.rmatvec(weights)])

    return matrix.sum_blocks(sums, LARGE_CELLS // 2)


def is_worth_a_copy(matrix: Features) -> bool:
    """Whether products are most of a pass, and a search makes enough passes."""
    n_rows, n_columns = matrix.shape
    return n_columns >= 64 and matrix.is_dense and n_rows * n_columns > LARGE_CELLS


def _in_single_precision(values: Array, centre: Array) -> Features:
    single: Any = np.empty_like(values, np.float32)

    def fill(rows: slice) -> int:
        single[rows] = values[rows] - centre
        return 0

    sum_blocks(fill, values)
    return DenseFeatures(single)


class Increments:
    """Round trips through `matrix` that are within `goal` of exact once the moves are small.

    Errors and moves are measured in whitened coordinates, where rounding is magnified by `gain`.
    `error` is about how far off the last trip may have been.
    """

    def __init__(self, matrix: Features, centre: Array, gain: float, goal: float) -> None:
        self._matrix, self._centre, self._goal = matrix, centre, goal
        self._single: Features | None = None
        self._scores, self._weights = np.zeros((2, matrix.shape[0]))
        self._line, self._sums = np.zeros(1 + matrix.shape[1]), np.zeros(2 + matrix.shape[1])
        self._point: Array | float = 0.0
        self._gradient: Array | float = 0.0
        self.error, self._rounding = 0.0, _ROUNDING * gain

    def round_trip(
        self, point: Array, line: Array, respond: Respond, whitened: Callable[[Array], Array]
    ) -> tuple[Array, float]:
        """The `whitened` sums and the number at a `point`, whose raw coefficients are `line`."""
        move = float(np.linalg.norm(point - self._point))
        # Until it is near its end, a search sees the function fall by about the square of a move.
        error = self.error + self._rounding * move
        is_rough = move < 2 and error <= min(max(move * move / 100, self._goal), _MOST_ERROR)
        if is_rough and self._single is None and move > _FAR_FROM_END:
            self._single = _in_single_precision(self._matrix.to_dense(), self._centre)
        if is_rough := is_rough and self._single is not None:
            self._sums = self._changed(line, respond)
            gradient = whitened(self._sums[1:])
            self.error += self._rounding * max(max_norm(gradient - self._gradient), move)
        if not (is_rough and self.error <= _MOST_ERROR):
            self._sums, self.error = self._exact(line, respond), 0.0
            gradient = whitened(self._sums[1:])
        self._point, self._line, self._gradient = point, line, gradient
        return gradient.copy(), self._sums[0]

    def _exact(self, line: Array, respond: Respond) -> Array:
        at_centre = line[0] + self._centre @ line[1:]

        def remembering(rows: slice, scores: Array) -> tuple[Array, float]:
            np.subtract(scores, at_centre, out=self._scores[rows])
            self._weights[rows], _ = found = respond(rows, scores)
            return found

        return raw_round_trip(self._matrix, line, remembering)

    def _changed(self, line: Array, respond: Respond) -> Array:
        slopes: Any = (line - self._line)[1:].astype(np.float32)
        at_centre = line[0] + self._centre @ line[1:]

        def sums(rows: slice, block: Features) -> Array:
            self._scores[rows] += block.matvec(slopes)
            weights, number = respond(rows, self._scores[rows] + at_centre)
            change = np.subtract(weights, self._weights[rows], out=np.empty(len(weights), "f"))
            self._weights[rows] = weights
            return np.concatenate([[number, weights.sum()], block.rmatvec(change)])

        assert self._single is not None
        found = self._single.sum_blocks(sums, 2 * LARGE_CELLS)
        found[2:] += self._sums[2:] + (found[1] - self._sums[1]) * self._centre
        return found
