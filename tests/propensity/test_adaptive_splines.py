"""Adaptive splines, on planted surfaces and on data that leave nothing to find."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cvxcausal.propensity.adaptive_splines import AdaptiveSplines

RNG = np.random.default_rng(0)
X, NEW, NOISE = RNG.normal(size=(1000, 30)), RNG.normal(size=(4000, 30)), RNG.normal(size=1000)


def surface(x):
    return 3 * x[:, 0].clip(0) + 2 * x[:, 1] * x[:, 2] + x[:, 3]


def test_it_finds_kinks_and_products_and_does_not_shrink_them():
    model = AdaptiveSplines().fit(X, surface(X) + NOISE)
    errors, is_high = model.predict(NEW) - surface(NEW), surface(NEW) > 4
    assert list(model.columns_) == [0, 1, 2, 3]
    assert errors.std() < 0.25 and abs(errors[is_high].mean()) < 0.15


def test_it_depends_on_no_unit_or_origin():
    y = surface(X) + NOISE
    moved = AdaptiveSplines().fit(1e6 + 1e3 * X, 1e-9 * y).predict(1e6 + 1e3 * NEW)
    assert_allclose(1e9 * moved, AdaptiveSplines().fit(X, y).predict(NEW), atol=1e-6)


def test_rows_without_weight_are_ignored():
    weights, y = np.arange(1000) % 3, surface(X) + NOISE
    kept = weights > 0
    expected = AdaptiveSplines().fit(X[kept], y[kept], weights[kept]).predict(NEW)
    assert_allclose(AdaptiveSplines().fit(X, y + 1e3 * ~kept, weights).predict(NEW), expected)


def test_a_far_row_gets_no_wild_prediction():
    y = surface(X) + NOISE
    assert AdaptiveSplines().fit(X, y).predict(np.full((1, 30), 1e9)) < y.max() + np.ptp(y) / 9


@pytest.mark.parametrize(
    ("x", "y"),
    [(X, NOISE), (X, 0 * NOISE + 3), (0 * X, NOISE), (X[:3], NOISE[:3])],
    ids=["noise", "flat outcome", "flat columns", "three rows"],
)
def test_with_nothing_to_find_it_predicts_the_mean(x, y):
    assert_allclose(AdaptiveSplines().fit(x, y).predict(NEW[:5]), y.mean())
