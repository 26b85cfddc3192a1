"""The default variance, against textbook special cases and by its coverage."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import Lasso
from sklearn.neighbors import KNeighborsClassifier

import cvxcausal as cc
from benchmarks.coverage import DESIGNS
from benchmarks.coverage.scoring import coverage
from benchmarks.coverage.worlds import World
from tests.study.data import COVARIATES, simulated

DATA = simulated().assign(one=1)
FIT = cc.balance(DATA, "treat", COVARIATES)


def notes(result):
    return " ".join(result.notes)


def counts(events, rows):
    """An unweighted study with these events among these rows, the treated first."""
    ill = np.concatenate([np.arange(n) < x for x, n in zip(events, rows, strict=True)])
    data = pd.DataFrame({"ill": ill, "treat": np.repeat([1, 0], rows), "one": 1})
    return cc.balance(data, "treat", ["one"])


def test_equal_weights_give_welchs_test():
    effect = cc.balance(DATA.head(25), "treat", ["one"]).effect("y")
    control, treated = (rows for _, rows in DATA.head(25).groupby("treat")["y"])
    welch = stats.ttest_ind(treated, control, equal_var=False)
    assert_allclose([effect.df, effect.p_value], [welch.df, welch.pvalue])
    assert_allclose(effect.conf_int(), welch.confidence_interval())
    assert_allclose(effect.mean_errors, [control.sem(), treated.sem()])


def test_equal_clusters_give_the_t_test_on_their_means():
    data = DATA.head(120).assign(school=np.arange(120) // 10).eval("treat = school < 5")
    effect = cc.balance(data, "treat", ["one"]).effect("y", cluster="school")
    means = data.groupby("school")["y"].mean()
    welch = stats.ttest_ind(means[:5], means[5:], equal_var=False)
    assert_allclose([effect.df, effect.p_value], [welch.df, welch.pvalue])


def test_calibration_gives_the_hc2_error_of_a_prediction():
    data = DATA.head(40)
    fit, at = cc.calibrate(data, data[["x", "z"]].mean()), np.r_[1, data[["x", "z"]].mean()]
    design = np.c_[np.ones(40), data[["x", "z"]]]
    hat = design @ np.linalg.pinv(design)
    influence = (
        at @ np.linalg.pinv(design) * (data["y"] - hat @ data["y"]) / (1 - hat.diagonal()) ** 0.5
    )
    assert_allclose(fit.mean("y").std_error, influence.std(ddof=0) * 40**0.5)


def test_a_survey_has_its_designs_degrees_of_freedom():
    effect = cc.calibrate(DATA, {"x": 0.1}).mean("y", DATA["clinic"], DATA["clinic"] % 4)
    assert effect.df == 40 - 4


def test_a_subpopulation_keeps_the_whole_design():
    inside = DATA["x"] > 0.3
    whole = cc.calibrate(DATA, {"one": 1}, "s").mean("y", None, "arm", "sandwich", by=inside)
    part = cc.calibrate(DATA, {"one": 1}, DATA["s"] * inside).mean("y", None, "arm", "sandwich")
    shares = DATA["s"] * inside / (DATA["s"] @ inside)
    by_stratum = (shares * (DATA["y"] - shares @ DATA["y"])).groupby(DATA["arm"])
    assert_allclose(part.std_error**2, by_stratum.var() @ by_stratum.size())
    assert_allclose(part.std_error, whole.to_frame()["std_error"].iloc[-1], 0.02)


def test_many_events_give_newcombes_published_interval():
    # Newcombe (1998), Table II: 56/70 against 48/80 is 0.0524 to 0.3339, with a normal quantile.
    effect = counts([56, 48], [70, 80]).effect("ill")
    level = 2 * stats.t.cdf(stats.norm.ppf(0.975), effect.df) - 1
    assert_allclose(effect.conf_int(level), [0.0524, 0.3339], atol=1e-4)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(0, 12), st.integers(0, 12)),
    st.tuples(st.integers(12, 60), st.integers(12, 400)),
    st.sampled_from(["difference", "risk_ratio", "odds_ratio"]),
)
def test_intervals_for_events_have_width_stay_in_range_and_match_their_test(events, rows, scale):
    effect = counts(events, rows).effect("ill", scale)
    (low, high), null = effect.conf_int(), float(scale != "difference")
    assert (-1 <= low < high <= 1) if scale == "difference" else (0 <= low < high)
    assert not (effect.estimate < low or effect.estimate > high)
    assert (effect.p_value < 0.05) == (not low <= null <= high)


def test_no_events_in_a_small_arm_is_no_evidence():
    fit = counts([0, 40], [40, 2000])
    assert all(fit.effect("ill", scale).p_value > 0.2 for scale in ("difference", "risk_ratio"))
    assert fit.effect("ill", variance="sandwich").p_value < 1e-6


@pytest.mark.parametrize("variance", ["corrected", "sandwich", "fixed"])
def test_an_arm_of_one_row_or_cluster_has_no_error(variance):
    central = DATA["x"].abs().nsmallest(6).index
    one_row = cc.balance(DATA.assign(treat=DATA.index == central[0]), "treat", ["x"])
    one_cluster = cc.balance(DATA.assign(treat=DATA["clinic"] == 3), "treat", ["x"])
    for effect, unit in (
        (one_row.effect("y", variance=variance), "row"),
        (one_cluster.effect("y", cluster="clinic", variance=variance), "cluster"),
    ):
        assert np.isfinite(effect.estimate) and f"is one {unit}" in notes(effect)
        assert np.isnan([effect.std_error, effect.p_value, *effect.conf_int()]).all()


def test_an_arm_that_the_terms_fit_exactly_has_no_error():
    data = pd.DataFrame(
        {"x": [-2, 2, -1, 0, 1, 0.5], "treat": [0, 0, 1, 1, 1, 1], "y": DATA["y"][:6]}
    )
    assert np.isnan(cc.balance(data, "treat", ["x"]).effect("y").std_error)


def test_rounding_noise_is_never_tested():
    effect = FIT.effect(2 * DATA["x"] + DATA["z"])
    assert np.isnan(effect.p_value) and "covariates determine" in notes(effect)
    scored = cc.inverse_propensity(DATA, "treat", COVARIATES, "logistic")
    assert "among the covariates" in notes(scored.effect("z"))
    assert "determine" not in notes(FIT.effect("y"))


@pytest.mark.parametrize("estimand", ["ATT", "ATE"])
def test_adjusting_removes_a_linear_outcomes_bias(estimand):
    outcome = DATA.eval("2 * treat + 3 * x - z")
    fit = cc.balance(DATA, "treat", COVARIATES, estimand, tolerance=0.1)
    effect, plain = fit.effect(outcome), fit.effect(outcome, adjust=False)
    assert_allclose(effect.estimate, 2)
    assert effect.unadjusted == plain.estimate > 2.2 and "unadjusted" in repr(effect)


def test_adjusting_exact_balance_changes_nothing():
    adjusted, plain = (FIT.effect("y", adjust=adjust).to_frame() for adjust in (True, None))
    assert_allclose(adjusted, plain, 1e-8)
    assert "unadjusted" not in repr(FIT.effect("y"))


def test_many_terms_are_adjusted_by_a_cross_fitted_lasso():
    world = World(200, 100, selection=0.5, intercept=0)
    data = world.draw(0).eval("y = untreated + treat + dose / 100")
    fit = cc.balance(data, "treat", world.covariates, tolerance=0.2)
    effect = fit.effect("y")
    assert abs(effect.estimate - 1) < 0.02 < 0.2 < effect.unadjusted - 1
    assert "cross-fitted" in notes(effect)
    assert "noise between folds" in notes(fit.effect("y", outcome_model=Lasso(0.1)))


def test_learned_scores_are_refitted_on_folds_that_keep_clusters_whole():
    data = DATA.head(60).loc[np.arange(60).repeat(5)].reset_index(names="school")
    by_row, by_school = (
        cc.inverse_propensity(
            data, "treat", ["x"], KNeighborsClassifier(20), clip=0.1, groups=groups
        )
        for groups in (None, "school")
    )
    assert not np.allclose(by_row.weights, by_school.weights)
    assert_allclose(*(fit.effect("y", cluster="school").to_frame() for fit in (by_row, by_school)))


@pytest.mark.parametrize("design", [{}, {"cluster": "clinic", "strata": "flag"}], ids=str)
def test_covariance_influence_and_errors_agree(design):
    fit = cc.balance(DATA, "arm", ["x"], "ATE", by="site")
    effect = pickle.loads(pickle.dumps(fit.effect("y", **design)))
    assert_allclose(np.diag(effect.vcov), effect.to_frame()["std_error"] ** 2)
    plain = fit.effect("y", variance="sandwich", **design)
    sums = plain.influence
    if design:
        sums = sums.groupby([DATA["flag"], DATA["clinic"]]).sum()
        sizes = sums.groupby(level=0).transform("size")
        sums = (sums - sums.groupby(level=0).transform("mean")).mul(
            (sizes / (sizes - 1)) ** 0.5, axis=0
        )
    assert_allclose(plain.vcov, sums.T @ sums, atol=1e-14)


def test_the_test_among_domains_is_welchs_analysis_of_variance():
    data = DATA.head(45)
    found = cc.calibrate(data, {"one": 1}).mean("y", by="colour").test().iloc[0]
    groups = data.groupby("colour")["y"]
    precision, df = 1 / groups.sem() ** 2, groups.size() - 1
    between = precision @ (groups.mean() - np.average(groups.mean(), weights=precision)) ** 2
    roughness = ((1 - precision / precision.sum()) ** 2 / df).sum()
    assert_allclose(found["statistic"], between / 2 / (1 + roughness / 4), 1e-3)
    assert_allclose(found["df_error"], 8 / (3 * roughness), 1e-3)


def test_the_joint_test_does_not_depend_on_the_reference():
    fit = cc.balance(DATA, "arm", ["x"], "ATE", by="site")
    first, last = (fit.effect("y", variance="sandwich", reference=r).test() for r in "ac")
    assert list(first.index) == ["no effect", "same in every group"] and list(first["df"]) == [2, 2]
    assert_allclose(first["p_value"], last["p_value"])
    assert FIT.effect("y").test().loc["no effect", "p_value"] == FIT.effect("y").p_value


def test_what_the_weights_leave_undone_is_named():
    rng = np.random.default_rng(0)
    nodes = rng.geometric(0.25, 3000) * (rng.random(3000) < 0.5)
    data = pd.DataFrame({"nodes": nodes, "treat": (nodes > 0) & (rng.random(3000) < 0.25)})
    fit = cc.balance(data, "treat", ["nodes"])
    for text in (notes(fit.effect(rng.normal(size=3000))), " ".join(fit.summary().split())):
        assert "still differ in nodes (KS" in text and "other's range of nodes" in text
    wrong = cc.inverse_propensity(DATA, "treat", COVARIATES, expit(0.05 * DATA["x"]))
    assert "imbalance in x (SMD 0.4" in notes(wrong.effect("y"))


def test_well_behaved_studies_stay_quiet():
    for seed in range(20):
        world = World(n=100 + 100 * seed)
        effect = cc.balance(world.draw(seed), "treat", world.covariates).effect("y")
        assert len(effect.notes) == 2


def test_many_domains_take_memory_in_the_rows_alone():
    data = simulated(20_000)
    fit = cc.calibrate(data, {"x": 0.1})
    tracemalloc.start()
    frame = fit.mean("y", by=data.index % 600).to_frame()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frame["std_error"].notna().all() and peak < 8 * 20_000 * 600


@pytest.mark.parametrize(
    "name",
    ["ATT, poor overlap", "ATT, 8 clusters", "Tolerance 0.05, 8 terms", "Events 2%, 60 treated"],
)
def test_default_intervals_cover(name):
    # Two and a half binomial SDs under 95% for 250 draws. The benchmark runs 2,000 of every design.
    score = coverage(DESIGNS[name], draws=250)
    assert score.coverage >= 91.5 and score.coverage > score.sandwich + 2 and score.width < 1.4
