"""The same study at several tolerances."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cvxcausal.errors import InfeasibleError, SolveError
from cvxcausal.problems.inputs import as_tolerance
from cvxcausal.study.balancer import Balancer

if TYPE_CHECKING:
    from cvxcausal.study.weighting import Weighting

_DEFAULT_TOLERANCES = (0, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2)


def tolerance_frontier(
    fit: "Weighting", method: Balancer, tolerances: Any, outcome: Any
) -> pd.DataFrame:
    tolerances = _DEFAULT_TOLERANCES if tolerances is None else tolerances
    sample, lines = fit._sample, []
    reweighted = [arm for arm in sample.arms if arm != sample.design.focal]
    freed = np.isinf(method.tolerance) & np.isfinite(method.tolerance).any()
    for tolerance in as_tolerance(tolerances, np.size(tolerances), None):
        line = {
            "tolerance": tolerance,
            "status": "certified",
            "ess": np.nan,
            "max_imbalance": np.nan,
        }
        lines.append(line)
        relaxed = replace(method, tolerance=np.where(freed, np.inf, tolerance))
        try:
            other = replace(fit, _method=relaxed, _fitted=relaxed.weigh(sample, explain=False))
        except (InfeasibleError, SolveError) as error:
            line["status"] = "infeasible" if isinstance(error, InfeasibleError) else "failed"
            continue
        line["ess"] = other.ess.iloc[reweighted].sum()
        line["max_imbalance"] = other.certificate.max_imbalance
        if outcome is not None:
            effect = (
                other.mean(outcome) if sample.design.kind == "survey" else other.effect(outcome)
            )
            for name in ("estimate", "std_error"):
                value = getattr(effect, name)
                several = isinstance(value, pd.Series)
                line |= {f"{name}[{k}]": v for k, v in value.items()} if several else {name: value}
    return pd.DataFrame(lines)
