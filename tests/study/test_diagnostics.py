"""Tables, displays, pickling and plots."""

import pickle
import subprocess
import sys

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.stats import ks_2samp

import cvxcausal as cc
from tests.study.data import COVARIATES, simulated

plt.switch_backend("Agg")

DATA = simulated()
TREATED = DATA["treat"] == 1
FIT = cc.balance(DATA, "treat", COVARIATES)
FITS = {
    "att": FIT,
    "arms": cc.balance(DATA, "arm", COVARIATES, "ATE", by="site", tolerance=0.02),
    "dose": cc.balance(DATA, "dose", COVARIATES, treatment_type="continuous"),
    "survey": cc.calibrate(DATA, {"x": 0.1, "colour=red": 0.4}, DATA["s"] * (DATA["clinic"] > 1)),
    "inverse": cc.inverse_propensity(DATA, "treat", COVARIATES, "logistic"),
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_covariates_that_were_not_balanced():
    row = FIT.balance_table(["dose", "x"], moments=2).loc["dose"]
    treated, control = DATA["dose"][TREATED], DATA["dose"][~TREATED]
    gap = treated.mean() - np.average(control, weights=FIT.weights[~TREATED])
    assert not row["fitted"]
    assert_allclose(row["smd_after"], gap / treated.std())
    assert_allclose(row["ks_before"], ks_2samp(treated, control).statistic)
    assert_allclose(row["variance_ratio_before"], treated.var() / control.var())


def test_many_arms_show_the_largest_difference_and_cohorts_their_own():
    means = DATA.query("site == 'south'").groupby("arm")["x"].mean()
    row = FITS["arms"].balance_table(cohort="south").loc["x"]
    assert_allclose(abs(row["difference_before"]), np.ptp(means))
    assert_allclose(row["mean_before[b]"], means["b"])


def test_a_continuous_treatment_shows_correlations():
    table = FITS["dose"].balance_table()
    assert_allclose(table.loc["x", "correlation_before"], DATA["dose"].corr(DATA["x"]))
    assert_allclose(table["correlation_after"], 0, atol=1e-9)


def test_extreme_weights():
    heaviest = FIT.weights[~TREATED].nlargest(2)
    table = FIT.extreme_weights(2)
    assert table.index.equals(heaviest.index)
    assert_allclose(table["share"], heaviest / TREATED.sum())


def test_the_frontier_is_the_fit_at_each_tolerance():
    options = {"bounds": (0.7, 1.4)}
    path = cc.balance(DATA, "treat", COVARIATES, tolerance=1, **options).frontier([0, 0.4], "y")
    direct = cc.balance(DATA, "treat", COVARIATES, tolerance=0.4, **options)
    assert list(path["status"]) == ["infeasible", "certified"]
    assert_allclose(
        path.loc[1, ["ess", "estimate"]].astype(float), [direct.ess[0], direct.effect("y").estimate]
    )
    assert "No solution" in [t.get_text() for t in cc.plots.frontier(path).get_legend().get_texts()]


@pytest.mark.parametrize("name", FITS)
def test_results_pickle_and_say_what_is_not_proved(name):
    fit = pickle.loads(pickle.dumps(FITS[name]))
    effect = fit.mean("y") if name == "survey" else fit.effect("y")
    assert fit.weights.equals(FITS[name].weights)
    assert pickle.loads(pickle.dumps(effect)).to_frame().equals(effect.to_frame())
    for shown in (fit, fit.summary(), fit.certificate):
        assert "unmeasured confounding" in " ".join(repr(shown).split())
        assert "unmeasured confounding" in shown._repr_html_()
    with pytest.raises(AttributeError):
        fit.weights = None


def test_a_fit_with_lambdas_pickles():
    fit = cc.balance(
        DATA, "treat", "x + z", tolerance=np.inf, penalty=lambda v: cp.sum_squares(v.imbalance)
    )
    assert_allclose(
        pickle.loads(pickle.dumps(fit)).effect("y").conf_int(), fit.effect("y").conf_int()
    )


def test_names_stay_text():
    names = {"x": r"$\bad{$", "y": "<script>y", "treat": r"_<b>$\no$"}
    data = DATA.rename(columns=names).replace({"red": r"<i>$\red$"})
    fit = cc.balance(data, names["treat"], [names["x"], "colour"], "ATE", tolerance=0.01)
    for shown in (fit, fit.summary(), fit.certificate, fit.effect(names["y"])):
        assert not any(tag in shown._repr_html_() for tag in ("<b>", "<i>", "<script>"))
    assert "&lt;i&gt;" in fit.summary()._repr_html_()
    plots = cc.plots
    drawn = [plot(fit) for plot in (plots.love, plots.multipliers, plots.weights, plots.overlap)]
    drawn += [plots.distribution(fit, name) for name in (names["x"], "colour")]
    for ax in drawn:
        ax.figure.canvas.draw()
    assert names["x"] in [label.get_text() for label in drawn[0].get_yticklabels()]
    assert drawn[3].get_legend().get_texts()[0].get_text() == names["treat"] + "=0"


@pytest.mark.parametrize("name", FITS)
def test_plots_draw_on_the_axes_given(name):
    fit, plots = FITS[name], cc.plots
    calls = [plots.love, plots.weights, lambda fit, ax: plots.distribution(fit, "z", ax)]
    calls += [plots.overlap] if name in ("att", "arms", "inverse") else []
    calls += [plots.multipliers, plots.frontier] if name != "inverse" else []
    for call in calls:
        ax = Figure().subplots()
        assert call(fit, ax) is ax and ax.has_data()


def test_plots_show_the_fits_numbers():
    smd = FIT.balance_table()["smd_before"].abs().sort_values(ascending=False)
    ax = cc.plots.love(FIT)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(smd.index)
    assert_allclose(ax.lines[0].get_xdata(), smd)
    before, after, treated = (
        line.get_xdata() for line in cc.plots.distribution(FIT, "colour").lines
    )
    assert_allclose(before, DATA["colour"][~TREATED].value_counts(normalize=True).sort_index())
    assert_allclose(after, treated)
    assert cc.plots.weights(FIT).patches[0].get_data().values.sum() == (~TREATED).sum()


@pytest.mark.parametrize("plot", ["love", "multipliers"])
def test_sixty_labels_do_not_overlap(plot):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 60))).add_prefix("covariate ")
    fit = cc.balance(data.assign(treat=data.index % 3 == 0), "treat", data.columns)
    ax = getattr(cc.plots, plot)(fit)
    ax.figure.canvas.draw()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(boxes) == 60 and not any(map(lambda a, b: a.overlaps(b), boxes, boxes[1:]))
    assert ax.get_yticklabels()[0].get_fontsize() >= 8


def test_a_study_loads_only_what_it_uses():
    code = (
        "import sys, cvxcausal as cc;"
        "cc.balance(cc.datasets.nhefs(), 'qsmk', ['age']).effect('wt82_71');"
        "print([name for name in ('sklearn', 'matplotlib', 'formulaic') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_notes_speak_of_imbalance_only_where_some_is_left():
    capped = cc.balance(DATA, "treat", ["x"], constraints=lambda v: [v.weights <= 0.05])
    assert "imbalance" not in " ".join(capped.notes + capped.effect("y", variance="fixed").notes)
    untouched = cc.balance(DATA, "treat", ["x"], tolerance=5)
    assert "has not moved the weights" in " ".join(untouched.notes)
    gap = untouched.certificate.max_imbalance
    assert f"x (SMD {gap:.2g})" in " ".join(untouched.effect("y").notes)
    assert "does not allow for that bias" in " ".join(untouched.effect("y", adjust=False).notes)


def test_the_frontier_leaves_freed_terms_free():
    fit = cc.balance(
        DATA.assign(only=DATA["treat"]), "treat", ["x", "only"], tolerance={"only": np.inf}
    )
    assert_allclose(fit.frontier([0])["ess"], cc.balance(DATA, "treat", ["x"]).ess[0])


def test_a_love_plot_compares_fits():
    rough = cc.inverse_propensity(DATA, "treat", COVARIATES, "logistic", "ATT")
    ax = cc.plots.love({"exact": FIT, "logistic": rough}, Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().get_texts()][1:] == ["exact", "logistic"]
    assert_allclose(sorted(ax.lines[2].get_xdata()), sorted(rough.certificate.imbalance.abs()))


@pytest.mark.parametrize("name", ["love", "weights", "multipliers", "overlap", "frontier"])
def test_plots_say_what_they_take(name):
    with pytest.raises(cc.InputError, match="Cannot plot a list"):
        getattr(cc.plots, name)([FIT])


@pytest.mark.parametrize(("treatment", "suffix"), [("qsmk", ""), ("exercise", "[1 vs 0]")])
def test_a_frontier_has_the_effects_own_interval(treatment, suffix):
    options = (
        {"tolerance": 0.05, "treatment_type": "categorical"} if suffix else {"tolerance": 0.05}
    )
    fit = cc.balance(cc.datasets.nhefs()[::8], treatment, ["age", "wt71"], "ATE", **options)
    (line,) = fit.frontier([0.05], "death").to_dict("records")
    limits = np.atleast_2d(fit.effect("death").conf_int())[0]
    assert [line[f"conf_low{suffix}"], line[f"conf_high{suffix}"]] == pytest.approx(limits)


@pytest.mark.parametrize("kind", ["normal", "heavy", "ties"])
@pytest.mark.parametrize("n_rows", [600, 30_000])
@pytest.mark.parametrize("focal", [None, 2])
def test_ks_among_many_arms_is_the_largest_of_the_compared_pairs(kind, n_rows, focal):
    rng = np.random.default_rng(4)
    arm = rng.integers(5, size=n_rows)
    x = rng.standard_normal(n_rows) + 0.1 * arm
    x = x.round(1) if kind == "ties" else np.exp(3 * x) if kind == "heavy" else x
    data, estimand = pd.DataFrame({"x": x, "arm": arm.astype(str)}), "ATT" if focal else "ATE"
    data["arm"] = "level " + data["arm"]
    fit = cc.balance(data, "arm", ["x"], estimand, focal=focal and f"level {focal}", tolerance=1)
    pairs = [(a, b) for a in range(5) for b in range(a) if focal in (None, a, b)]
    expected = max(ks_2samp(x[arm == a], x[arm == b]).statistic for a, b in pairs)
    assert fit.balance_table().loc["x", "ks_before"] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["normal", "heavy", "ties", "outlier", "nested"])
def test_ks_on_many_rows_is_that_of_the_weighted_distribution_functions(kind):
    rng = np.random.default_rng(3)
    treat = rng.random(40_000) < 0.4
    normal = rng.standard_normal(len(treat)) + 0.1 * treat
    x = {
        "normal": normal,
        "heavy": np.exp(3 * normal),
        "ties": normal.round(1),
        "outlier": np.r_[1e12, normal[1:]],
        "nested": normal.round() + 1e-9 * treat,
    }[kind]
    data = pd.DataFrame({"x": x, "treat": treat})
    weights = rng.exponential(size=len(x))
    table = cc.with_weights(data, "treat", ["x"], weights, estimand="ATE").balance_table()
    assert table.loc["x", "ks_before"] == pytest.approx(ks_2samp(x[treat], x[~treat]).statistic)
    by_value = pd.Series(weights).groupby([x, treat]).sum().unstack(fill_value=0)
    functions = by_value.cumsum() / by_value.sum()
    assert table.loc["x", "ks_after"] == pytest.approx(
        (functions[True] - functions[False]).abs().max()
    )
