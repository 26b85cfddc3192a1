"""Kernel weights in a study: the gallery, R's results, and derivatives against replicates."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cvxcausal as cc
from tests.kernels.plain import distances, plain_weights, standardised
from tests.reference import OUTCOMES, load
from tests.study.data import simulated

DATA = simulated(90)
TERMS = ["x", "z", "flag"]
TREATED = DATA.treat.to_numpy() == 1
D = distances(standardised(DATA[TERMS]))
EVERYONE = np.ones(len(DATA))


def energy(data=DATA, treatment="treat", **options):
    return cc.balance(data, treatment, TERMS, **{"kernel": "energy", "tolerance": np.inf} | options)


def shares(fit):
    return (fit.weights / fit.weights.groupby(fit.groups).transform("sum")).to_numpy()


def test_gallery_energy_balancing():
    fit = cc.balance(DATA, "treat", TERMS, "ATE", kernel="energy", tolerance=np.inf)
    assert_allclose(shares(fit), plain_weights(-D, [TREATED, ~TREATED], EVERYONE)[0], atol=2e-7)


def test_gallery_kernel_optimal_matching():
    # The worst-case squared bias in the kernel's unit ball, plus the variance at a noise of 0.25.
    kernel = cc.Kernel("gaussian", bandwidth=1.5, dispersion=2 * 0.25)
    fit = cc.balance(DATA, "treat", TERMS, kernel=kernel, tolerance=np.inf)
    expected, _ = plain_weights(np.exp(-(D**2) / 4.5), [~TREATED], 1.0 * TREATED, 0.5)
    assert_allclose(shares(fit)[~TREATED], expected[~TREATED], atol=2e-7)


@pytest.mark.parametrize("estimand", ["ATT", "ATE"])
def test_weightit_on_lalonde(estimand):
    expected = OUTCOMES[f"lalonde_energy_{estimand.lower()}"]["results"]
    covariates = ["age", "educ", "married", "nodegree", "re74", "re75"]
    data = load("lalonde.csv")
    fit = cc.balance(data, "treat", covariates, estimand, kernel="energy", tolerance=np.inf)
    assert fit.certificate.ok
    assert_allclose(fit.effect("re78", adjust=False).estimate, expected["estimate"], 2e-3)
    assert_allclose(fit.ess, list(expected["ess"].values()), 2e-3)
    assert_allclose(fit.effect("re78").unadjusted, expected["estimate"], 2e-3)


def test_three_arms_share_a_program_and_the_default_keeps_means_exact():
    fit = cc.balance(DATA, "arm", TERMS, "ATE", kernel="energy")
    gaps = (DATA[TERMS] - DATA[TERMS].mean()).to_numpy()
    arms = [DATA.arm.to_numpy() == level for level in "abc"]
    expected, _ = plain_weights(-D, arms, EVERYONE, rules=lambda w, q: [gaps.T @ w == 0])
    assert_allclose(shares(fit), expected, atol=2e-7)
    assert fit.multipliers.shape == (3, 3)
    assert_allclose(fit.solutions["b"].weights, expected[arms[1]], atol=2e-7)


def test_the_atc_under_sampling_and_base_weights():
    fit = energy(estimand="ATC", sampling_weights="s", base_weights="q")
    s, x = DATA.s.to_numpy(), DATA[TERMS].to_numpy()
    matrix = -distances(x / np.sqrt(np.cov(x.T, aweights=s).diagonal()))
    expected, _ = plain_weights(matrix, [TREATED], s * ~TREATED, base=s * DATA.q.to_numpy())
    assert_allclose(shares(fit)[TREATED], expected[TREATED], atol=2e-7)
    assert_allclose(fit.weights[~TREATED], s[~TREATED])


def test_the_default_bandwidth_counts_the_terms_that_vary():
    options = {"data": DATA.assign(flag=1), "sampling_weights": "s", "focal": "b"}
    default = energy(treatment="arm", kernel="gaussian", **options)
    given = energy(treatment="arm", kernel=cc.Kernel("gaussian", np.sqrt(2)), **options)
    assert_allclose(default.weights, given.weights, atol=1e-9)


def test_censored_rows_stay_in_the_target():
    lost = np.arange(len(DATA)) % 7 == 0
    fit = energy(estimand="ATE", censored=lost)
    expected, _ = plain_weights(-D, [TREATED & ~lost, ~TREATED & ~lost], EVERYONE)
    assert_allclose(shares(fit), expected, atol=2e-7)


def test_cohorts_are_fitted_alone_and_row_order_is_immaterial():
    north = DATA[DATA.site == "north"]
    pooled, alone = energy(estimand="ATE", by="site"), energy(north[::-1], estimand="ATE")
    assert_allclose(pooled.weights[alone.weights.index], alone.weights, atol=1e-5)
    columns = ["estimate", "std_error"]
    own = pooled.effect("y").to_frame()[columns].iloc[1]
    assert_allclose(own, alone.effect("y").to_frame()[columns].iloc[0], 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"estimand": "ATE", "tolerance": {"x": 0, "z": 0.001, "flag": np.inf}, "bounds": (0.1, 4)},
        {"treatment": "arm", "focal": "b", "kernel": "gaussian", "sampling_weights": "s"},
        {"estimand": "ATE", "by": "site", "kernel": cc.Kernel(rank=10)},
        {"base_weights": cc.inverse_propensity(DATA, "treat", ["z"], propensity="logistic")},
        {"censored": np.arange(len(DATA)) % 7 == 0},
    ],
    ids=["att", "conditions", "arms", "cohorts", "chained", "censored"],
)
def test_the_pullback_is_the_derivative_of_refit(options):
    fit = energy(accuracy=1e-8, **options).fit
    on_weights, on_population, direction = np.random.default_rng(0).normal(size=(3, len(DATA)))

    def statistic(step):
        other = fit.refit(1 + step * direction)
        return other.weights @ on_weights + other.population @ on_population

    assert_allclose(fit.refit(EVERYONE).weights, fit.weights, atol=1e-6)
    influence = fit.pullback(on_weights[:, None], on_population[:, None])[:, 0]
    assert_allclose(influence @ direction, (statistic(1e-3) - statistic(-1e-3)) / 2e-3, 1e-4)


def test_a_replicate_drops_rows_and_keeps_exact_means():
    counts = np.random.default_rng(1).choice([0, 0.5, 1, 2], len(DATA))
    weights = energy(tolerance=0).fit.refit(counts).weights
    assert weights.min() == 0
    assert not weights[counts == 0].any()
    assert_allclose(weights[TREATED], counts[TREATED])
    assert_allclose((weights * (2 * TREATED - 1)) @ DATA[TERMS], 0, atol=1e-6)


@pytest.mark.parametrize("estimand", ["ATT", "ATE"])
def test_errors_count_the_noise_and_not_the_curvature_that_is_balanced(estimand):
    data, rng = simulated(400), np.random.default_rng(2)
    fit = energy(data, estimand=estimand)
    noise_sd = np.linalg.norm(shares(fit))
    errors = [fit.effect(rng.normal(size=400)).std_error for _ in range(300)]
    assert_allclose(np.sqrt(np.mean(np.square(errors))), noise_sd, 0.07)
    curved = np.sin(2 * data.x) + np.cos(data.z)
    linear_error = cc.balance(data, "treat", TERMS, estimand).effect(curved).std_error
    effect = fit.effect(curved)
    assert abs(effect.estimate) / 2 < effect.std_error < linear_error / 2


def test_every_variance_and_estimator_runs_and_agrees():
    data = simulated(300)
    fit = pickle.loads(pickle.dumps(energy(data)))
    error = fit.effect("y").std_error
    assert_allclose(fit.effect("y", variance="bootstrap", replicates=150).std_error, error, 0.25)
    assert_allclose(fit.effect("y", cluster="clinic").std_error, error, 0.3)
    assert 0.7 * error < fit.effect("y", variance="sandwich").std_error < error
    assert np.isfinite(fit.effect("event", "risk_ratio").conf_int()).all()
    assert np.isfinite(fit.quantile("y", 0.5).conf_int()).all()
    assert_allclose(fit.regress("y ~ treat").to_frame().estimate.iloc[1], fit.effect("y").estimate)
    frontier = fit.frontier([0, 1])
    assert frontier.max_imbalance[0] < 1e-6
    assert_allclose(frontier.ess[1], fit.ess[0], 1e-5)


def test_a_low_rank_study_says_what_is_certified():
    assert "approximation of rank 10" in " ".join(
        energy(kernel=cc.Kernel(rank=10)).certificate.statement
    )


def test_infeasible_means_are_explained_in_the_study_s_terms():
    data = DATA.assign(x=DATA.x + 9 * DATA.treat)
    with pytest.raises(cc.InfeasibleError, match="the arm treat=0") as caught:
        energy(data, tolerance=0)
    assert energy(data, tolerance=caught.value.min_tolerance).certificate.ok


@pytest.mark.parametrize(
    "options",
    [
        {"treatment": "dose", "treatment_type": "continuous"},
        {"divergence": "quadratic"},
        {"penalty": lambda v: v.imbalance[0]},
        {"target": DATA[TERMS].mean(), "estimand": "ATE"},
    ],
    ids=["dose", "divergence", "penalty", "target"],
)
def test_what_a_kernel_cannot_do_is_refused(options):
    with pytest.raises(cc.InputError, match="kernel"):
        energy(**options)
