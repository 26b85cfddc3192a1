"""A contrast of means or a slope, with or without an outcome model."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.data.columns import Numeric, read_outcome
from cvxcausal.data.source import choice, whole_number
from cvxcausal.errors import InputError
from cvxcausal.estimators.base import Subgroups
from cvxcausal.estimators.means import LINKS, MeanContrasts
from cvxcausal.estimators.slope import Slope
from cvxcausal.linalg.arrays import Array
from cvxcausal.results.effect import Effect
from cvxcausal.results.inference import Inference, later_column

_DEFAULT_FOLDS = 5
#: The stack is fitted once for each of those folds, and its own only have to weigh five learners.
_STACK_FOLDS = 3


def treatment_effect(
    inference: Inference,
    outcome: Any,
    event: Any,
    scale: str,
    reference: Any,
    model: Any,
    cross_fit: Any,
) -> Effect:
    """Read the arguments of `Weighting.effect`, and choose the estimator that they ask for."""
    sample = inference.fit.sample
    design = sample.design.with_reference(reference)
    series = inference.column(outcome, "outcome")
    column = read_outcome(series, False, event)
    assert isinstance(column, Numeric)
    name, values = str(column.name), sample.on_frame(column.values)
    scale = choice(scale, "scale", [*LINKS, *([] if design.has_arms else ["slope"])])
    _check_scale(scale, name, column.values, design.has_arms)
    if not design.has_arms:
        if model is not None:
            raise InputError("outcome_model needs a treatment with levels.")
        return inference.effect(Slope(sample, name, values), (series, column))
    if model is not None and inference.fit.steps:
        raise InputError(
            "One outcome_model cannot follow treatments over time. Pass adjust=True for a "
            "linear model at each step."
        )
    contrasts = partial(MeanContrasts, design, Subgroups.of_cohorts(sample), name, values, scale)
    needs_lasso = (
        model is None and inference.adjusts and not inference.adjusted and _can_cross_fit(inference)
    )
    if model is None and not needs_lasso:
        return inference.effect(contrasts(), (series, column))

    from cvxcausal.estimators.outcome_model import OutcomeModel
    from cvxcausal.estimators.sparse_regression import RelaxedLasso
    from cvxcausal.propensity import StackedRegressor

    is_stack = isinstance(model, str) and model == "stack"
    folds = _folds(cross_fit, by_default=model is None or is_stack or not inference.fit.solved)
    if is_stack:
        model = StackedRegressor(cv=_STACK_FOLDS, progress=False, random_state=inference.seed)
    regressor = RelaxedLasso() if model is None else model
    known = sample.on_frame(later_column(sample, outcome, "outcome").notna().to_numpy())
    clusters = inference.units.clusters
    model = OutcomeModel.read(regressor, sample, values, known, folds, clusters, inference.seed)
    return inference.effect(contrasts(model), (series, column), plain=contrasts())


def _can_cross_fit(inference: Inference) -> bool:
    """Whether there are terms, rows to predict for, and enough units in each arm for folds."""
    sample, clusters = inference.fit.sample, inference.units.clusters
    if not sample.terms.names or (sample.population and sample.population.rows is None):
        return False
    units = sample.layout.rows if clusters is None else sample.gather(clusters)
    arms = np.where(sample.observed_sampling > 0, sample.arms, -1)
    counts = [len(pd.unique(units[arms == arm])) for arm in sample.design.arms]
    fewest = min(counts[arm] for arm in sample.design.reweighted_arms)
    return min(counts) > 1 and fewest > _DEFAULT_FOLDS


def _check_scale(scale: str, name: str, outcome: Array, has_arms: bool) -> None:
    if not scale.endswith("ratio"):
        return
    if not has_arms:
        raise InputError(f"scale={scale!r} compares levels, and this treatment has none.")
    low, high = outcome.min(), outcome.max()
    if low < high and (low, high) != (0, 1) and np.isin(outcome, (low, high)).all():
        raise InputError(
            f"{name!r} has the two values {low:g} and {high:g}, so a ratio of its means is no "
            f"ratio of risks. Say which value is the event, as in event={high:g}."
        )
    if low < 0 or (scale == "odds_ratio" and high > 1):
        need = "between 0 and 1" if scale == "odds_ratio" else "of zero or more"
        raise InputError(
            f"scale={scale!r} needs an outcome {need}, but {name!r} runs from {low:.4g} to "
            f"{high:.4g}. Recode it, or use scale='difference'."
        )


def _folds(cross_fit: Any, by_default: bool) -> int | None:
    cross_fit = by_default if cross_fit is None else cross_fit
    if isinstance(cross_fit, bool | np.bool_):
        return _DEFAULT_FOLDS if cross_fit else None
    return whole_number(cross_fit, "cross_fit", 2)
