"""What every estimator offers: values, and their derivatives in the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cvxcausal.data.sample import Sample
from cvxcausal.linalg.arrays import Array, Index, largest, smallest
from cvxcausal.linalg.regression import ratio
from cvxcausal.weighting.base import WeightFit


class Subgroups(NamedTuple):
    """Groups of rows that get estimates of their own. `codes` is in frame order."""

    codes: Index
    names: Sequence[str]

    @classmethod
    def of_cohorts(cls, sample: Sample) -> "Subgroups | None":
        if not sample.design.by:
            return None
        return cls(
            sample.layout.cohort_of_row, list(map(sample.design.cohort_name, sample.cohorts))
        )


class Derivative(NamedTuple):
    """The derivatives of k statistics, as arrays of shape (n, k) in frame order.

    Attributes
    ----------
    on_weights, on_population : ndarray
        In the fit's `weights` and `population`.
    loadings : ndarray, optional
        In each row's outcome, up to a factor. They show how many rows a statistic rests on. The
        default is the weights.
    through_model : callable, optional
        In the log sampling weights, for an estimator that fits a model under those. It takes the
        number of a subgroup, or None for the pooled statistics.
    leverage : callable, optional
        Gives each row's leverage in such a model, as `WeightFit.leverage` does.
    on_target : callable, optional
        In the shares of a target frame's rows, with a line for each of those. It takes what
        `through_model` takes.
    """

    on_weights: Array
    on_population: Array | None = None
    loadings: Array | None = None
    through_model: Callable[[int | None], Array] | None = None
    leverage: Callable[[Index | None], Array] | None = None
    on_target: Callable[[int | None], Array] | None = None


class Shares(NamedTuple):
    """The shares of a 0/1 outcome behind each value, and their effective numbers of rows.

    Each array has a line for every value. Its columns are the arm and the reference arm, or just
    one for a share on its own.
    """

    shares: Array
    sizes: Array


class Estimate(NamedTuple):
    """An estimator's result. Derivatives are functions, since resampling never needs them.

    Attributes
    ----------
    values : ndarray
        The k pooled statistics, and then each subgroup's k.
    derivative : callable
        Gives the pooled statistics' `Derivative`.
    by_subgroup : callable, optional
        Gives one in which each row holds the derivatives of its own subgroup's statistics.
    means : Estimate, optional
        Each arm's mean, where the statistics are contrasts of those.
    shares : callable, optional
        Gives the `Shares`, if the outcome is 0 or 1.
    by_fold : callable, optional
        If a model is cross-fitted and has no derivative, gives the estimator with each fold's model
        alone.
    """

    values: Array
    derivative: Callable[[], Derivative]
    by_subgroup: Callable[[], Derivative] | None = None
    means: "Estimate | None" = None
    shares: Callable[[], Shares] | None = None
    by_fold: Callable[[], Sequence["Estimator"]] | None = None


class Estimator(ABC):
    """Statistics of an outcome under some weights. Subclass it to add an estimator.

    Attributes
    ----------
    outcome : str
        The outcome's name.
    names : sequence of str
        What the k statistics are called.
    scale : str
        What kind of statistic they are. A name that ends in ``ratio`` means that the values are
        logarithms. ``"mean"`` is for descriptive statistics, which are not tested against 0.
    subgroups : Subgroups or None
    resolution : float, or ndarray with one for each value
        A standard error under this is rounding noise.
    outcome_values : ndarray or None
        The outcome in frame order, up to a constant, if the statistics compare or model its means.
    event_share : float or None
        The share of the weight on rows with an event, if only the estimator knows it.
    """

    outcome: str
    names: Sequence[str]
    scale = "difference"
    subgroups: Subgroups | None = None
    resolution: float | Array = 0.0
    outcome_values: Array | None = None
    event_share: float | None = None

    @abstractmethod
    def estimate(self, fit: WeightFit) -> Estimate:
        """Compute the statistics. Give NaN for one that is not defined."""

    @property
    def kind(self) -> str:
        """What the statistics measure, where the `scale` does not say enough for an E-value."""
        return self.scale

    @property
    def labels(self) -> list[str]:
        """Name every value: the pooled ones, and then each subgroup's."""
        within = () if self.subgroups is None else self.subgroups.names
        return [*self.names, *(f"{name} | {group}" for group in within for name in self.names)]

    def title(self, estimand: str) -> str:
        return f"{estimand} on {self.outcome}: {self.scale.replace('_', ' ')}"

    def notes(self, resampled: bool) -> Sequence[str]:
        """Say what the estimate or its error assumes."""
        return ()


def group_means(groups: Index, n_groups: int, weights: Array, values: Array) -> tuple[Array, Array]:
    """Give each group's weighted mean and total weight. A group without weight has mean NaN."""
    totals: Any = np.bincount(groups, weights, n_groups)
    return np.bincount(groups, weights * values, n_groups) / np.where(
        totals, totals, np.nan
    ), totals


def effective_sizes(groups: Index, n_groups: int, weights: Array) -> Array:
    """Give each group's effective sample size."""
    totals, squares = (np.bincount(groups, each, n_groups) for each in (weights, weights**2))
    return ratio(totals**2, squares)


def resolution_of(values: Array) -> float:
    """Give a standard error for a mean of `values` that only rounding could produce."""
    return 1e-12 * (largest(values) - smallest(values))


def near_zero(values: Array) -> tuple[Array, float]:
    """Subtract the point of the values' range that is nearest to 0, so that sums keep digits."""
    origin = min(max(0.0, smallest(values)), largest(values))
    return (values - origin if origin else values), origin
