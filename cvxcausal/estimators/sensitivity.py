"""Bounds on contrasts of means under Tan's marginal sensitivity model.

A row's weight is what it counts for in the target population itself, plus a part by which it stands
in for rows of other arms. That part is the odds of those arms against its own, so it is the part
that a hidden confounder can multiply by up to gamma. For the ATT it is a control's whole weight.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from cvxcausal.data.design import Design
from cvxcausal.estimators.base import Derivative, Estimate, Estimator, Shares
from cvxcausal.estimators.means import LINKS
from cvxcausal.linalg.arrays import Array, is_zero_or_one
from cvxcausal.linalg.regression import ratio
from cvxcausal.problems.sensitivity.problem import SIGNS, MarginalSensitivity
from cvxcausal.solvers.solving import solve
from cvxcausal.weighting.adjusted import ROWS_PER_TERM
from cvxcausal.weighting.base import Cell, WeightFit

#: A row that the quantile passes through may hide any loss. This caps the guess at it.
_MOST_HIDDEN = 0.9


class Bound(NamedTuple):
    """A `side`, "lower" or "upper", at some `gamma`."""

    gamma: float
    side: str


class _Shifts(NamedTuple):
    """How far each arm's mean can move, and how much the fitting of the quantile hides of that.

    `losses` are the rows' terms in the duals, and `changes` those of their weights, in frame order.
    """

    sizes: Array
    optimism: Array
    losses: Array
    changes: Array


@dataclass(frozen=True, eq=False)
class MovableWeights:
    """For each reweighted cell of a `fit`, the total of its movable weight and its program.

    A cell is `crowded` if it has so few rows for its terms that keeping their means would pin its
    weights down. It keeps only its total, which gives wider bounds that still hold.
    """

    fit: WeightFit
    values: Array
    crowded: frozenset[Cell]
    programs: Mapping[Cell, tuple[float, MarginalSensitivity]]

    @classmethod
    def of(
        cls, fit: WeightFit, values: Array, crowded: frozenset[Cell] | None = None
    ) -> "MovableWeights":
        sample, programs = fit.sample, {}
        movable, outcome = (
            sample.gather(fit.weights - fit.population).clip(0),
            sample.gather(values),
        )
        cells = {cell: sample.cell(*cell) for cell in sample.design.reweighted_cells}
        if crowded is None:
            least = ROWS_PER_TERM * len(sample.terms.names) + 2
            crowded = frozenset(c for c in cells if np.count_nonzero(movable[cells[c]]) < least)
        for cell, rows in cells.items():
            if total := float(movable[rows].sum()):
                kept = sample.block(*cell) if sample.terms.names and cell not in crowded else None
                programs[cell] = total, MarginalSensitivity(kept, outcome[rows], 1, movable[rows])
        return cls(fit, values, crowded, programs)

    def shifts(self, gamma: float, sides: Sequence[str], corrected: bool) -> _Shifts:
        """Move each arm's mean as far as it goes to that arm's own side."""
        sample = self.fit.sample
        sums, (losses, changes) = np.zeros((2, len(sides))), np.zeros((2, len(self.values)))
        for (cohort, arm), (total, program) in self.programs.items() if gamma > 1 else ():
            posed = program.at(gamma, sides[arm])
            solution = solve(posed)
            shift = total * max(SIGNS[posed.bound] * (solution.objective - posed.base_mean), 0)
            own, optimism = posed.losses(solution.multipliers), 0.0
            if corrected:
                extra = _hidden_losses(posed, shift / total)
                # A row's loss is short by that much of the true plane's, and twice that of a
                # plane that never saw it. The second is what the bound moves by without the row.
                own, optimism = own + 2 * extra, total * float(posed.base_weights @ extra)
            sums[:, arm] += shift, optimism
            rows = sample.layout.frame_rows[sample.cell(cohort, arm)]
            losses[rows] = own * (posed.base_weights > 0)
            changes[rows] = total * (solution.weights - posed.base_weights)
        sums /= np.bincount(sample.layout.arm_of_row, self.fit.weights)
        return _Shifts(sums[0], sums[1], losses, changes)

    @property
    def shares(self) -> Array:
        """The share of each arm's weight that can move."""
        movable = np.zeros(self.fit.sample.layout.n_arms)
        for (_, arm), (total, _) in self.programs.items():
            movable[arm] += total
        return movable / np.bincount(self.fit.sample.layout.arm_of_row, self.fit.weights)


def _hidden_losses(program: MarginalSensitivity, mean_loss: float) -> Array:
    """Estimate how much each row's loss fell because the quantile was fitted to that row too.

    On average it is ``leverage * level * (1 - level) / (2 * density)`` in units of the check loss.
    The density at the quantile is that of the normal residuals that have this mean loss.
    """
    level = program.gamma / (1 + program.gamma)
    density = np.exp(-(ndtri(level) ** 2) / 2) / np.sqrt(2 * np.pi)
    shares = program.leverages * level * (1 - level) / (2 * density**2)
    shares = np.minimum(shares, _MOST_HIDDEN)
    return mean_loss * shares / (1 - shares)


class SensitivityBounds(Estimator):
    """Some `bounds` on each pooled contrast of `point`, an estimator of the arms' means.

    The weights' changes keep the terms' means, so they move an adjusted mean as much as a plain
    one. By the envelope theorem, a shift's derivative in a row's movable weight is that row's loss
    in the quantile regression. If `corrected`, the losses allow for that regression's own fit.
    `known` gives the point estimate under the original fit, so that no outcome model is refitted.
    """

    def __init__(
        self,
        point: Estimator,
        known: Callable[[], Estimate],
        design: Design,
        movable: MovableWeights,
        bounds: Sequence[Bound],
        corrected: bool,
    ) -> None:
        self.point, self.movable, self.bounds = point, movable, bounds
        self.corrected, self._known_point = corrected, known
        self.outcome, self.scale, self.resolution = point.outcome, point.scale, point.resolution
        self.names = [f"{name}, {b.side} at {b.gamma:g}" for b in bounds for name in point.names]
        self._pairs = np.array([(arm, design.reference) for arm in design.compared_arms])
        # A contrast is greatest where its arm's mean is greatest and the reference's is least.
        of_arms = np.where(np.equal(design.arms, design.reference), -1, 1)
        self._signs = np.outer([SIGNS[each.side] for each in bounds], of_arms)
        self._is_binary = is_zero_or_one(movable.values)
        self._known_shifts: list[_Shifts] = []

    def estimate(self, fit: WeightFit) -> Estimate:
        point = self._known_point() if fit is self.movable.fit else self.point.estimate(fit)
        shifts = self._shifts(fit)
        assert point.means is not None
        moved = self._moved(point.means.values, [each.sizes for each in shifts])
        return Estimate(
            self._contrasts(moved),
            partial(self._derivative, fit, point.means, shifts, moved),
            shares=None if point.shares is None else partial(self._shares, point, moved),
        )

    def optimism(self) -> Array:
        """Estimate how far each value must move outward to undo the fitting of the quantiles."""
        means, shifts = self._known_point().means, self._shifts(self.movable.fit)
        assert means is not None
        near, far = (
            self._contrasts(self._moved(means.values, [s.sizes + k * s.optimism for s in shifts]))
            for k in (0, 1)
        )
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(far - near, posinf=0, neginf=0)

    def _shifts(self, fit: WeightFit) -> list[_Shifts]:
        own = self.movable
        if fit is own.fit and self._known_shifts:
            return self._known_shifts
        movable = own if fit is own.fit else MovableWeights.of(fit, own.values, own.crowded)
        sides = np.where(self._signs > 0, "upper", "lower").tolist()
        found = [
            movable.shifts(b.gamma, each, self.corrected)
            for b, each in zip(self.bounds, sides, strict=True)
        ]
        if movable is own:
            self._known_shifts = found
        return found

    def _moved(self, means: Array, shifts: list[Array]) -> Array:
        """Give the arms' means, with a line for each bound."""
        moved = means + self._signs * shifts
        if self._is_binary:  # An adjusted share can be moved past its limits.
            return moved.clip(0, 1)
        return moved.clip(0) if self.scale.endswith("ratio") else moved

    def _contrasts(self, moved: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            linked = LINKS[self.scale][0](moved)[:, self._pairs]
            return (linked[..., 0] - linked[..., 1]).ravel()

    def _derivative(
        self, fit: WeightFit, means: Estimate, shifts: list[_Shifts], moved: Array
    ) -> Derivative:
        sample, of_means = fit.sample, means.derivative()
        arms, n_arms = sample.layout.arm_of_row, sample.layout.n_arms
        with np.errstate(divide="ignore"):
            slopes = np.nan_to_num(LINKS[self.scale][1](moved), posinf=0, neginf=0)
        first, second = np.eye(n_arms)[self._pairs.T]
        # The rate of each value in each arm's mean: shape (bounds, contrasts, arms).
        rates = slopes[:, None] * (first - second)
        jacobian = rates.reshape(-1, n_arms)
        on_weights = (jacobian @ of_means.on_weights.T).T
        on_population, loadings = np.zeros_like(on_weights), np.empty_like(on_weights)
        if of_means.on_population is not None:
            on_population += of_means.on_population @ jacobian.T
        outward = rates * (self._signs / np.bincount(arms, fit.weights))[:, None]
        involved = (first + second)[:, arms]
        for k, own in enumerate(shifts):
            losses, of_arm = own.losses, (own.sizes + 2 * own.optimism)[arms]
            for column, by_arm in enumerate(outward[k], k * len(self._pairs)):
                rate = by_arm[arms]
                on_weights[:, column] += rate * (losses - of_arm)
                on_population[:, column] -= rate * losses
                loadings[:, column] = (fit.weights + own.changes) * involved[column % len(involved)]

        def through_model(subgroup: int | None) -> Array:
            assert of_means.through_model is not None
            return of_means.through_model(subgroup) @ jacobian.T

        through = through_model if of_means.through_model else None
        return Derivative(on_weights, on_population, loadings, through, of_means.leverage)

    def _shares(self, point: Estimate, moved: Array) -> Shares:
        """Count rare events that were multiplied by some factor as that much fewer rows."""
        assert point.means is not None and point.shares is not None
        before, gammas = point.means.values, np.array([[each.gamma] for each in self.bounds])
        is_inward = (self._signs > 0) == (before < 0.5)
        if_none = 1 + self.movable.shares * (np.where(is_inward, gammas, 1 / gammas) - 1)
        factors = ratio(moved * (1 - moved), before * (1 - before))
        factors = np.where(factors > 0, factors, if_none)
        # With no events, Wilson's limit is about 4 / (size + 4). That too grows by the factor.
        sizes = point.shares().sizes[: len(self._pairs)]
        sizes = np.maximum((sizes + 4) / factors[:, self._pairs] - 4, 0.01)
        return Shares(moved[:, self._pairs].reshape(-1, 2), sizes.reshape(-1, 2))
