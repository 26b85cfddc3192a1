"""The dual of a balancing problem as a smooth function of ``x = (nu, phi)``."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cvxcausal.linalg.arrays import Array, Index
from cvxcausal.linalg.blocks import LARGE_CELLS, hessian_cost
from cvxcausal.linalg.curvature import SecantCurvature
from cvxcausal.linalg.features import Features
from cvxcausal.problems.balancing.damped import Damping, next_damping
from cvxcausal.problems.balancing.data import MANY_TERMS, BalancingData
from cvxcausal.problems.balancing.heavy_rows import reconditioned
from cvxcausal.problems.balancing.penalties import Penalty, penalty_of
from cvxcausal.problems.balancing.wide.relaxations import relaxation
from cvxcausal.problems.balancing.wide.working_set import has_terms_to_spare, working_set
from cvxcausal.problems.base import NO_DUALS, Oracle, Point
from cvxcausal.problems.inputs import as_vector
from cvxcausal.problems.program import Answer


class BalancingOracle(Oracle):
    """``sum q f*(nu + z'phi) - nu``, whose gradient is ``sum w - 1`` and then the imbalance.

    The sum runs over `features` and `base`, which are those of `data` or a sample of them.
    """

    form = "dual"
    kink: Penalty
    _damping: Damping | None = None
    _last: tuple[Point, Array] | None = None
    #: The whole problem and the working set, if `data` has only those terms.
    _part_of: tuple[BalancingData, Index] | None = None
    #: The oracle of the user's own terms, if this one only prepares its start.
    _relaxes: "BalancingOracle | None" = None

    def __init__(self, data: BalancingData, features: Features, base: Array, kink: Penalty) -> None:
        self._data, self._design, self._base, self.kink = data, data.design(features), base, kink
        self.hessian_cost = hessian_cost(features.shape, features.n_stored)
        self.large = features.shape[0] * features.shape[1] > LARGE_CELLS

    def is_hopeless(self, value: float) -> bool:
        # By weak duality -value cannot exceed the objective of any feasible weights.
        link, terms = self._data.link, self._data.terms
        value += 2 / self._damping.reach if self._damping else 0.0
        if value > -0.1 or link.low == -np.inf or self._data.ridge is not None:
            return False
        if terms and terms.penalises:
            return False
        least = self._base.min()
        most = min(link.high, (1 - link.low) / least + link.low)
        low, high = link.divergence.value(np.array([max(link.low, 1e-16), most]))
        return bool(-value > low + high * (1 - link.low) / max(most - link.low, 1e-300) + 1e-6)

    def aim_for(self, goal: float) -> None:
        if self._data.link.divergence.exponential:  # A steeper link would magnify the rounding.
            self._design = self._design.for_search(goal)

    def start(self, guess: Any = None) -> tuple[Array, float]:
        x = np.zeros(self._design.shape[1]) if guess is None else self._near(guess)
        if self._data.terms is None:
            return x, self.kink.value(x)
        gradient = x if guess is None else self.evaluate(x).gradient
        step = self.kink.secant_step(x, gradient, SecantCurvature.identity(len(x)))
        return (x, np.inf) if step is None else (step.x, step.value)

    def _near(self, guess: Any) -> Array:
        """Where to start, given some multipliers, a solution, or a point of this oracle's."""
        data = self._data
        if isinstance(guess, Point):
            return guess.x
        theta, x, rank = (
            self._multipliers_in(guess),
            np.zeros(self._design.shape[1]),
            data.exact.rank,
        )
        x[1 : 1 + rank] = data.exact.coordinates_of(theta * (data.limit == 0), data.sd)
        x[1 + rank : 1 + rank + len(data.loose)] = (theta * data.sd)[data.loose]
        x[0] = data.link.intercept(self._design.matvec(x), self._base)
        return x

    def _multipliers_in(self, guess: Any) -> Array:
        guess = getattr(guess, "multipliers", guess)
        return as_vector(guess, "start", len(self._data.target), self._data.term_labels)

    def narrowed(self, guess: Any) -> "tuple[BalancingOracle, Any]":
        data = self._data
        if len(data.loose) <= MANY_TERMS:
            return self, guess
        if guess is None and (penalty := relaxation(data)) is not None:
            first = BalancingOracle(penalty.data, data.features, data.base, penalty).narrowed(None)
            first[0]._relaxes = self
            return first
        if not has_terms_to_spare(data):
            return self, guess
        theta, imbalance = np.zeros(len(data.target)), data.moments.mean - data.target
        if guess is not None:
            theta = self._multipliers_in(guess)
            scores = data.scores(theta)
            scores += data.link.intercept(scores, data.base)
            imbalance = data.imbalance(data.base * data.link.ratio(scores))
        return self._on_terms(data, working_set(data, imbalance, theta), theta)

    @staticmethod
    def _on_terms(
        whole: BalancingData, terms: Index, theta: Array
    ) -> "tuple[BalancingOracle, Any]":
        data = whole.on_terms(terms)
        oracle = BalancingOracle(data, data.features, data.base, penalty_of(data))
        oracle._part_of = None if data is whole else (whole, terms)
        return oracle, theta[terms] if theta.any() else None

    def _widened(self, point: Point) -> "tuple[BalancingOracle, Any] | None":
        """Add terms to the working set, unless all those outside it are within their tolerance."""
        if self._part_of is None:
            return None
        (whole, terms), theta = self._part_of, self._multipliers(point)
        imbalance = whole.imbalance(self._weights(point), self._data.is_far)
        if not np.delete(np.abs(imbalance) > whole.tolerance, terms).any():
            return None
        return self._on_terms(whole, working_set(whole, imbalance, theta, terms), theta)

    def evaluate(self, x: Array) -> Point:
        if self._is_softmax:
            return self._evaluate_softmax(x)
        base, link = self._base, self._data.link
        scores = np.empty(len(base))

        def weights_and_value(rows: slice, score: Array) -> tuple[Array, float]:
            scores[rows] = score
            if self._damping is not None:
                return self._damping.weights_and_value(link, base[rows], score, rows)
            conjugate, ratio = link.conjugate(score)
            return base[rows] * ratio, float(base[rows] @ conjugate)

        gradient, value = self._design.round_trip(x, weights_and_value)
        gradient[0] -= 1
        value = value - x[0] if value < np.inf else np.inf
        return Point(x, value, gradient, scores, self._design.error)

    @property
    def _is_softmax(self) -> bool:
        return self._data.link.is_softmax and self._damping is None

    def _evaluate_softmax(self, x: Array) -> Point:
        """The best nu has a closed form, which leaves the better behaved log-sum-exp.

        The weights are their own curvature, so the point keeps them in place of the scores.
        """
        data, base, weights = self._data, self._base, np.empty(len(self._base))

        def tilt(rows: slice, score: Array) -> tuple[Array, float]:
            return np.multiply(np.exp(score, out=score), base[rows], out=weights[rows]), 0.0

        if np.count_nonzero(x) or base is not data.base or data.is_far:
            gradient, error = self._design.round_trip(x, tilt)[0], self._design.error
        else:  # The base weights' means are known.
            weights[:], gaps = base, (data.moments.mean - data.target) @ data.basis
            gradient, error = data.mass * np.concatenate([[1.0], gaps]), 0.0
        if not 1e-260 < (total := gradient.item(0)) < np.inf:
            return Point(x, np.inf, gradient, weights)
        gradient /= total
        weights *= 1 / total
        x, nu = x.copy(), x.item(0) - math.log(total)
        x[0], gradient[0] = nu, 0.0
        return Point(x, 1 - data.mass - nu, gradient, weights, error / total)

    def _weights(self, point: Point) -> Array:
        link, base = self._data.link, self._base
        if self._is_softmax:
            return point.scores
        if self._damping is not None:
            return self._damping.weights_and_value(link, base, point.scores, slice(None))[0]
        if self._last is None or self._last[0] is not point:
            self._last = point, base * link.ratio(point.scores)
        return self._last[1]

    def hessian(self, point: Point) -> Array:
        link = self._data.link
        if self._is_softmax:
            curvature = point.scores
        elif self._damping is not None:
            curvature = self._damping.curvature(link, self._base, self._weights(point))
        else:
            curvature = link.curvature(point.scores)
            curvature *= self._base
        return self._design.gram(curvature)

    def first_hessian(self, point: Point) -> Array | None:
        if len(self._data.loose) or self._data.rewhitened:
            return None
        mean = point.gradient.copy()
        mean[0] = 1.0
        hessian, stride = mean * mean[:, None], len(mean) + 1
        hessian.ravel()[stride::stride] += 1  # Whitening made the covariance 1.
        return hessian

    def coarse(self, near: Point | None = None) -> "BalancingOracle | None":
        data, link = self._data, self._data.link
        if self._base is not data.base or self._damping or (drawn := data.sample) is None:
            return None
        if near is not None:
            drawn = data.features.sampled(data.base, data.distances, near.scores) or drawn
        kind = _NearPole if link.high_score < np.inf and not link.has_high else BalancingOracle
        return kind(data, *drawn, self.kink)

    def restarted(self, point: Point, residual: float) -> "tuple[BalancingOracle, Any] | None":
        if self._relaxes is not None:
            if residual == np.inf or (wider := self._widened(point)) is None:
                return self._relaxes, self._multipliers(point) if residual < np.inf else None
            wider[0]._relaxes = self._relaxes
            return wider
        if residual < np.inf and self._damping is None and (wider := self._widened(point)):
            return wider
        return self._better_posed(point, residual) or self._widened(point)

    def _better_posed(self, point: Point, residual: float) -> "tuple[BalancingOracle, Any] | None":
        weights = self._weights(point)
        if self._damping is None:
            data = reconditioned(self._data, weights, residual)
            if data is not None:
                other = BalancingOracle(data, data.features, data.base, penalty_of(data))
                other._part_of = self._part_of
                return other, None
            if residual < np.inf or not (self._data.link.can_damp and self._base.min() < 1e-6):
                return None
        other = copy.copy(self)
        other._damping = next_damping(self._damping, weights, point)
        return None if other._damping is None else (other, point)

    def _multipliers(self, point: Point) -> Array:
        theta = self._data.basis @ point.x[1:]
        if self._part_of is None:
            return theta
        whole, terms = self._part_of
        return np.bincount(terms, theta, len(whole.target)).astype(float)

    def answer(self, point: Point, duals: Mapping[str, Any] = NO_DUALS) -> Answer:
        weights = self._weights(point)
        multipliers = self._multipliers(point)
        return Answer(self._data.scatter(weights), multipliers, {**duals, "total": point.x[0]})


class _NearPole(BalancingOracle):
    """A sample's oracle for a divergence whose weights have a pole, as the likelihood's do.

    Newton's method creeps along the pole, doubling a row's weight at each step. As in a primal-dual
    interior-point method, the curvature here is that of the weights which the last step aimed at.
    """

    has_pole = True
    _model: tuple[Array, Array, Array] | None = None
    _aim: Array | None = None

    def evaluate(self, x: Array) -> Point:
        point = super().evaluate(x)
        if self._model is not None:
            (scores, weights, curvature), self._model = self._model, None
            self._aim = weights + curvature * (point.scores - scores)
        return point

    def hessian(self, point: Point) -> Array:
        weights = self._weights(point)
        curvature = self._base * self._data.link.curvature(point.scores)
        if self._aim is not None:
            curvature *= (self._aim / (weights + 1e-300)).clip(0.1, 100)
        self._model, self._aim = (point.scores, weights, curvature), None
        return self._design.gram(curvature)
