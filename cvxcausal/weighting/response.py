"""How one cell's balancing weights respond to the data, for every divergence.

A row's weight is ``q * ratio(score)`` with a score that is linear in its features, and its
*curvature* ``c`` is the weight's derivative in that score. Differentiating the optimality
conditions shows that, for the weighted mean of some values,

* the derivative in the target is the slope of the ``c``-weighted regression of the values on the
  features whose constraints bind;
* the derivative in a row's log base weight is ``w * residual``, less ``q`` times the sum of those.

That sum is zero unless rows sit at a bound, which is set relative to the normalised ``q``.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.features import Features
from cvxcausal.solvers.solving import solve
from cvxcausal.weighting.base import Solved
from cvxcausal.weighting.own_terms.perturbation import ProgramResponse
from cvxcausal.weighting.tuned.ridge import cell_regression

_STEP_IN_SDS = 1e-4


class CellResponse:
    """The derivatives of a solved cell. `problem_for` writes its problem for another target."""

    def __init__(
        self,
        solved: Solved,
        features: Features,
        problem_for: Callable[[Array], Any],
        design_based: bool,
    ) -> None:
        problem, solution = self._problem, self._solution = solved
        self.weights, self._problem_for, self._general = solution.weights, problem_for, None
        if problem.refusal("oracle"):  # The weights are then no known function of a score.
            self._general = ProgramResponse(problem, [solved], [features])
            self.regression = self._general.regressions[0]
            return
        curvature = problem.base_weights if design_based else problem.curvature(self.weights)
        self._curvature = curvature if np.count_nonzero(curvature) else self.weights
        self.regression = cell_regression(solved, features, self._curvature)

    def derivatives(self, values: Array) -> tuple[Array, Array]:
        """Differentiate the weighted mean of each column in the log base weights and the target."""
        if self._general is not None:
            return self._general.derivatives([values])[0]
        regression = self.regression
        if self._problem.terms is None:
            coefficients = regression.coefficients(values)
            slopes = regression.slopes(coefficients)
            residuals = np.subtract(values, regression.design.matvec(coefficients), order="F")
        else:
            centred = regression.design.features.centred(regression.design.centre)
            values = values - regression.shares @ values
            pulls = centred.rmatvec(self._curvature[:, None] * values)
            pulls[regression.design.size == 0] = 0
            slopes = np.column_stack([self._multipliers_along(pull) for pull in pulls.T])
            residuals = values - centred.matvec(slopes)
        residuals *= self.weights[:, None]
        residuals -= (residuals.sum(axis=0)[:, None] * self._problem.base_weights).T
        return residuals, slopes

    def _multipliers_along(self, direction: Array) -> Array:
        """Give the slopes under the user's terms, where no set of binding constraints gives them.

        They are ``J @ direction``, with ``J`` the derivative of the multipliers in the target.
        ``J`` is symmetric, so one central difference along `direction` is enough.
        """
        size = np.abs(direction / self._problem.scale).max() / _STEP_IN_SDS
        if size == 0:
            return np.zeros(len(direction))
        accuracy, start = self._solution.certificate.accuracy, self._solution.multipliers
        above, below = (
            solve(self._problem_for(self._problem.target + step), accuracy=accuracy, start=start)
            for step in (direction / size, -direction / size)
        )
        return (above.multipliers - below.multipliers) * (size / 2)
