"""Mostly zero columns are kept sparse, which must change nothing but time and memory."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import cvxcausal as cc
from cvxcausal.linalg import factors
from cvxcausal.linalg import features as operators
from cvxcausal.weighting import logistic
from tests.study.data import simulated

N_ROWS, N_LEVELS = 24_000, 80
LEVEL = np.random.default_rng(0).integers(N_LEVELS, size=N_ROWS)
DATA = simulated(N_ROWS).assign(level=LEVEL).astype({"level": "category"})
TERMS = ["x", "level", "z"]
ABSENT = DATA.assign(treat=DATA["treat"] * (LEVEL > 2))


def effect_and_table(fit, **options):
    assert fit.fit.sample.blocks[0].is_dense == np.isinf(operators.LEAST_COLUMNS)
    fit = pickle.loads(pickle.dumps(fit))
    effect = fit.effect("y", **options) if fit.treatment else fit.mean("y", **options)
    table = fit.balance_table().select_dtypes("number")
    return np.r_[fit.weights, effect.to_frame().to_numpy().ravel(), table.to_numpy().ravel()]


STUDIES = {
    "ate": lambda: effect_and_table(cc.balance(DATA, "treat", TERMS, "ATE", sampling_weights="s")),
    "absent levels": lambda: effect_and_table(cc.balance(ABSENT, "treat", TERMS)),
    "tolerance and bounds": lambda: effect_and_table(
        cc.balance(DATA, "treat", TERMS, tolerance=0.01, bounds=(0.2, 4), divergence="quadratic")
    ),
    "slopes by level": lambda: effect_and_table(cc.balance(DATA, "treat", "level * x")),
    "bootstrap": lambda: effect_and_table(
        cc.balance(DATA, "treat", TERMS), variance="bootstrap", replicates=3
    ),
    "continuous": lambda: effect_and_table(
        cc.balance(DATA, "dose", TERMS, treatment_type="continuous", treatment_moments=2)
    ),
    "calibration": lambda: effect_and_table(cc.calibrate(DATA, DATA.query("treat == 1")[TERMS])),
    "logistic": lambda: effect_and_table(cc.inverse_propensity(DATA, "arm", TERMS, "logistic")),
}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_studies_match_dense_arithmetic(study, monkeypatch):
    found = study()
    monkeypatch.setattr(operators, "LEAST_COLUMNS", np.inf)
    assert_allclose(found, study(), rtol=1e-6, atol=1e-6)


def test_a_level_only_among_the_treated_is_named():
    data = DATA.assign(treat=DATA["treat"] | (LEVEL == 7))
    with pytest.raises(cc.InfeasibleError, match="'level=7'") as caught:
        cc.balance(data, "treat", TERMS)
    assert cc.balance(data, "treat", TERMS, tolerance=caught.value.min_tolerance).certificate.ok


def test_problems_take_scipy_sparse_features():
    features = np.c_[DATA["x"], np.eye(N_LEVELS)[LEVEL] * DATA[["z"]].to_numpy()]
    target = np.average(features, axis=0, weights=DATA["s"] * np.exp(DATA["x"] / 3))
    problem = cc.EntropyBalancing(sparse.csr_array(features), target)
    solution = cc.solve(problem)
    assert np.array_equal(problem.features, features)
    assert cc.EntropyBalancing(features, target).certify(solution.weights, solution.multipliers).ok

    features[5, 9] = np.nan
    with pytest.raises(cc.InputError, match="in column 9, row 5"):
        cc.EntropyBalancing(sparse.csr_matrix(features), target)


@pytest.mark.filterwarnings("ignore:Extreme propensity scores")
@pytest.mark.parametrize(
    ("terms", "estimand", "has_lone_arms"),
    [(TERMS, "ATE", False), ("level * x", "ATO", False), (TERMS, "ATT", True)],
)
def test_logistic_weights_level_by_level_match_the_whole_information(
    terms, estimand, has_lone_arms, monkeypatch
):
    def found():
        data = ABSENT if has_lone_arms else DATA
        fit = cc.inverse_propensity(data, "treat", terms, "logistic", estimand=estimand)
        return np.r_[fit.weights, fit.effect("y").to_frame().to_numpy().ravel()]

    whole = found()
    monkeypatch.setattr(factors, "LEAST_LEVELS", 20)
    monkeypatch.setattr(logistic, "_inverse", None)
    assert_allclose(found(), whole, rtol=1e-6, atol=1e-6)
