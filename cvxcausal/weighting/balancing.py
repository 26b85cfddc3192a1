"""Balancing weights: one convex problem for each reweighted cell."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cvxcausal.data.sample import InputWeights, Sample
from cvxcausal.errors import InfeasibleError, SolveError
from cvxcausal.linalg.arrays import Array, Index, Mask, largest, smallest
from cvxcausal.linalg.moments import weighted_moments
from cvxcausal.problems import Balancing, TiltingBalancing
from cvxcausal.problems.terms import EXACT_ALREADY
from cvxcausal.solvers.registry import problem_factory
from cvxcausal.solvers.solving import solve
from cvxcausal.weighting import implied, tilted
from cvxcausal.weighting.base import Cell, KnownWeights, Solved, WeightFit, cell_leverages
from cvxcausal.weighting.cell_fit import CellFit
from cvxcausal.weighting.conditions import Conditions
from cvxcausal.weighting.infeasible import explained
from cvxcausal.weighting.response import CellResponse
from cvxcausal.weighting.tuned.ridge import through_scale
from cvxcausal.weighting.tuned.settings import tuning_notes

#: An imbalance under this many SDs counts as none.
EXACT = 1e-6
_MOST_NOTES = 6


@dataclass(frozen=True, eq=False)
class BalancingMethod:
    """Find weights that meet `conditions` and are otherwise as near as possible to the base.

    `tolerance` has an entry for each term, in the balance table's units. `base` multiplies the
    sampling weights. `total` is the size of a target population that is known from elsewhere.
    `ridge` and `waivable` have an entry for each term too. A waivable term is freed in a cell where
    it is constant, since no weights could move it. `tuning` tells how a value was chosen.
    """

    conditions: Conditions
    tolerance: Array
    base: InputWeights | None
    divergence: Any
    bounds: Any
    constraints: Callable[[Any], Any] | None
    penalty: Callable[[Any], Any] | None
    solver: Any
    accuracy: float
    total: float | None = None
    ridge: Array | None = None
    waivable: Mask | None = None
    tuning: Any = None

    def fit(self, sample: Sample, near: WeightFit | None = None) -> "BalancedFit":
        """Solve every cell. Given a fit `near` this one, start there and keep errors short."""
        solved = {}
        for cell in sample.design.reweighted_cells:
            start = None if near is None else near.solved[cell].solution.multipliers
            try:
                solved[cell] = self.solve(sample, cell, start, explain=near is None)
            except InfeasibleError as error:
                if near is not None:
                    raise
                raise explained(error, self, sample, cell) from error
            except SolveError as error:
                raise error.during(f"Weighting {sample.design.cell_name(*cell)}") from error
        shares = {cell: found.solution.weights for cell, found in solved.items()}
        weights, population = self.scaled(sample, sample.sampling, shares)
        return BalancedFit(
            sample, sample.scatter(weights), sample.scatter(population), self, solved
        )

    def problem(
        self, sample: Sample, cell: Cell, target: Array | None = None, **changes: Any
    ) -> Any:
        """Write a cell's problem, for the cohort's own target unless another is given."""
        conditions, base = self.conditions, self.base_weights(sample, sample.cell(*cell))
        features, tolerance = conditions.features(sample, *cell), self.raw_tolerance(sample)
        if self.waivable is not None:
            is_waived = conditions.by_feature(sample, self.waivable.astype(float)) > 0
            tolerance[is_waived & weighted_moments(features, base).constant] = np.inf
        build = self._factory()
        # A problem that the user registered need not know the options that are not in use.
        if self.ridge is not None:
            build = partial(build, ridge=self.feature_ridge(sample))
        if share := self.share(sample, cell):
            build = partial(build, share=share)
        return build(
            features,
            conditions.target(sample, cell[0]) if target is None else target,
            base_weights=None if smallest(base) == largest(base) > 0 else base,
            tolerance=tolerance,
            bounds=self.bounds,
            constraints=self.constraints,
            penalty=self.penalty,
            names=conditions.names(sample),
            scale=conditions.scale(sample),
            **changes,
        )

    def base_weights(self, sample: Sample, rows: slice = slice(None)) -> Array:
        """Give the weights to stay near, on some rows in sample order."""
        base = sample.observed_sampling[rows]
        if self.base is None:
            return base
        return base * self.base.values[sample.layout.frame_rows[rows]]

    def raw_tolerance(self, sample: Sample) -> Array:
        """Give each feature's tolerance in its own units."""
        return self.conditions.by_feature(sample, self.tolerance) * self.conditions.scale(sample)

    def feature_ridge(self, sample: Sample) -> Array:
        """Give each feature's ridge. Unlike a tolerance, it is not shared out among the arms."""
        assert self.ridge is not None
        return self.conditions.by_feature(sample, self.ridge) / sample.design.tolerance_share

    def share(self, sample: Sample, cell: Cell) -> float:
        """Give the cell's share of its target if the divergence depends on it, and otherwise 0."""
        factory = self._factory()
        is_tilting = isinstance(factory, type) and issubclass(factory, TiltingBalancing)
        return tilted.target_share(sample, cell) if is_tilting else 0.0

    def _factory(self) -> Callable[..., Any]:
        if isinstance(self.divergence, str):
            return problem_factory(f"{self.divergence}_balancing")
        return partial(Balancing, divergence=self.divergence)

    def solve(
        self, sample: Sample, cell: Cell, start: Array | None = None, explain: bool = False
    ) -> Solved:
        problem = self.problem(sample, cell)
        options: dict[str, Any] = {"explain": explain}
        if start is not None and self.takes_a_start and not problem.refusal("oracle"):
            # A refit needs no more digits than its certificate asks for.
            options |= {"start": start, "goal": self.accuracy / 10}
        return Solved(problem, solve(problem, self.solver, accuracy=self.accuracy, **options))

    def scaled(
        self, sample: Sample, sampling: Array, shares: Mapping[Cell, Array]
    ) -> tuple[Array, Array]:
        """Give the weights and the population. Rows are on the last axis, after any replicates."""
        weights, population = sampling.copy(), sampling * sample.in_target()
        if self.total is not None:
            population *= self.total / population.sum(axis=-1, keepdims=True)
        for (cohort, arm), share in shares.items():
            total = population[..., sample.target(cohort)].sum(axis=-1, keepdims=True)
            weights[..., sample.cell(cohort, arm)] = total * share
        return weights, population

    def with_tolerance(self, tolerance: Array | float) -> "BalancingMethod":
        tolerance = np.full(len(self.tolerance), tolerance)
        return replace(self, tolerance=tolerance, waivable=None, tuning=None)

    def along_path(self, tolerance: Array | float) -> "BalancingMethod":
        """Change the tolerance, but leave free the terms that the user singled out as free."""
        is_free = np.isinf(self.tolerance) & np.isfinite(self.tolerance).any()
        return self.with_tolerance(np.where(is_free, np.inf, tolerance))

    @property
    def takes_a_start(self) -> bool:
        return str(self.solver).casefold() in ("auto", "newton")

    @property
    def divergence_name(self) -> str:
        if isinstance(self.divergence, str):
            return self.divergence
        return str(getattr(self.divergence, "name", type(self.divergence).__name__))


@dataclass(frozen=True, eq=False)
class BalancedFit(CellFit):
    """The solved problems of a `BalancingMethod`.

    `design_based` takes the influence's residuals from a regression under the base weights, as R's
    survey does.
    """

    method: BalancingMethod
    design_based: bool = False

    def refit(self, row_weights: Array) -> "BalancedFit":
        method = self.method
        if method.base is not None:
            method = replace(method, base=method.base.refit(row_weights))
        return method.fit(self.sample.resampled(row_weights), near=self)

    def refit_many(self, row_weights: Array) -> Sequence[WeightFit | None]:
        sample, method = self.sample, self.method
        keeps_program = method.ridge is None and not any(
            method.share(sample, c) for c in self.cells
        )
        if not (method.takes_a_start and keeps_program) or self._has_estimated_inputs:
            return super().refit_many(row_weights)
        counts = sample.gather(row_weights.T).T
        samplings, shares = counts * sample.sampling, {}
        for cell, (problem, solution) in self.cells.items():
            with np.errstate(invalid="ignore"):  # An empty group gives NaN, and so a refit.
                targets = method.conditions.targets(sample, cell[0], samplings)
            if targets is not None:
                bases = counts[:, sample.cell(*cell)] * problem.base_weights
                shares[cell] = problem.solve_resamples(solution, bases, targets, method.accuracy)
            if shares.get(cell) is None:
                return super().refit_many(row_weights)
        both = np.zeros((2, *row_weights.shape))
        both[..., sample.layout.frame_rows] = method.scaled(sample, samplings, shares)
        done = np.isfinite(both[0].sum(axis=1))
        return [
            KnownWeights(sample.resampled(times), weights, population) if is_done else None
            for times, weights, population, is_done in zip(row_weights, *both, done, strict=True)
        ]

    def pullback(self, on_weights: Array, on_population: Array | None = None) -> Array:
        sample, method = self.sample, self.method
        on_weights, sampling = sample.gather(on_weights), sample.sampling[:, None]
        population = sample.gather(self.population)
        # `on_target` holds derivatives in the population's weights, and `on_logs` in log weights.
        on_target = np.zeros(on_weights.shape, order="F")
        if on_population is not None:
            on_target += sample.gather(on_population)
        on_logs = sampling * on_weights
        values = {
            cell: population[sample.target(cell[0])].sum() * on_weights[sample.cell(*cell)]
            for cell in self.cells
        }
        found = self._derivatives(values)
        for cohort in sample.cohorts:
            target, on_total, slopes = sample.target(cohort), 0.0, np.zeros(())
            for arm in sample.design.reweighted_arms:
                rows = sample.cell(cohort, arm)
                on_total = on_total + self.cells[cohort, arm].solution.weights @ on_weights[rows]
                on_logs[rows], slopes = found[cohort, arm][0], slopes + found[cohort, arm][1]
            on_target[target] += on_total
            on_target[target] += method.conditions.target_derivative(sample, cohort, slopes)
        through_base: Any = 0.0
        if method.base is not None and method.base.estimated:
            is_reweighted = np.isin(sample.arms, sample.design.reweighted_arms)[:, None]
            through_base = method.base.pullback(sample.scatter(on_logs * is_reweighted))
        if method.total is not None:
            on_target -= population @ on_target / method.total
        on_logs += population[:, None] * on_target
        # Tilting's shares and a ridge's scale follow the sampling weights, and not the base.
        slopes_by_cell = {cell: slopes for cell, (_, slopes) in found.items()}
        for cell, slopes in slopes_by_cell.items():
            if method.share(sample, cell):
                through = tilted.through_share(self, cell, values[cell], slopes)
                on_logs[sample.target(cell[0])] += through
        if method.ridge is not None:
            on_logs += through_scale(self, slopes_by_cell)
        return sample.pullback(on_logs) + through_base

    def _derivatives(self, values: Mapping[Cell, Array]) -> Mapping[Cell, tuple[Array, Array]]:
        """Differentiate the cells' weighted means in their log base weights and their targets."""
        return {cell: each.derivatives(values[cell]) for cell, each in self._responses.items()}

    def leverage(self, clusters: Index | None = None) -> Array:
        regressions = {cell: response.regression for cell, response in self._responses.items()}
        return cell_leverages(self.sample, regressions, clusters)

    def linearisations(self) -> Sequence[WeightFit]:
        # Rows at a bound leave the regression, which then overfits a small survey.
        method = self.method
        bounded = method.bounds is not None and np.isfinite(np.array(method.bounds, float)).any()
        if bounded and not (self.sample.design.has_treatment or self._has_own_terms):
            return [self, replace(self, design_based=True)]
        return [self]

    def _solved_again(self, method: BalancingMethod, sample: Sample, near: WeightFit) -> WeightFit:
        return method.fit(sample, near)

    def propensities(self) -> Array:
        return implied.propensities(self, self.method)

    def propensity_model(self) -> Any:
        return implied.log_odds(self, self.method)

    @property
    def tuning(self) -> Any:
        return self.method.tuning

    @property
    def conditions(self) -> Conditions:
        return self.method.conditions

    @property
    def keeps_cohorts_apart(self) -> bool:
        # A ridge's scale is pooled over the cohorts.
        return self.method.ridge is None and super().keeps_cohorts_apart

    @property
    def leaves_imbalance(self) -> bool:
        return any(
            (np.count_nonzero(problem.tolerance) or self.method.ridge is not None)
            and solution.certificate.max_imbalance > EXACT
            for problem, solution in self.cells.values()
        )

    @property
    def name(self) -> str:
        verb = "balancing" if self.sample.design.has_treatment else "calibration"
        name = self.method.divergence_name
        return f"{name[:1].upper()}{name[1:]} {verb} weights"

    def counted(self, resampled: bool) -> str:
        text = "It counts the weights and the target means as estimated."
        if (population := self.sample.population) is not None:
            text = f"It counts the weights as estimated{population.counted}"
        return self._with_base_counted(text, resampled)

    @property
    def notes(self) -> Sequence[str]:
        design, cells, notes = self.sample.design, self.cells.values(), []
        if self.method.ridge is None and any(
            p.terms and p.terms.on_imbalance and not p.tolerance.any() for p, _ in cells
        ):
            notes.append(EXACT_ALREADY)
        if self.tuning is not None:
            notes += tuning_notes(self)
        if all(
            p.tolerance.all() and not (p.terms or found.multipliers.any()) for p, found in cells
        ):
            notes.append("No tolerance binds, so balancing has not moved the weights at all.")
        boundaries = Counter(
            (arm, solution.boundary_terms)
            for (_, arm), (_, solution) in self.cells.items()
            if not solution.dual_attained
        )
        for (arm, terms), count in boundaries.most_common(_MOST_NOTES):
            where = f" in {count:,} of the cohorts" if design.by else ""
            notes.append(
                f"The target lies at the edge of what {design.arm_name(arm)} can reach on "
                f"{', '.join(map(str, terms))}{where}, so some rows get weight 0 and those "
                "multipliers have no finite optimum."
            )
        return notes

    @property
    def _has_own_terms(self) -> bool:
        return self.method.constraints is not None or self.method.penalty is not None

    @cached_property
    def _responses(self) -> dict[Cell, CellResponse]:
        sample, method = self.sample, self.method
        return {
            cell: CellResponse(
                solved,
                method.conditions.features(sample, *cell),
                partial(method.problem, sample, cell),
                self.design_based,
            )
            for cell, solved in self.cells.items()
        }
