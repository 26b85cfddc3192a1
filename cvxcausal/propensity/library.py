"""The default candidates: a constant, a linear model, spline models and boosted trees."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import BSpline
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import validate_data

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.features import DenseFeatures
from cvxcausal.linalg.moments import weighted_moments
from cvxcausal.propensity.adaptive_splines import AdaptiveSplines

# Under the unit ridge penalty, these are prior SDs in log-odds: of the contrast between a binary
# column's two values, and of one bump of a spline.
_CONTRAST_SD = 1.5
_BUMP_SD = 0.7
_PILE_SHARE = 0.1
# Early stopping holds out a tenth of each level, which says little with fewer rows than this.
_LEAST_ROWS_TO_HOLD_OUT = 100


def default_candidates(n_rows: int = 1000) -> dict[str, Any]:
    """Build the default library, for instance to extend it with ``|``.

    Parameters
    ----------
    n_rows : int
        The sample size. Larger samples get more knots, and more and deeper trees.

    Returns
    -------
    dict of str to classifier
        ``constant`` predicts the treated share. ``logistic`` is ridge logistic regression,
        ``spline`` adds a smooth curve in each quantity, and ``trees`` is gradient boosting.
    """
    knots, n_trees, depth, shrinkage = (
        (4, 30, 3, 20) if n_rows < 3000 else (5, 70, 3, 60) if n_rows < 30_000 else (7, 150, 4, 60)
    )
    # On long data, three Newton steps cost less than L-BFGS's hundred passes.
    solver = "lbfgs" if n_rows < 30_000 else "newton-cholesky"
    ridge = partial(LogisticRegression, solver=solver, max_iter=1000)
    return {
        "constant": DummyClassifier(),
        "logistic": make_pipeline(AdditiveBasis(), ridge()),
        "spline": make_pipeline(AdditiveBasis(knots), ridge()),
        # Small leaves are shrunk rather than forbidden, since a leaf's row count ignores weights.
        "trees": BoostedClassifier(
            learning_rate=0.25,
            max_iter=n_trees,
            max_depth=depth,
            min_samples_leaf=1,
            l2_regularization=shrinkage,
            max_bins=63,
        ),
    }


def default_regressors(n_rows: int = 1000) -> dict[str, Any]:
    """Build the default library for a real outcome, for instance to extend it with ``|``.

    Parameters
    ----------
    n_rows : int
        The sample size. Larger samples get more knots and more trees.

    Returns
    -------
    dict of str to regressor
        ``constant`` predicts the mean. ``linear`` is ridge regression that learns its penalty,
        ``spline`` adds a smooth curve in each quantity, and ``trees`` is gradient boosting.
        ``adaptive`` picks a few kinks, steps and products, and fits them without shrinkage.
    """
    knots, n_trees, depth = (
        (4, 60, 3) if n_rows < 500 else (5, 250, 3) if n_rows < 30_000 else (7, 400, 4)
    )
    boosting = partial(
        HistGradientBoostingRegressor,
        max_depth=depth,
        min_samples_leaf=1,
        l2_regularization=10,
        tol=0.0,  # any other value would depend on the outcome's unit
    )
    return {
        "constant": DummyRegressor(),
        "linear": make_pipeline(AdditiveBasis(), UnitFreeRidge()),
        "spline": make_pipeline(AdditiveBasis(knots), UnitFreeRidge()),
        "trees": boosting(learning_rate=0.15, max_iter=n_trees),
        "adaptive": AdaptiveSplines(boosting(learning_rate=0.1, max_iter=n_trees // 3)),
    }


class UnitFreeRidge(BayesianRidge):
    """Ridge regression that learns its penalty, and does not depend on the outcome's unit.

    ``BayesianRidge`` starts from coefficients of about 1, and can stay there if they are dollars.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the outcome in SDs, and return the coefficients to its own unit."""
        y = np.asarray(y, dtype=float)
        weight = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
        moments = weighted_moments(DenseFeatures(y[:, None]), weight)
        mean, sd = moments.mean[0], moments.sd[0] or 1.0
        super().fit(X, (y - mean) / sd, sample_weight)
        self.coef_ *= sd
        self.intercept_: float = mean + sd * self.intercept_
        return self


class BoostedClassifier(HistGradientBoostingClassifier):
    """Gradient boosting that stops early only where every level can spare rows for it.

    Above 10,000 rows scikit-learn holds out a stratified tenth, and fails on a very rare level.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the trees, on all rows if a level is rare."""
        asked = self.get_params()["early_stopping"]
        if asked == "auto" and np.unique(y, return_counts=True)[1].min() < _LEAST_ROWS_TO_HOLD_OUT:
            self.set_params(early_stopping=False)
        try:
            return super().fit(X, y, sample_weight)
        finally:
            self.set_params(early_stopping=asked)


class AdditiveBasis(TransformerMixin, BaseEstimator):
    """Put columns on a scale that suits a ridge penalty, and add splines of the quantities.

    Unlike ``StandardScaler``, it does not inflate the indicator of a rare level, which would
    leave that level unpenalised. Unlike ``SplineTransformer``, it leaves indicators alone and
    merges tied knots, and it marks a minimum that many rows share.
    The penalty shrinks each curve towards a straight line.

    Parameters
    ----------
    n_knots : int
        Knots at evenly spaced quantiles, the extremes included. 0 adds no splines.
    """

    def __init__(self, n_knots: int = 0) -> None:
        self.n_knots = n_knots

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Learn each column's centre, scale and knots."""
        values = validate_data(self, X, dtype=np.float64, order="F")
        weight = (
            np.ones(len(values))
            if sample_weight is None
            else np.asarray(sample_weight, dtype=float)
        )
        low, high = values.min(axis=0), values.max(axis=0)
        binary = ((values == low) | (values == high)).all(axis=0)
        moments = weighted_moments(DenseFeatures(values), weight)
        scale = np.where(binary, (high - low) / _CONTRAST_SD, moments.sd)
        self.centre_, self.scale_ = moments.mean, np.where(moments.constant, np.inf, scale)
        curved = np.flatnonzero(~binary & (self.n_knots > 0))
        self.knots_ = {j: self._knots(values[:, j], weight) for j in curved}
        # Quantities such as earnings pile up at zero, where the propensity often jumps.
        piled = np.average(values == low, axis=0, weights=weight) >= _PILE_SHARE
        self.floors_ = {j: low[j] for j in curved if piled[j]}
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Return the scaled columns, then the splines, which are flat outside the data."""
        values = validate_data(self, X, dtype=np.float64, reset=False)
        blocks = [(values - self.centre_) / self.scale_]
        for j, knots in self.knots_.items():
            basis = BSpline(np.pad(knots, 3, mode="edge"), _BUMP_SD * np.eye(len(knots) + 2), 3)
            blocks.append(basis(values[:, j].clip(knots[0], knots[-1])))
        blocks += [_CONTRAST_SD * (values[:, [j]] <= low) for j, low in self.floors_.items()]
        return np.hstack(blocks)

    def _knots(self, column: Array, weight: Array) -> Array:
        levels = np.linspace(0, 1, self.n_knots)[1:-1]
        inner = np.quantile(column, levels, weights=weight, method="inverted_cdf")
        return np.unique([column.min(), *inner, column.max()])
