"""Published simulation designs, whose true effect and true propensity are known."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from cvxcausal.errors import InputError

Seed = int | np.random.Generator | np.random.SeedSequence


@dataclass(frozen=True, eq=False)
class Simulation:
    """One draw from a design, with the truth that an analyst would not have.

    Attributes
    ----------
    data : DataFrame
        The covariates, ``treatment`` (0 or 1) and ``outcome``.
    covariates : list of str
        The columns that the analyst observes.
    propensity : Series
        Each row's true probability of treatment.
    effect : float
        The true effect. It is the same for every unit, so the ATT, ATC, ATE and ATO all equal it.
    """

    data: pd.DataFrame = field(repr=False)
    covariates: list[str]
    propensity: pd.Series = field(repr=False)
    effect: float


def kang_schafer(n: int = 1000, *, effect: float = 0.0, seed: Seed = 0) -> Simulation:
    """Draw from the design of Kang and Schafer (2007), where both models are slightly wrong.

    The outcome and the log-odds of treatment are linear in four independent standard normals,
    ``z1`` to ``z4``. The analyst observes only ``x1`` to ``x4``, which are nonlinear functions of
    them. The data hold both sets. Without treatment, the population's mean outcome is 210.

    Parameters
    ----------
    n : int
        Rows, half of them treated on average.
    effect : float
        Added to the outcome of the treated.
    seed : int, Generator or SeedSequence

    Returns
    -------
    Simulation
    """
    rng = np.random.default_rng(seed)
    z1, z2, z3, z4 = rng.standard_normal((4, _row_count(n)))
    observed = {
        "x1": np.exp(z1 / 2),
        "x2": z2 / (1 + np.exp(z1)) + 10,
        "x3": (z1 * z3 / 25 + 0.6) ** 3,
        "x4": (z2 + z4 + 20) ** 2,
    }
    return _draw(
        pd.DataFrame(observed | {"z1": z1, "z2": z2, "z3": z3, "z4": z4}),
        covariates=list(observed),
        propensity=expit(-z1 + 0.5 * z2 - 0.25 * z3 - 0.1 * z4),
        baseline=210 + 27.4 * z1 + 13.7 * (z2 + z3 + z4),
        effect=effect,
        rng=rng,
    )


def hainmueller(
    n: int = 300,
    *,
    outcome: Literal["linear", "nonlinear", "quadratic"] = "linear",
    effect: float = 0.0,
    seed: Seed = 0,
) -> Simulation:
    """Draw from the design of Hainmueller (2012), with strong separation between the groups.

    ``x1`` to ``x3`` are correlated normals, ``x4`` is uniform, ``x5`` chi-squared and ``x6``
    binary. Treatment follows a probit model in all six.

    Parameters
    ----------
    n : int
        Rows, about half of them treated.
    outcome : {"linear", "nonlinear", "quadratic"}
        The mean outcome: ``x1 + x2 + x3 - x4 + x5 + x6``, ``x1 + x2 + 0.2 x3 x4 - sqrt(x5)`` or
        ``(x1 + x2 + x5)^2``. One seed gives the same covariates and treatment for all three.
    effect : float
        Added to the outcome of the treated.
    seed : int, Generator or SeedSequence

    Returns
    -------
    Simulation
    """
    rng = np.random.default_rng(seed)
    covariance = np.array([[2, 1, -1], [1, 1, -0.5], [-1, -0.5, 1]])
    # Cholesky's factor is unique, so a seed gives the same draw with any linear algebra library.
    x1, x2, x3 = np.linalg.cholesky(covariance) @ rng.standard_normal((3, _row_count(n)))
    x4, x5, x6 = rng.uniform(-3, 3, n), rng.chisquare(1, n), rng.binomial(1, 0.5, n)
    baselines = {
        "linear": x1 + x2 + x3 - x4 + x5 + x6,
        "nonlinear": x1 + x2 + 0.2 * x3 * x4 - np.sqrt(x5),
        "quadratic": (x1 + x2 + x5) ** 2,
    }
    if outcome not in baselines:
        raise InputError(f"outcome={outcome!r} is not a design. Choose from {list(baselines)}.")
    frame = pd.DataFrame({"x1": x1, "x2": x2, "x3": x3, "x4": x4, "x5": x5, "x6": x6})
    return _draw(
        frame,
        covariates=list(frame),
        propensity=ndtr((x1 + 2 * x2 - 2 * x3 - x4 - 0.5 * x5 + x6) / np.sqrt(30)),
        baseline=baselines[outcome],
        effect=effect,
        rng=rng,
    )


def _row_count(n: int) -> int:
    if not isinstance(n, Integral) or n < 1:
        raise InputError(f"n={n!r} is not a number of rows. Give a positive integer.")
    return n


def _draw(
    frame: pd.DataFrame,
    covariates: list[str],
    propensity: np.ndarray,
    baseline: np.ndarray,
    effect: float,
    rng: np.random.Generator,
) -> Simulation:
    treatment = (rng.random(len(frame)) < propensity).astype(int)
    outcome = baseline + effect * treatment + rng.standard_normal(len(frame))
    data = frame.assign(treatment=treatment, outcome=outcome)
    return Simulation(data, covariates, pd.Series(propensity, name="propensity"), float(effect))
