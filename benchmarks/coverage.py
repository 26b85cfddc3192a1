"""How often do 95% intervals cover the truth?

Covariates are normal, treatment is logistic in them, and the outcome is linear with an effect that
varies. A wide tolerance leaves imbalance, and so bias, on purpose. That scenario is scored against
the estimator's own large-sample value too, which is what tests its standard error.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LinearRegression
from tqdm import tqdm

import cvxcausal as cc
from benchmarks.timing import print_frame

COVARIATES = ["x1", "x2", "x3", "x4"]
SELECTION = np.array([0.5, -0.3, 0.2, 0.0])
INTERCEPT = -0.4
POPULATION = {"x1": 0.3, "x2": -0.2, "x3": 0.1, "x4": 0.0}
ROWS, LIMIT_ROWS = 2000, 2_000_000


def draw(n: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4))
    treat = rng.random(n) < expit(INTERCEPT + x @ SELECTION)
    dose = x @ SELECTION / 2 + rng.normal(size=n)
    baseline = x @ [1.0, -0.5, 0.5, 0.5] + rng.normal(size=n)
    cluster = np.arange(n) // 10
    shock = rng.normal(size=cluster[-1] + 1)[cluster]
    y = baseline + treat * (1 + 0.5 * x[:, 0])
    return pd.DataFrame(x, columns=COVARIATES).assign(
        treat=treat,
        dose=dose,
        cluster=cluster,
        baseline=baseline,
        y=y,
        y_dose=baseline + dose,
        y_clustered=y + treat * shock,
    )


def true_effect(density: Callable[[np.ndarray], np.ndarray]) -> float:
    """Average the effect over a population that is a function of the score, by quadrature."""
    nodes, masses = np.polynomial.hermite_e.hermegauss(60)
    length = np.linalg.norm(SELECTION)
    masses = masses * density(expit(INTERCEPT + length * nodes))
    return float(1 + 0.5 * SELECTION[0] / length * np.average(nodes, weights=masses))


ATE, ATT, ATO = 1.0, true_effect(lambda e: e), true_effect(lambda e: e * (1 - e))


class Scenario(NamedTuple):
    """An analysis and the value to cover; None means its own large-sample value."""

    analyse: Callable[[pd.DataFrame], cc.Effect]
    truth: float | None
    judged: bool = True


def balancing(estimand: str, **options: object) -> Callable[[pd.DataFrame], cc.Effect]:
    return lambda data: cc.balance(data, "treat", COVARIATES, estimand, **options).effect("y")


def logistic(estimand: str, **options: object) -> Callable[[pd.DataFrame], cc.Effect]:
    return lambda data: cc.inverse_propensity(
        data, "treat", COVARIATES, "logistic", estimand
    ).effect("y", **options)


SCENARIOS = {
    "ATT": Scenario(balancing("ATT"), ATT),
    "ATE": Scenario(balancing("ATE"), ATE),
    "ATE, quadratic": Scenario(balancing("ATE", divergence="quadratic"), ATE),
    "ATE, likelihood": Scenario(balancing("ATE", divergence="likelihood"), ATE),
    "ATT, bounds": Scenario(balancing("ATT", bounds=(0.3, 3)), ATT),
    "ATE, bounds": Scenario(balancing("ATE", bounds=(0.55, 2.5)), ATE),
    "ATT, tolerance 0.002": Scenario(balancing("ATT", tolerance=0.002), ATT),
    "ATT, tolerance 0.1, own limit": Scenario(balancing("ATT", tolerance=0.1), None),
    "ATT, tolerance 0.1, true effect": Scenario(balancing("ATT", tolerance=0.1), ATT, judged=False),
    "ATT, clusters": Scenario(
        lambda data: cc.balance(data, "treat", COVARIATES).effect("y_clustered", cluster="cluster"),
        ATT,
    ),
    "Slope": Scenario(
        lambda data: cc.balance(data, "dose", COVARIATES, treatment_type="continuous").effect(
            "y_dose"
        ),
        1.0,
    ),
    "Calibrated mean": Scenario(lambda data: cc.calibrate(data, POPULATION).mean("baseline"), 0.45),
    "Logistic ATE": Scenario(logistic("ATE"), ATE),
    "Logistic ATO": Scenario(logistic("ATO"), ATO),
    "Logistic AIPW": Scenario(logistic("ATE", outcome_model=LinearRegression()), ATE),
}


class Result(NamedTuple):
    coverage: float
    bias: float
    sd: float
    mean_error: float


def coverage(scenario: Scenario, n: int, draws: int) -> Result:
    truth = scenario.truth
    if truth is None:
        truth = scenario.analyse(draw(LIMIT_ROWS, seed=draws)).estimate
    effects = [scenario.analyse(draw(n, seed)) for seed in range(draws)]
    covered = [low <= truth <= high for low, high in (effect.conf_int() for effect in effects)]
    estimates = np.array([effect.estimate for effect in effects])
    mean_error = np.mean([effect.std_error for effect in effects])
    return Result(np.mean(covered), estimates.mean() - truth, estimates.std(ddof=1), mean_error)


def report(quick: bool) -> None:
    draws, low, high = (100, 0.87, 1.0) if quick else (1000, 0.93, 0.97)
    results = {
        name: coverage(scenario, ROWS, draws)
        for name, scenario in tqdm(SCENARIOS.items(), leave=False, disable=None)
    }
    table = pd.DataFrame(results.values(), list(results))
    print_frame(f"95% intervals over {draws:,} draws of {ROWS:,} rows", table)
    missed = [
        name
        for name, result in results.items()
        if SCENARIOS[name].judged and not low <= result.coverage <= high
    ]
    if missed:
        raise SystemExit(f"Outside {low:.0%} to {high:.0%}: {'; '.join(missed)}")
