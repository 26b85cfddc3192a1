"""Everybody on the hard cases, scored against answers that are known without any solver."""

from collections import Counter

import numpy as np

import cvxcausal as cc
from benchmarks import peers
from benchmarks.hard_cases import balancing_cases, stacking_cases, stacking_gap
from benchmarks.timing import or_none, print_table

INFEASIBLE = object()


def _ours(kind, solver, form="primal"):
    def method(*arrays):
        try:
            return cc.solve(kind(*arrays), solver, form).weights
        except cc.InfeasibleError:
            return INFEASIBLE

    return method


def _on_the_simplex(weights):
    """Forgive a peer its rounding noise, as we forgive our own solvers."""
    if np.isfinite(weights).all() and weights.min() > -1e-8 and abs(weights.sum() - 1) < 1e-6:
        return weights.clip(0) / weights.clip(0).sum()
    return None


def _score_balancing(case, method):
    weights = or_none(method, case.features, case.target)
    if weights is None or weights is INFEASIBLE:
        # Giving no answer is right where there is none, with or without a proof.
        return "right" if case.weights is None else "refused" if weights is None else "wrong"
    weights = _on_the_simplex(weights)
    return "right" if weights is not None and case.is_solved_by(weights) else "wrong"


def _score_stacking(case, method):
    weights = or_none(method, case.predictions, case.treatment)
    if weights is None:
        return "refused"
    weights = _on_the_simplex(weights)
    return "right" if weights is not None and stacking_gap(case, weights) <= 1e-6 else "wrong"


def hard_cases(quick):
    seeds = range(1 if quick else 3)
    for title, kind, generate, score, others in (
        ("balancing", cc.EntropyBalancing, balancing_cases, _score_balancing, peers.BALANCING),
        ("stacking", cc.LogLossStacking, stacking_cases, _score_stacking, peers.STACKING),
    ):
        cases = [case for seed in seeds for case in generate(seed)]
        cases = [case for case in cases if case.family != "large"][::4] if quick else cases
        methods = {
            "cvxcausal, auto": _ours(kind, "auto"),
            "cvxcausal, Clarabel primal": _ours(kind, "clarabel"),
            "cvxcausal, Clarabel dual": _ours(kind, "clarabel", "dual"),
            **others,
        }
        tallies = (
            (name, Counter(score(c, method) for c in cases)) for name, method in methods.items()
        )
        print_table(
            f"Hard {title} cases ({len(cases)})",
            ["", "Right", "Refused", "Wrong"],
            ([name, n["right"], n["refused"], n["wrong"]] for name, n in tallies),
        )
