"""Nested cross-validation against the plain double loop."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit
from sklearn.tree import ExtraTreeClassifier

from cvxcausal import InputError
from tests.propensity.learners import Remembers, draw, quick_stack

X, TREATED = draw()
FOLD = np.arange(len(X)) % 4


@pytest.mark.parametrize("counts", [np.ones(len(X)), np.arange(len(X)) % 3])
def test_it_equals_refitting_the_whole_stack_without_each_fold(counts):
    model = quick_stack(cv=PredefinedSplit(FOLD))
    result = model.nested_cv(X, TREATED, sample_weight=counts)
    assert not hasattr(model, "weights_")
    for method, row in {"log_loss": "stack (nested)", "best": "best single (nested)"}.items():
        expected = np.empty((len(X), 2))
        for fold in range(4):
            train = fold != FOLD
            inner = quick_stack(cv=PredefinedSplit(FOLD[train]), method=method)
            inner.fit(X[train], TREATED[train], sample_weight=counts[train])
            expected[~train] = inner.predict_proba(X[~train])
        loss = log_loss(TREATED, expected, sample_weight=counts)
        assert result.table.log_loss[row] == pytest.approx(loss, abs=1e-7)
    model.fit(X, TREATED, sample_weight=counts)
    assert result.table.log_loss["stack (optimistic)"] == pytest.approx(model.cv_loss_)
    np.testing.assert_allclose(result.table.log_loss[model.weights_.index], model.cv_losses_)
    np.testing.assert_allclose(result.weights.sum(axis=1), 1)


@pytest.mark.parametrize("size", [1, 5])
def test_standard_errors_follow_the_groups(size):
    groups = np.arange(len(X)) // size if size > 1 else None
    result = quick_stack().nested_cv(X, TREATED, groups=groups)
    stack = -np.log(result.proba[X.index, TREATED])
    tree = quick_stack().fit(X, TREATED, groups=groups).cv_predictions_.tree
    excess = -np.log(np.where(TREATED, tree, 1 - tree).clip(2.0**-52)) - stack
    errors = {"std_error": (stack, "stack (nested)"), "excess_std_error": (excess, "tree")}
    for column, (values, row) in errors.items():
        means = values.reshape(-1, size).mean(axis=1)
        assert result.table[column][row] == pytest.approx(means.std(ddof=1) / len(means) ** 0.5)
    assert (result.loss, result.std_error) == tuple(result.table.iloc[0, :2])


def test_tuning_on_noise_looks_better_than_it_is():
    noise = np.random.default_rng(0).permutation(TREATED)
    stumps = [
        ExtraTreeClassifier(max_depth=2, min_samples_leaf=20, random_state=k) for k in range(15)
    ]
    result = quick_stack(candidates=stumps).nested_cv(X, noise)
    assert result.table.excess["stack (optimistic)"] < -0.002
    assert "optimistic loss is measured on the rows that chose the weights" in repr(result)


def test_no_group_is_scored_by_a_stack_that_saw_it():
    frame = pd.DataFrame({"id": np.arange(len(X)) // 3})
    result = quick_stack(candidates=[Remembers()]).nested_cv(frame, TREATED, groups=frame.id)
    np.testing.assert_allclose(result.proba[:, 1], 0.4)


def test_two_folds_cannot_be_nested():
    with pytest.raises(InputError, match="at least 3 folds"):
        quick_stack(cv=2).nested_cv(X, TREATED)
