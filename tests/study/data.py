"""Small frames that the study tests share."""

import numpy as np
import pandas as pd
from scipy.special import expit

from tests.reference import load

LALONDE = ["age", "educ", "race", "married", "nodegree", "re74", "re75"]
COVARIATES = ["x", "z", "flag", "colour"]


def lalonde():
    return load("lalonde.csv")


def simulated(n=300, seed=0):
    """Draw confounded data whose outcomes are not linear in the covariates."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=n), rng.gamma(3, size=n)
    flag = (rng.random(n) < 0.4).astype(int)
    treat = (rng.random(n) < expit(0.6 * x - 0.15 * z + 0.4 * flag)).astype(int)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "flag": flag,
            "colour": rng.choice(["blue", "green", "red"], n),
            "treat": treat,
            "arm": np.array(["a", "b", "c"])[
                np.digitize(0.4 * x + rng.normal(size=n), [-0.4, 0.5])
            ],
            "dose": 0.4 * x + 0.1 * z + rng.normal(size=n),
            "y": treat * (1 + x) + 2 * x + x**2 + np.sin(z) + flag + rng.normal(size=n),
            "event": (rng.random(n) < expit(x + 0.5 * treat)).astype(int),
            "site": rng.choice(["north", "south"], n),
            "clinic": rng.integers(40, size=n),
            "s": rng.uniform(0.5, 2, n),
            "q": rng.uniform(0.5, 2, n),
        }
    )
