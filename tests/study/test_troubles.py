"""Designs that trouble the users of other balancing packages."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cvxcausal as cc
from tests.study.data import COVARIATES, LALONDE, lalonde, simulated

DATA = simulated()


def numbers(fit, outcome="y", **options):
    return fit.effect(outcome, **options).to_frame()[["estimate", "std_error"]].to_numpy()


def refusal_with_a_tolerance_that_solves(data, treatment, covariates, **options):
    with pytest.raises(cc.InfeasibleError) as caught:
        cc.balance(data, treatment, covariates, **options)
    least = caught.value.min_tolerance
    assert f"tolerance={least:g}" in str(caught.value)
    for given in (least, float(f"{least:g}")):
        fit = cc.balance(data, treatment, covariates, **options | {"tolerance": given})
        assert fit.certificate.ok and fit.certificate.max_imbalance <= given + 1e-6
    with pytest.raises(cc.InfeasibleError):
        cc.balance(data, treatment, covariates, **options | {"tolerance": 0.98 * least})
    return caught.value


@pytest.mark.parametrize("estimand", ["ATT", "ATE"])
def test_a_cohort_outside_the_hull_is_named(estimand):
    shift = DATA["treat"] * DATA["site"].map({"north": 7, "south": 11})
    error = refusal_with_a_tolerance_that_solves(
        DATA.assign(x=DATA["x"] + shift), "treat", COVARIATES, by="site", estimand=estimand
    )
    assert "site=north" in str(error) and "'x'" in str(error) and error.terms[0] == "x"


def test_the_direction_proves_infeasibility():
    data = DATA.assign(x=DATA["x"] + 7 * DATA["treat"])
    error = refusal_with_a_tolerance_that_solves(data, "treat", ["x", "z"])
    gaps = data.query("treat == 0")[["x", "z"]] - data.query("treat == 1")[["x", "z"]].mean()
    assert (gaps @ error.direction > 0).all()


def test_an_arm_that_is_too_small_is_named():
    data = pd.concat([DATA.query("arm != 'c'"), DATA.query("arm == 'c'").head(4)])
    error = refusal_with_a_tolerance_that_solves(data, "arm", COVARIATES, estimand="ATE")
    assert "arm=c" in str(error)


@pytest.mark.parametrize("options", [{}, {"bounds": (0.2, 4)}, {"tolerance": {0: np.inf}}], ids=str)
def test_few_controls_and_many_shifted_covariates(options):
    treat = np.arange(130) >= 30
    x = np.random.default_rng(1).normal(size=(130, 15)) + 0.8 * treat[:, None]
    refusal_with_a_tolerance_that_solves(
        pd.DataFrame(x).assign(treat=treat), "treat", range(15), **options
    )


def test_a_dose_that_a_covariate_decides():
    data = DATA.assign(dose=DATA["x"] + 0.01 * DATA["dose"])
    options = {"treatment_type": "continuous", "bounds": (0.5, 2)}
    assert "correlation" in str(
        refusal_with_a_tolerance_that_solves(data, "dose", ["x"], **options)
    )


def test_a_level_only_among_the_treated_is_named():
    data = DATA.copy()
    data.loc[data.query("treat == 1").index[:3], "colour"] = "violet"
    assert "colour=violet" in str(refusal_with_a_tolerance_that_solves(data, "treat", COVARIATES))


@pytest.mark.parametrize("divergence", ["entropy", "quadratic"])
def test_a_level_only_among_the_controls_gets_no_weight(divergence):
    data, rows = DATA.copy(), DATA.query("treat == 0").index[:9]
    data.loc[rows, "colour"] = "violet"
    fit = cc.balance(data, "treat", COVARIATES, divergence=divergence)
    without = cc.balance(data.drop(rows), "treat", COVARIATES, divergence=divergence)
    assert (fit.weights[rows] == 0).all()
    assert_allclose(numbers(fit), numbers(without), 1e-8)
    assert fit.balance_table().loc["colour=violet", "sd_of"] == "all rows"
    assert divergence != "entropy" or "colour=violet" in repr(fit)


def test_binary_covariates_four_arms_and_singleton_cells():
    rng = np.random.default_rng(2)
    data = pd.DataFrame(rng.integers(2, size=(200, 3)), columns=["a", "b", "c"])
    data = data.assign(arm=np.tile(list("wxyz"), 50), rare=(np.arange(200) < 4).astype(int))
    fit = cc.balance(data, "arm", ["a", "b", "c", "rare"], "ATE")
    for _, rows in data.groupby("arm"):
        means = np.average(rows[["a", "b", "c", "rare"]], axis=0, weights=fit.weights[rows.index])
        assert_allclose(means, data[["a", "b", "c", "rare"]].mean(), atol=1e-10)
    assert list(fit.effect(rng.normal(size=200)).estimate.index) == ["x vs w", "y vs w", "z vs w"]


@pytest.mark.parametrize("estimand", ["ATT", "ATE"])
def test_redundant_columns_change_nothing(estimand):
    data = DATA.assign(copy=DATA["x"], tenth=0.1, mix=DATA["x"] - 3 * DATA["z"], one="only")
    clean = cc.balance(DATA, "treat", COVARIATES, estimand, sampling_weights="s")
    padded = [*COVARIATES, "copy", "tenth", "mix", "one", "x"]
    fit = cc.balance(data, "treat", padded, estimand, sampling_weights="s")
    assert_allclose(fit.weights, clean.weights, 1e-8)
    assert_allclose(numbers(fit), numbers(clean), 1e-8)


@pytest.mark.parametrize("options", [{}, {"moments": 3, "interactions": True}], ids=str)
@pytest.mark.parametrize(
    "recode",
    [
        lambda age: age + 10**10,
        lambda age: age * 1e10,
        lambda age: age * 1e-10,
        lambda age: pd.Timestamp("2020-01-01") + pd.to_timedelta(age, "D"),
        lambda age: pd.Timestamp("2020-01-01", tz="Asia/Tokyo") + pd.to_timedelta(age, "min"),
        lambda age: pd.to_timedelta(age, "h"),
    ],
)
def test_huge_values_and_timestamps_give_the_clean_result(recode, options):
    data, covariates = lalonde(), ["age", "educ", "married"]
    clean = cc.balance(data, "treat", covariates, **options)
    fit = cc.balance(data.assign(age=recode(data["age"])), "treat", covariates, **options)
    assert_allclose(fit.weights, clean.weights, 1e-5, 1e-8)
    # A mean near 1e10 is stored to 1e-6 years, and a year is worth hundreds of dollars.
    assert_allclose(numbers(fit, "re78"), numbers(clean, "re78"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"cluster": "clinic"}], ids=str)
def test_zero_sampling_weights_are_dropped_rows_that_stay_aligned(options):
    data = DATA.assign(s=DATA["s"].where(DATA["clinic"] > 3, 0))
    data.loc[data["s"] == 0, ["colour", "y"]] = "unseen", np.nan
    settings = {"estimand": "ATE", "sampling_weights": "s", "tolerance": 0.02}
    fit = cc.balance(data, "treat", COVARIATES, **settings)
    dropped = cc.balance(data.query("s > 0"), "treat", COVARIATES, **settings)
    pd.testing.assert_series_equal(fit.weights, dropped.weights.reindex(data.index, fill_value=0))
    assert_allclose(numbers(fit, **options), numbers(dropped, **options))


def test_the_scale_of_sampling_weights_changes_nothing():
    fits = [
        cc.balance(DATA, "treat", COVARIATES, sampling_weights=DATA["s"] * factor, tolerance=0.05)
        for factor in (1, 1e6)
    ]
    assert_allclose(fits[1].weights, 1e6 * fits[0].weights, 1e-8)
    assert_allclose(numbers(fits[1]), numbers(fits[0]), 1e-8)


def test_the_table_says_which_sd_it_divides_by():
    data = lalonde()
    treated, control = (data.query(f"treat == {level}")["age"] for level in (1, 0))
    expected = {
        "ATT": ("treat=1", treated.std()),
        "ATC": ("treat=0", control.std()),
        "ATE": ("arms pooled", np.sqrt((treated.var() + control.var()) / 2)),
    }
    for estimand, (whose, sd) in expected.items():
        fit = cc.balance(data, "treat", LALONDE, estimand)
        row = fit.balance_table().loc["age"]
        assert row["sd_of"] == whose and whose in fit.summary()
        assert_allclose(row["difference_before"], treated.mean() - control.mean())
        assert_allclose([row["sd"], row["smd_before"]], [sd, row["difference_before"] / sd])


@pytest.mark.parametrize("solver", ["clarabel", "ecos"])
def test_conic_solvers_give_the_same_study(solver):
    newton, conic = (cc.balance(DATA, "treat", COVARIATES, solver=s) for s in ("newton", solver))
    assert conic.solutions[0].stats.solver == solver and conic.weights.min() >= 0
    assert_allclose(conic.multipliers, newton.multipliers, atol=1e-4)
    assert_allclose(numbers(conic), numbers(newton), 1e-4)


def test_a_solver_without_the_cone_lists_those_that_work():
    with pytest.raises(cc.CvxCausalError, match="clarabel"):
        cc.balance(DATA, "treat", COVARIATES, solver="osqp")


def test_multipliers_are_derivatives_in_the_target():
    def objective(shift):
        data = DATA.assign(z=DATA["z"] + shift * DATA["treat"])
        return cc.balance(data, "treat", COVARIATES).solutions[0].objective

    slope = (objective(1e-5) - objective(-1e-5)) / 2e-5
    assert_allclose(cc.balance(DATA, "treat", COVARIATES).multipliers["z"], slope, 1e-6)
