"""Working sets, secant steps and followed paths must change nothing but the time."""

from itertools import product

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import linprog

import cvxcausal as cc
from cvxcausal.solvers.tolerance_path import solve_tolerances

KINDS = [cc.EntropyBalancing, cc.QuadraticBalancing, cc.LikelihoodBalancing]


def wide(n_rows, n_terms, seed=0):
    """Correlated terms of mixed scale, one of them twice, and a target that a few of them move."""
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((n_rows, n_terms))
    features[:, 1:] += 0.6 * features[:, :-1]
    tilt = np.exp(features[:, :5].sum(axis=1) / 5)
    features = (features + 3) * 10.0 ** rng.integers(-2, 3, n_terms)
    features[:, -1] = features[:, 0]
    return features, tilt @ features / tilt.sum(), features.std(axis=0)


def assert_entropy_optimum(weights, theta, features, target, tolerance, ridge=0.0):
    sd = features.std(axis=0)
    tilt = np.exp((features - target) @ theta)
    np.testing.assert_allclose(weights, tilt / tilt.sum(), rtol=1e-5)
    gap = (weights @ features - target) / sd + ridge * theta * sd
    assert (np.abs(gap) <= tolerance / sd + 1e-6).all()
    np.testing.assert_allclose(
        gap[theta != 0], (-np.sign(theta) * tolerance / sd)[theta != 0], atol=1e-6
    )


@pytest.mark.parametrize(("tolerance", "ridge"), [(0.05, 0), (0, 0.1), (0.03, 0.01)])
def test_more_terms_than_rows_meet_the_optimality_conditions(tolerance, ridge):
    features, target, sd = wide(300, 1500)
    tolerance = tolerance * sd * (np.arange(1500) != 7)
    found = cc.solve(
        cc.EntropyBalancing(features, target, tolerance=tolerance, ridge=ridge), "newton"
    )
    assert_entropy_optimum(found.weights, found.multipliers, features, target, tolerance, ridge)
    assert found.problem.certify(found.weights).ok
    assert not found.problem.certify(0.99 * found.weights + 0.01 / 300).ok


@pytest.mark.parametrize("extra", [False, True])
def test_a_box_or_ball_of_the_users_is_only_a_start(extra):
    features, target, sd = wide(2700, 100)

    def solve(rule):
        def constraints(v):
            return [rule(v.imbalance), *[v.imbalance[2] == 0] * extra]

        return cc.solve(cc.EntropyBalancing(features, target, None, np.inf, None, constraints))

    box, tolerance = (
        solve(lambda u: cp.abs(u) <= 0.05),
        0.05 * sd * (np.arange(100) != 2 if extra else 1),
    )
    assert box.objective == pytest.approx(
        cc.solve(cc.EntropyBalancing(features, target, None, tolerance)).objective, abs=1e-7
    )
    ball, unrecognised = solve(lambda u: cp.norm(u) <= 0.3), solve(lambda u: cp.norm(2 * u) <= 0.6)
    assert ball.objective == pytest.approx(unrecognised.objective, abs=1e-7)


def test_every_point_of_a_path_meets_the_optimality_conditions():
    features, target, sd = wide(400, 900)
    boxes = [each * sd for each in np.geomspace(0.03, 0.6, 45)]
    path = list(solve_tolerances(cc.EntropyBalancing(features, target), boxes))
    assert [place for place, _, _ in path] == list(range(44, -1, -1))
    for place, _, found in path:
        assert_entropy_optimum(found.weights, found.multipliers, features, target, boxes[place])
        assert found.multipliers[0] == pytest.approx(found.multipliers[-1], abs=1e-9)


@pytest.mark.parametrize(
    ("kind", "trouble"),
    [*product(KINDS, ["none", "bounds", "zero base", "exact and free"]), (KINDS[0], "huge code")],
)
def test_a_path_matches_separate_solves(kind, trouble):
    features, target, sd = wide(1000, 90, seed=1)
    settings, shape = {}, np.ones(90)
    if trouble == "huge code":
        features[3, 2] = 999999999
    if trouble == "exact and free":
        shape[:4] = 0, 0, np.inf, 0
    settings["bounds"] = (0.1, 6) if trouble == "bounds" else None
    settings["base_weights"] = np.arange(1000) % 4 if trouble == "zero base" else None
    problem, boxes = (
        kind(features, target, **settings),
        [t * shape * sd for t in np.geomspace(0.5, 0.05, 24)],
    )
    for place, _, found in list(solve_tolerances(problem, boxes))[3::10]:
        alone = cc.solve(problem.with_tolerance(boxes[place]))
        assert np.abs(found.weights - alone.weights).sum() < 1e-5
        assert problem.with_tolerance(boxes[place]).certify(found.weights, found.multipliers).ok


def test_a_study_reads_its_frontier_from_the_certificates():
    data, terms = cc.datasets.nhefs(), ["age", "wt71", "smokeyrs"]
    path = cc.balance(data, "qsmk", terms, "ATE", by="sex").frontier([0.02, 0.1, 0.05], "wt82_71")
    for line in path.itertuples():
        fit = cc.balance(data, "qsmk", terms, "ATE", by="sex", tolerance=line.tolerance)
        assert line.ess == pytest.approx(fit.weight_table()["ess"].sum())
        assert line.max_imbalance == pytest.approx(line.tolerance, rel=0.5)
        assert line.estimate == pytest.approx(fit.effect("wt82_71").estimate)


@pytest.mark.parametrize("shape", [(150, 60), (40, 300), (1300, 35)])
@pytest.mark.parametrize("bounds", [None, (0.5, 2)])
def test_min_tolerance_on_many_terms_is_the_linear_programs(shape, bounds):
    rng, (n, p) = np.random.default_rng(2), shape
    features, target = rng.standard_normal(shape), rng.standard_normal(p)
    with pytest.raises(cc.InfeasibleError) as caught:
        cc.solve(cc.EntropyBalancing(features, target, bounds=bounds))
    gaps = ((features - target) / features.std(axis=0)).T
    limits = [(0, None) if bounds is None else np.divide(bounds, n)] * n + [(0, None)]
    rows = np.c_[np.r_[gaps, -gaps], -np.ones(2 * p)]
    least = linprog(
        np.eye(n + 1)[n], rows, np.zeros(2 * p), [np.arange(n + 1) < n], [1], limits
    ).fun
    assert least < caught.value.min_tolerance[0] / features[:, 0].std() < 1.003 * least
    assert (
        caught.value.cause == "bounds" or ((features - target) @ caught.value.direction > 0).all()
    )


@pytest.mark.parametrize("seed", range(4))
def test_tall_likelihood_weights_near_their_pole_take_few_steps_on_all_rows(seed):
    rng = np.random.default_rng(seed)
    features = np.exp(0.75 * rng.standard_normal((60_000, 6)))
    scores = features @ rng.normal(size=6)
    planted = 1 / (1.001 * scores.max() - scores)
    planted /= planted.sum()
    solution = cc.solve(cc.LikelihoodBalancing(features, planted @ features), "newton")
    assert np.abs(solution.weights - planted).sum() < 1e-6
    assert solution.stats.iterations <= 5


@pytest.mark.parametrize("seed", range(2))
def test_a_path_needs_about_three_steps_for_each_tolerance(seed):
    features, target, sd = wide(3000, 60, seed)
    problem = cc.EntropyBalancing(features, target, tolerance=sd)
    path = list(solve_tolerances(problem, [each * sd for each in np.geomspace(0.3, 0.01, 100)]))
    assert {status for _, status, _ in path} == {"certified"}
    assert sum(solution.stats.iterations for _, _, solution in path) < 330


@pytest.mark.parametrize("twin", [False, True])
def test_min_tolerance_on_a_large_matrix_is_the_planted_one(twin):
    # The rows lie below a plane and the first few on it, so the nearest mean is known.
    rng = np.random.default_rng(0)
    features, signs = rng.standard_normal((2600, 200)), rng.choice([-1.0, 1.0], 200)
    if twin:
        features[:, -1], signs[-1] = features[:, 0], signs[0]
    heights = features @ signs
    features -= np.outer(np.where(np.arange(2600) < 300, heights, heights.clip(0)), signs / 200)
    target = features[:300].mean(axis=0) + 0.2 * signs
    problem = cc.EntropyBalancing(features, target, scale=np.ones(200))
    assert 0.2 < problem.min_tolerance() < 0.2 * 1.002
