"""The bootstrap: right, repeatable, and honest about replicates that fail."""

from unittest.mock import Mock

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cvxcausal as cc
from tests.study.data import COVARIATES, simulated

DATA = simulated(600)
FIT = cc.balance(DATA, "treat", COVARIATES, sampling_weights="s")


def draws(fit=FIT, **options):
    return fit.effect("y", variance="bootstrap", replicates=12, **options).replicates


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (FIT, {}),
        (FIT, {"outcome": DATA.eval("y + treat * sin(clinic) * 3"), "cluster": "clinic"}),
        (FIT, {"outcome": "event", "scale": "odds_ratio"}),
        (cc.balance(DATA, "arm", ["x"], "ATE", by="site", tolerance=0.02), {}),
        (cc.balance(DATA, "dose", ["x"], treatment_type="continuous"), {}),
        (cc.inverse_propensity(DATA, "treat", ["x"], "logistic", "ATO"), {}),
    ],
    ids=["att", "clusters", "odds", "cohorts", "dose", "logistic"],
)
def test_it_agrees_with_the_sandwich(fit, options):
    options = {"outcome": "y"} | options
    resampled = fit.effect(variance="bootstrap", replicates=250, **options).to_frame()
    sandwich = fit.effect(**options).to_frame()
    assert_array_equal(resampled["estimate"], sandwich["estimate"])
    # 250 replicates leave a relative SD of 4.5%.
    assert_allclose(resampled["std_error"], sandwich["std_error"], 0.18)


def test_a_replicate_is_the_analysis_of_resampled_rows():
    options = {"estimand": "ATE", "tolerance": 0.05, "base_weights": "q", "sampling_weights": "s"}
    data = DATA.sort_values("treat", kind="stable")
    rows = np.random.default_rng([7, 0]).integers(len(data), size=len(data) - 1)
    by_hand = cc.balance(data.iloc[rows], "treat", COVARIATES, **options).effect("y").estimate
    first = draws(cc.balance(data, "treat", COVARIATES, **options), random_state=7).iloc[0, 0]
    assert_allclose(first, by_hand, 1e-5)


def test_it_is_seeded_and_the_same_for_any_number_of_workers():
    assert draws().equals(draws())
    assert not draws().equals(draws(random_state=1))
    assert_allclose(draws(n_jobs=2), draws(), 1e-12)


def test_it_runs_on_a_dask_cluster_that_gets_the_study_once(monkeypatch):
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **settings) as cluster,
        distributed.Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        monkeypatch.setattr(client, "scatter", Mock(wraps=client.scatter))
        remote = draws(n_jobs=-1)
        executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(executed.values()) > 0
    assert client.scatter.call_count == 1
    assert_allclose(remote, draws(), 1e-12)


def with_rare_level(n_controls, n_treated):
    data = DATA.assign(rare=0)
    for level, count in enumerate((n_controls, n_treated)):
        data.loc[data.query(f"treat == {level}").index[:count], "rare"] = 1
    return cc.balance(data, "treat", ["x", "rare"])


def test_a_few_failures_are_counted_and_shown():
    effect = with_rare_level(3, 2).effect("y", variance="bootstrap", replicates=200)
    assert 0 < effect.failures < 30 and len(effect.replicates) == 200 - effect.failures
    assert f"{effect.failures} of 200 bootstrap replicates failed" in repr(effect)


def test_many_failures_are_an_error():
    with pytest.raises(cc.SolveError, match=r"of 100 bootstrap replicates failed.*'rare'"):
        with_rare_level(1, 8).effect("y", variance="bootstrap", replicates=100)


def test_losing_rank_is_no_failure():
    assert with_rare_level(1, 0).effect("y", variance="bootstrap", replicates=40).failures == 0


def test_own_terms_on_the_weights():
    data = DATA.head(150)
    capped = cc.balance(data, "treat", ["x"], constraints=lambda v: [v.weights <= 0.15])
    assert len(draws(capped)) == 12
    z = data.query("treat == 0")["z"].to_numpy()
    tied_to_rows = cc.balance(data, "treat", ["x"], constraints=lambda v: [v.weights @ z <= 3])
    assert len(draws(tied_to_rows)) == 12


def test_terms_keep_meaning_the_same_people():
    outcomes = DATA.query("treat == 0")["y"].to_numpy()
    barred = np.flatnonzero(outcomes > 1)
    terms = {"divergence": "quadratic", "constraints": lambda v: [v.weights[barred] == 0]}
    fit = cc.balance(DATA, "treat", ["z"], **terms)
    is_barred = DATA.eval("treat == 0 and y > 1")
    found = fit.effect(is_barred, variance="bootstrap", replicates=5).replicates
    assert_allclose(found, 0, atol=1e-6)


def test_percentile_intervals():
    effect = FIT.effect("event", "risk_ratio", variance="bootstrap", replicates=101)
    assert_allclose(
        effect.conf_int(0.9, "percentile"), effect.replicates.iloc[:, 0].quantile([0.05, 0.95])
    )
    with pytest.raises(cc.InputError, match="needs variance='bootstrap'"):
        FIT.effect("y").conf_int(method="percentile")


@pytest.mark.parametrize(
    ("options", "design"),
    [
        ({"estimand": "ATE", "base_weights": "q", "by": "site"}, {}),
        ({"divergence": "quadratic", "bounds": (0.1, 6)}, {"cluster": "clinic", "strata": "site"}),
        ({"divergence": "likelihood"}, {"cluster": "clinic"}),
    ],
)
def test_replicates_solved_together_equal_those_solved_one_by_one(options, design):
    def by(solver):
        fit = cc.balance(DATA, "treat", ["x"], sampling_weights="s", solver=solver, **options)
        return draws(fit, **design)

    assert_allclose(by("auto"), by("clarabel"), atol=1e-6)
