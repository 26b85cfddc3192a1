"""Work on many terms, rows or levels, each beside a simpler job of the same size."""

import contextlib
from functools import partial
from itertools import combinations

import cvxpy as cp
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit
from threadpoolctl import threadpool_limits

import cvxcausal as cc
from benchmarks import inputs, peers
from benchmarks.features import frame
from benchmarks.timing import or_none, print_table, seconds, timed, times


def _solve(features, target, **settings):
    with contextlib.suppress(cc.InfeasibleError):
        return cc.solve(cc.EntropyBalancing(features, target, **settings))
    return None


def exact(quick):
    def row(size, correlation):
        arrays, budget = inputs.balancing(*size, correlation=correlation), 0.05 if quick else 1.0
        ours, _ = timed(partial(_solve, *arrays), budget)
        cells = ["{:,} x {}".format(*size), correlation, seconds(ours)]
        for peer in peers.scipy_balancing, peers.ebal:
            spent, weights = timed(partial(or_none, peer, *arrays), budget)
            is_right = weights is not None and cc.EntropyBalancing(*arrays).certify(weights).ok
            cells.append(f"{seconds(spent)}, {times(spent / ours)}" + " (refused)" * (not is_right))
        return cells

    sizes = [(700, 9)] if quick else [(700, 9), (18_000, 170), (130_000, 22), (5000, 300)]
    with threadpool_limits(1):
        header = ["Rows x terms", "Correlation", "cvxcausal", "SciPy", "ebal"]
        print_table(
            "Exact balance, on one thread",
            header,
            (row(size, r) for r in (0, 0.8) for size in sizes),
        )


def _penalties(scale):
    """Each penalty leaves about the largest imbalance that the tolerance does."""
    for n_terms, names in (1000, ["ridge"]), (800, ["box", "norm"]):
        features, treat = inputs.study(2000 // scale, n_terms // scale)
        solve = partial(_solve, features[treat == 0], features[treat == 1].mean(axis=0))
        settings = {
            "ridge": {"ridge": 1.0},
            "box": {"tolerance": np.inf, "constraints": lambda v: [cp.abs(v.imbalance) <= 0.1]},
            "norm": {"tolerance": np.inf, "constraints": lambda v: [cp.norm(v.imbalance) <= 1]},
        }
        for name in names:
            work = "{}, {:,} x {:,}".format(name, *features.shape)
            yield (
                work,
                partial(solve, **settings[name]),
                "a tolerance",
                partial(solve, tolerance=0.1),
            )


def _infeasible(scale):
    rng = np.random.default_rng(0)
    plain, few = (
        rng.standard_normal((5000 // scale, 500 // scale)),
        rng.standard_normal((1000 // scale, 40 // scale)),
    )
    products = np.c_[few, np.transpose([a * b for a, b in combinations(few.T, 2)])]
    for features in plain, products:
        tilt = np.exp(features[:, 0] / 2)
        outside, inside = np.full(features.shape[1], 0.3 * scale), tilt @ features / tilt.sum()
        work = "infeasible, with min_tolerance, {:,} x {}".format(*features.shape)
        yield (
            work,
            partial(_solve, features, outside),
            "feasible",
            partial(_solve, features, inside),
        )


def _factors(scale):
    def whole_study(data, treatment, **options):
        fit = cc.balance(data, treatment, ["x", "level"], **options)
        return fit.effect("y"), fit.summary()

    def drawn(n_levels):
        rng, n_rows = np.random.default_rng(0), 100_000 // scale
        level, x = np.arange(n_rows) % n_levels, rng.standard_normal(n_rows)
        score = x / 2 + rng.normal(0, 0.3, n_levels)[level]
        treat = (rng.random(n_rows) < expit(score - 0.5)) & (np.arange(n_rows) >= n_levels)
        dose, y = score / 2 + rng.standard_normal(n_rows), x + rng.standard_normal(n_rows)
        return pd.DataFrame(
            {"x": x, "level": pd.Categorical(level), "treat": treat, "dose": dose, "y": y}
        )

    many, few = 5000 // scale, 500 // scale
    binary, name = partial(whole_study, drawn(few), "treat"), f"{few} levels, binary"
    yield (
        f"{many:,} levels, with effect and summary",
        partial(whole_study, drawn(many), "treat"),
        name,
        binary,
    )
    continuous = partial(whole_study, drawn(few), "dose", treatment_type="continuous")
    yield f"{few} levels, continuous treatment", continuous, name, binary


def _sparse(scale):
    rng, shape = np.random.default_rng(0), (100_000 // scale, 5000 // scale)
    features = sparse.random_array(shape, density=0.005 * scale, format="csr", rng=rng)
    features.data[:] = 1
    tilt = np.exp(features @ rng.normal(0, 0.15, shape[1]))
    solve = partial(_solve, features, tilt @ features / tilt.sum())
    work = "exact, sparse, {:,} x {:,}".format(*shape)
    yield work, solve, "a tolerance", partial(solve, tolerance=3e-4)


def _wide_effect(scale):
    features, treat = inputs.study(6000 // scale, 1500 // scale)
    data = pd.DataFrame(features).add_prefix("x")
    data = data.assign(treat=treat, y=features[:, :10].sum(axis=1) + np.sin(features[:, 0]))
    fit = partial(cc.balance, data, "treat", list(data)[:-2], tolerance=0.07 * scale**0.5)
    work = "the adjusted effect, {:,} x {:,}".format(*features.shape)
    yield work, partial(fit().effect, "y"), "its fit", fit


def _tall(scale):
    data, columns = frame(10**6 // scale**2, 20)

    def effect(method, **options):
        return method(data, "treat", columns, estimand="ATT", **options).effect("y")

    for name, call in {
        "logistic": partial(effect, cc.inverse_propensity, propensity="logistic"),
        "likelihood": partial(effect, cc.balance, divergence="likelihood"),
    }.items():
        yield (
            f"{name}, with an effect, {len(data):,} x 20",
            call,
            "entropy",
            partial(effect, cc.balance),
        )


def report(quick):
    scale, budget = (10, 0.01) if quick else (1, 1.0)

    def row(work, call, name, simpler):
        spent, against = timed(call, budget)[0], timed(simpler, budget)[0]
        return [work, seconds(spent), f"{name}, {seconds(against)}", times(spent / against)]

    kinds = _penalties, _infeasible, _factors, _sparse, _wide_effect, _tall
    jobs = (job for kind in kinds for job in kind(scale))
    with threadpool_limits(1):
        header = ["Work", "Time", "Against", "Ratio"]
        print_table("Wide and large, on one thread", header, (row(*job) for job in jobs))
