"""A certificate can fail, and nothing that a solver says can stop it."""

import contextlib
import dataclasses
import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import null_space

import cvxcausal as cc


def feasible_detour(features, weights, size):
    """Other weights with the same sum and means."""
    move = null_space(np.c_[np.ones(len(features)), features].T * weights)[:, 0] * weights
    return weights + size * move / np.abs(move).sum()


@pytest.mark.parametrize(
    "kind", [cc.EntropyBalancing, cc.QuadraticBalancing, cc.LikelihoodBalancing]
)
def test_perturbed_balancing_answers_are_refused(kind, small):
    problem = kind(*small)
    solution = cc.solve(problem)
    weights, multipliers = solution.weights, solution.multipliers
    assert "balance" in problem.certify(0.999 * weights + 0.001 / len(weights)).failures
    assert "total" in problem.certify(1.001 * weights).failures
    assert "stationarity" in problem.certify(weights, 1.01 * multipliers).failures
    assert not problem.certify(weights, -multipliers).ok
    detour = problem.certify(feasible_detour(small[0], weights, 1e-3))
    assert detour.max_imbalance < 1e-12
    assert "stationarity" in detour.failures
    assert "REFUSED" in repr(detour)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tolerance": np.inf, "constraints": lambda v: [cp.norm(v.imbalance) <= 0.05]},
        {"penalty": lambda v: 20 * cp.sum_squares(v.weights)},
    ],
)
def test_the_gap_bounds_the_true_excess(settings, small):
    problem = cc.EntropyBalancing(*small, **settings)
    solution = cc.solve(problem)
    certificate = problem.certify(feasible_detour(small[0], solution.weights, 0.01))
    excess = certificate.objective - solution.objective
    assert 1e-5 < excess <= certificate.duality_gap + 1e-9
    assert "gap" in certificate.failures


def test_breaches_of_bounds_and_own_constraints_are_seen(small):
    free = cc.solve(cc.EntropyBalancing(*small)).weights
    assert "bounds" in cc.EntropyBalancing(*small, bounds=(0.5, 3)).certify(free).failures
    capped = cc.EntropyBalancing(*small, constraints=lambda v: [v.weights <= 0.9 * free.max()])
    assert "own constraints" in capped.certify(free).failures


def test_nearly_collinear_terms_cannot_hide_imbalance(rng):
    x, noise = rng.standard_normal((2, 2000))
    features = np.c_[x, x + 1e-6 * noise]
    weights = np.exp(0.3 * noise) / np.exp(0.3 * noise).sum()
    only_first = cc.solve(cc.EntropyBalancing(x, [weights @ x])).weights
    certificate = cc.EntropyBalancing(features, weights @ features).certify(only_first)
    assert certificate.max_imbalance < 1e-6
    assert "joint balance" in certificate.failures


@pytest.mark.parametrize("kind", [cc.LogLossStacking, cc.LogitStacking, cc.SquaredErrorStacking])
def test_perturbed_stacking_answers_are_refused(kind, votes):
    problem = kind(*votes)
    solution = cc.solve(problem)
    nudged = problem.certify(0.99 * solution.weights + 0.01 / 6)
    assert "gap" in nudged.failures
    assert 0 < nudged.objective - solution.objective <= nudged.duality_gap
    assert not problem.certify(solution.weights, solution.multipliers + 1e-3).ok
    assert not problem.certify(solution.weights, 0 * solution.multipliers).ok
    assert "bounds" in problem.certify([-0.1, 0.1, 0, 0.5, 0, 0.5]).failures


@pytest.mark.parametrize("form", ["primal", "dual"])
@pytest.mark.parametrize("solver", ["newton", "clarabel", "scs", "ecos"])
def test_a_solver_stopped_early_is_refused(solver, form, lalonde, votes):
    for problem in (cc.EntropyBalancing(*lalonde), cc.LogLossStacking(*votes)):
        with pytest.raises(cc.SolveError, match=solver) as caught:
            cc.solve(problem, solver, form, max_iter=1)
        returned = caught.value.solution
        assert returned is None or not returned.certificate.ok


class Scripted(cc.Solver):
    def __init__(self, weights):
        self.weights = weights

    def run(self, problem, form, accuracy):
        return cc.Run(cc.Answer(self.weights), "optimal")


def test_a_status_of_optimal_counts_for_nothing(small):
    with pytest.raises(cc.SolveError, match="said 'optimal'") as caught:
        cc.solve(cc.EntropyBalancing(*small), Scripted(np.full(150, 1 / 150)))
    assert caught.value.solution.certificate.max_imbalance > 0.1
    assert pickle.loads(pickle.dumps(caught.value)).stats.verdict == "refused"


def test_rounding_noise_is_cleaned_before_the_certificate_decides(lalonde):
    problem = cc.QuadraticBalancing(*lalonde)
    exact = cc.solve(problem).weights.to_numpy()
    cleaned = cc.solve(problem, Scripted(np.where(exact == 0, -1e-10, exact))).weights
    assert cleaned.min() == 0
    np.testing.assert_allclose(cleaned, exact, atol=1e-9)


def test_solutions_are_immutable_labelled_and_pickle(lalonde):
    solution = cc.solve(cc.EntropyBalancing(*lalonde))
    assert solution.weights.index.equals(lalonde[0].index)
    assert solution.multipliers.index.equals(lalonde[0].columns)
    with pytest.raises(dataclasses.FrozenInstanceError):
        solution.weights = None
    with pytest.raises(ValueError, match="read-only"):
        solution.weights.to_numpy()[0] = 1
    with pytest.raises(TypeError):
        solution.duals["total"] = 0
    assert repr(pickle.loads(pickle.dumps(solution))) == repr(solution)


@pytest.mark.parametrize(("negative", "ok"), [(-1e-13, True), (-1e-4, False)])
def test_a_negative_weight_is_judged_by_its_size(negative, ok):
    features = np.array([[0.0], [1.0], [2.0], [400.0]])
    problem = cc.EntropyBalancing(features, [0.5])
    weights = cc.solve(problem).weights + np.array([-negative, 0, 0, negative])
    certificate = problem.certify(weights)
    assert weights.min() < 0
    assert np.isfinite(certificate.duality_gap)
    assert certificate.ok == ok == ("bounds" not in certificate.failures)


def test_scaling_a_series_in_place_leaves_the_solution_as_it_was(small):
    solution = cc.solve(cc.EntropyBalancing(pd.DataFrame(small[0]), small[1]))
    for held in (solution, pickle.loads(pickle.dumps(solution))):
        for series in (held.weights, held.duals["balance"]):
            with contextlib.suppress(ValueError):  # pandas 2 refuses; pandas 3 swaps the data
                series *= 0
        assert held.weights.sum() == pytest.approx(1)
        assert held.duals["balance"].all()
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(held.multipliers)[0] = 0
