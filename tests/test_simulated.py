"""The designs' draws against the published parameters, recovered by regression."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit, ndtri
from sklearn.linear_model import LinearRegression, LogisticRegression

from cvxcausal import InputError
from cvxcausal.datasets import hainmueller, kang_schafer

N = 100_000
LATENT = ["z1", "z2", "z3", "z4"]


def test_kang_schafer_has_the_published_models():
    draw = kang_schafer(N, effect=3)
    data = draw.data
    outcome = LinearRegression().fit(data[[*LATENT, "treatment"]], data.outcome)
    assert outcome.coef_ == pytest.approx([27.4, 13.7, 13.7, 13.7, draw.effect], abs=0.03)
    assert outcome.intercept_ == pytest.approx(210, abs=0.03)
    slopes = [-1, 0.5, -0.25, -0.1]
    treatment = LogisticRegression().fit(data[LATENT], data.treatment)
    assert treatment.coef_[0] == pytest.approx(slopes, abs=0.03)
    np.testing.assert_allclose(logit(draw.propensity), data[LATENT] @ slopes, atol=1e-9)


def test_kang_schafer_observed_covariates_invert_to_the_latent_ones():
    draw = kang_schafer(500)
    x1, x2, x3, x4 = draw.data[draw.covariates].to_numpy().T
    z1, z2 = 2 * np.log(x1), (x2 - 10) * (1 + x1**2)
    recovered = [z1, z2, 25 * (np.cbrt(x3) - 0.6) / z1, np.sqrt(x4) - 20 - z2]
    np.testing.assert_allclose(np.transpose(recovered), draw.data[LATENT], atol=1e-8)


def test_hainmueller_has_the_published_covariates_and_probit():
    draw = hainmueller(N)
    covariates = draw.data[draw.covariates]
    covariance = np.diag([2, 1, 1, 3, 2, 0.25])
    covariance[:3, :3] = [[2, 1, -1], [1, 1, -0.5], [-1, -0.5, 1]]
    np.testing.assert_allclose(covariates.cov(), covariance, atol=0.06)
    np.testing.assert_allclose(covariates.mean(), [0, 0, 0, 0, 1, 0.5], atol=0.02)
    index = covariates @ [1, 2, -2, -1, -0.5, 1]
    np.testing.assert_allclose(ndtri(draw.propensity) * 30**0.5, index, atol=1e-6)


@pytest.mark.parametrize(
    ("outcome", "formula"),
    [
        ("linear", "x1 + x2 + x3 - x4 + x5 + x6"),
        ("nonlinear", "x1 + x2 + 0.2 * x3 * x4 - x5 ** 0.5"),
        ("quadratic", "(x1 + x2 + x5) ** 2"),
    ],
)
def test_hainmueller_outcomes_leave_standard_normal_noise(outcome, formula):
    data = hainmueller(N, outcome=outcome, effect=2).data
    noise = data.outcome - data.eval(formula) - 2 * data.treatment
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("design", [kang_schafer, hainmueller])
def test_the_true_propensity_is_calibrated(design):
    draw = design(N)
    residual = draw.data.treatment - draw.propensity
    assert residual.groupby(pd.qcut(draw.propensity, 10, labels=False)).mean().abs().max() < 0.015
    assert draw.data.treatment.mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("design", [kang_schafer, hainmueller])
def test_draws_are_seeded(design):
    assert design(seed=3).data.equals(design(seed=3).data)
    assert not design(seed=3).data.equals(design(seed=4).data)


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="positive integer"):
        kang_schafer(0)
    with pytest.raises(InputError, match="'quadratic'"):
        hainmueller(outcome="cubic")
