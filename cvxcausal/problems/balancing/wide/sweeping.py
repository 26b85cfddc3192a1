"""A quadratic model under an L1 penalty, kept solved while its coordinates enter and leave."""

import numpy as np
from scipy.linalg.blas import dger

from cvxcausal.linalg.arrays import Array, Mask
from cvxcausal.linalg.curvature import inverse_root

#: More changes than this at once are cheaper to factorise than to sweep one by one.
_MOST_SWEEPS = 24


class SweptModel:
    """A Hessian ``H``, swept on the `moving` coordinates ``A``, with ``N`` for the others.

    The swept matrix has the blocks ``-inv(H_AA)``, ``inv(H_AA) H_AN`` and the Schur complement. So
    one product gives both the step on ``A`` and the change in the gradient on ``N``, and a
    coordinate changes sides by an update of rank one. It raises LinAlgError if ``H`` is singular.
    """

    def __init__(self, hessian: Array, moving: Mask) -> None:
        self.hessian = hessian
        self._factorise(moving)

    def _factorise(self, moving: Mask) -> None:
        inside, outside = np.flatnonzero(moving), np.flatnonzero(~moving)
        rows = self.hessian[inside]
        if (root := inverse_root(rows[:, inside], np.inf)) is None:
            raise np.linalg.LinAlgError("The Hessian is not positive definite.")
        inverse = root @ root.T
        slopes = inverse @ (cross := rows[:, outside])
        rest = self.hessian[outside][:, outside] - cross.T @ slopes
        order, k = np.concatenate([inside, outside]).argsort(), len(inside)
        swept = np.empty_like(self.hessian)
        swept[:k, :k], swept[:k, k:], swept[k:, :k], swept[k:, k:] = (
            -inverse,
            slopes,
            slopes.T,
            rest,
        )
        self._swept = swept[order].take(order, axis=1)
        self._moving = moving.copy()

    def _exchange(self, changing: Mask) -> None:
        places = changing.nonzero()[0]
        if len(places) > _MOST_SWEEPS:
            return self._factorise(self._moving ^ changing)
        for j in places:
            column, side = self._swept[j].copy(), -1 if self._moving[j] else 1
            if not side * (pivot := column[j]) > 0:
                raise np.linalg.LinAlgError("The Hessian is not positive definite.")
            self._swept = dger(-1 / pivot, column, column, a=self._swept.T, overwrite_a=True).T
            self._swept[j] = self._swept[:, j] = column * (side / pivot)
            self._swept[j, j], self._moving[j] = -1 / pivot, side > 0

    def minimum(self, x: Array, gradient: Array, radius: Array, sign: Array, slack: float) -> Array:
        """Minimise the model at `x` plus ``radius'|z|``, and update the guess `sign` in place.

        Coordinates of radius 0 always move. Another enters once its slope is `slack` too steep.
        """
        for attempt in range(60):
            moving = self._moving
            change = self._swept @ np.where(moving, gradient + radius * sign, x)
            z, slope = (x + change) * moving, gradient - change
            wrong = np.where(moving, sign * z < 0, np.abs(slope) > radius + slack)
            if not np.count_nonzero(wrong):
                return z
            if attempt > 6:  # Changing the first alone cannot cycle (Murty's rule).
                wrong[wrong.argmax() + 1 :] = False
            np.copyto(sign, np.sign(slope) * (moving - 1.0), where=wrong)
            self._exchange(wrong)
        raise np.linalg.LinAlgError("The signs did not settle.")
