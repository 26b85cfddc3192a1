"""One program for all the arms of a cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcausal.data.sample import Sample
from cvxcausal.errors import InfeasibleError, InputError, SolveError
from cvxcausal.linalg.arrays import Array, Index
from cvxcausal.problems import JointBalancing
from cvxcausal.problems.terms import EXACT_ALREADY
from cvxcausal.solvers.solving import solve
from cvxcausal.weighting.balancing import EXACT, BalancedFit, BalancingMethod
from cvxcausal.weighting.base import Cell, Solved, WeightFit
from cvxcausal.weighting.own_terms.method import (
    OwnTermsMethod,
    arm_context,
    row_counts,
    target_context,
)
from cvxcausal.weighting.own_terms.perturbation import ProgramResponse


@dataclass(frozen=True, eq=False)
class JointMethod(OwnTermsMethod):
    """The user's terms are written on ``v.arms``, and so tie the arms together."""

    def fit(self, sample: Sample, near: WeightFit | None = None) -> "JointFit":
        design, cells, programs = sample.design, {}, []
        for cohort in sample.cohorts:
            program = self.program(sample, cohort)
            where = f" in the cohort {design.cohort_name(cohort)}" if design.by else ""
            try:
                solution: Any = solve(program, self.solver, accuracy=self.accuracy, explain=False)
            except InfeasibleError as error:
                if near is None:  # An arm that fails by itself has the better explanation.
                    alone = replace(self, constraints=None, penalty=None, solver="auto")
                    BalancingMethod.fit(alone, sample)
                message = f"The joint program{where} has no solution. {error}"
                raise InfeasibleError(message, cause=error.cause, reason=error.reason) from error
            except SolveError as error:
                raise error.during(f"The joint program{where}") from error
            programs.append(program)
            for arm, level in zip(design.reweighted_arms, program.arms, strict=True):
                own = replace(solution.arms[level], stats=solution.stats, problem=program)
                cells[cohort, arm] = Solved(program.arms[level], own)
        shares = {cell: found.solution.weights for cell, found in cells.items()}
        weights, population = map(sample.scatter, self.scaled(sample, sample.sampling, shares))
        fit = JointFit(sample, weights, population, self, cells, programs=programs)
        if not fit.free_terms.any():
            return fit
        return replace(fit, population=weights / len(design.arms))

    def program(self, sample: Sample, cohort: int) -> JointBalancing:
        """Write a cohort's program. An arm that keeps its weights appears in it as constants."""
        design = sample.design
        cells = [(cohort, arm) for arm in design.reweighted_arms]
        arms = {design.levels[cell[1]]: self.plain_problem(sample, cell) for cell in cells}
        context = {design.levels[arm]: arm_context(sample, cohort, arm) for arm in design.arms}
        for arm in set(design.arms) - set(design.reweighted_arms):
            base = sample.sampling[sample.cell(cohort, arm)]
            context[design.levels[arm]] |= {
                "weights": cp.Constant(base / base.sum()),
                "imbalance": cp.Constant(np.zeros(len(sample.terms.names))),
                "base_weights": base / base.sum(),
                "features": partial(np.array, sample.block(cohort, arm).to_dense()),
            }
        base = np.concatenate([arm.base_weights for arm in arms.values()])
        shared = {"arms": context, "names": list(self.conditions.names(sample))}
        return JointBalancing(
            arms,
            self.constraints,
            self.penalty,
            objective=self.objective,
            context=shared | target_context(sample, cohort),
            counts=row_counts(sample, cells, base),
        )

    def problem(
        self, sample: Sample, cell: Cell, target: Array | None = None, **changes: Any
    ) -> Any:
        return self.plain_problem(sample, cell, target, **changes)


@dataclass(frozen=True, eq=False)
class JointFit(BalancedFit):
    """The solved `programs` of a `JointMethod`, one for each cohort.

    If they hold the arms to each other and not to the target, the `population` is the one that the
    weights themselves describe, as it is for overlap weights.
    """

    programs: Sequence[JointBalancing] = ()

    @cached_property
    def free_terms(self) -> Array:
        """The terms on which some cohort's arms choose their own target."""
        design = self.sample.design
        is_free = np.any([response.free for response in self._by_arm.programs], axis=0)
        return is_free & (design.focal is None)

    def pullback(self, on_weights: Array, on_population: Array | None = None) -> Array:
        if self.free_terms.any() and on_population is not None:
            on_weights, on_population = on_weights + on_population / self.sample.layout.n_arms, None
        return self._by_arm.pullback(on_weights, on_population)

    def leverage(self, clusters: Index | None = None) -> Array:
        return self._by_arm.leverage(clusters)

    def propensity_model(self) -> Any:
        raise InputError("The weights of a joint program imply no propensity model.")

    def propensities(self) -> Array:
        return self.propensity_model()

    @property
    def solved(self) -> Mapping[Cell, Solved]:
        return {c: Solved(self.programs[c[0]], found.solution) for c, found in self.cells.items()}

    @property
    def leaves_imbalance(self) -> bool:
        shape = len(self.programs), -1, len(self.free_terms)
        gaps = np.reshape([s.certificate.imbalance for _, s in self.cells.values()], shape)
        if self.free_terms.any():
            gaps = gaps - gaps.mean(axis=1, keepdims=True)
        return bool(np.abs(gaps).max() > EXACT)

    @property
    def name(self) -> str:
        return f"Joint {super().name[0].lower()}{super().name[1:]}"

    @property
    def notes(self) -> Sequence[str]:
        notes, problem = list(super().notes), next(iter(self.cells.values())).problem
        if self.programs[0].terms.on_imbalance and not (problem.tolerance + problem.ridge).any():
            notes.append(EXACT_ALREADY)
        if self.free_terms.any():
            notes.append(
                "Your program holds the arms to each other and leaves their common target free. So "
                "effects are for the population that these weights describe, and not the "
                f"{self.sample.design.estimand}."
            )
        return notes

    @cached_property
    def _by_arm(self) -> "_TiedArms":
        sample, method = self.sample, self.method
        population = sample.scatter(method.scaled(sample, sample.sampling, {})[1])
        responses = []
        for cohort, program in enumerate(self.programs):
            cells = [(cohort, arm) for arm in sample.design.reweighted_arms]
            features = [self.conditions.features(sample, *cell) for cell in cells]
            responses.append(ProgramResponse(program, [self.cells[c] for c in cells], features))
        return _TiedArms(sample, self.weights, population, method, self.cells, programs=responses)


@dataclass(frozen=True, eq=False)
class _TiedArms(BalancedFit):
    """A joint fit as its arms' own problems, which respond together in each cohort's program."""

    programs: Sequence[ProgramResponse] = ()

    @cached_property
    def _responses(self) -> dict[Cell, Any]:
        return {
            cell: SimpleNamespace(weights=self.cells[cell].solution.weights, regression=regression)
            for cohort, response in enumerate(self.programs)
            for cell, regression in zip(self._cells_of(cohort), response.regressions, strict=True)
        }

    def _derivatives(self, values: Mapping[Cell, Array]) -> Mapping[Cell, tuple[Array, Array]]:
        found: dict[Cell, tuple[Array, Array]] = {}
        for cohort, response in enumerate(self.programs):
            cells = self._cells_of(cohort)
            found |= zip(cells, response.derivatives([values[c] for c in cells]), strict=True)
        return found

    def _cells_of(self, cohort: int) -> list[Cell]:
        return [(cohort, arm) for arm in self.sample.design.reweighted_arms]
