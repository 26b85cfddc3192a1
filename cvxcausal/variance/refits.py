"""Repeat a whole analysis under other row weights."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from cvxcausal.data.target_sample import redrawing
from cvxcausal.errors import InfeasibleError, InputError, SolveError
from cvxcausal.estimators.base import Estimate
from cvxcausal.linalg.arrays import Array, Mask
from cvxcausal.solvers.parallel import run_in_parallel
from cvxcausal.variance.analysis import Analysis
from cvxcausal.weighting.base import WeightFit

_JOBS = 50
_JOB_CELLS = 2**21

#: A replicate's values, or the kind of its failure and the details.
Outcome = Array | tuple[str, str]


@dataclass(frozen=True, eq=False)
class _Resampling:
    """What every job needs."""

    analysis: Analysis
    required: Mask
    row_weights: Callable[[int], Array]

    def __sizeof__(self) -> int:
        """Dask gets an argument that says it is large only once, and not with every job."""
        return self.analysis.fit.weights.nbytes


def run_replicates(
    analysis: Analysis,
    row_weights: Callable[[int], Array],
    count: int,
    seed: int | None,
    n_jobs: int | None,
    progress: bool,
    label: str,
) -> list[Outcome]:
    """Estimate under each replicate's row weights. A `seed` resamples any sampled target too."""
    required = np.isfinite(all_values(analysis.estimate))
    if not analysis.fit.sample.design.by:  # A small domain is absent from some replicates.
        required[len(analysis.estimator.names) :] = False
    numbers, size = range(count), -(-count // _JOBS)
    shared = _Resampling(analysis, required, row_weights)
    jobs = [(shared, numbers[start : start + size], seed) for start in numbers[::size]]
    done = run_in_parallel(_run, jobs, n_jobs, progress, label)
    return [outcome for job in done for outcome in job]


def all_values(estimate: Estimate) -> Array:
    """Give an estimate's values, and then any means behind them."""
    means = estimate.means
    return estimate.values if means is None else np.concatenate([estimate.values, means.values])


def _run(shared: _Resampling, numbers: range, seed: int | None) -> list[Outcome]:
    analysis, required, row_weights = shared.analysis, shared.required, shared.row_weights
    draws: Iterable[Array] = map(row_weights, numbers)
    fits: Iterable[WeightFit | None] = [None] * len(numbers)
    if len(numbers) * len(analysis.fit.weights) <= _JOB_CELLS:
        draws = np.array(list(draws))
        fits = analysis.fit.refit_many(draws)
    outcomes = []
    for number, times, fit in zip(numbers, draws, fits, strict=True):
        with nullcontext() if seed is None else redrawing([seed, number, 1]):
            outcomes.append(_replicate(analysis, required, times, fit))
    return outcomes


def _replicate(analysis: Analysis, required: Mask, times: Array, fit: WeightFit | None) -> Outcome:
    """Estimate under the row weights `times`, refitting unless their `fit` is given."""
    for sample in () if fit else (step.sample for step in analysis.fit.chain()):
        drawn = sample.gather(times) * (sample.observed_sampling > 0)
        if not np.add.reduceat(drawn, sample.layout.edges[:-1]).all():
            return "with an empty group", "A group drew no rows."
    try:
        values = all_values(analysis.estimator.estimate(fit or analysis.fit.refit(times)))
    except InfeasibleError as error:
        return "infeasible", error.reason
    except SolveError as error:
        return "not certified", str(error)
    except InputError as error:
        return "not fitted", str(error)
    if not np.isfinite(values[required]).all():
        return "with no defined effect", "A ratio or slope had a zero denominator."
    return values
