"""Contrasts of the arms' weighted means, with or without an outcome model."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

from cvxcausal.data.columns import level_text
from cvxcausal.data.design import Design
from cvxcausal.estimators.base import (
    Derivative,
    Estimate,
    Estimator,
    Shares,
    Subgroups,
    effective_sizes,
    group_means,
    near_zero,
    resolution_of,
)
from cvxcausal.linalg.arrays import Array, every, is_zero_or_one
from cvxcausal.problems.results import updated
from cvxcausal.weighting.base import WeightFit

#: Each scale's transform of a mean, and its derivative.
LINKS: dict[str, tuple[Any, Any]] = {
    "difference": (np.positive, np.ones_like),
    "risk_ratio": (np.log, np.reciprocal),
    "odds_ratio": (logit, lambda mean: 1 / (mean * (1 - mean))),
}


class _Parts(NamedTuple):
    """An arm's mean is its weighted mean residual plus the population's mean prediction.

    The tables have a line for all rows and then one for each cohort, and a column for each arm.
    """

    residuals: Array
    predictions: Mapping[int, Any]
    residual_means: Array
    prediction_means: Array
    totals: Array


class MeanContrasts(Estimator):
    """Each arm's mean of `values` against the reference arm's, on some `scale`.

    Pooled means weight the cohorts by their share of the target population. An `OutcomeModel` as
    `model` makes them doubly robust.
    """

    outcome_values: Array

    def __init__(
        self,
        design: Design,
        subgroups: Subgroups | None,
        outcome: str,
        values: Array,
        scale: str,
        model: Any = None,
    ) -> None:
        self.outcome, self.subgroups, self.scale, self.model = outcome, subgroups, scale, model
        self.outcome_values, self._origin = near_zero(values) if model is None else (values, 0.0)
        self._compared, self._reference = design.compared_arms, design.reference
        signs = [
            [(arm == k) - (arm == design.reference) for arm in design.arms] for k in self._compared
        ]
        self._signs = np.array(signs, float)
        self._is_binary = is_zero_or_one(values)
        self.resolution = resolution_of(values) if scale == "difference" else 1e-12
        texts = [level_text(level) for level in design.levels]
        self.names = [f"{texts[arm]} vs {texts[design.reference]}" for arm in self._compared]

    def estimate(self, fit: WeightFit) -> Estimate:
        parts = self._parts(fit, self.model)
        table = self._origin + parts.residual_means + parts.prediction_means
        if self._is_binary:  # An adjustment can overshoot where events are few.
            table = table.clip(0, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            linked = LINKS[self.scale][0](table)
            contrasts = linked[:, self._compared] - linked[:, self._reference, None]

        @cache
        def honest() -> _Parts:  # A model is refitted for its errors once, and only on demand.
            model = self.model and self.model.for_errors()
            return parts if model is self.model else self._parts(fit, model)

        def derivative(jacobian: Array, by_cohort: bool) -> Derivative:
            return self._derivative(fit, honest(), jacobian, by_cohort)

        def by_fold() -> list[Estimator]:
            models = self.model.by_fold(fit.sample, honest().predictions)
            return [updated(self, model=model) for model in models]

        return Estimate(
            contrasts.ravel(),
            lambda: derivative(self._jacobian(table), False),
            lambda: derivative(self._jacobian(table), True),
            Estimate(table[0], lambda: derivative(np.eye(table.shape[1])[None], False)),
            partial(self._shares, fit, table) if self._is_binary else None,
            None if self.model is None or self.model.counts_coefficients else by_fold,
        )

    def notes(self, resampled: bool) -> Sequence[str]:
        return () if self.model is None else [self.model.note(resampled)]

    def _shares(self, fit: WeightFit, table: Array) -> Shares:
        layout = fit.sample.layout
        sizes = effective_sizes(layout.arm_of_row, layout.n_arms, fit.weights)
        if self.subgroups is not None:
            sizes = np.r_[sizes, effective_sizes(layout.cell_of_row, table[1:].size, fit.weights)]
        pairs = [(arm, self._reference) for arm in self._compared]
        return Shares(
            *(each.reshape(table.shape)[:, pairs].reshape(-1, 2) for each in (table, sizes))
        )

    def _parts(self, fit: WeightFit, model: Any) -> _Parts:
        sample, residuals = fit.sample, self.outcome_values
        layout, shape = sample.layout, (len(sample.cohorts), len(self.names) + 1)
        predictions = {} if model is None else model.predict(sample, residuals)
        of_predictions = np.zeros(shape)
        for arm, predicted in predictions.items():
            residuals = residuals - predicted.own * (layout.arm_of_row == arm)
            cohorts = layout.cohort_of_row, shape[0]
            of_predictions[:, arm] = group_means(*cohorts, fit.population, predicted.standing_for)[
                0
            ]
        means, totals = group_means(layout.cell_of_row, shape[0] * shape[1], fit.weights, residuals)
        tables = [means.reshape(shape), of_predictions, totals.reshape(shape)]
        if self.subgroups is not None:
            totals = tables[2].sum(axis=0)
            pooled = [*((tables[2] * table).sum(axis=0) / totals for table in tables[:2]), totals]
            tables = [np.vstack(pair) for pair in zip(pooled, tables, strict=True)]
        return _Parts(residuals, predictions, *tables)

    def _jacobian(self, table: Array) -> Array:
        """Differentiate each line's contrasts in its means: shape (lines, contrasts, arms)."""
        with np.errstate(divide="ignore", invalid="ignore"):
            slopes = LINKS[self.scale][1](table)
        return self._signs * np.where(np.isfinite(slopes), slopes, 0)[:, None]

    def _derivative(
        self, fit: WeightFit, parts: _Parts, jacobian: Array, by_cohort: bool
    ) -> Derivative:
        layout, lines = fit.sample.layout, slice(1, None) if by_cohort else slice(1)
        cells = layout.cell_of_row if by_cohort else layout.arm_of_row
        # How much each contrast moves per unit of weighted outcome: shape (contrasts, lines, arms).
        rates = (jacobian[lines] / parts.totals[lines, None]).transpose(1, 0, 2)
        own_rate = rates.reshape(len(rates), -1).take(cells, axis=1).T
        on_weights = own_rate * (parts.residuals - parts.residual_means[lines].take(cells))[:, None]
        on_population, line_of_row = None, layout.cohort_of_row if by_cohort else [0]
        for arm, predicted in parts.predictions.items():
            gaps = predicted.standing_for - parts.prediction_means[lines][line_of_row, arm]
            term = (rates[:, line_of_row, arm] * gaps).T
            on_population = term if on_population is None else on_population + term
        through_model = leverage = on_target = None
        if self.model is not None and fit.sample.population is not None:
            sizes = np.bincount(layout.cohort_of_row, fit.population)

            def on_target(cohort: int | None) -> Any:
                inside = sizes if cohort is None else sizes * (np.arange(len(sizes)) == cohort)
                pairs, own = parts.predictions.items(), rates[:, cohort or 0]
                return sum(np.outer(inside @ each.outside, own[:, arm]) for arm, each in pairs)

        if self.model is not None and self.model.counts_coefficients:
            leverage = partial(self.model.leverage, fit.sample)
            responses = self.model.coefficient_responses(fit, parts.residuals, parts.predictions)

            def through_model(cohort: int | None) -> Any:
                inside = True if cohort is None else layout.cohort_of_row == cohort
                own = rates[:, cohort or 0]
                return sum(np.outer(at(inside), own[:, arm]) for arm, at in responses.items())

        loadings = None  # With two arms every row informs the one contrast.
        is_involved = self._signs != 0 if len(rates) < layout.n_arms else np.eye(layout.n_arms) > 0
        if not every(is_involved):
            loadings = (is_involved.take(layout.arm_of_row, axis=1) * fit.weights).T
        return Derivative(on_weights, on_population, loadings, through_model, leverage, on_target)
