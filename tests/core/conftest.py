import numpy as np
import pandas as pd
import pytest

from benchmarks import inputs
from tests.reference import load


@pytest.fixture(scope="session")
def lalonde():
    """The controls' terms, every level of race among them, and the treated means."""
    data = load("lalonde.csv")
    terms = pd.get_dummies(data.loc[:, "age":"re75"], prefix_sep="=").astype(float)
    return terms[data.treat == 0], terms[data.treat == 1].mean()


@pytest.fixture(scope="session")
def votes():
    data = load("lalonde_cv_predictions.csv")
    return data.loc[:, "mean":], data.treat


@pytest.fixture
def small():
    return inputs.balancing(150, 4, seed=3)


@pytest.fixture
def rng():
    return np.random.default_rng(7)
