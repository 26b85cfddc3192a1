"""Auxiliary conic solves whose optimality or infeasibility is verified in NumPy."""

import warnings
from typing import NamedTuple

import cvxpy as cp
import numpy as np

_OPTIONS = {
    "tol_gap_abs": 1e-13,
    "tol_gap_rel": 1e-13,
    "tol_feas": 1e-12,
    "max_step_fraction": 0.9,
    "accept_unknown": True,
}


class Verdict(NamedTuple):
    """The largest KKT residual (inf without a solution), and whether a Farkas ray held."""

    error: float
    infeasible: bool


def solve_checked(problem: cp.Problem) -> Verdict:
    """Solve with Clarabel, then test its point on ``min x'Px/2 + c'x, Ax + s = b, s in K``.

    An interior-point method keeps ``s`` and ``z`` inside their cones, which leaves the two linear
    conditions and complementarity to check.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the residuals replace cvxpy's advice on inaccuracy
        data, chain, inverse = problem.get_problem_data(cp.CLARABEL, solver_opts=dict(_OPTIONS))
        raw = chain.solve_via_data(problem, data, False, False, dict(_OPTIONS))
        try:
            problem.unpack_results(raw, chain, inverse)
        except cp.SolverError:
            return Verdict(np.inf, False)
    x, s, z = np.array(raw.x), np.array(raw.s), np.array(raw.z)
    pull = data["A"].T @ z
    if problem.status not in cp.settings.SOLUTION_PRESENT:
        return Verdict(np.inf, bool(np.abs(pull).max(initial=0) < -1e-7 * (data["b"] @ z)))
    slope = data["c"] + (data["P"] @ x if "P" in data else 0)
    primal = np.abs(data["A"] @ x + s - data["b"]).max(initial=0) / (1 + np.abs(x).max())
    dual = np.abs(slope + pull).max() / (1 + np.abs(slope).max())
    return Verdict(float(np.max([primal, dual, abs(s @ z) / (1 + abs(slope @ x))])), False)
