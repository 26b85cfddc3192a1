"""Outcome regressions for the doubly robust estimator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import (
    GammaRegressor,
    LinearRegression,
    PoissonRegressor,
    TweedieRegressor,
)
from sklearn.utils import get_tags

from cvxcausal.data.sample import Sample
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index, Mask
from cvxcausal.linalg.features import Features, as_features, join_columns, join_rows
from cvxcausal.linalg.regression import WeightedRegression, group_sums
from cvxcausal.linalg.whitening import DesignMatrix, whiten
from cvxcausal.propensity import StackedRegressor, learners
from cvxcausal.propensity.candidates import classifies
from cvxcausal.propensity.folds import make_folds
from cvxcausal.weighting.base import WeightFit

_FOLDS_FOR_ERRORS = 5
_ROWS_PER_TERM = 5

#: A fitted model, as a function of positions among its inputs.
Predictor = Callable[[Index], Array]


class Predictions(NamedTuple):
    """One arm's model on each row of the frame, and on the people whom that row stands for.

    The two differ only under a target frame. `outside` then has a line of predictions for its rows
    in each cohort. `models` made them, one for each fold.
    """

    own: Array
    standing_for: Array
    outside: Array
    models: Sequence[Predictor]

    @classmethod
    def of(cls, sample: Sample, values: Array, models: Sequence[Predictor] = ()) -> "Predictions":
        """Arrange the predictions of the rows in sample order, and then of any target frame's."""
        inside, outside = np.split(values, [len(sample.sampling)])
        own = standing_for = sample.scatter(inside)
        lines = outside.reshape(len(sample.cohorts), -1)
        if sample.population is not None:
            standing_for = (lines @ sample.population.shares)[sample.layout.cohort_of_row]
        return cls(own, standing_for, lines, models)


@dataclass(frozen=True, eq=False)
class KnownPredictions:
    """Stands in for an `OutcomeModel` whose predictions are made already."""

    predictions: Mapping[int, Predictions]
    counts_coefficients = False

    def for_errors(self) -> "KnownPredictions":
        return self

    def predict(self, sample: Sample, outcome: Array) -> Mapping[int, Predictions]:
        return self.predictions


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """A regressor to fit in each reweighted arm.

    `features` holds the terms and the cohorts' indicators, and `inputs` what the regressor sees.
    Rows with the same `units` share a fold, and it learns from those that are `observed`. All four
    are in sample order. Unless the sandwich `counts_coefficients` as estimated, it takes the
    predictions as known, and the default variance adds their noise `by_fold`. A target frame's rows
    follow the others in `inputs`, once for each cohort, and `outside` has their features.
    """

    estimator: Any
    features: Features
    inputs: Any
    folds: int | None
    units: Index
    observed: Mask
    seed: int
    counts_coefficients: bool
    drops_weights: bool
    outside: Features | None

    @classmethod
    def read(
        cls,
        estimator: Any,
        sample: Sample,
        outcome: Array,
        known: Mask,
        folds: int | None,
        clusters: Index | None,
        seed: int,
    ) -> "OutcomeModel":
        """Check the user's `estimator`. The arrays are in frame order."""
        if not sample.design.has_arms or not sample.terms.names:
            raise InputError("outcome_model needs a treatment with levels, and covariates to use.")
        methods = ("fit", "predict")
        if isinstance(estimator, type) or not all(hasattr(estimator, name) for name in methods):
            raise InputError(
                "outcome_model must be a scikit-learn regressor such as LinearRegression(), or "
                f"'stack', not {estimator!r}."
            )
        if classifies(estimator) and not (
            np.isin(outcome, (0, 1)).all() and hasattr(estimator, "predict_proba")
        ):
            raise InputError(
                "A classifier as outcome_model needs a 0/1 outcome and predict_proba. Use a "
                "regressor."
            )
        estimator, outside = learners.seeded_copy(estimator, seed), _target_features(sample)
        cohorts = sample.gather(sample.layout.cohort_of_row)
        features = _with_cohorts(sample, sample.features(), cohorts)
        if any(isinstance(part, ColumnTransformer) for part in learners.parts_of(estimator)):
            inputs = _covariates(sample)
        else:
            every = features if outside is None else join_rows([features, outside])
            inputs = every.to_matrix() if _takes_sparse(estimator) else every.to_dense()
        censored = sample.source.censored
        units = sample.layout.rows if clusters is None else sample.gather(clusters)
        observed = sample.gather(known if censored is None else known & ~censored)
        fewest = np.bincount(sample.arms, observed)[sample.design.reweighted_arms].min()
        is_counted = _acts_unpenalised(estimator, fewest / features.shape[1])
        drops = np.ptp(sample.sampling) > 0 and learners.ignores_weights(estimator) is not None
        parts = folds, units, observed, seed, is_counted, bool(drops), outside
        return cls(estimator, features, inputs, *parts)

    def for_errors(self) -> "OutcomeModel":
        """Give the model whose residuals a sandwich may use.

        A flexible learner's residuals on its own training rows are far too small.
        """
        if self.folds or self.counts_coefficients:
            return self
        return replace(self, folds=min(_FOLDS_FOR_ERRORS, int(self.units.max()) + 1))

    def predict(self, sample: Sample, outcome: Array) -> dict[int, Predictions]:
        """Predict under each reweighted arm. A target frame gets the mean of the folds' models."""
        outcome, everyone = sample.gather(outcome), np.arange(len(self.units))
        folds = [(everyone, everyone)]
        if self.folds is not None:
            folds = make_folds(self.folds, sample.arms, self.units, self.seed, sample.sampling)
        predictions, others = {}, np.arange(len(everyone), self.inputs.shape[0])
        for arm in sample.design.reweighted_arms:
            is_used = (sample.arms == arm) & (sample.sampling > 0) & self.observed
            models = [self._fitted(sample, outcome, train[is_used[train]]) for train, _ in folds]
            predicted = np.zeros(self.inputs.shape[0])
            for model, (_, test) in zip(models, folds, strict=True):
                predicted[test], outside = np.split(model(np.r_[test, others]), [len(test)])
                predicted[others] += outside / len(folds)
            predictions[arm] = Predictions.of(sample, predicted, models)
        return predictions

    def by_fold(self, sample: Sample, found: Mapping[int, Predictions]) -> list["KnownPredictions"]:
        """Let each fold's models, from what `predict` gave, predict every row."""
        every = np.arange(self.inputs.shape[0])
        return [
            KnownPredictions(
                {
                    arm: Predictions.of(sample, model(every))
                    for arm, model in zip(found, models, strict=True)
                }
            )
            for models in zip(*(each.models for each in found.values()), strict=True)
        ]

    def coefficient_responses(
        self, fit: WeightFit, residuals: Array, predictions: Mapping[int, Predictions]
    ) -> dict[int, Callable[[Any], Array]]:
        """Differentiate each arm's total through a linear model's coefficients.

        Each function takes a mask of the rows that the total covers, and gives its derivative in
        the log sampling weights. That is in proportion to the imbalance which the weights leave, so
        exact balance makes it zero.
        """
        sample = fit.sample

        def response(
            design: Any, scores: Array, shortfall: Array, outside: Array, inside: Any
        ) -> Array:
            imbalance = design.rmatvec(sample.gather(shortfall * inside))
            if self.outside is not None and sample.population is not None:
                sizes = np.bincount(sample.layout.cohort_of_row, fit.population * inside)
                weights = np.outer(sizes, sample.population.shares) * self._slope(outside)
                target = DesignMatrix(self.outside, design.centre, design.basis, design.size)
                imbalance += target.rmatvec(weights.ravel())
            return sample.scatter(scores * design.matvec(imbalance))

        responses: dict[int, Callable[[Any], Array]] = {}
        for arm, predicted in predictions.items():
            slope, is_own = self._slope(predicted.own), sample.layout.arm_of_row == arm
            sampling = is_own * sample.scatter(sample.sampling * self.observed)
            curvature = sample.gather(sampling * (slope + 1e-100))
            scores = sample.gather(sampling * residuals) / curvature.sum()
            shortfall = (fit.population * (self.outside is None) - is_own * fit.weights) * slope
            design = whiten(self.features, curvature)
            responses[arm] = partial(response, design, scores, shortfall, predicted.outside)
        return responses

    def _slope(self, predicted: Array) -> Any:
        """Differentiate a linear model's predictions in its score."""
        if classifies(self.estimator):
            return predicted * (1 - predicted)
        return predicted if isinstance(self.estimator, PoissonRegressor) else 1.0

    def leverage(self, sample: Sample, clusters: Index | None) -> Array:
        """Give each row's leverage in its arm's linear model, unless that never saw the row."""
        leverage, sampling = np.zeros(len(self.units)), sample.sampling * self.observed
        for arm in () if self.folds else sample.design.reweighted_arms:
            regression = WeightedRegression(self.features, sampling * (sample.arms == arm))
            own = regression.leverage(None if clusters is None else sample.gather(clusters))
            leverage += own * (sample.arms == arm)
        return sample.scatter(leverage)

    def note(self, resampled: bool) -> str:
        """Describe the model, and what the standard error counts of it."""
        how = f"cross-fitted on {self.folds} folds" if self.folds else "fitted on all rows"
        note = f"Doubly robust, with {type(self.estimator).__name__} in each arm, {how}."
        if self.drops_weights:
            note += " It takes no sample weights, so it is fitted without them."
        if resampled:
            return f"{note} Each replicate refits it."
        if self.counts_coefficients:
            return f"{note} The error counts its coefficients as estimated."
        note += " The error has no room for a bias that both it and the weights leave."
        if not self.folds:
            note += " It uses out-of-fold residuals, and cross_fit=True lessens the bias."
        return note

    def _fitted(self, sample: Sample, outcome: Array, train: Index) -> Predictor:
        if not len(train):
            raise InputError("A fold leaves outcome_model no observed row. Pass cross_fit=False.")
        if np.ptp(outcome[train]) == 0:
            return lambda test: np.full(len(test), outcome[train[0]])
        model, sampling = clone(self.estimator, safe=False), sample.sampling[train]
        weights = sampling / sampling.mean() if np.ptp(sampling) else None
        if learners.ignores_weights(model) is not None:
            weights = None
            if sample.row_weights is not None:  # Copies are the only weights that it can feel.
                train = train.repeat(
                    sample.gather(sample.row_weights)[train].round().clip(1).astype(int)
                )
        rows = self.inputs.iloc if isinstance(self.inputs, pd.DataFrame) else self.inputs
        with _running_model(len(train)):
            if isinstance(model, StackedRegressor):
                self._fit_stack(model, rows[train], outcome[train], weights, train)
            else:
                learners.fit_weighted(model, rows[train], outcome[train], weights)

        def predict(test: Index) -> Array:
            with _running_model(len(train)):
                X = rows[test]
                values = model.predict_proba(X)[:, 1] if classifies(model) else model.predict(X)
            if not np.isfinite(values).all():
                raise InputError("outcome_model predicted NaN or infinity. Use another model.")
            return np.ravel(values)

        return predict

    def _fit_stack(self, stack: Any, X: Any, y: Array, weights: Any, train: Index) -> None:
        """Keep each cluster whole in the stack's own folds too."""
        groups = self.units[train]
        count = len(pd.unique(groups))
        if isinstance(stack.cv, int):
            stack.cv = min(stack.cv, count)
        stack.fit(X, y, weights, groups if count < len(groups) else None)


@contextmanager
def _running_model(n_rows: int) -> Iterator[None]:
    try:
        with learners.learner_context(n_rows):
            yield
    except (ValueError, TypeError) as error:
        raise InputError(f"outcome_model failed: {error}") from error


def _with_cohorts(sample: Sample, terms: Features, cohorts: Index) -> Features:
    if not sample.design.by:
        return terms
    return join_columns([terms, as_features(group_sums(cohorts, len(sample.cohorts)).T)])


def _target_features(sample: Sample) -> Features | None:
    """Give a target frame's features as if it were in each cohort in turn."""
    if sample.population is None:
        return None
    if (rows := sample.population.rows) is None:
        raise InputError(
            "outcome_model needs the target's rows to predict for, and a table has none. Pass "
            "adjust=True for a linear model on the terms."
        )
    cohorts = np.arange(len(sample.cohorts)).repeat(rows.shape[0])
    return _with_cohorts(sample, join_rows([rows] * len(sample.cohorts)), cohorts)


def _covariates(sample: Sample) -> pd.DataFrame:
    """Give the user's own columns in sample order, and then any target frame's for each cohort."""
    own, target = sample.covariate_frame().iloc[sample.layout.rows], sample.population
    if target is None or target.source is None or target.rows is None:
        return own
    if sample.terms.plain is None:
        theirs = pd.DataFrame(target.rows.to_dense(), columns=own.columns)
    else:
        theirs = target.source.restrict(target.source.data[own.columns])
    factors = dict.fromkeys(own.select_dtypes("category"), "category")
    return pd.concat([own, *[theirs] * len(sample.cohorts)]).astype(factors)


def _acts_unpenalised(estimator: Any, rows_per_term: float) -> bool:
    """Whether it is a linear model with its family's canonical link, whose penalty is negligible.

    With few rows for each term, a penalty is what makes the fit steady, and the error of the
    unpenalised fit would be far too large.
    """
    is_linear = type(estimator).__module__.startswith("sklearn.linear_model")
    if not is_linear or isinstance(estimator, GammaRegressor | TweedieRegressor):
        return False
    return rows_per_term >= (2 if isinstance(estimator, LinearRegression) else _ROWS_PER_TERM)


def _takes_sparse(estimator: Any) -> bool:
    return hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.sparse
