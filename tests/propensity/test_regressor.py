"""Stacks of real outcomes and of many levels, against programs written separately."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import cvxcausal as cc
from cvxcausal import MultinomialLogitStacking, RegressionStacking, StackedRegressor
from cvxcausal.propensity import default_regressors
from cvxcausal.solvers import registry
from tests.propensity.learners import draw, quick_candidates, quick_stack

X, TREATED = draw()
RANDOM = np.random.default_rng(1)
Y = (X.a + 2 * (X.b > 0) + RANDOM.normal(size=len(X))).rename("y")
WEIGHTS = RANDOM.uniform(0.5, 2, len(X)) * (np.arange(len(X)) % 10 > 0)
LEVELS = np.digitize(Y, [0, 1, 2])
CANDIDATES = {
    "constant": DummyRegressor(),
    "linear": LinearRegression(),
    "tree": DecisionTreeRegressor(max_depth=2, random_state=0),
}
FEW_TREES = default_regressors(100)
FEW_TREES["trees"].set_params(max_iter=5)
FEW_TREES["adaptive"].set_params(residual_model__max_iter=2)


def least_on_simplex(loss, size=3):
    weights = cp.Variable(size, nonneg=True)
    cp.Problem(cp.Minimize(loss(weights)), [cp.sum(weights) == 1]).solve("CLARABEL")
    return weights.value


def held_out(model, candidates, y, method):
    return {
        name: cross_val_predict(
            each, X, y, cv=model.folds_, method=method, params={"sample_weight": weights}
        )
        for name, each in candidates.items()
        for weights in [WEIGHTS / WEIGHTS[WEIGHTS > 0].mean()]
    }


@parametrize_with_checks([StackedRegressor(FEW_TREES, cv=2)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_it_minimises_the_weighted_held_out_squared_error():
    groups = np.arange(len(X)) // 3
    model = StackedRegressor(CANDIDATES).fit(X, Y.iloc[::-1], WEIGHTS, groups)
    assert all(set(groups[train]).isdisjoint(groups[test]) for train, test in model.folds_)
    table = pd.DataFrame(held_out(model, CANDIDATES, Y, "predict")).to_numpy()
    assert_allclose(model.cv_predictions_, table)
    expected = least_on_simplex(lambda w: WEIGHTS @ cp.square(table @ w - Y.to_numpy()))
    assert_allclose(model.weights_, expected, atol=1e-6)
    assert model.cv_loss_ == pytest.approx(np.average((table @ expected - Y) ** 2, weights=WEIGHTS))
    assert model.cv_loss_ < model.summary()["squared_error"].min()
    refitted = [each.fit(X, Y, WEIGHTS).predict(X) for each in CANDIDATES.values()]
    assert_allclose(model.predict(X), expected @ refitted, atol=1e-5)


def test_the_default_library_finds_curves_and_interactions_in_any_unit():
    random = np.random.default_rng(0)
    x = random.normal(size=(1600, 5))
    truth = np.sin(2 * x[:, 0]) + x[:, 1] + 2 * (x[:, 2] > 0) * (x[:, 3] > 0)
    y = (truth + random.normal(0, 0.3, len(x)))[:800]
    found = StackedRegressor(cv=2).fit(x[:800], y).predict(x[800:])
    assert np.std(found - truth[800:]) < 0.3
    for unit in (2.0**-30, 2.0**30):
        rescaled = StackedRegressor(cv=2).fit(x[:800], unit * y).predict(x[800:])
        assert_allclose(rescaled / unit, found, atol=1e-6)


@pytest.mark.parametrize("outcome", [0 * Y + 3, 2 * X.a.rename("y") - X.b], ids=["flat", "exact"])
def test_an_outcome_without_noise_is_predicted_exactly(outcome):
    assert_allclose(StackedRegressor(CANDIDATES).fit(X, outcome).predict(X), outcome, atol=1e-5)


def test_a_wild_candidate_does_not_blur_the_others():
    table = StackedRegressor(CANDIDATES).fit(X, Y).cv_predictions_
    expected = cc.solve(RegressionStacking(table, Y))
    wild = table.assign(wild=np.where(np.arange(len(X)) == 0, 1e7, table["constant"]))
    found = cc.solve(RegressionStacking(wild, Y))
    assert_allclose(found.weights.iloc[:3], expected.weights, atol=0.02)
    assert found.certificate.objective <= expected.certificate.objective + 1e-6


def test_nested_predictions_ignore_their_own_fold():
    model = StackedRegressor(CANDIDATES, cv=3)
    test = model.fit(X, Y).folds_[0][1]
    moved = Y.copy()
    moved.iloc[test] += 10
    first, second = model.nested_cv(X, Y), model.nested_cv(X, moved)
    assert_allclose(first.predictions[test], second.predictions[test])
    assert first.loss == pytest.approx(np.mean((first.predictions - Y) ** 2))
    assert first.table.columns[0] == "squared_error"


def test_best_constraints_and_bad_input():
    assert StackedRegressor(CANDIDATES, method="best").fit(X, Y).weights_.max() == 1
    capped = StackedRegressor(CANDIDATES, constraints=lambda v: [v.weights <= 0.4]).fit(X, Y)
    assert capped.weights_.max() == pytest.approx(0.4, abs=1e-6)
    for model, data, y, message in [
        (StackedRegressor([LogisticRegression()]), X, TREATED, "scikit-learn regressor"),
        (StackedRegressor(method="logit"), X, Y, "not known"),
        (StackedRegressor(), X, Y.where(X.a < 2), "missing"),
        (StackedRegressor(), X.assign(y=Y), Y, "outcome 'y' is also a column"),
    ]:
        with pytest.raises(cc.InputError, match=message):
            model.fit(data, y)


def test_a_registered_problem_is_a_method(monkeypatch):
    def even(predictions, response, **options):
        return RegressionStacking(
            predictions, response, constraints=lambda v: [v.weights == 1 / 3], **options
        )

    monkeypatch.setitem(registry._PROBLEMS, "even_stacking", even)
    for model, y in (StackedRegressor(CANDIDATES), Y), (quick_stack(), TREATED):
        assert_allclose(model.set_params(method="even").fit(X, y).weights_, 1 / 3, atol=1e-6)


def test_plots_of_a_regressor():
    model = StackedRegressor(CANDIDATES).fit(X, Y)
    assert "squared error" in cc.plots.stack_weights(model).child_axes[0].get_ylabel()
    drawn = cc.plots.calibration_curve(model, Y, bins=4).lines[0].get_ydata()
    assert_allclose(
        drawn.astype(float), Y.groupby(pd.qcut(model.cv_fitted_, 4, labels=False)).mean()
    )


@pytest.mark.parametrize("method", ["logit", "squared_error"])
def test_many_levels_under_other_losses(method):
    model = quick_stack(method=method).fit(X, LEVELS, WEIGHTS)
    chances = np.array(list(held_out(model, quick_candidates(), LEVELS, "predict_proba").values()))
    parts, seen = chances, np.eye(4)[LEVELS]
    if method == "logit":
        parts = np.log(chances.clip(0.001, 0.999))

    def loss(w):
        mixed = sum(w[k] * part for k, part in enumerate(parts))
        if method == "logit":
            return WEIGHTS @ (
                cp.log_sum_exp(mixed, axis=1) - cp.sum(cp.multiply(seen, mixed), axis=1)
            )
        return WEIGHTS @ cp.sum(cp.square(mixed - seen), axis=1)

    expected = least_on_simplex(loss)
    assert_allclose(model.weights_, expected, atol=1e-4)
    mixed = np.tensordot(expected, parts, axes=1)
    assert_allclose(
        model.cv_proba_, softmax(mixed, axis=1) if method == "logit" else mixed, atol=1e-3
    )
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    assert np.isfinite(quick_stack(method=method, cv=3).nested_cv(X, LEVELS).loss)


def noisy_chances(n_levels):
    codes = RANDOM.integers(n_levels, size=60)
    signal = np.eye(n_levels)[codes]
    return [
        softmax(k * signal + RANDOM.normal(size=signal.shape), axis=1) for k in (1, 0.8, -1)
    ], codes


@pytest.mark.parametrize("form", ["primal", "dual"])
@pytest.mark.parametrize("kind", ["multinomial", "regression"])
def test_programs_and_newton_agree_and_other_weights_fail(kind, form):
    problem = MultinomialLogitStacking(*noisy_chances(4), WEIGHTS[:60])
    if kind == "regression":
        problem = RegressionStacking(1e4 * X, 1e4 * Y, WEIGHTS)
    fast = cc.solve(problem, solver="newton")
    assert_allclose(
        cc.solve(problem, solver="clarabel", form=form).weights, fast.weights, atol=1e-3
    )
    assert getattr(problem, form)().cvxpy.solve("CLARABEL") == pytest.approx(
        fast.certificate.objective
    )
    assert not problem.certify(np.full(3, 1 / 3)).ok


def test_the_multinomial_hessian_matches_finite_differences():
    oracle, x = MultinomialLogitStacking(*noisy_chances(3)).oracle(), np.array([0.5, 0.3, 0.2])
    steps = [
        oracle.evaluate(x + h).gradient - oracle.evaluate(x - h).gradient for h in 1e-5 * np.eye(3)
    ]
    assert_allclose(oracle.hessian(oracle.evaluate(x)), np.array(steps) / 2e-5, atol=1e-7)


def test_two_levels_give_logit_stacking_and_bad_tables_are_refused():
    chances, codes = noisy_chances(2)
    binary = cc.solve(cc.LogitStacking(np.array(chances)[:, :, 1].T, codes))
    assert_allclose(
        cc.solve(MultinomialLogitStacking(chances, codes)).weights, binary.weights, atol=1e-6
    )
    for tables, levels, message in [
        ([2 * chances[0]], codes, "sum to 1"),
        ([chances[0], chances[1][1:]], codes, "shape"),
        (chances, codes + 1, "from 0 to 1"),
    ]:
        with pytest.raises(cc.InputError, match=message):
            MultinomialLogitStacking(tables, levels)
