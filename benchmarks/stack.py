"""The propensity stack beside scikit-learn's StackingClassifier: nested log loss and time.

Both get the default candidates, the same folds, outer and inner, and one thread. Ours reads the
data frame; scikit-learn is handed it already encoded.
"""

import time
from timeit import timeit

import numpy as np
import pandas as pd
from sklearn.ensemble import StackingClassifier
from sklearn.model_selection import PredefinedSplit
from threadpoolctl import threadpool_limits

from benchmarks.timing import print_frame
from cvxcausal.propensity import StackedPropensity, default_candidates, make_folds
from tests.reference import load


def studies():
    """Yield each data set's name, covariates and treatment."""
    nhefs = load("nhefs.csv").astype(dict.fromkeys(["education", "exercise", "active"], "category"))
    yield "NHEFS", nhefs.loc[:, "sex":"wt71"], nhefs.qsmk.to_numpy()
    lalonde = load("lalonde.csv")
    yield "lalonde", lalonde.loc[:, "age":"re75"], lalonde.treat.to_numpy()


def compare(frame, treatment, n_folds, repeats):
    """Return a row of losses and times for each of the two stacks."""
    candidates = default_candidates(len(frame))
    candidates["trees"].set_params(random_state=0)
    fold = np.empty(len(frame), dtype=int)
    for k, (_, test) in enumerate(make_folds(n_folds, treatment)):
        fold[test] = k
    matrix = pd.get_dummies(frame).to_numpy(float)
    ours = StackedPropensity(candidates, PredefinedSplit(fold), progress=False)

    def fit_peer(rows=slice(None)):
        peer = StackingClassifier(list(candidates.items()), cv=PredefinedSplit(fold[rows]))
        return peer.fit(matrix[rows], treatment[rows])

    def nest_peer():
        proba = np.empty((len(frame), 2))
        for k in range(n_folds):
            proba[fold == k] = fit_peer(fold != k).predict_proba(matrix[fold == k])
        return proba

    contenders = {
        "cvxcausal": (
            lambda: ours.fit(frame, treatment),
            lambda: ours.nested_cv(frame, treatment).proba,
        ),
        "StackingClassifier": (fit_peer, nest_peer),
    }
    # Taking turns exposes both to the same drift in the machine's speed.
    fit_times = pd.DataFrame(
        {name: timeit(fit, number=1) for name, (fit, _) in contenders.items()}
        for _ in range(repeats)
    )
    rows, losses = {}, {}
    for name, (_, nest) in contenders.items():
        start = time.perf_counter()
        proba = nest()
        nested_time = time.perf_counter() - start
        losses[name] = pd.Series(-np.log(proba[np.arange(len(frame)), treatment]))
        excess = losses[name] - losses["cvxcausal"]
        rows[name] = {
            "nested loss": losses[name].mean(),
            "error": losses[name].sem(),
            "excess": excess.mean(),
            "paired error": excess.sem(),
            "fit (s)": fit_times[name].min(),
            "nested (s)": nested_time,
        }
    return pd.DataFrame(rows).T


def report(quick):
    n_folds, repeats = (3, 1) if quick else (10, 15)
    with threadpool_limits(1):
        tables = {name: compare(*data, n_folds, repeats) for name, *data in studies()}
    print_frame(f"The stack, on {n_folds} folds", pd.concat(tables), digits=4)
