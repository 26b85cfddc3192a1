"""The stack's plots show the numbers that independent code computes."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve

from cvxcausal import InputError, plots
from tests.propensity.learners import draw, quick_candidates, quick_stack

X, TREATED = draw()


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def model():
    names = [r"$\broken$", "<b>", "_tree"]
    candidates = dict(zip(names, quick_candidates().values(), strict=True))
    return quick_stack(candidates=candidates).fit(X, TREATED)


def test_bars_are_weights_in_order_of_loss(model, ax):
    assert plots.stack_weights(model, ax) is ax
    ax.figure.draw_without_rendering()
    losses = model.cv_losses_.sort_values()
    assert [label.get_text() for label in ax.get_yticklabels()] == losses.index.tolist()
    assert [bar.get_width() for bar in ax.patches] == model.weights_[losses.index].tolist()
    shown = [float(label.get_text()) for label in ax.child_axes[0].get_yticklabels()]
    np.testing.assert_allclose(shown, losses, atol=5e-5)


@pytest.mark.parametrize("as_array", [False, True])
def test_the_curve_matches_scikit_learn_and_scipy(model, ax, as_array):
    scores = model.cv_proba_[:, 1]
    given = (scores, TREATED) if as_array else (model, TREATED.sample(frac=1, random_state=0))
    assert plots.calibration_curve(*given, bins=5, ax=ax) is ax
    share, mean = calibration_curve(TREATED, scores, n_bins=5, strategy="quantile")
    line, _, (bars,) = ax.containers[0]
    np.testing.assert_allclose(line.get_xydata(), np.column_stack([mean, share]))
    interval = binomtest(round(60 * share[0]), 60).proportion_ci(method="wilson")
    np.testing.assert_allclose(bars.get_segments()[0][:, 1], interval)


def test_weights_enter_the_shares(ax):
    plots.calibration_curve([0.2, 0.4, 0.9], [0, 1, 1], [3, 1, 0], bins=1, ax=ax)
    np.testing.assert_allclose(ax.containers[0][0].get_xydata(), [[0.25, 0.25]])


def test_each_of_three_levels_gets_a_curve(ax):
    arm = np.array([r"$\a$", "b", "c"])[np.arange(len(X)) % 3]
    plots.calibration_curve(quick_stack().fit(X, arm), arm, ax=ax)
    ax.figure.draw_without_rendering()
    assert len(ax.containers) == 3


def test_bad_arguments_are_refused(model):
    for message, arguments in {
        "fitted StackedPropensity": {"scores": quick_stack()},
        "probabilities": {"scores": X.a},
        "one score for each row": {"scores": model.cv_proba_},
        "not a treatment level": {"level": 2},
        "fitted on the levels": {"treatment": TREATED + 1},
        "positive integer": {"bins": 0},
    }.items():
        with pytest.raises(InputError, match=message):
            plots.calibration_curve(**{"scores": model, "treatment": TREATED, **arguments})
