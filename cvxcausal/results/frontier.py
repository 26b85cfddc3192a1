"""The same study at several tolerances."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.linalg.arrays import Array, max_norm
from cvxcausal.linalg.moments import effective_size
from cvxcausal.problems.inputs import as_tolerance
from cvxcausal.results import diagnostics, table
from cvxcausal.results.effect import Effect
from cvxcausal.solvers.parallel import progress_bar
from cvxcausal.solvers.tolerance_path import solve_tolerances, walk_path
from cvxcausal.weighting.balancing import BalancedFit
from cvxcausal.weighting.base import Cell, Solved, WeightFit

_DEFAULT_TOLERANCES = (0, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2)

#: A tolerance's place, its status, its effective size and largest imbalance, and its fit.
_Stop = tuple[int, str, tuple[float, float], WeightFit | None]
_UNSOLVED = np.nan, np.nan


def tolerance_frontier(
    fit: WeightFit, tolerances: Any, effect_of: Callable[[WeightFit], Effect] | None, progress: bool
) -> pd.DataFrame:
    """Tabulate the fit at each tolerance, with the effect that `effect_of` finds there."""
    tolerances = _DEFAULT_TOLERANCES if tolerances is None else tolerances
    tolerances = as_tolerance(tolerances, np.size(tolerances), None)
    path = _refitted(fit, tolerances)
    if isinstance(fit, BalancedFit) and _has_plain_cells(fit):
        path = _followed(fit, tolerances, effect_of is not None)
    lines: list[dict[str, Any]] = [{}] * len(tolerances)
    for place, status, (ess, imbalance), other in progress_bar(
        path, len(lines), progress, "Frontier"
    ):
        line = {"tolerance": tolerances[place], "status": status}
        lines[place] = line = line | {"ess": ess, "max_imbalance": imbalance}
        if other is not None and effect_of is not None:
            line |= _columns(effect_of(other))
    return pd.DataFrame(lines)


def _columns(effect: Effect) -> dict[str, float]:
    limits, found = effect.conf_int(), {"estimate": effect.estimate, "std_error": effect.std_error}
    if isinstance(limits, tuple):
        return found | {"conf_low": limits[0], "conf_high": limits[1]}
    found |= dict(limits.items())
    return {f"{name}[{k}]": v for name, values in found.items() for k, v in values.items()}


def _refitted(fit: WeightFit, tolerances: Array) -> Iterator[_Stop]:
    path = walk_path(list(tolerances), lambda at, last: fit.with_tolerance(tolerances[at], last))
    for place, status, other in path:
        yield place, status, _UNSOLVED if other is None else _measured(other), other


def _measured(fit: WeightFit) -> tuple[float, float]:
    ess = diagnostics.arm_effective_sizes(fit)[fit.sample.design.reweighted_arms].sum()
    return ess, np.abs(table.imbalance(fit.sample, fit.weights)).max()


def _has_plain_cells(fit: BalancedFit) -> bool:
    """Whether the fit is one smooth balancing problem a cell, which differ only by tolerance."""
    problems = [problem for problem, _ in fit.solved.values()]
    is_smooth = all(not problem.refusal("oracle") and problem.terms is None for problem in problems)
    return is_smooth and fit.method.takes_a_start


def _followed(fit: BalancedFit, tolerances: Array, with_fits: bool) -> Iterator[_Stop]:
    """Follow every cell's path side by side, without writing its problem again."""
    sample, method = fit.sample, fit.method
    unit = method.along_path(1.0).raw_tolerance(sample)
    moves = (unit > 0) & (unit < np.inf)  # The other terms stay exact or free.
    raw = [unit * np.where(moves, each, 1.0) for each in tolerances]
    paths = [solve_tolerances(problem, raw, method.accuracy) for problem, _ in fit.solved.values()]
    read = _Certified(fit) if sample.design.dose is None else None
    for stops in zip(*paths, strict=True):
        places, statuses, solutions = zip(*stops, strict=True)
        if any(solution is None for solution in solutions):
            yield places[0], "infeasible" if "infeasible" in statuses else "failed", _UNSOLVED, None
            continue
        found, other = dict(zip(fit.solved, solutions, strict=True)), fit
        if with_fits or read is None:
            shares = {cell: solution.weights for cell, solution in found.items()}
            weights = sample.scatter(method.scaled(sample, sample.sampling, shares)[0])
            cells = {cell: Solved(solution.problem, solution) for cell, solution in found.items()}
            here = method.along_path(tolerances[places[0]])
            other = replace(fit, weights=weights, method=here, cells=cells)
        yield places[0], "certified", _measured(other) if read is None else read.at(found), other


class _Certified:
    """What `_measured` gives, read from the cells' solutions without a pass over the terms."""

    def __init__(self, fit: WeightFit) -> None:
        sample = self._sample = fit.sample
        self._problems = {cell: problem for cell, (problem, _) in fit.solved.items()}
        weights, self._pairs = sample.gather(fit.weights), table.group_pairs(sample)
        self._totals = {cell: weights[sample.cell(*cell)].sum() for cell in fit.solved}
        # The groups that are not reweighted keep these means at every tolerance.
        kept = [arm for arm in sample.design.arms if arm not in sample.design.reweighted_arms]
        shape = len(sample.cohorts), len(sample.design.arms) + 1, len(sample.terms.names)
        self._means = np.zeros(shape)
        for cell in product(sample.cohorts, kept):
            self._means[cell] = sample.cell_moments(*cell).mean
        if sample.population is not None:
            self._means[:, -1] = sample.population.means

    def at(self, solutions: dict[Cell, Any]) -> tuple[float, float]:
        arms: dict[int, list[Array]] = {}
        for cell, solution in solutions.items():
            problem = self._problems[cell]
            self._means[cell] = problem.target + solution.certificate.imbalance * problem.scale
            arms.setdefault(cell[1], []).append(self._totals[cell] * solution.weights)
        gaps = (self._means[:, a] - self._means[:, b] for a, b in self._pairs)
        ess = sum(effective_size(np.concatenate(parts)) for parts in arms.values())
        return ess, max(max_norm(gap / self._sample.scale) for gap in gaps)
