"""Single precision saves time on large data, and must cost no digits that were asked for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cvxcausal as cc
from cvxcausal.linalg.features import DenseFeatures
from cvxcausal.linalg.whitening import whiten


def planted(seed, n_rows, n_terms, offset=3.0, unit=1.0, tails=False):
    rng = np.random.default_rng(seed)
    z = rng.standard_t(3, (n_rows, n_terms)) if tails else rng.standard_normal((n_rows, n_terms))
    z[:, ::3] = z[:, ::3] > 0.5
    z = z[np.argsort(z[:, 1])] if seed % 2 else z
    weights = np.exp(z @ rng.normal(0, 0.5 / n_terms**0.5, n_terms))
    weights /= weights.sum()
    features = (z + offset) * unit * rng.uniform(0.1, 10, n_terms)
    return features, weights @ features, weights


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(12_000, 65), (4000, 70), (2500, 120)]),
    offset=st.sampled_from([0, 3, 100, 1500]),
    unit=st.sampled_from([1e-30, 1e-12, 1, 1e12, 1e40]),
    tails=st.booleans(),
    tolerance=st.sampled_from([0, 0, 0.02, 0.1]),
    accuracy=st.sampled_from([1e-6, 1e-8]),
)
def test_newton_reaches_its_goal_on_the_original_numbers(
    seed, shape, offset, unit, tails, tolerance, accuracy
):
    features, target, truth = planted(seed, *shape, offset, unit, tails)
    problem = cc.EntropyBalancing(features, target, tolerance=tolerance * features.std(axis=0))
    solution = cc.solve(problem, "newton", accuracy=accuracy)
    gaps = solution.weights @ (features - target) / features.std(axis=0)
    assert solution.stats.status == "converged"
    assert np.abs(gaps).max() < tolerance + accuracy / 20
    assert tolerance or np.abs(solution.weights - truth).sum() < accuracy


def test_most_passes_are_in_single_precision_and_the_last_is_exact(monkeypatch):
    features, _, _ = planted(0, 5000, 70)
    design = whiten(DenseFeatures(features), np.ones(len(features)))
    search, kinds, product = design.for_search(1e-8), [], DenseFeatures.matvec

    def noted(self, x):
        kinds[-1].add(self.values.dtype.name)
        return product(self, x)

    def respond(rows, scores):
        return np.exp(scores) / len(features), 0.0

    monkeypatch.setattr(DenseFeatures, "matvec", noted)
    end = np.linspace(-0.05, 0.05, 71)
    for step in range(1, 9):
        kinds.append(set())
        gradient = search.round_trip(point := end * (1 - 0.1**step), respond)[0]
    assert kinds.count({"float64"}) == 1
    assert kinds.count({"float32"}) == 7
    assert gradient == pytest.approx(design.round_trip(point, respond)[0], abs=1e-8)


def test_an_overflow_on_the_way_leaves_no_trace():
    features, _, _ = planted(1, 5000, 70)
    design = whiten(DenseFeatures(features), np.ones(len(features)))
    search, point = design.for_search(1e-8), np.full(71, 0.01)

    def respond(rows, scores):
        return np.exp(scores) / len(features), 0.0

    with np.errstate(all="ignore"):
        search.round_trip(point, lambda rows, scores: (np.full(len(scores), np.inf), 0.0))
        found, exact = (each.round_trip(point, respond)[0] for each in (search, design))
    assert found == pytest.approx(exact, abs=1e-12)


@pytest.mark.parametrize("size", [2, 10, 200])
def test_one_constant_combination_among_uncorrelated_terms_is_found(size):
    features = np.random.default_rng(size).standard_normal((3000, 200))
    shares = np.full(3000, 1 / 3000)
    assert whiten(DenseFeatures(features), shares, rough=True).rank == 200
    features[:, 0] = features[:, 1:size].sum(axis=1)
    assert whiten(DenseFeatures(features), shares, rough=True).rank == 199
