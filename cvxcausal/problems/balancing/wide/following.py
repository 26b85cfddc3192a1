"""Follow a solution from one tolerance to the next, in a few products with the binding terms each.

Neighbours on a path are close, so one Hessian serves many of them and no line search is needed.
Wherever that fails, the follower stops and leaves the tolerance to `solve`. Its answers are only
claims, like any solver's, but the products that certify them are taken for many at once.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cvxcausal.linalg.arrays import Array, Index, largest
from cvxcausal.linalg.blocks import SMALL_CELLS
from cvxcausal.linalg.independence import are_independent
from cvxcausal.problems.balancing.data import MANY_TERMS, BalancingData, Products
from cvxcausal.problems.balancing.wide.sweeping import SweptModel
from cvxcausal.problems.balancing.wide.working_set import working_set
from cvxcausal.problems.program import Answer

#: A step that shrinks the residual by less than this calls for a new Hessian.
_SLOW = 0.2


class Waypoint(NamedTuple):
    """A solved tolerance. `products` are those of its weights and multipliers with all terms."""

    tolerance: Array
    intercept: float
    products: Products
    iterations: int = 0

    @classmethod
    def at(cls, data: BalancingData, multipliers: Array, intercept: float) -> "Waypoint":
        """Where some multipliers are, at the tolerance of `data`."""
        scores = data.scores(multipliers)
        weights = data.base * data.link.ratio(scores + intercept)
        products = Products(weights, data.imbalance(weights), multipliers, scores)
        return cls(data.tolerance, intercept, products)

    def answer(self, data: BalancingData) -> tuple[BalancingData, Answer]:
        """The problem at this tolerance, which remembers the products, and the claim to certify."""
        weights, _, multipliers, *_ = self.products
        claim = Answer(data.scatter(weights), multipliers, {"total": self.intercept})
        return data.at_tolerance(self.tolerance, self.products), claim


def can_follow(data: BalancingData) -> bool:
    """Whether a path of this problem's tolerances suits `follow`."""
    is_plain = data.terms is None and data.ridge is None and len(data.loose) > 0
    return is_plain and data.features.is_dense and not data.is_far


def follow(
    data: BalancingData, behind: Sequence[Waypoint], tolerances: Sequence[Array], accuracy: float
) -> list[Waypoint]:
    """Solve as many of the next tolerances as come easily, given the last one or two."""
    behind, found, terms = list(behind[-2:]), list[Waypoint](), None
    imbalance = behind[-1].products.imbalance
    if len(behind) == 2:
        stride = _stride(data, behind[0].tolerance, behind[1].tolerance, tolerances[-1])
        imbalance = imbalance + stride * (imbalance - behind[0].products.imbalance)
    while left := tolerances[len(found) :]:
        last = behind[-1].products.multipliers
        terms = working_set(data.at_tolerance(left[-1]), imbalance, last, terms)
        reached = _Follower(data, terms, behind, accuracy).through(left)
        for point in reached:
            if len(terms) < len(last):
                beyond = np.abs(point.products.imbalance) > point.tolerance
                beyond[terms] = False
                if beyond.any():
                    break
            found.append(point)
            behind = [behind[-1], point]
        else:
            break
        imbalance = np.where(beyond, np.inf, reached[-1].products.imbalance)
    return found


def _stride(data: BalancingData, before: Array, now: Array, after: Array) -> float:
    """The length of the next move along the path, in units of the last."""
    j = data.loose[0]
    return float((after[j] - now[j]) / (now[j] - before[j])) if now[j] != before[j] else 0.0


class _Follower:
    """Chord steps on the dual in ``x = (nu, theta * sd)``, for a working set of `terms`.

    The standardised terms are copied once. They only ever multiply small changes, so single
    precision leaves the scores and the gradient good to about 1e-8.
    """

    def __init__(
        self, data: BalancingData, terms: Index, behind: Sequence[Waypoint], accuracy: float
    ) -> None:
        self.data, self.terms, self.sd, self.accuracy = data, terms, data.sd[terms], accuracy
        is_small = len(data.base) * len(data.target) <= SMALL_CELLS
        self.kind: Any = np.float64 if is_small or accuracy < 5e-7 else np.float32
        self.goal = 1e-12 if is_small else accuracy * min(1, (data.scale / data.sd).min()) / 3
        self.columns = self._standardised()
        last = behind[-1]
        self.x, self.gradient = self._coordinates(last)
        self.scores, self.weights = last.products.scores + last.intercept, last.products.weights
        self.trail = [(point.tolerance, *self._coordinates(point)) for point in behind]
        self.sign = np.sign(self.x) * (self._radius(last.tolerance) > 0)

    def _standardised(self) -> Array:
        values, terms = self.data.features.to_dense(), self.terms
        columns = np.ones((1 + len(terms), len(values)), self.kind)
        centre, unit = self.data.target[terms, None], (1 / self.sd[:, None]).astype(self.kind)
        height = max(SMALL_CELLS // len(terms), 256)
        for top in range(0, len(values), height):
            block, rows = values[top : top + height].T, columns[1:, top : top + height]
            np.subtract(block if len(terms) == len(block) else block[terms], centre, out=rows)
            rows *= unit
        return columns

    def _coordinates(self, point: Waypoint) -> tuple[Array, Array]:
        weights, imbalance, multipliers, *_ = point.products
        x = np.concatenate([[point.intercept], multipliers[self.terms] * self.sd])
        return x, np.concatenate([[weights.sum() - 1], imbalance[self.terms] / self.sd])

    def _radius(self, tolerance: Array) -> Array:
        return np.concatenate([[0.0], np.minimum(tolerance[self.terms] / self.sd, 1e300)])

    def _model(self, radius: Array) -> SweptModel:
        root = np.sqrt(self.data.base * self.data.link.curvature(self.scores)).astype(self.kind)
        hessian, height = np.zeros((len(self.x),) * 2), max(2**20 // len(self.x), 2 * len(self.x))
        for top in range(0, len(root), height):
            block = self.columns[:, top : top + height] * root[top : top + height]
            hessian += block @ block.T
        hessian.ravel()[:: len(hessian) + 1] *= 1 + 3e-6  # This covers collinear terms.
        return SweptModel(hessian, (radius == 0) | (self.sign != 0))

    def through(self, tolerances: Sequence[Array]) -> list[Waypoint]:
        """Solve for the working set at each tolerance, until one fails."""
        solved = []
        with contextlib.suppress(np.linalg.LinAlgError):
            self.model = self._model(self._radius(tolerances[0]))
            for tolerance in tolerances:
                if not (steps := self._advance(tolerance)):
                    break
                solved.append((tolerance, self.x, self.weights, steps))
        return self._measured(solved) if solved else []

    def _advance(self, tolerance: Array) -> int:
        """Move to the next tolerance. Return how many steps that took, or 0 if it failed."""
        radius, gradient = self._radius(tolerance), self.gradient + self._drift(tolerance)
        last = np.inf
        for steps in range(1, 25):
            self._move_to(self.model.minimum(self.x, gradient, radius, self.sign, self.goal / 2))
            gradient = self.gradient
            errors = gradient + radius * self.sign
            residual = max(largest(np.abs(errors) - radius * (self.sign == 0)), 4 * abs(errors[0]))
            if residual <= self.goal and abs(errors @ self.x) <= self.accuracy / 2:
                self.trail = [*self.trail[-2:], (tolerance, self.x, gradient)]
                return steps
            if not residual < min(3 * last, 10):
                break
            if residual > _SLOW * last and residual > 5 * self.goal:
                self.model = self._model(radius)
            last = residual
        return 0

    def _drift(self, tolerance: Array) -> Array | float:
        """By how much the model will miss the gradient on the next move, as the last few show."""
        tolerances, xs, gradients = zip(*self.trail, strict=True)
        if len(xs) < 2:
            return 0.0
        unexplained = np.array(gradients) - np.array(xs) @ self.model.hessian
        misses = unexplained[1:] - unexplained[:-1]
        miss, stride = misses[-1], _stride(self.data, tolerances[-2], tolerances[-1], tolerance)
        if len(xs) == 3 and 0.5 < (before := _stride(self.data, *tolerances)) < 2:
            miss = 2 * miss - before * misses[0]
        return min(max(stride, 0), 3) * miss

    def _move_to(self, x: Array) -> None:
        move, height = (x - self.x).astype(self.kind), max(2**20 // len(x), 4096)
        weights, gradient = np.empty(len(self.scores)), self.gradient.copy()
        for top in range(0, len(weights), height):  # A block is still in cache for its second use.
            rows = slice(top, top + height)
            block, scores = self.columns[:, rows], self.scores[rows]
            scores += move @ block
            np.multiply(self.data.link.ratio(scores), self.data.base[rows], out=weights[rows])
            gradient += block @ (weights[rows] - self.weights[rows]).astype(self.kind)
        self.x, self.weights, self.gradient = x, weights, gradient

    def _measured(self, solved: list[tuple[Array, Array, Array, int]]) -> list[Waypoint]:
        """Take the products with the user's own columns, for all the answers together."""
        data, (tolerances, xs, each, steps) = self.data, zip(*solved, strict=True)
        x, weights = np.array(xs), np.array(each)
        weights /= weights.sum(axis=1, keepdims=True)
        theta = np.zeros((len(x), len(data.target)))
        theta[:, self.terms] = x[:, 1:] / self.sd
        values, is_used = data.features.to_dense(), theta.any(axis=0) | (data.tolerance == 0)
        used = np.flatnonzero(is_used)
        at = used if len(is_used) > MANY_TERMS + 6 * len(used) else slice(None)
        scores = theta[:, at] @ values[:, at].T - (theta @ data.target)[:, None]
        imbalance = weights @ values - weights.sum(axis=1, keepdims=True) * data.target
        is_used &= are_independent(data.features, data.base, used, data.moments)
        parts = zip(weights, imbalance, theta, scores, strict=True)
        products = [Products(*part, is_used) for part in parts]
        return list(map(Waypoint, tolerances, x[:, 0].tolist(), products, steps))
