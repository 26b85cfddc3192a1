"""scikit-learn's contract, and the default library's calibration."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cvxcausal.propensity import StackedPropensity, default_candidates
from tests.propensity.learners import draw, quick_stack


@parametrize_with_checks([StackedPropensity(cv=2)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_it_works_in_a_pipeline_and_a_search():
    X, treated = draw()
    pipeline = make_pipeline(StandardScaler(), quick_stack())
    grid = {"stackedpropensity__method": ["best", "log_loss"]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2).fit(X, treated)
    method = search.best_estimator_[-1].method
    direct = quick_stack(method=method).fit(StandardScaler().fit_transform(X), treated)
    np.testing.assert_allclose(search.best_estimator_[-1].cv_proba_, direct.cv_proba_)


def mixed_frame(n, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(20, 80, n),
            "income": rng.lognormal(10, 1, n) * (rng.random(n) < 0.7),
            "smoker": rng.random(n) < 0.4,
            "region": rng.choice(list("abcdefgh"), n),
        }
    )
    truth = expit(
        ((frame.age - 50) / 25) ** 2
        - (frame.income > 0)
        + frame.smoker * (frame.age > 50)
        - 0.7 * frame.region.isin(["a", "b"])
    )
    return frame, rng.random(n) < truth, truth


@pytest.mark.parametrize(("n", "cv"), [(400, 10), (5000, 3), (30_000, 2)])
def test_the_default_library_is_calibrated_and_beats_plain_learners(n, cv):
    frame, treated, _ = mixed_frame(n, 0)
    new, _, truth = mixed_frame(20_000, 1)
    scores = StackedPropensity(cv=cv).fit(frame, treated).predict_proba(new)[:, 1]
    logistic = make_pipeline(StandardScaler(), LogisticRegression())
    for plain in (logistic, HistGradientBoostingClassifier(random_state=0)):
        rival = plain.fit(pd.get_dummies(frame), treated).predict_proba(pd.get_dummies(new))[:, 1]
        assert np.linalg.norm(scores - truth) < np.linalg.norm(rival - truth)
    # Within two standard errors of a rate counted on a fifth of the training rows.
    by_score = (truth - scores).groupby(pd.qcut(scores, 5, labels=False)).mean()
    assert by_score.abs().max() < 2 * 0.5 / np.sqrt(n / 5)


def test_rare_levels_of_pure_noise_give_no_extreme_scores():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"clinic": pd.Categorical(rng.integers(0, 100, 300)), "x": rng.random(300)}
    )
    scores = StackedPropensity(cv=5).fit(frame, rng.random(300) < 0.3).cv_proba_[:, 1]
    assert 0.1 < scores.min() < scores.max() < 0.6


def test_the_default_library_can_be_extended():
    candidates = default_candidates() | {"mine": LogisticRegression(C=0.01)}
    model = StackedPropensity(candidates, cv=2).fit(*draw())
    assert model.weights_.index.tolist() == ["constant", "logistic", "spline", "trees", "mine"]
