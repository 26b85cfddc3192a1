"""Each way of weighting against each question, judged by what must hold for all of them."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cvxcausal as cc
from tests.crossing.ways import DATA, QUESTIONS, WAYS, mean_or_effect

DIRECTION = np.random.default_rng(1).standard_normal(len(DATA))
MOVED = DATA.sample(frac=1, random_state=0).set_axis(np.arange(len(DATA)) % 50)
MOVED["y"] += 1e4
#: These deal rows into folds by position.
FOLDED = {"cv", "cv ridge by", "target censored cv", "stack"}
#: The errors of these take something as fixed that a refit moves: scores, kinks or an SD.
NOT_DERIVATIVES = {"stack", "l1", "sequence tolerance"}
BETWEEN_ARMS = {"risk ratio", "odds ratio", "outcome model", "survival"}


def refused(name, fit):
    """List the questions that have no answer under these weights."""
    if fit.treatment is None:
        return BETWEEN_ARMS | {"hazard ratio"}
    if fit.treatment == "dose":
        return BETWEEN_ARMS | {"domains", "rmst", "quantile", "total"}
    has_no_size = fit.estimand in ("ATO", "target ATE")
    has_no_model = name == "target table" or name.startswith("sequence")
    return {"domains", *["total"] * has_no_size, *["outcome model"] * has_no_model}


def answers(name, fit):
    for question, ask in QUESTIONS.items():
        if question in refused(name, fit):
            with pytest.raises(cc.InputError):
                ask(fit)
        else:
            yield question, ask(fit)


@pytest.mark.parametrize("name", WAYS)
def test_every_way_answers_every_question(name):
    fit, found = WAYS[name](DATA), {}
    for question, effect in answers(name, fit):
        frame = found[question] = effect.to_frame()
        assert np.isfinite(frame.to_numpy()).all(), question
        assert frame.estimate.between(frame.conf_low, frame.conf_high).all(), question

    mean, plain = found["mean"], mean_or_effect(fit, "y", variance="sandwich")
    if name not in NOT_DERIVATIVES:
        analysis, step = plain._found.analysis, 1e-4
        refits = (analysis.fit.refit(np.exp(k * step * DIRECTION)) for k in (1, -1))
        slopes = np.subtract(*(analysis.estimator.estimate(each).values for each in refits))
        assert_allclose(DIRECTION @ plain.influence.to_numpy(), slopes / (2 * step), 5e-3, 1e-4)
    if fit.treatment in ("a", "arm", "dose"):
        model = QUESTIONS["linear"](fit, variance="sandwich").to_frame().iloc[1:]
        if "focal" not in name:  # Its reference is not the first level.
            assert_allclose(model, plain.to_frame().iloc[: len(model)], 1e-3, 1e-6)
    if fit.treatment in ("a", "arm") and fit.estimand in ("ATT", "ATC", "ATE"):
        bounds = fit.sensitivity("y", 1)
        assert_allclose(
            bounds.iloc[:, 1:], mean.iloc[: len(bounds)].drop(columns=["std_error", "p_value"])
        )
    if name not in FOLDED and fit.treatment is not None:
        moved = WAYS[name](MOVED)
        for question in found.keys() & {"mean", "quantile", "total", "hazard ratio"}:
            assert_allclose(QUESTIONS[question](moved).to_frame(), found[question], 1e-4, 1e-5)
    copy = pickle.loads(pickle.dumps(fit))
    assert_allclose(mean_or_effect(copy, "y", variance="sandwich").to_frame(), plain.to_frame())
    assert fit.summary()


@pytest.mark.parametrize("name", ["by", "calibrated"])
def test_pooling_copies_changes_next_to_nothing(name):
    for question, effect in answers(name, WAYS[name](DATA)):
        own, pooled = effect.to_frame(), cc.pool([effect, effect]).to_frame()
        assert_allclose(pooled.iloc[:, :2], own.iloc[:, :2], err_msg=question)
        gaps = (pooled - own)[["conf_low", "conf_high"]].abs().max(axis=1)
        # Woodruff's limits give way to symmetric ones.
        most = 0.5 if question == "quantile" else 0.08
        assert (gaps < most * (own.conf_high - own.conf_low)).all(), question
