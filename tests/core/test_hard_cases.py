"""Instances whose answers are known without trusting any solver."""

import numpy as np
import pytest

import cvxcausal as cc
from benchmarks.hard_cases import balancing_cases, stacking_cases, stacking_gap


def assert_right(case, *route, **options):
    problem = cc.EntropyBalancing(case.features, case.target)
    if case.weights is not None:
        assert case.is_solved_by(cc.solve(problem, *route, **options).weights), case.family
        return
    with pytest.raises(cc.InfeasibleError) as caught:
        cc.solve(problem, *route, **options)
    assert ((case.features - case.target) @ caught.value.direction > 0).all(), case.family


@pytest.mark.parametrize("seed", range(5))
def test_auto_gets_every_case(seed):
    for case in balancing_cases(seed):
        assert_right(case)
    for case in stacking_cases(seed):
        solution = cc.solve(cc.LogLossStacking(case.predictions, case.treatment))
        assert stacking_gap(case, solution.weights) <= 1e-8, case.family


def test_clarabel_gets_the_primal():
    for case in balancing_cases(11):
        if case.family != "large":
            assert_right(case, "clarabel")
    for case in stacking_cases(11):
        if case.family != "large":
            solution = cc.solve(cc.LogLossStacking(case.predictions, case.treatment), "clarabel")
            assert stacking_gap(case, solution.weights) <= 1e-8, case.family


@pytest.mark.parametrize(("solver", "max_iter"), [("scs", 250), ("ecos", 30), ("newton", 4)])
def test_a_hurried_backend_is_right_or_refused(solver, max_iter):
    refused = 0
    for case in balancing_cases(12):
        if len(case.features) <= 2000:
            try:
                assert_right(case, solver, max_iter=max_iter)
            except cc.SolveError:
                refused += 1
    assert refused


def test_identical_candidates_share_their_weight():
    case = next(case for case in stacking_cases(0) if case.family == "duplicates")
    weights = cc.solve(cc.LogLossStacking(case.predictions, case.treatment)).weights
    assert weights[:2].sum() > 0
    np.testing.assert_array_equal(weights[:2], weights[4:])
