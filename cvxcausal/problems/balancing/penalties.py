"""What the imbalance costs: ``h(u)``, the part of the primal beside the divergence.

In the dual it appears as its conjugate ``h*(-theta)``, which is the oracle's nonsmooth part.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from cvxcausal.linalg.arrays import Array, Index, Mask
from cvxcausal.linalg.curvature import Curvature, FullCurvature, SecantCurvature
from cvxcausal.problems.balancing.closed_forms.cost import ImbalanceCost
from cvxcausal.problems.balancing.closed_forms.reading import UnrecognisedError
from cvxcausal.problems.balancing.closed_forms.steps import ModelStep
from cvxcausal.problems.balancing.data import BalancingData
from cvxcausal.problems.conic.auxiliary import solve_auxiliary
from cvxcausal.problems.proximal import NonsmoothPart, Step, net_step, square_root
from cvxcausal.problems.terms import WrittenTerms, scatter


class LowerBound(NamedTuple):
    """``h(u, w) >= offset - multipliers'(raw imbalance) - row_prices'w`` for all u and w.

    `distance` is how far the multipliers had to move for that to hold. `value` is ``h`` at the
    weights under audit, and `residuals` are further checks for their certificate.
    """

    multipliers: Array
    row_prices: Array | None
    offset: float
    distance: float
    value: float = 0.0
    residuals: Mapping[str, float] = {}


class Penalty(NonsmoothPart):
    """The tolerances: ``h`` is 0 within them, and infinite outside unless there is a ridge.

    Its conjugate is an elastic net. Subclasses add to it.
    """

    takes_secants = True

    def __init__(self, data: BalancingData) -> None:
        self.data = data

    @cached_property
    def _net(self) -> tuple[Array | None, Array | None]:
        """The weights of ``|x|`` and of ``x**2 / 2``. The intercept comes first."""
        data, loose = self.data, self.data.loose
        if not len(loose):
            return None, None
        exact, sd = np.zeros(1 + data.exact.rank), data.sd[loose]
        radius = np.append(exact, data.tolerance[loose] / sd)
        if data.ridge is None:
            return radius, None
        return radius if radius.any() else None, np.append(
            exact, data.ridge[loose] * (data.scale[loose] / sd) ** 2
        )

    def value(self, x: Array) -> float:
        """The tolerances' and the ridge's part of the dual at the oracle's `x`."""
        radius, ridge = self._net
        value = 0.0 if radius is None else float(radius @ np.abs(x))
        return value if ridge is None else value + float(ridge @ (x * x)) / 2

    def expression(
        self, imbalance: cp.Variable, weights: Any = None, total: float = 1
    ) -> tuple[dict[str, cp.Constraint], WrittenTerms]:
        """Write ``h`` in cvxpy, as the tolerances and anything else.

        The `imbalance` is in SDs. It and the `weights` are multiplied by `total`.
        """
        data = self.data
        loose, radius = data.loose, data.tolerance / data.scale
        boxed = loose[np.isfinite(data.limit[loose])]
        pinned = np.delete(np.arange(len(radius)), loose)
        rules = {}
        if len(boxed):
            limit = cp.Constant(total * radius[boxed], name="tolerance")
            rules["tolerance"] = cp.abs(imbalance[boxed]) <= limit
        if len(pinned):
            rules["exact"] = imbalance[pinned] == 0
        cost: cp.Expression = cp.Constant(0.0)
        if data.ridge is not None and len(soft := self._soft):
            excess = imbalance[soft] / total
            if radius[soft].any():
                excess = cp.pos(cp.abs(excess) - cp.Constant(radius[soft], name="tolerance"))
            cost = cp.sum_squares(cp.multiply(excess, (2 * data.ridge[soft]) ** -0.5))
        return rules, WrittenTerms(cost, {})

    @property
    def _soft(self) -> Index:
        """The terms whose ridge can cost something."""
        return np.flatnonzero(np.isinf(self.data.limit) & np.isfinite(self.data.tolerance))

    def conjugate(self, weights: Array, multipliers: Array, row_prices: Array | None) -> LowerBound:
        """Evaluate ``h*`` at the multipliers, or at nearby ones where that cannot be done."""
        data = self.data
        if not np.count_nonzero(data.limit):
            return LowerBound(multipliers, None, 0.0, 0.0)
        free = np.isinf(data.tolerance)
        offset = -float(np.where(free, 0.0, data.tolerance) @ np.abs(multipliers))
        distance, value = (np.abs(multipliers * data.sd) * free).max(), 0.0
        if data.ridge is not None and len(soft := self._soft):
            ridge, size = data.ridge[soft], np.abs(multipliers * data.scale)[soft]
            excess = ((np.abs(data.imbalance(weights)) - data.tolerance) / data.scale)[soft].clip(0)
            offset, value = offset - ridge @ size**2 / 2, excess @ (excess / ridge) / 2
            # The gap alone would let the excess be off by the square root of the accuracy.
            distance = max(distance, (np.abs(excess - ridge * size) / np.maximum(ridge, 1)).max())
        return LowerBound(np.where(free, 0.0, multipliers), None, offset, distance, value)

    def kinks(self, weights: Array) -> Mask:
        """The terms whose multipliers the imbalance may leave open."""
        return np.ones(len(self.data.target), bool)

    def step(self, x: Array, gradient: Array, hessian: Array) -> Step | None:
        return net_step(x, gradient, FullCurvature(hessian), *self._net)

    def secant_step(self, x: Array, gradient: Array, model: SecantCurvature) -> Step | None:
        return net_step(x, gradient, model, *self._net)


class UserPenalty(Penalty):
    """The tolerances with the user's own constraints and penalty.

    Nobody writes this conjugate down: wherever ``-theta`` is a subgradient of ``h`` at ``u``, it
    equals ``-theta'u - h(u)``, and a small cvxpy program finds such a pair.
    """

    resolution = 1e-9

    def expression(
        self, imbalance: cp.Variable, weights: Any = None, total: float = 1
    ) -> tuple[dict[str, cp.Constraint], WrittenTerms]:
        data, (rules, ridge) = self.data, super().expression(imbalance, weights, total)
        assert data.terms is not None
        n_rows = data.all_features.shape[0]
        weights = cp.Variable(n_rows) if weights is None else scatter(weights, data.rows, n_rows)
        if total != 1:
            weights, imbalance = weights / total, imbalance / total
        own = data.terms.express(weights=weights, imbalance=imbalance)
        return rules, own._replace(penalty=own.penalty + ridge.penalty)

    def conjugate(self, weights: Array, multipliers: Array, row_prices: Array | None) -> LowerBound:
        data = self.data
        imbalance = data.imbalance(weights) / data.scale
        u, slope = cp.Variable(len(imbalance)), multipliers * data.scale
        objective = slope @ u + cp.sum_squares(u - imbalance) / 2
        ratio = other_weights = None
        unit = np.maximum(data.base, 0.01 / len(weights))  # Tiny base weights would stall a solver.
        if row_prices is not None:
            ratio, given = cp.Variable(len(weights)), weights / unit
            other_weights = cp.multiply(unit, ratio)
            objective += row_prices @ other_weights + unit @ cp.square(ratio - given) / 2
        tolerances, own = self.expression(u, other_weights)
        rules = [*tolerances.values(), *own.constraints.values()]
        error = solve_auxiliary(cp.Problem(cp.Minimize(objective + own.penalty), rules)).error
        residuals = {"own constraints": np.inf, "own subproblem": error}
        if not np.isfinite(error):
            return LowerBound(multipliers, row_prices, -np.inf, np.inf, 0.0, residuals)

        slope, distance = slope + u.value - imbalance, np.abs(u.value - imbalance).max()
        offset = slope @ u.value + float(own.penalty.value)
        u.value = imbalance
        if ratio is not None:
            row_prices = row_prices + ratio.value - given
            offset += (row_prices * unit) @ ratio.value
            distance = max(distance, unit @ np.abs(ratio.value - given))
            ratio.value = given
        value, residuals["own constraints"] = float(own.penalty.value), own.violation()
        return LowerBound(slope / data.scale, row_prices, offset, distance, value, residuals)

    def _program(
        self, slope: Any, image: cp.Expression, y: cp.Variable, rules: list[cp.Constraint]
    ) -> Callable[[Array], Step | None]:
        """With the Hessian ``RR'``, minimise ``x'z + |y|^2 / 2 + h(z)`` subject to ``z = g + R y``.

        The right side is the `image`. That constraint's multiplier is the Newton step, negated.
        """
        to_z = self._to_z
        u = cp.Variable(to_z.shape[1])
        tolerances, own = self.expression(u)
        link = image == to_z @ u
        objective = cp.Minimize(slope @ u + cp.sum_squares(y) / 2 + own.penalty)
        rules = [link, *rules, *tolerances.values(), *own.constraints.values()]
        program = cp.Problem(objective, rules)

        def solve(x: Array) -> Step | None:
            if not solve_auxiliary(program).error <= 1e-6:
                return None
            end, z = x - link.dual_value, to_z @ u.value
            return Step(end, -end @ z - float(own.penalty.value), -z, own.duals())

        return solve

    @cached_property
    def _to_z(self) -> sparse.csr_array:
        intercept = sparse.csr_array((1, len(self.data.target)))
        return sparse.vstack([intercept, self.data.loose_coordinates()], "csr")

    @cached_property
    def _compiled(self) -> tuple[list[cp.Parameter], Callable[[Array], Step | None]]:
        size, n_terms = self._to_z.shape
        slope, g, root = cp.Parameter(n_terms), cp.Parameter(size), cp.Parameter((size, size))
        y = cp.Variable(size)
        return [slope, g, root], self._program(slope, g + root @ y, y, [])

    def step(self, x: Array, gradient: Array, hessian: Array) -> Step | None:
        (slope, g, root), solve = self._compiled
        slope.value, g.value, root.value = x @ self._to_z, gradient, square_root(hessian)
        return solve(x)

    def secant_step(self, x: Array, gradient: Array, model: SecantCurvature) -> Step | None:
        size, axes, lengths = model.root()
        y, along = cp.Variable(len(x)), cp.Variable(max(len(lengths), 1))
        image, rules = gradient + size * y, []
        if len(lengths):  # A variable of its own keeps the low rank from filling the matrix.
            image, rules = image + (axes * lengths) @ along, [along == axes.T @ y]
        return self._program(x @ self._to_z, image, y, rules)(x)


class RecognisedPenalty(UserPenalty):
    """The user's terms in closed form where they all have one, and otherwise by a conic solver.

    The values in the certificate still come from the user's own expressions.
    """

    #: Steps that did not settle. Where that recurs, trying only adds to the conic step's cost.
    _failures = 0

    @cached_property
    def _written(self) -> tuple[cp.Variable, dict[str, cp.Constraint], WrittenTerms]:
        u = cp.Variable(len(self.data.target))
        tolerances, own = self.expression(u)
        return u, tolerances | own.constraints, own

    @cached_property
    def cost(self) -> ImbalanceCost | None:
        """The closed form, if there is one."""
        if self.data.terms is None or self.data.terms.on_weights:
            return None
        u, rules, own = self._written
        try:
            return ImbalanceCost(own.penalty, rules, u)
        except UnrecognisedError:
            return None

    def kinks(self, weights: Array) -> Mask:
        if self.cost is None:
            return super().kinks(weights)
        return self.cost.kinks(self.data.imbalance(weights) / self.data.scale)

    def conjugate(self, weights: Array, multipliers: Array, row_prices: Array | None) -> LowerBound:
        data, cost = self.data, self.cost
        imbalance = data.imbalance(weights) / data.scale
        at = None if cost is None else cost.proximal(imbalance - multipliers * data.scale)
        if cost is None or at is None or not np.isfinite(at.slope).all():
            return super().conjugate(weights, multipliers, row_prices)
        u, rules, own = self._written
        u.value = at.u
        # The Lagrangian's value: a limit that was read too tightly would lower the bound.
        offset = float(own.penalty.value - at.slope @ at.u)
        for name, prices in cost.duals(at).items():
            offset += np.sum(prices * np.where(prices, rules[name].expr.value, 0.0))
        u.value = imbalance
        distance, residuals = np.abs(at.u - imbalance).max(), {"own constraints": own.violation()}
        value = float(own.penalty.value)
        return LowerBound(-at.slope / data.scale, None, offset, distance, value, residuals)

    def _closed_step(self, x: Array, gradient: Array, model: Curvature) -> Step | None:
        cost = self.cost
        if cost is None or self._failures > 1:
            return None
        if (step := ModelStep(self.data, cost, x, gradient, model).find()) is None:
            self._failures += 1
            return None
        return step._replace(duals={key: step.duals[key] for key in self._written[2].constraints})

    def step(self, x: Array, gradient: Array, hessian: Array) -> Step | None:
        closed = self._closed_step(x, gradient, FullCurvature(hessian))
        return closed or super().step(x, gradient, hessian)

    def secant_step(self, x: Array, gradient: Array, model: SecantCurvature) -> Step | None:
        return self._closed_step(x, gradient, model) or super().secant_step(x, gradient, model)


def penalty_of(data: BalancingData) -> Penalty:
    """The penalty that a problem's settings call for."""
    return Penalty(data) if data.terms is None else RecognisedPenalty(data)
