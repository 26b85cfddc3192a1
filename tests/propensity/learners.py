"""Small data sets, and classifiers that misbehave or tell what they saw."""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from cvxcausal.propensity import StackedPropensity


def draw(n=300, seed=0):
    """A linear term and a step, so that a mixture beats each candidate."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    chance = expit(X.a + 2 * (X.b > 0) - 1.3)
    return X, (rng.random(n) < chance).astype(int).rename("treated")


def quick_candidates():
    return {
        "constant": DummyClassifier(),
        "logistic": LogisticRegression(),
        "tree": DecisionTreeClassifier(max_depth=2, random_state=0),
    }


def quick_stack(**parameters):
    return StackedPropensity(**{"candidates": quick_candidates(), "cv": 4, **parameters})


class Constant(ClassifierMixin, BaseEstimator):
    """Predicts `row`, whatever it holds."""

    def __init__(self, row=(0.5, 0.5)):
        self.row = row

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        return np.tile(self.row, (len(X), 1))


class Raises(Constant):
    def fit(self, X, y):
        raise RuntimeError("out of cheese")


class Remembers(ClassifierMixin, BaseEstimator):
    """Predicts 0.9 for an id that it was trained on, and 0.4 for any other."""

    def __init__(self, column="id"):
        self.column = column

    def fit(self, X, y):
        self.seen_ = set(X[self.column])
        return self

    def predict_proba(self, X):
        treated = np.where(X[self.column].isin(self.seen_), 0.9, 0.4)
        return np.column_stack([1 - treated, treated])
