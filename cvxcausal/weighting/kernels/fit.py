"""Kernel balancing weights: a program for each reweighted arm, or one for all arms of an ATE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cvxcausal.data.sample import Sample
from cvxcausal.errors import InfeasibleError, InputError, SolveError
from cvxcausal.linalg.arrays import Array, Index
from cvxcausal.linalg.features import require_dense
from cvxcausal.linalg.moments import pool
from cvxcausal.linalg.regression import ratio
from cvxcausal.linalg.whitening import whiten
from cvxcausal.problems.kernels.kernel import DEFAULT_RANK, Kernel
from cvxcausal.problems.kernels.problem import KernelBalancing
from cvxcausal.solvers.solving import solve
from cvxcausal.weighting.balancing import BalancingMethod
from cvxcausal.weighting.base import Cell, KnownWeights, Solved, WeightFit, cell_leverages
from cvxcausal.weighting.cell_fit import CellFit
from cvxcausal.weighting.kernels.smoother import KernelSmoother

#: A row that is also in the target gets back, as a prediction, part of what the fit took from its
#: residual. At this share, the variance of pure noise came out unbiased in simulation.
_RETURNED = 0.75
#: The regression has a landmark for each effective row, but at least this many.
_LEAST_RANK = 40


def kernel_fit(method: BalancingMethod, sample: Sample, kernel: Any) -> "KernelFit":
    """Balance on a kernel, under the tolerances, bounds and base weights of `method`."""
    if not sample.design.has_arms:
        raise InputError(
            "A kernel compares the arms of a treatment with levels. Leave it out, and balance more "
            "of the distribution with moments= or quantiles=."
        )
    if sample.population is not None and sample.population.rows is None:
        raise InputError(
            "A kernel needs the target's rows, and a table has none. Pass a data frame as target=, "
            "or leave the kernel out."
        )
    if method.divergence != "entropy" or method.constraints or method.penalty:
        raise InputError(
            "A kernel sets the whole objective, so it takes no divergence and no terms of your "
            "own. Use tolerance and bounds, or set its penalty with cc.Kernel(dispersion=...)."
        )
    return _fitted(method, sample, Kernel.read(kernel), explain=True)


def _fitted(
    method: BalancingMethod, sample: Sample, kernel: Kernel, explain: bool = False
) -> "KernelFit":
    design, cells = sample.design, {}
    together = (
        [list(design.arms)] if design.focal is None else [[a] for a in design.reweighted_arms]
    )
    for cohort in sample.cohorts:
        for arms in together:
            problem = _problem(method, sample, kernel, cohort, arms)
            try:
                solution = solve(problem, method.solver, accuracy=method.accuracy, explain=False)
            except InfeasibleError:
                if explain:  # The same conditions without the kernel word their own proof.
                    replace(method, divergence="quadratic", solver="auto").fit(sample)
                raise
            except SolveError as error:
                message = f"Weighting {design.cell_name(cohort, arms[0])} failed. {error}"
                raise SolveError(message, error.solution, error.stats) from error
            problem.release()
            ends = np.cumsum([sample.block(cohort, arm).shape[0] for arm in arms[:-1]], dtype=int)
            parts = np.split(solution.weights, ends), np.split(solution.multipliers, len(arms))
            for arm, part, slopes in zip(arms, *parts, strict=True):
                own = replace(solution, weights=part, multipliers=slopes)
                cells[cohort, arm] = Solved(problem, own)
    shares = {cell: found.solution.weights.clip(0) for cell, found in cells.items()}
    weights, population = map(sample.scatter, method.scaled(sample, sample.sampling, shares))
    return KernelFit(sample, weights, population, method, cells, kernel)


def _terms(sample: Sample, cohort: int, arms: Sequence[int]) -> Array:
    return np.concatenate([sample.block(cohort, arm).to_dense() for arm in arms])


def _outside_rows(sample: Sample) -> Array | None:
    rows = None if sample.population is None else sample.population.rows
    return None if rows is None else rows.to_dense()


def _target_shares(sample: Sample, cohort: int) -> Array:
    if sample.population is not None:
        return sample.population.shares
    if not (weights := sample.sampling[sample.target(cohort)]).any():
        raise InputError("The target population has no rows left.")
    return weights / weights.sum()


def _problem(
    method: BalancingMethod, sample: Sample, kernel: Kernel, cohort: int, arms: list[int]
) -> KernelBalancing:
    rows = slice(sample.cell(cohort, arms[0]).start, sample.cell(cohort, arms[-1]).stop)
    features, is_joint = _terms(sample, cohort, arms), len(arms) > 1
    everyone = pool([sample.cell_moments(cohort, arm) for arm in sample.design.arms])
    variance = everyone.unbiased_variance(np.zeros(features.shape[1], bool))
    if (target := _outside_rows(sample)) is None:
        target = features if is_joint else _terms(sample, cohort, sample.design.target_arms)
    return KernelBalancing(
        features,
        target,
        kernel.settled(len(features), float(np.sum(~everyone.constant))),
        base_weights=method.base_weights(sample, rows),
        target_weights=_target_shares(sample, cohort),
        tolerance=method.raw_tolerance(sample),
        bounds=method.bounds,
        groups=sample.arms[rows] if is_joint else None,
        names=sample.terms.names,
        scale=np.where(everyone.constant, sample.scale, np.sqrt(variance)),
    )


@dataclass(frozen=True, eq=False)
class KernelFit(CellFit):
    """The solved programs. The arms of an ATE share a problem, and each has its part's solution.

    Replicates and derivatives keep the kernel's scales as they are, and follow `KernelSmoother`.
    """

    method: BalancingMethod
    kernel: Kernel

    def refit(self, row_weights: Array) -> WeightFit:
        sample, method, shares = self.sample, self.method, {}
        after = sample.resampled(row_weights)
        base = method.base and method.base.refit(row_weights)
        factors = ratio(replace(method, base=base).base_weights(after), method.base_weights(sample))
        for (cohort, arm), (smoother, target_columns) in self._smoothers.items():
            old, new = (_target_shares(each, cohort) for each in (sample, after))
            shift = (new - old) @ target_columns
            own = factors[sample.cell(cohort, arm)]
            shares[cohort, arm] = smoother.rebalanced(own, shift, method.accuracy)
        return KnownWeights(
            after, *map(sample.scatter, method.scaled(after, after.sampling, shares))
        )

    def pullback(self, on_weights: Array, on_population: Array | None = None) -> Array:
        sample, base = self.sample, self.method.base
        on_weights, sampling = sample.gather(on_weights), sample.sampling
        on_target = 0 * on_weights if on_population is None else sample.gather(on_population)
        on_logs, is_reweighted = sampling[:, None] * on_weights, np.zeros((len(sampling), 1))
        for (cohort, arm), (smoother, target_columns) in self._smoothers.items():
            rows, target = sample.cell(cohort, arm), sample.target(cohort)
            total, coefficients = sampling[target].sum(), smoother.coefficients(on_weights[rows])
            residuals = on_weights[rows] - smoother.design.matvec(coefficients)
            on_logs[rows], is_reweighted[rows] = total * smoother.shares[:, None] * residuals, 1
            predicted = target_columns @ smoother.slopes(coefficients)
            on_target[target] += coefficients[0]
            if sample.population is None:
                on_target[target] += predicted - sampling[target] @ predicted / total
            elif sample.population.sampled is not None:
                sample.population.sampled.note_rows(total * predicted)
        through_base: Any = 0.0
        if base is not None and base.estimated:
            through_base = base.pullback(sample.scatter(on_logs * is_reweighted))
        on_logs += sample.gather(self.population)[:, None] * on_target
        return sample.pullback(on_logs) + through_base

    def leverage(self, clusters: Index | None = None) -> Array:
        smoothers = {cell: smoother for cell, (smoother, _) in self._smoothers.items()}
        returned = _RETURNED if self.sample.population is None else 0
        kept = 1 - returned * ratio(self.population, self.weights).clip(max=1)
        own = kept * cell_leverages(self.sample, smoothers, clusters)
        return np.maximum(own, self.sample.input_weights.leverage(clusters))

    def _solved_again(self, method: BalancingMethod, sample: Sample, near: WeightFit) -> WeightFit:
        return _fitted(method, sample, self.kernel)

    @property
    def leaves_imbalance(self) -> bool:
        return True

    @property
    def name(self) -> str:
        return f"{self.kernel.name} balancing weights"

    def counted(self, resampled: bool) -> str:
        text = "It counts the weights and the target as estimated, by a kernel ridge regression."
        if (known := self.sample.population) is not None:
            text = (
                f"It counts the weights as estimated, by a kernel ridge regression{known.counted}"
            )
        return self._with_base_counted(text, resampled)

    @cached_property
    def _smoothers(self) -> dict[Cell, tuple[KernelSmoother, Array]]:
        """Each cell's regression, and the same columns on the target's rows."""
        sample, design, found = self.sample, self.sample.design, {}
        require_dense(len(sample.sampling), len(sample.terms.names) + DEFAULT_RANK, copies=2)
        for cohort in sample.cohorts:
            first = sample.cell(cohort, 0).start
            problem = self.cells[cohort, design.reweighted_arms[0]].problem
            points, target = (
                _terms(sample, cohort, design.arms),
                _from(first, sample.target(cohort)),
            )
            if (outside := _outside_rows(sample)) is not None:
                points, target = np.r_[points, outside], slice(len(points), None)
            points = (points - problem.target) / problem.scale
            size = max(self.cells[cohort, arm].solution.ess for arm in design.reweighted_arms)
            # What a low rank leaves out is not balanced, so it must stay in the residuals.
            rank = min(max(round(size), _LEAST_RANK), DEFAULT_RANK, problem.kernel.rank or np.inf)
            columns = problem.landmarks(rank).coordinates(points, with_terms=True)
            for arm in design.reweighted_arms:
                problem, solution = self.cells[cohort, arm]
                shares = solution.weights.clip(0)
                binding = (problem.tolerance == 0) | (solution.multipliers != 0)
                own = columns[_from(first, sample.cell(cohort, arm))]
                least = problem.dispersion / (2 * len(shares))
                basis = whiten(sample.block(cohort, arm), shares, binding).basis
                exact = problem.scale[:, None] * basis
                smoother = KernelSmoother(own, shares / shares.sum(), exact, least)
                found[cohort, arm] = smoother, columns[target]
        return found


def _from(first: int, rows: slice) -> slice:
    return slice(rows.start - first, rows.stop - first)
