"""The whole `cc.solve` call from raw arrays, beside the peers, all judged by one certificate."""

import tracemalloc
from functools import partial

import cvxpy as cp
import numpy as np

import cvxcausal as cc
from benchmarks import inputs, peers
from benchmarks.timing import or_none, print_table, seconds, timed, timed_at_best_threads, times

#: The textbook programs take minutes above this many cells.
TEXTBOOK_CELLS = 2_000_000


def _solve(kind, arrays, solver="auto", **settings):
    return cc.solve(kind(*arrays, **settings), solver)


def _against(kind, arrays, contestants, budget):
    ours, _ = timed(partial(_solve, kind, arrays), budget)
    cells = ["{:,} x {}".format(*arrays[0].shape), seconds(ours)]
    for name, method in contestants.items():
        if name == "textbook" and arrays[0].size > TEXTBOOK_CELLS:
            cells.append("not run")
            continue
        clock = timed if name == "textbook" else timed_at_best_threads  # Clarabel uses no BLAS
        spent, weights = clock(partial(or_none, method, *arrays), budget)
        mark = " (no answer)" if weights is None else ""
        if weights is not None and not kind(*arrays).certify(weights).ok:
            mark = " (refused)"
        cells.append(f"{seconds(spent)}, {times(spent / ours)}{mark}")
    return cells


def peers_side_by_side(quick):
    budget = 0.2 if quick else 1.0
    sizes = [(600, 8), (16_000, 10), (20_000, 200), (10**5, 20), (10**6, 20)]
    print_table(
        "Entropy balancing",
        ["Rows x terms", "cvxcausal", *peers.BALANCING],
        (
            _against(cc.EntropyBalancing, inputs.balancing(*size), peers.BALANCING, budget)
            for size in ([(600, 8), (5000, 10)] if quick else sizes)
        ),
    )
    print_table(
        "Log-loss stacking",
        ["Rows x candidates", "cvxcausal", *peers.STACKING],
        (
            _against(cc.LogLossStacking, inputs.stacking(*size), peers.STACKING, budget)
            for size in ([(2000, 6)] if quick else [(2000, 6), (10**5, 10), (10**6, 20)])
        ),
    )


def clarabel_against_textbook(quick):
    def row(kind, make, textbook, size):
        arrays = make(*size)
        ours, _ = timed(partial(_solve, kind, arrays, "clarabel"), 0.5)
        theirs, weights = timed(partial(or_none, textbook, *arrays), 0.5)
        verdict = "no answer"
        if weights is not None:
            verdict = "certified" if kind(*arrays).certify(weights).ok else "refused"
        cells = seconds(ours), f"{seconds(theirs)} ({verdict})", f"{ours / theirs:.2f}"
        return [kind.__name__, "{:,} x {}".format(*size), *cells]

    sizes = [(600, 8)] if quick else [(600, 8), (5000, 10), (16_000, 10), (10**5, 20)]
    families = [
        (cc.EntropyBalancing, inputs.balancing, peers.textbook_balancing),
        (cc.LogLossStacking, inputs.stacking, peers.textbook_stacking),
    ]
    print_table(
        'solver="clarabel" against the textbook program',
        ["Problem", "Size", "cvxcausal", "Textbook", "Ours / textbook"],
        (row(*family, size) for family in families for size in sizes),
    )


def modelling(quick):
    small, large = (2000, 20_000) if quick else (10**5, 10**6)
    data = {n_rows: inputs.balancing(n_rows, 20) for n_rows in (small, large)}

    def row(name, settings, exact=None):
        def run(n_rows, solver="auto"):
            chosen = settings(data[n_rows][0][:10_000].std(axis=0))
            return timed(partial(_solve, cc.EntropyBalancing, data[n_rows], solver, **chosen))[0]

        at_large, newton, whole = run(large), run(small), run(small, "clarabel")
        cells = seconds(at_large), times(at_large / exact), seconds(newton), seconds(whole)
        return [name, *cells, times(whole / newton)]

    exact, _ = timed(partial(_solve, cc.EntropyBalancing, data[large]))
    ball = {"tolerance": np.inf, "constraints": lambda v: [cp.norm(v.imbalance) <= 0.1]}
    variants = {
        "tolerance of 0.02 SD": lambda spread: {"tolerance": 0.02 * spread},
        "bounds (0.2, 4)": lambda _: {"bounds": (0.2, 4)},
        "`cp.norm(v.imbalance) <= 0.1`": lambda _: ball,
    }
    print_table(
        f"Tolerances, bounds and own terms, with 20 terms (exact balance: {seconds(exact)})",
        ["", f"{large:,} rows", "Of exact", f"{small:,} rows", "By Clarabel", "Speed-up"],
        (row(name, settings, exact) for name, settings in variants.items()),
    )


def growth(quick):
    def row(n_rows):
        arrays = inputs.balancing(n_rows, 20)
        spent, _ = timed(partial(_solve, cc.EntropyBalancing, arrays), 3.0 - 2.8 * quick)
        tracemalloc.start()
        _solve(cc.EntropyBalancing, arrays)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        share = f"{peak / 1e6:,.0f} MB, {peak / arrays[0].nbytes:.0%} of the input"
        return [f"{n_rows:,} x 20", seconds(spent), share]

    sizes = (10**4, 10**5) if quick else (10**6, 10**7)
    print_table("Growth", ["Rows x terms", "Time", "Extra peak memory"], map(row, sizes))
