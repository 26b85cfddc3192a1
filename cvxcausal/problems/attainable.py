"""How near weighted means can come to a target: a linear program for millions of rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from cvxcausal.linalg.arrays import Array, Index
from cvxcausal.linalg.features import Features
from cvxcausal.linalg.nearest_mean import nearest_mean
from cvxcausal.problems.balancing.closed_forms.cost import ImbalanceCost
from cvxcausal.problems.balancing.closed_forms.reading import UnrecognisedError
from cvxcausal.problems.balancing.closed_forms.separation import separation
from cvxcausal.problems.conic.auxiliary import solve_auxiliary

#: A proof must hold by this many SDs, so that rounding cannot undo it.
PROOF_MARGIN = 1e-10

#: From this many terms on, an interior-point method is faster than the simplex method.
_MANY_TERMS = 32

Rules = Callable[[cp.Expression, cp.Expression], list[cp.Constraint]]


class Distance(NamedTuple):
    """Bounds on how far balance is out of reach, and the direction that proves the lower one."""

    lower: float
    upper: float
    direction: Array

    @property
    def proved(self) -> bool:
        """Whether no weights meet the constraints."""
        return self.lower > PROOF_MARGIN


@dataclass(frozen=True, eq=False)
class AttainableMeans:
    """The imbalances ``gaps'w / scale`` that weights with ``low <= w / base <= high`` can attain.

    `gaps` are the rows less the target. `radius` is each term's tolerance, in units of `scale`.
    Searches stop at the `deadline` on ``time.perf_counter``'s clock, with the bounds found so far.
    """

    gaps: Features
    scale: Array
    base: Array
    radius: Array
    low: float = 0.0
    high: float = np.inf
    deadline: float = np.inf

    def on(self, terms: Index) -> "AttainableMeans":
        """The same question about fewer terms."""
        return replace(
            self,
            gaps=self.gaps.take_columns(terms),
            scale=self.scale[terms],
            radius=self.radius[terms],
        )

    def least_mean(self, scores: Array, pivot: float) -> float:
        """A lower bound on the weighted mean of `scores`, tight at the best `pivot`."""
        if np.isinf(self.low) and np.isinf(self.high):
            return scores.min() if np.ptp(scores) <= 1e-7 * abs(scores[0]) else -np.inf
        if np.isinf(self.high):
            return scores.min() + self.low * (self.base @ scores - scores.min())
        if np.isinf(self.low):
            return scores.max() + self.high * (self.base @ scores - scores.max())
        excess = scores - pivot
        return pivot + float(self.base @ (excess * np.where(excess < 0, self.high, self.low)))

    def distance(
        self, precision: float = np.inf, rules: Rules | None = None, by_row: bool = False
    ) -> Distance:
        """Bound the least sup-norm distance from an attainable imbalance to an allowed one.

        Rows are pooled into groups that share a ratio ``w / base``, which keeps the program small
        and gives an upper bound. Its multipliers price every row, which gives a lower bound and
        shows which groups to split. With no `precision`, stop as soon as the sign is known.
        `rules` further constrain the imbalance and, if `by_row`, the weights.
        """
        n_rows, n_terms = self.gaps.shape
        is_wide = n_terms >= _MANY_TERMS and self.low >= 0
        if rules and is_wide and not by_row and (proof := self._by_projection(rules)):
            return proof
        alone = by_row or n_rows <= max(1000, 20 * n_terms * (n_terms >= _MANY_TERMS))
        groups: Index = np.arange(n_rows) if alone else np.zeros(n_rows, np.intp)
        best = Distance(-np.inf, np.inf, np.zeros(n_terms))
        for _ in range(100):
            if perf_counter() >= self.deadline:
                break
            pooled = self._pooled(groups, rules, precision)
            if isinstance(pooled, Distance):
                return pooled if pooled.proved else best
            upper, direction, pivot, allowed = pooled
            scores = self.gaps.matvec(direction / self.scale)
            lower = upper - 1e-6 if by_row else self.least_mean(scores, pivot) - allowed
            best = Distance(lower, upper, direction) if lower > best.lower else best
            best = best._replace(upper=upper)
            if upper <= PROOF_MARGIN or (best.proved and upper <= best.lower * (1 + precision)):
                break
            before, groups = groups.max(), self._split(groups, scores - pivot)
            if groups.max() == before:
                break
        return best

    def _by_projection(self, rules: Rules) -> Distance | None:
        """A proof from a few passes, if the `rules` have a closed form and are far out of reach."""
        u, held = cp.Variable(len(self.scale)), np.flatnonzero(np.isfinite(self.radius))
        written = rules(cp.Variable(len(self.base)), u)
        written += [cp.abs(u[held]) <= self.radius[held]] if len(held) else []
        try:
            allowed = ImbalanceCost(cp.Constant(0.0), {str(rule.id): rule for rule in written}, u)
        except UnrecognisedError:
            return None
        found = separation(self.gaps, self.scale, allowed, self.deadline)
        return found and Distance(found[0], np.inf, found[1])

    def _pooled(
        self, groups: Index, rules: Rules | None, precision: float
    ) -> tuple[float, Array, float, float] | Distance:
        n_rows, n_terms = self.gaps.shape
        mass = np.bincount(groups, self.base).astype(float)
        pooling = sparse.csc_array((self.base / mass[groups], groups, np.arange(n_rows + 1)))
        is_whole = len(mass) == n_rows and self.gaps.is_dense and (np.diff(groups) > 0).all()
        means = (self.gaps.to_dense() if is_whole else self.gaps.rmatvec(pooling.T).T) / self.scale
        if n_terms >= _MANY_TERMS and not rules and self.low > -np.inf:
            with np.errstate(all="ignore"):
                if found := replace(self, base=mass)._by_interior_point(means, precision):
                    return found
        weights = cp.Variable(len(mass), bounds=[self.low * mass, self.high * mass])
        allowed = cp.Variable(n_terms, bounds=[-self.radius, self.radius])
        attained, distance = cp.Variable(n_terms), cp.Variable(nonneg=True)
        total, link = cp.sum(weights) == 1, means.T @ weights == attained
        near = [attained - allowed <= distance, allowed - attained <= distance]
        extra = rules(weights, allowed) if rules else []
        program = cp.Problem(cp.Minimize(distance), [total, link, *near, *extra])
        if rules:
            verdict = solve_auxiliary(program, self.deadline)
            if not verdict.error <= 1e-7:
                return Distance(
                    np.inf if verdict.infeasible else -np.inf, np.inf, np.zeros(n_terms)
                )
        else:
            # A vertex of the dual uses few terms, which makes a readable proof.
            tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
            options = tight | {
                "presolve": "off",
                "time_limit": max(self.deadline - perf_counter(), 0),
            }
            # These steps are those of `program.solve`, without its warning at the time limit.
            data, chain, inverse = program.get_problem_data(cp.HIGHS)
            try:
                solved = chain.invert(
                    chain.solve_via_data(program, data, solver_opts=options), inverse
                )
            except (cp.SolverError, ValueError):
                solved = None
            if solved is None or solved.status != cp.OPTIMAL:
                return Distance(-np.inf, np.inf, np.zeros(n_terms))
            program.unpack(solved)
        direction = np.where(np.abs(link.dual_value) > 1e-11, link.dual_value, 0.0)
        upper = np.abs(means.T @ weights.value - allowed.value).max()
        most = direction @ allowed.value + 1e-6 if rules else self.radius @ np.abs(direction)
        return upper, direction, -float(total.dual_value), float(most)

    def _by_interior_point(
        self, means: Array, precision: float
    ) -> tuple[float, Array, float, float] | None:
        """Solve the pooled program, or give None if rounding stops short of an answer.

        Often few terms bind, and never more than there are rows, so they join by their imbalance.
        """
        bounds, radius = (self.low * self.base, self.high * self.base), self.radius
        excess, terms = np.abs(self.base @ means) - radius, np.zeros(0, np.intp)
        while True:
            excess[terms], count = -np.inf, min(max(3 * len(terms), 24), 2 * len(means))
            count = len(radius) if 2 * (count + len(terms)) > len(radius) else count
            terms = np.union1d(terms, np.argsort(-excess)[:count])
            points = means if len(terms) == len(radius) else means[:, terms]
            for weights, part, pivot in nearest_mean(points, radius[terms], *bounds):
                upper = (np.abs(weights @ points) - radius[terms]).max()
                lower = self.least_mean(points @ part, pivot) - radius[terms] @ np.abs(part)
                enough = lower * (1 + min(precision / 2, 1.0)) if lower > PROOF_MARGIN else 0.0
                if upper <= max(enough, PROOF_MARGIN) or perf_counter() >= self.deadline:
                    break
                # Terms that are far out will join anyway, so these need no more digits.
                is_near = precision < np.inf and points is not means and lower > 0.7 * upper
                if is_near and (np.abs(weights @ means) - radius).max() > 2.1 * upper - lower:
                    break
            else:
                return None
            excess = np.abs(weights @ means) - radius
            is_enough = lower > PROOF_MARGIN and precision == np.inf
            if (
                is_enough
                or excess.max() <= max(upper, enough) + PROOF_MARGIN / 2
                or perf_counter() >= self.deadline
            ):
                break
        direction = np.bincount(terms, part, len(radius)).astype(float)
        # No multiplier of an interior point is quite zero.
        for least in (1e-2, 1e-4, 1e-6):
            fewer = np.where(np.abs(direction) > least * np.abs(part).max(), direction, 0.0)
            bound = self.least_mean(means @ fewer, pivot) - radius @ np.abs(fewer)
            if bound >= lower - abs(lower) * min(precision / 4, 0.5):
                direction = fewer
                break
        return max(excess.max(), 0.0), direction, pivot, float(radius @ np.abs(direction))

    def _split(self, groups: Index, gain: Array) -> Index:
        """Split each group by whether its rows gain from more weight. The top rows go alone."""
        groups = 2 * groups + (gain < 0)
        if self.high * self.base.max() > 1e-3:
            count = min(10 * self.gaps.shape[1] + 50, len(gain) - 1)
            groups[np.argpartition(gain, count)[:count]] = groups.max() + 1 + np.arange(count)
        return (np.cumsum(np.bincount(groups) > 0) - 1)[groups]
