"""Rubin's rules, indirect comparisons and the stacked outcome model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logit
from sklearn.linear_model import LinearRegression

import cvxcausal as cc
from tests.study.test_sandwich import DATA

FITS = [
    cc.balance(DATA.assign(x=DATA.x + noise), "treat", ["x", "z"])
    for noise in np.random.default_rng(0).standard_normal((4, len(DATA)))
]


@pytest.mark.parametrize(("outcome", "scale"), [("y", "difference"), ("event", "risk_ratio")])
def test_pool_follows_barnard_and_rubin(outcome, scale):
    effects = [fit.effect(outcome, scale) for fit in FITS]
    link = np.log if scale == "risk_ratio" else np.array
    values, df = link([each.estimate for each in effects]), np.mean([each.df for each in effects])
    between = 1.25 * values.var(ddof=1)
    total = np.mean([each.std_error**2 for each in effects]) + between
    old, observed = 3 / (between / total) ** 2, (df + 1) / (df + 3) * df * (1 - between / total)
    expected = stats.t(old * observed / (old + observed), values.mean(), np.sqrt(total))
    pooled = cc.pool(effects)
    assert_allclose(link(pooled.conf_int()), expected.interval(0.95))
    assert_allclose(pooled.p_value, 2 * min(expected.cdf(0), expected.sf(0)))
    assert "4 imputations" in repr(pooled)


def test_pool_takes_regressions_and_normal_intervals():
    models = [fit.regress("y ~ treat", variance="sandwich") for fit in FITS]
    pooled = cc.pool(models)
    assert_allclose(pooled.estimate, np.mean([each.estimate for each in models], axis=0))
    assert np.isfinite(pooled.df["treat"])
    assert_allclose(cc.pool([models[0]] * 2).to_frame(), models[0].to_frame())


def test_a_pooled_share_stays_in_range():
    fit = cc.calibrate(DATA, {})
    low, high = cc.pool(fit.mean(np.arange(len(DATA)) < count) for count in (0, 1, 0)).conf_int()
    assert 0 <= low < high < 0.05


def test_pool_refuses_different_analyses():
    with pytest.raises(cc.InputError, match=r"'y' where effects\[1] has 'event'"):
        cc.pool([FITS[0].effect("y"), FITS[1].effect("event")])
    with pytest.raises(cc.InputError, match="two or more"):
        cc.pool([FITS[0].effect("y")])


def test_an_anchored_comparison_is_buchers():
    ours = FITS[0].effect("event", "odds_ratio", variance="sandwich")
    limits = np.exp(stats.norm(np.log(1.5), 0.2).interval(0.95))
    for theirs in ({"std_error": 0.2}, {"conf_int": tuple(limits)}):
        found = cc.indirect(ours, estimate=1.5, **theirs)
        assert_allclose(found.estimate, ours.estimate / 1.5)
        assert_allclose(found.std_error, np.hypot(ours.std_error, 0.2))
    assert repr(found).startswith("Anchored")


def test_an_unanchored_comparison_transforms_both_means():
    ours = cc.calibrate(DATA, {"x": 0.2}, target_size=100).mean("event")
    found, share = cc.indirect(ours, 0.4, 0.05, scale="odds_ratio"), ours.estimate
    assert_allclose(np.log(found.estimate), logit(share) - logit(0.4))
    assert_allclose(found.std_error, np.hypot(ours.std_error / (share - share**2), 0.05 / 0.24))
    assert found.df > ours.df


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"estimate": 1.5}, "std_error, or else"),
        ({"estimate": -0.3, "std_error": 0.1}, "ratio itself"),
        ({"estimate": 1.5, "std_error": -1}, "cannot be negative"),
        ({"estimate": 1.5, "conf_int": (2, 3)}, "must surround"),
        ({"estimate": 1.5, "std_error": 1, "scale": "difference"}, "Choose another"),
    ],
)
def test_bad_published_results(theirs, message):
    with pytest.raises(cc.InputError, match=message):
        cc.indirect(FITS[0].effect("event", "risk_ratio"), **theirs)


def test_the_stacked_outcome_model_keeps_clusters_whole(monkeypatch):
    seen, fit = [], cc.StackedRegressor.fit

    def spy(stack, X, y, weights, groups):
        fit(stack.set_params(candidates={"line": LinearRegression()}), X, y, weights, groups)
        seen.extend(set(groups[train]) & set(groups[test]) for train, test in stack.folds_)

    monkeypatch.setattr(cc.StackedRegressor, "fit", spy)
    options = {"cluster": np.arange(len(DATA)) % 20}
    effect = FITS[0].effect("y", outcome_model="stack", **options)
    assert seen == [set()] * 15
    line = FITS[0].effect("y", outcome_model=LinearRegression(), cross_fit=True, **options)
    assert_allclose(effect.estimate, line.estimate)
