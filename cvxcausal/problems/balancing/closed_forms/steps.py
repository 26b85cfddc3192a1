"""Newton's step against an `ImbalanceCost`: the least of a quadratic model plus its conjugate.

That is also the least of their forward-backward envelope (Patrinos and Bemporad, 2013), which is
convex and smooth, and needs only the proximal map. Newton's method on it changes many kinks at
once, and cannot cycle. Every proximal point pairs an imbalance with an exact subgradient.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.curvature import Curvature
from cvxcausal.problems.balancing.closed_forms.cost import ImbalanceCost, Proximal
from cvxcausal.problems.balancing.data import BalancingData
from cvxcausal.problems.proximal import Step

#: A conic step costs about this many trials, and then one more for each term.
_SPARE_TRIALS = 50
#: The share of the model's gradient that a step may leave. The next step removes it.
_LEFT_OVER = 1e-2


class _Trial(NamedTuple):
    """The proximal gradient `step` from `start`. `excess` is the envelope's gradient there."""

    start: Array
    at: Proximal
    step: Step
    excess: Array
    envelope: float
    is_close: bool


class ModelStep:
    """One step, in the oracle's coordinates. The last of those are the loose terms in their SDs."""

    def __init__(
        self, data: BalancingData, cost: ImbalanceCost, x: Array, gradient: Array, model: Curvature
    ) -> None:
        self._cost, self._x, self._gradient, self._model = cost, x, gradient, model
        self._trials_left = _SPARE_TRIALS + len(x)
        self._loose, self._n_exact = data.loose, 1 + data.exact.rank
        self._unit = (data.scale / data.sd)[data.loose]
        self._curvature = 1.5 * _largest_curvature(model, gradient)
        self._stiffness = (data.scale / data.sd) ** 2 / self._curvature

    def find(self) -> Step | None:
        """The step; None if the iteration does not settle."""
        trial, damping = self._trial(self._x), 0.0
        while not trial.is_close:
            if self._trials_left <= 0 or not np.isfinite(trial.envelope):
                return None
            direction = trial.step.x + self._move(trial, damping) - trial.start
            trial, length = self._search(trial, direction)
            # More terms than rows make the Hessian singular, and its moves far too long.
            damping = max(4 * damping, 1e-7 * self._curvature) if length < 0.3 else damping / 4
        return trial.step._replace(duals=self._cost.duals(trial.at))

    def _trial(self, start: Array) -> _Trial:
        self._trials_left -= 1
        x, loose, unit, n_exact = self._x, self._loose, self._unit, self._n_exact
        end = start - (self._gradient + self._model.matvec(start - x)) / self._curvature
        pull = np.zeros(len(self._stiffness))
        pull[loose] = -end[n_exact:] * unit
        at = self._cost.proximal(pull, self._stiffness)
        end[n_exact:], z = -at.slope[loose] / unit, self._padded(at.u[loose] * unit)
        step, move = Step(end, float(-end @ z) - self._cost.value(at.u), -z, {}), end - x
        turn = self._model.matvec(move)
        excess = self._gradient + turn - z
        envelope = (self._gradient + turn / 2) @ move + step.value + excess @ (start - end) / 2
        worst, noise = np.abs(excess).max(), 1e-14 * (1 + self._curvature * np.abs(end).max())
        is_close = excess @ move <= turn @ move / 2 and worst <= _LEFT_OVER * np.abs(turn).max()
        return _Trial(start, at, step, excess, float(envelope), is_close or worst <= noise)

    def _search(self, trial: _Trial, direction: Array) -> tuple[_Trial, float]:
        """Go the whole way if that lowers the envelope, and otherwise to its least on the way."""
        whole = self._trial(trial.start + direction)
        overshoots = trial.excess @ direction < 0 < whole.excess @ direction
        if whole.is_close or whole.envelope < trial.envelope or not overshoots:
            return whole, 1.0
        tried = {0.0: trial, 1.0: whole}

        def slope(length: float) -> float:
            if length not in tried:
                tried[length] = self._trial(trial.start + length * direction)
            return float(np.nan_to_num(tried[length].excess @ direction))

        length = brentq(slope, 0.0, 1.0, xtol=1e-300, rtol=1e-2, disp=False)
        return tried[length], length

    def _move(self, trial: _Trial, damping: float) -> Array:
        """The change in the multipliers that removes the excess, if no term meets another kink."""
        at, excess, model = trial.at, trial.excess, self._model
        if damping:
            model = model.plus(np.full(len(excess), damping))
        give = self._padded(self._cost.give(at)[self._loose] * self._unit**2)
        is_free = np.isinf(give)
        give[is_free] = 0.0
        system, moving = model.plus(give), np.flatnonzero(~is_free)
        move = np.zeros(len(give))
        move[moving] = -system.solve(excess[moving], moving)
        if (tangent := self._cost.tangent(at)) is None:
            return move
        normal = self._padded(tangent[0][self._loose] / self._unit)
        along = -normal * is_free  # The move per unit of the tie's multiplier.
        along[moving] = -system.solve((give * normal + model.matvec(along))[moving], moving)
        pull = model.matvec(normal)
        rate = pull @ along + tangent[1]
        if not abs(rate) > 1e-12 * np.abs(pull) @ np.abs(along):  # Boxes alone hold the tie.
            return move
        return move - along * (normal @ excess + pull @ move) / rate

    def _padded(self, values: Array) -> Array:
        return np.concatenate([np.zeros(self._n_exact), values])


def _largest_curvature(model: Curvature, gradient: Array) -> float:
    """The power method's estimate. If it falls far short, a step may fail, but is never wrong."""
    vector = gradient + 1.0
    size = float(vector @ vector) ** 0.5
    for _ in range(3):
        vector = model.matvec(vector / size)
        size = float(vector @ vector) ** 0.5
    return size
