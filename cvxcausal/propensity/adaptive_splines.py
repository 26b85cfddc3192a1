"""A regression that picks a few kinks, steps and products, in the manner of Friedman's MARS.

Ridges and boosting shrink, and most of all in the tails, where the treated often are. What they
leave of the outcome then differs between the arms, and biases an effect. Least squares on a few
chosen terms does not shrink.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted, validate_data

from cvxcausal.linalg.arrays import Array, Index

_KNOT_QUANTILES = np.r_[0.04, np.arange(1, 12) / 12, 0.96]
_LINE, _KINK, _STEP = range(3)
_ROUNDS, _NEW_PER_ROUND, _MOST_TERMS, _ROWS_PER_TERM = 4, 200, 100, 5
#: The best of k useless terms has a squared t of nearly 2 log(k), and less if they are correlated.
_PRICE = 1.8
#: A product that rests on fewer rows than this would extrapolate wildly.
_LEAST_ROWS = 8
#: Among this many columns, the search can afford products of two that predict nothing alone.
_FEW_COLUMNS = 200
#: The search holds every shape on every row, so it sees only enough rows to fill these cells of X.
_SEARCHED_CELLS, _SEARCHED_ROWS = 10**6, (2000, 10_000)


class _Shapes(NamedTuple):
    """Functions of one column each: a line, or a kink or step at a knot."""

    columns: Index
    kinds: Index
    knots: Array

    @classmethod
    def of(cls, X: Array) -> "_Shapes":
        found = []
        for j, column in enumerate(X.T):
            low, high = column.min(), column.max()
            if low < high:
                found.append((j, _LINE, low))
            if ((low < column) & (column < high)).any():
                knots = np.unique(np.quantile(column, _KNOT_QUANTILES, method="lower"))
                found += [(j, _KINK, knot) for knot in knots if low < knot < high]
                found += [(j, _STEP, knot) for knot in knots if knot < high]
        columns, kinds, knots = np.reshape(found, (-1, 3)).T
        return cls(columns.astype(int), kinds.astype(int), knots)

    def on(self, X: Array, which: Any) -> Array:
        """Give some of the shapes' values, with a line for each shape."""
        values = X.T[self.columns[which]]
        values -= self.knots[which, None]
        values.clip(0, out=values)  # A line is a kink at the column's minimum.
        return np.sign(values, out=values, where=self.kinds[which, None] == _STEP)


class AdaptiveSplines(RegressorMixin, BaseEstimator):
    """Least squares on lines, kinks, steps and their products in pairs, chosen one at a time.

    Sample weights enter the coefficients, and not the choice of terms. Predictions are flat outside
    the data, and stay within a tenth of the outcome's range beyond its extremes.

    Parameters
    ----------
    residual_model : regressor, optional
        Fitted to the residuals, on only the columns that the terms use. Trees can then place a step
        between two knots, or find a product of three columns.
    """

    def __init__(self, residual_model: Any = None) -> None:
        self.residual_model = residual_model

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose the terms and fit them."""
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
        rows, most = (
            np.flatnonzero(weights),
            np.clip(_SEARCHED_CELLS // X.shape[1], *_SEARCHED_ROWS),
        )
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(int)]
        self.shapes_, self.limits_ = _Shapes.of(X[rows]), (X[rows].min(axis=0), X[rows].max(axis=0))
        values = self.shapes_.on(X[rows], np.s_[:])
        self.means_, self.sds_ = values.mean(axis=1), values.std(axis=1)
        self.pairs_ = _search(self._standardised(values, np.s_[:]), self.shapes_.columns, y[rows])
        self.columns_ = np.unique(self.shapes_.columns[self.pairs_[self.pairs_ >= 0]])
        design, root = self._design(X), np.sqrt(weights)
        self.coef_ = np.linalg.lstsq(design * root[:, None], y * root)[0]
        observed = y[weights > 0]
        self.range_ = observed.min() - np.ptp(observed) / 10, observed.max() + np.ptp(observed) / 10
        self.residual_model_ = None
        if self.residual_model is not None and len(self.columns_):
            residuals = y - design @ self.coef_
            model = clone(self.residual_model)
            self.residual_model_ = model.fit(X[:, self.columns_], residuals, sample_weight)
        return self

    def predict(self, X: Any) -> Array:
        """Predict the outcome."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        predicted = self._design(X) @ self.coef_
        if self.residual_model_ is not None:
            predicted += self.residual_model_.predict(X[:, self.columns_])
        return predicted.clip(*self.range_)

    def _standardised(self, values: Array, which: Any) -> Array:
        values -= self.means_[which, None]
        values /= self.sds_[which, None]
        return values

    def _design(self, X: Array) -> Array:
        X, design = X.clip(*self.limits_), np.ones((1 + len(self.pairs_), len(X)))
        for term, pair in zip(design[1:], self.pairs_, strict=True):
            which = pair[pair >= 0]
            term[:] = self._standardised(self.shapes_.on(X, which), which).prod(axis=0)
        return design.T


def _search(shapes: Array, columns: Index, y: Array) -> Index:
    """Choose pairs of standardised `shapes` to multiply, in which -1 stands for the constant.

    Each round chooses afresh from a pool. The next pool keeps the products so far, the lines, and
    every shape of a column in use. It gains the products that best predict the residuals, of any
    shape with a line or with a shape in use.
    """
    if not len(shapes) or np.ptp(y) == 0:
        return np.zeros((0, 2), int)
    # Single precision is enough to choose with, and halves the time.
    shapes = np.concatenate([shapes, np.ones((1, len(y)))], dtype=np.float32)
    outcome, squares = ((y - y.mean()) / y.std()).astype(np.float32), shapes[:-1] ** 2
    singles = np.c_[np.full(len(columns), -1), np.arange(len(columns))]
    is_line = np.diff(columns, prepend=-1) > 0
    pool, terms, n_tried = singles, shapes[:-1], len(singles)
    for _ in range(_ROUNDS - 1):
        chosen, residuals = _forward(terms, outcome, n_tried)
        used = pool[chosen][pool[chosen] >= 0]
        is_in_use = np.isin(columns, columns[used])
        is_parent = is_line & (is_in_use | (is_line.sum() <= _FEW_COLUMNS))
        parents = np.union1d(np.r_[-1, used], np.flatnonzero(is_parent))
        noise = residuals**2 + (residuals.var() + 1e-12)
        scores = ((shapes[parents] * residuals) @ shapes[:-1].T) ** 2
        scores /= (shapes[parents] ** 2 * noise) @ squares.T + 1e-30
        scores[1:][columns[parents[1:], None] == columns] = 0
        first, second = np.unravel_index(np.argsort(-scores, None)[:_NEW_PER_ROUND], scores.shape)
        pool = np.r_[
            pool[pool[:, 0] >= 0], singles[is_in_use | is_line], np.c_[parents[first], second]
        ]
        pool, n_tried = np.unique(np.sort(pool), axis=0), scores.size
        terms = shapes[pool[:, 0]] * shapes[pool[:, 1]]
        terms -= terms.mean(axis=1, keepdims=True)
        sizes = terms**2
        is_kept = (pool[:, 0] < 0) | (sizes.sum(axis=1) > _LEAST_ROWS * sizes.max(axis=1))
        pool, terms = pool[is_kept], terms[is_kept]
    return pool[_forward(terms, outcome, n_tried)[0]]


def _forward(terms: Array, outcome: Array, n_tried: int) -> tuple[list[int], Array]:
    """Add the centred term that most lowers the squared error, while that is beyond chance."""
    n_rows, residuals, chosen = len(outcome), outcome.copy(), list[int]()
    basis = np.zeros((min(_MOST_TERMS, n_rows // _ROWS_PER_TERM), n_rows), outcome.dtype)
    whole, products = np.einsum("ij,ij->i", terms, terms), terms @ outcome
    left = whole.copy()  # each term's sum of squares beyond what the chosen ones explain of it
    for k in range(len(basis)):
        gains = products**2 / np.where(left > 1e-3 * whole, left, np.inf)
        best, noise = int(gains.argmax()), residuals @ residuals / (n_rows - k - 1)
        if gains[best] < _PRICE * np.log(n_tried + 1) * max(noise, 1e-8):
            break
        direction = terms[best] - (basis[:k] @ terms[best]) @ basis[:k]
        basis[k] = direction / np.linalg.norm(direction)
        step, overlaps = basis[k] @ residuals, terms @ basis[k]
        residuals -= step * basis[k]
        products -= step * overlaps
        left -= overlaps**2
        chosen.append(best)
    return chosen, residuals
