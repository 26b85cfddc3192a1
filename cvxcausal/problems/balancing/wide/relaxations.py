"""Those of the user's constraints that have a closed form. Solving under them supplies a start.

Boxes become tolerances, which can use a working set. The user's own terms take the last steps.
"""

from dataclasses import replace

import cvxpy as cp
import numpy as np

from cvxcausal.problems.balancing.closed_forms.cost import ImbalanceCost
from cvxcausal.problems.balancing.closed_forms.reading import UnrecognisedError
from cvxcausal.problems.balancing.data import BalancingData
from cvxcausal.problems.balancing.penalties import Penalty, penalty_of


def relaxation(data: BalancingData) -> Penalty | None:
    """A penalty with data of its own that allow all that the user's do; None if none is seen."""
    terms = data.terms
    if terms is None or terms.penalises or data.ridge is not None:
        return None
    u, tolerance = cp.Variable(len(data.target)), data.tolerance
    written = terms.express(weights=cp.Variable(data.all_features.shape[0]), imbalance=u)
    known: dict[str, cp.Constraint] = {}
    for name, rule in written.constraints.items():
        try:
            cost = ImbalanceCost(written.penalty, known | {name: rule}, u)
        except UnrecognisedError:
            continue
        known[name] = rule
        tolerance = np.minimum(tolerance, np.maximum(cost.high, -cost.low) * data.scale)
    if (tolerance < data.tolerance).any():
        return Penalty(replace(data, terms=None, tolerance=tolerance))
    if known and (unknown := frozenset(written.constraints.keys() - known.keys())):
        return penalty_of(replace(data, terms=terms.without(unknown)))
    return None
