"""A method's inner results, labelled by term, row and group."""

from dataclasses import replace
from typing import Any

import pandas as pd

from cvxcausal.problems.inputs import Array
from cvxcausal.study.balancer import Balancer
from cvxcausal.study.implied import implied_model, implied_scores
from cvxcausal.study.inverter import Inverter
from cvxcausal.study.method import Fitted, Method
from cvxcausal.study.sample import Sample
from cvxcausal.study.source import Source


def multipliers(sample: Sample, method: Balancer, fitted: Fitted) -> pd.Series | pd.DataFrame:
    key, names = sample.design.cell_key, pd.Index(method.goals.names(sample), name="term")
    columns = {key(*cell): each.solution.multipliers for cell, each in fitted.solved.items()}
    table = pd.DataFrame(columns, names)
    return table if len(columns) > 1 else table.iloc[:, 0].rename("multiplier")


def solutions(source: Source, sample: Sample, method: Method, fitted: Fitted) -> dict[Any, Any]:
    if not isinstance(method, Balancer):
        return {}
    names = pd.Index(method.goals.names(sample), name="term")
    return {
        sample.design.cell_key(*cell): replace(
            solution,
            weights=pd.Series(solution.weights, source.labels(sample.rows[sample.cell(*cell)])),
            multipliers=pd.Series(solution.multipliers, names),
        )
        for cell, (*_, solution) in fitted.solved.items()
    }


def scores(sample: Sample, method: Method, fitted: Fitted) -> Array:
    if isinstance(method, Balancer):
        return implied_scores(sample, method, fitted)
    assert isinstance(method, Inverter)
    return method.clipped(fitted.scores)


def model(sample: Sample, method: Method, fitted: Fitted) -> Any:
    if isinstance(method, Balancer):
        return implied_model(sample, method, fitted)
    return fitted.scores.model
