"""What every way of weighting offers: to be run again, and to be differentiated.

A *row weight* says how many times a row counts, and is 1 in the data as observed. A row's
*influence* on a statistic is the statistic's derivative in its row weight, with everything
refitted. Resampling changes the row weights, and the sandwich adds up squared influences.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cvxcausal.data.sample import InputWeights, Sample
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index, Mask
from cvxcausal.linalg.regression import WeightedRegression, ratio
from cvxcausal.weighting.conditions import Conditions, conditions_for

Cell = tuple[int, int]


class Solved(NamedTuple):
    """A cell's convex problem and its certified solution."""

    problem: Any
    solution: Any


@dataclass(frozen=True, eq=False)
class WeightFit(ABC):
    """Weights that were fitted to a sample. Subclass it to add a way of weighting.

    Every array that it takes or gives has a row for each row of the user's frame, in that order.

    Attributes
    ----------
    sample : Sample
    weights : ndarray of shape (n,)
        The final weights. In each arm of each cohort they sum to the total of `population`.
    population : ndarray of shape (n,)
        Each row's weight in the target population.
    """

    sample: Sample
    weights: Array
    population: Array

    @abstractmethod
    def refit(self, row_weights: Array) -> "WeightFit":
        """Fit again with each row counted `row_weights` times, which may be 0 or a fraction."""

    @abstractmethod
    def pullback(self, on_weights: Array, on_population: Array | None = None) -> Array:
        """Give each row's influence on k statistics, as an array of shape (n, k).

        The arguments have that shape too, and hold the statistics' derivatives in `weights` and in
        `population`.
        """

    def leverage(self, clusters: Index | None = None) -> Array:
        """Give the share of each row's residual, or of its cluster's, that the fit absorbs."""
        return np.zeros(len(self.weights))

    def refit_many(self, row_weights: Array) -> Sequence["WeightFit | None"]:
        """Refit for each row of `row_weights` at once, if that is faster. None asks for `refit`."""
        return [None] * len(row_weights)

    def linearisations(self) -> Sequence["WeightFit"]:
        """List the fits whose influence the sandwich tries. It reports the largest error."""
        return [self]

    def for_clusters(self, clusters: Index) -> "WeightFit":
        """Give the fit that suits an analysis by these clusters."""
        return self

    @property
    def keeps_cohorts_apart(self) -> bool:
        """Whether a row has no influence on the weights in other cohorts."""
        return False

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether a row has no influence on any other row's weight."""
        return False

    @property
    def has_heavy_tails(self) -> bool:
        """Whether a row's influence can be extreme beyond what its weight and leverage show."""
        return False

    @property
    def inputs(self) -> Sequence[InputWeights]:
        """The weights that went into these, as factors."""
        return [self.sample.input_weights]

    @property
    def excluded(self) -> Mask:
        """The rows that have no weight in any replicate."""
        masks, censored = [each.excluded for each in self.inputs], self.sample.source.censored
        return np.any(masks if censored is None else [*masks, censored], axis=0) & (
            self.weights == 0
        )

    @property
    def steps(self) -> Sequence["WeightFit"]:
        """The fit at each time, for treatments over time."""
        return ()

    def chain(self) -> Iterator["WeightFit"]:
        """Give this fit and every earlier one that it builds on, each once."""
        seen, waiting = set(), [self]
        while waiting:
            if (fit := waiting.pop()) not in seen:
                seen.add(fit)
                waiting += [earlier for each in fit.inputs for earlier in each.fits]
                yield fit

    @property
    def conditions(self) -> Conditions:
        """What exact balance would ask of these weights."""
        return conditions_for(self.sample)

    @property
    def leaves_imbalance(self) -> bool:
        """Whether the method leaves imbalance by construction, which biases a plain contrast."""
        return False

    @property
    def name(self) -> str:
        """What these weights are called in a title."""
        return f"{type(self).__name__} weights"

    def counted(self, resampled: bool) -> str:
        """Say what a standard error counts as estimated, by resampling or by derivatives."""
        return "It counts the weights as estimated."

    @property
    def notes(self) -> Sequence[str]:
        """Anything unusual about the weights, in words."""
        return ()

    @property
    def solved(self) -> Mapping[Cell, Solved]:
        """Each reweighted cell's convex problem and solution, if there are any."""
        return {}

    @property
    def tuning(self) -> Any:
        """How a tolerance or a ridge was chosen, if one was."""
        return None

    def with_tolerance(self, tolerance: Any, near: "WeightFit | None" = None) -> "WeightFit":
        """Fit again with one tolerance on every term that is not free, starting from `near`."""
        raise InputError(
            f"{self.name} solve no balancing problem, so they have no tolerance to vary. Pass them "
            "to balance as base_weights first."
        )

    def as_base_for(self, sample: Sample, places: Index) -> "WeightFit":
        """Give base weights for a study of `sample`, whose rows are ours at `places`."""
        return self

    def propensities(self) -> Array:
        """Give each row's probability of each arm, in sample order."""
        raise InputError(f"{self.name} come from no propensity model.")

    def propensity_model(self) -> Any:
        """Give a fitted learner, or for each cohort an array of each arm's intercept and slopes."""
        return None


@dataclass(frozen=True, eq=False)
class KnownWeights(WeightFit):
    """Weights that are taken as known, so that a row's own row weight alone multiplies them."""

    def refit(self, row_weights: Array) -> "KnownWeights":
        sample = self.sample.resampled(row_weights)
        return KnownWeights(sample, self.weights * row_weights, self.population * row_weights)

    def pullback(self, on_weights: Array, on_population: Array | None = None) -> Array:
        influence = self.weights[:, None] * on_weights
        if on_population is not None:
            influence += self.population[:, None] * on_population
        return influence

    @property
    def keeps_cohorts_apart(self) -> bool:
        return True

    @property
    def keeps_rows_apart(self) -> bool:
        return True

    def counted(self, resampled: bool) -> str:
        return "It takes the weights as known."


def cell_leverages(
    sample: Sample, regressions: Mapping[Cell, WeightedRegression], clusters: Index | None
) -> Array:
    """Give each row's leverage in its cell's regression, or in an earlier fit if greater."""
    leverage = np.zeros(len(sample.source.data))
    for cell, regression in regressions.items():
        rows = sample.layout.frame_rows[sample.cell(*cell)]
        leverage[rows] = regression.leverage(None if clusters is None else clusters[rows])
    return np.maximum(leverage, sample.input_weights.leverage(clusters), out=leverage)


def through_scaling(sample: Sample, weights: Array, on_weights: Array) -> tuple[Array, Array]:
    """Split derivatives in `weights` that were scaled, in each cell, to its target's total.

    The first part is what is left with that total fixed, and the second is in the target's weights.
    Everything is in sample order.
    """
    left, on_target = on_weights.copy(order="K"), np.zeros_like(on_weights)
    for cohort, arm in sample.design.reweighted_cells:
        rows = sample.cell(cohort, arm)
        mean = weights[rows] @ on_weights[rows] / weights[rows].sum()
        left[rows] -= mean
        on_target[sample.target(cohort)] += mean
    return left, on_target


def from_logs(on_logs: Array, values: Array) -> Array:
    """Turn derivatives in the logs of `values` into derivatives in the values themselves."""
    return ratio(on_logs, values[:, None])
