"""Results from R and from the textbook, at the layer of problems."""

import numpy as np
import pandas as pd
import pytest

import cvxcausal as cc
from tests.reference import CASES, load

KINDS = {
    "entropy": cc.EntropyBalancing,
    "raking": cc.EntropyBalancing,
    "l2": cc.QuadraticBalancing,
    "linear": cc.QuadraticBalancing,
}


def terms_of(case):
    data = load(case["data"])
    terms = pd.get_dummies(data[case["covariates"]], prefix_sep="=", columns=case["categorical"])
    return data, terms.astype(float)


def assert_weights(case, level, weights):
    results, tolerance = case["results"], case["tolerance"]["weights"]
    assert 1 / (weights @ weights) == pytest.approx(results["ess"][level], rel=tolerance)
    assert weights.max() == pytest.approx(results["max_weight"][level], rel=tolerance)
    first = results["first_weights"][level]
    np.testing.assert_allclose(weights[:5], first, rtol=tolerance, atol=tolerance / len(weights))


def solve_group(case, level, solver="auto"):
    data, terms = terms_of(case)
    options = case["options"]
    target = (terms[data.treat == 1] if options["estimand"] == "ATT" else terms).mean()
    tolerance = 0.0
    if options["tol_abs"]:
        tolerance = pd.Series(options["tol_abs"]).reindex(terms.columns, fill_value=np.inf)
    group = data.treat == level
    solution = cc.solve(KINDS[options["objective"]](terms[group], target, None, tolerance), solver)
    return solution, solution.weights @ data.re78[group]


@pytest.mark.parametrize(
    "name",
    [
        "lalonde_att",
        "nsw_cps_att",
        "lalonde_att_tols",
        "lalonde_ate_tols",
        "nsw_cps_att_tols",
        "lalonde_att_l2",
        "lalonde_att_l2_tols",
    ],
)
def test_balancing_matches_r(name):
    case = CASES[name]
    for level in (0, 1) if case["options"]["estimand"] == "ATE" else (0,):
        solution, mean = solve_group(case, level)
        assert_weights(case, str(level), solution.weights.to_numpy())
        expected = case["results"]["means"][str(level)]
        assert mean == pytest.approx(expected, rel=case["tolerance"]["estimate"])


def test_tolerances_reach_the_exact_optimum_where_r_stalled():
    data = load("nsw_cps.csv")
    _, mean = solve_group(CASES["nsw_cps_att_tols"], 0)
    assert data.re78[data.treat == 1].mean() - mean == pytest.approx(1227.184940, abs=1e-6)


def test_objective_and_multipliers_match_optweight():
    case = CASES["lalonde_att_l2_tols"]
    solution, _ = solve_group(case, 0)
    unit = 2 * 429 / 614  # it averages (w - 1)^2 over both groups; ours is half the controls' mean
    assert unit * solution.objective == pytest.approx(case["results"]["objective_value"], rel=1e-9)
    per_tols = unit * solution.multipliers.abs() * pd.Series(case["options"]["tol_abs"]) / 0.02
    by_covariate = per_tols.groupby(lambda term: term.split("=")[0]).sum()
    assert by_covariate.to_dict() == pytest.approx(case["results"]["duals"], rel=1e-6)


@pytest.mark.parametrize("name", ["apiclus1_linear_bounded", "apiclus1_raking_bounded"])
def test_bounded_calibration_matches_survey(name):
    case = CASES[name]
    data, terms = terms_of(case)
    totals = pd.Series(case["options"]["totals"])
    count = totals.pop("(count)")
    bounds = np.array(case["options"]["bounds"]) * data.pw.sum() / count
    problem = KINDS[case["options"]["objective"]](terms, totals / count, data.pw, bounds=bounds)
    assert_weights(case, "all", cc.solve(problem).weights.to_numpy())


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("lalonde_stack_simplex_logloss", cc.LogLossStacking),
        ("lalonde_stack_cc_nloglik", cc.LogitStacking),
        ("lalonde_stack_cc_ls", cc.SquaredErrorStacking),
    ],
)
def test_stacking_matches_r(name, kind, votes):
    case, (predictions, treatment) = CASES[name], votes
    if kind is cc.LogLossStacking:
        predictions = predictions.clip(0.001, 0.999)
    solution, results = cc.solve(kind(predictions, treatment)), case["results"]
    assert solution.weights.to_dict() == pytest.approx(
        results["raw_coef"], abs=case["tolerance"]["coef"]
    )
    assert solution.objective == pytest.approx(results["objective_value"], rel=1e-9)


def test_unbounded_quadratic_weights_are_those_that_ols_implies(lalonde):
    features, target = lalonde
    design = np.c_[np.ones(len(features)), features.iloc[:, :-1]]
    implied = np.r_[1, target.iloc[:-1]] @ np.linalg.pinv(design)
    found = cc.solve(cc.QuadraticBalancing(features, target, bounds=(-np.inf, np.inf))).weights
    assert implied.min() < 0
    np.testing.assert_allclose(found, implied, atol=1e-12)


@pytest.mark.parametrize(
    ("predictions", "weights", "expected"),
    [([0.3, 0.5, 0.8], [0.5, 0.3, 0.2], 0.46), ([0.25, 0.65], [0.75, 0.25], 0.35)],
)
def test_worked_mixtures(predictions, weights, expected):
    problem = cc.LogLossStacking([predictions], [1])
    assert problem.combine([predictions], weights) == pytest.approx([expected])


@pytest.mark.parametrize(
    ("predictions", "treatment", "weights", "loss"),
    [
        ([[0.55, 0.55], [0.65, 0.6546]], [1, 1], [1, 0], 0.5143),
        ([[0.55, 0.55], [0.65, 0.6546]], [1, 1], [0, 1], 0.5108),
        ([[0.8, 0.6], [0.7, 0.2]], [1, 0], [0.5, 0.5], (0.356675 + 0.597837) / 2),
        ([[0.8, 0.6], [0.7, 0.2]], [1, 0], [1, 0], 0.7136),
        ([[0.8, 0.6], [0.7, 0.2]], [1, 0], [0, 1], 0.3670),
        ([[0.8]], [1], [1], 0.2231),
    ],
)
def test_worked_losses(predictions, treatment, weights, loss):
    certificate = cc.LogLossStacking(predictions, treatment).certify(weights)
    assert certificate.objective == pytest.approx(loss, abs=5e-5)


def test_the_worked_pair_is_best_served_by_its_second_candidate():
    solution = cc.solve(cc.LogLossStacking([[0.8, 0.6], [0.7, 0.2]], [1, 0]))
    np.testing.assert_array_equal(solution.weights, [0, 1])
