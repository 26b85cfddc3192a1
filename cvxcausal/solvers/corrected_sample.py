"""A sample's oracle, corrected to agree at one point with that of all the rows.

Its minimum is a step like Newton's, except that the rows in the sample enter exactly, and not by a
quadratic model. That matters for the few rows that lie near a pole.
"""

from typing import Any

from cvxcausal.linalg.arrays import Array
from cvxcausal.problems.base import Oracle, Point


class CorrectedSample(Oracle):
    """The `coarse` oracle, plus the linear function that gives it the gradient of `point`."""

    def __init__(self, coarse: Oracle, point: Point) -> None:
        self._coarse, self.kink, self.hessian_cost = coarse, coarse.kink, coarse.hessian_cost
        own = coarse.evaluate(point.x)
        self._slope = point.gradient - own.gradient
        self.anchor = self._corrected(own)

    def _corrected(self, point: Point) -> Point:
        value = point.value + float(self._slope @ point.x)
        return point._replace(value=value, gradient=point.gradient + self._slope)

    def start(self, guess: Any = None) -> tuple[Array, float]:
        return self._coarse.start(guess)

    def evaluate(self, x: Array) -> Point:
        return self._corrected(self._coarse.evaluate(x))

    def hessian(self, point: Point) -> Array:
        return self._coarse.hessian(point)
