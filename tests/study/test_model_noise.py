"""What the default variance adds for an outcome model that has no derivative."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import cvxcausal as cc
from benchmarks.coverage.scoring import Design, coverage
from benchmarks.coverage.worlds import World
from tests.study.data import COVARIATES, simulated

#: The pipeline hides from the sandwich that the model is linear.
HIDDEN = make_pipeline(LinearRegression())


def test_a_model_that_does_all_the_work_still_covers():
    world = World(150, selection=2.5)

    def analyse(seed):
        fit = cc.with_weights(world.draw(seed), "treat", world.covariates, np.ones(world.n))
        return lambda **options: fit.effect("y", outcome_model=HIDDEN, cross_fit=True, **options)

    score = coverage(Design(analyse, 1.0), 120)
    assert score.sandwich < 88 < 91 < score.coverage and score.width < 1.2


def test_a_model_whose_errors_are_balanced_adds_nothing():
    fit = cc.balance(simulated(), "treat", COVARIATES)
    modelled = fit.effect("y", outcome_model=HIDDEN, cross_fit=True)
    assert modelled._found.variance._model_noise.variances[0] < 1e-12


@pytest.mark.parametrize("design", [{}, {"cluster": "clinic", "strata": "flag"}], ids=str)
@pytest.mark.parametrize("outcome", [("y",), ("event", "risk_ratio")], ids=str)
def test_errors_and_covariances_agree_in_every_cohort(design, outcome):
    fit = cc.balance(simulated(), "arm", ["x"], "ATE", by="site")
    effect = fit.effect(*outcome, outcome_model=DecisionTreeRegressor(max_depth=3), **design)
    effect = pickle.loads(pickle.dumps(effect))
    assert effect._found.variance._model_noise.variances.any()
    assert_allclose(np.diag(effect.vcov), effect.to_frame()["std_error"] ** 2)
    assert np.isfinite(effect.mean_errors).all()
