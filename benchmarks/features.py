"""Each feature through its public interface, small and large."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import cvxcausal as cc
from benchmarks import inputs, peers
from benchmarks.timing import print_table, seconds, timed, timed_at_best_threads
from tests.reference import load

LALONDE = ["age", "educ", "race", "married", "nodegree", "re74", "re75"]


def frame(n_rows, n_columns):
    rng = np.random.default_rng(0)
    features = inputs.mixed_columns(n_rows, n_columns, rng)
    score = inputs.selection_score(features, rng)
    data = pd.DataFrame(features).add_prefix("x")
    data["treat"] = (rng.random(n_rows) < expit(score - 1.5)).astype(int)
    data["y"] = score + data["treat"] + rng.standard_normal(n_rows)
    return data, list(data.columns[:n_columns])


def studies(quick):
    def whole_study():
        data, columns = frame(20_000 if quick else 10**6, 20)
        features = data[columns].to_numpy()
        arrays = (
            np.ascontiguousarray(features[data["treat"] == 0]),
            features[data["treat"] == 1].mean(0),
        )
        bare, _ = timed(lambda: cc.solve(cc.EntropyBalancing(*arrays)))
        study, _ = timed(lambda: cc.balance(data, "treat", columns).effect("y"))
        work = f"`cc.balance(...).effect(...)`, {len(data):,} x 20"
        return [work, seconds(study), f"the bare solve, {seconds(bare)}", f"{study / bare:.2f}"]

    def bootstrap():
        data, replicates = load("lalonde.csv"), 100 if quick else 1000
        terms = pd.get_dummies(data[LALONDE], drop_first=True).to_numpy(float)
        arrays = terms[data["treat"] == 0], terms[data["treat"] == 1].mean(axis=0)
        peer, _ = timed_at_best_threads(partial(peers.empirical_calibration, *arrays))
        effect = partial(cc.balance(data, "treat", LALONDE).effect, "re78", variance="bootstrap")
        ours, _ = timed(partial(effect, replicates=replicates, progress=False))
        fits = 3 * replicates // 10
        against = f"{fits} `empirical_calibration` fits, {seconds(fits * peer)}"
        return [
            f"{replicates:,} bootstrap replicates, 614 rows",
            seconds(ours),
            against,
            f"{ours / fits / peer:.2f}",
        ]

    print_table("Studies", ["Work", "Time", "Against", "Ratio"], (whole_study(), bootstrap()))


def _infeasible(features, target, **settings):
    try:
        cc.solve(cc.EntropyBalancing(features, target, **settings))
    except cc.InfeasibleError as error:
        return error
    raise AssertionError("the benchmark's target was meant to be out of reach")


def _calls(n_rows):
    features, target = inputs.balancing(n_rows, 20)
    spread, rng = features.std(axis=0), np.random.default_rng(1)
    predictions, treatment = inputs.stacking(n_rows, 10)
    data, columns = frame(n_rows, 20)
    data["level"] = pd.Categorical(rng.integers(0, min(500, n_rows // 200), n_rows))
    data["cohort"] = rng.integers(0, min(200, n_rows // 500), n_rows)
    study = partial(cc.balance, data, "treat")
    means = dict(zip(columns, data.loc[data["treat"] == 1, columns].mean(), strict=True))
    beyond, jointly = target.copy(), target.copy()
    beyond[0] = 2 * features[:, 0].max()
    jointly[2::3] = np.quantile(features[:, 2::3], 0.999, axis=0)
    return {
        "`QuadraticBalancing`": lambda: cc.solve(cc.QuadraticBalancing(features, target)),
        "`LikelihoodBalancing`": lambda: cc.solve(cc.LikelihoodBalancing(features, target)),
        "`LogitStacking`, 10 candidates": lambda: cc.solve(
            cc.LogitStacking(predictions, treatment)
        ),
        "`SquaredErrorStacking`": lambda: cc.solve(cc.SquaredErrorStacking(predictions, treatment)),
        "Balance-aware stacking": lambda: cc.solve(
            cc.LogLossStacking(predictions, treatment, features=features, tolerance=0.05 * spread)
        ),
        "`cc.frontier`, 10 tolerances": lambda: cc.frontier(
            cc.EntropyBalancing(features, target), np.linspace(0, 0.1, 10), standardised=True
        ),
        "Infeasible in one term": partial(_infeasible, features, beyond),
        "Infeasible jointly": partial(_infeasible, features, jointly),
        "Infeasible by bounds": partial(_infeasible, features, target, bounds=(0.8, 1.2)),
        "`cc.balance`, ATE with its effect": lambda: study(columns, estimand="ATE").effect("y"),
        "`cc.balance`, a formula": lambda: study(" + ".join(columns) + " + I(x2**2) + x1:x2"),
        "`cc.balance` and its balance table": lambda: study(columns).balance_table(),
        "`cc.balance`, a factor of up to 500 levels": lambda: study([*columns[:5], "level"]),
        "`cc.balance`, `by` up to 200 groups": lambda: study(columns[:5], by="cohort").effect("y"),
        "`cc.calibrate` with its mean": lambda: cc.calibrate(data, means).mean("y"),
        "`cc.inverse_propensity`, logistic": lambda: cc.inverse_propensity(
            data, "treat", columns, propensity="logistic", estimand="ATO"
        ).effect("y"),
    }


def breadth(quick):
    sizes = [2000] if quick else [2000, 10**5, 10**6]
    calls, budget = [_calls(n_rows) for n_rows in sizes], 0.1 if quick else 1.0
    print_table(
        "Features, with 20 terms",
        ["", *(f"{n_rows:,} rows" for n_rows in sizes)],
        ([name, *(seconds(timed(at[name], budget)[0]) for at in calls)] for name in calls[0]),
    )

    def importing(modules):
        command = [sys.executable, "-c", f"import {modules}"]
        return [
            f"`import {modules}`",
            seconds(timed(partial(subprocess.run, command, check=True), 2 - 1.9 * quick)[0]),
        ]

    print_table("Start-up", ["", "Time"], map(importing, ["cvxcausal", "cvxpy, pandas"]))
