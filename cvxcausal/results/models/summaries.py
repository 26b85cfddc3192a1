"""Quantiles and totals, as effects."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.data.columns import Numeric, read_outcome
from cvxcausal.errors import InputError
from cvxcausal.estimators.base import Shares, Subgroups
from cvxcausal.estimators.by_arm import ByArm, Grouping
from cvxcausal.estimators.quantiles import Quantiles
from cvxcausal.estimators.totals import Totals
from cvxcausal.linalg.arrays import Array, is_zero_or_one
from cvxcausal.linalg.features import require_dense
from cvxcausal.linalg.regression import ratio
from cvxcausal.results.effect import Effect
from cvxcausal.results.inference import Inference
from cvxcausal.variance.intervals import Intervals
from cvxcausal.variance.share_intervals import QuantileIntervals, StretchedIntervals
from cvxcausal.weighting.base import WeightFit


class QuantileEffect(Effect):
    """An effect whose replicates are linearised, so that their percentiles would ignore ties."""

    def test(self) -> pd.DataFrame:
        """Test as `Effect.test` does. A quantile with an infinite limit leaves no joint test."""
        with np.errstate(invalid="ignore"):
            return super().test()

    def _limits(self, level: float, method: str) -> Array:
        if str(method).casefold() == "percentile":
            raise InputError(
                "A quantile's own interval already follows the shape of the distribution, and uses "
                "the bootstrap's error. Leave out method."
            )
        return super()._limits(level, method)


def quantile_effect(inference: Inference, outcome: Any, q: Any, by: Any, reference: Any) -> Effect:
    sample, probabilities = inference.fit.sample, read_points(q, "q")
    if not ((probabilities > 0) & (probabilities < 1)).all():
        raise InputError(f"q must lie between 0 and 1, such as 0.5 for the median, not {q!r}.")
    series, column, values = read_numeric(inference, outcome, None)
    require_dense(len(values), len(probabilities) * sample.layout.n_arms, copies=6)
    grouping = _grouping(inference, "quantile", by, reference, values)

    def under(fit: WeightFit) -> Quantiles:
        return Quantiles(grouping, str(column.name), values, fit.weights, probabilities)

    estimator = under(inference.analysed)
    effect = inference.effect(estimator, (series, column))
    if effect._unadjusted is not None:
        plain = replace(inference, adjust=False).analysed
        effect = replace(effect, _unadjusted=under(plain).estimate(plain).values)
    intervals = QuantileIntervals.around(effect._found.intervals, estimator)
    return QuantileEffect(**fields_of(with_intervals(effect, intervals)))


def total_effect(inference: Inference, outcome: Any, event: Any, by: Any, reference: Any) -> Effect:
    sample, fit = inference.fit.sample, inference.analysed
    if sample.design.target_follows_scores or (sample.design.has_arms and sample.population):
        raise InputError(
            f"The population of the {sample.design.estimand} has no size here, so it has no total. "
            "Use effect()."
        )
    series, column, values = read_numeric(inference, outcome, event)
    grouping = _grouping(inference, "total", by, reference, None)
    estimator = Totals(grouping, str(column.name), values, fit)
    effect = inference.effect(estimator, (series, column))
    if not is_zero_or_one(values):
        return effect
    # A survey may underestimate the population's size, so that size is no bound on a count.
    room = 1 if sample.design.has_arms else 2
    sums = np.array([[w.sum() ** 2, w @ w] for w in map(fit.weights.take, grouping.rows)])
    sizes = room * ratio(*sums.T)
    whole = room * estimator.paired(np.where(estimator.sizes > 0, estimator.sizes, np.nan))[:, 0]
    return as_shares(effect, estimator, lambda: sizes, whole)


def as_shares(effect: Effect, estimator: ByArm, sizes: Callable[[], Any], whole: Any) -> Effect:
    """Give score intervals, if the variance has them, to statistics that are shares of a `whole`.

    `sizes` gives the effective number of rows behind each statistic of each group.
    """
    found = effect._found
    if not found.variance.has_score_intervals:
        return effect
    own = estimator.paired([each.values for each in estimator.measured(found.analysis.fit)])
    shares = Shares((own.T / whole).T.clip(0, 1), estimator.paired(sizes()))
    return with_intervals(effect, StretchedIntervals.around(found.intervals, shares, whole))


def with_intervals(effect: Effect, intervals: Intervals) -> Effect:
    return replace(effect, _found=replace(effect._found, intervals=intervals))


def fields_of(effect: Effect) -> dict[str, Any]:
    """Give what it takes to present the same effect as a subclass."""
    return {each.name: getattr(effect, each.name) for each in fields(effect)}


def read_numeric(inference: Inference, given: Any, event: Any) -> tuple[pd.Series, Numeric, Array]:
    """Read an outcome: as it was given, as numbers, and as those in frame order."""
    series = inference.column(given, "outcome")
    column = read_outcome(series, False, event)
    assert isinstance(column, Numeric)
    return series, column, inference.fit.sample.on_frame(column.values)


def read_points(given: Any, name: str) -> Array:
    """Read one finite number, or a list of them."""
    points = np.atleast_1d(np.asarray(given, dtype=object))
    is_number = points.ndim == 1 and pd.api.types.infer_dtype(points, skipna=False) in (
        "integer",
        "floating",
        "mixed-integer-float",
    )
    if not (is_number and np.isfinite(points.astype(float)).all()):
        raise InputError(f"{name} must be a finite number or a list of them, not {given!r}.")
    return points.astype(float)


def _grouping(
    inference: Inference, method: str, by: Any, reference: Any, key: Array | None
) -> Grouping:
    sample = inference.fit.sample
    design, subgroups = sample.design, Subgroups.of_cohorts(sample)
    if design.has_treatment and not design.has_arms:
        raise InputError(
            f"{method}() compares a treatment's levels, and {design.treatment!r} is continuous. "
            "Use regress(), or cut it into levels and weight those."
        )
    if by is not None:
        if design.has_treatment:
            raise InputError("Arms are comparable only where they were balanced. Fit with by=.")
        subgroups = inference.domains(by)
    return Grouping.of(sample, design.with_reference(reference), subgroups, key)
