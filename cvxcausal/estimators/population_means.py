"""A population's means or shares, overall and within domains."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from cvxcausal.estimators.base import (
    Derivative,
    Estimate,
    Estimator,
    Shares,
    Subgroups,
    effective_sizes,
    group_means,
    near_zero,
    resolution_of,
)
from cvxcausal.linalg.arrays import Array, is_zero_or_one
from cvxcausal.linalg.moments import effective_size
from cvxcausal.weighting.base import WeightFit


class PopulationMeans(Estimator):
    """The weighted mean of each of `columns`. Domains keep the weights of the whole sample."""

    scale = "mean"

    def __init__(
        self, outcome: str, names: Sequence[str], columns: list[Array], domains: Subgroups | None
    ) -> None:
        self.outcome, self.names, self.subgroups = outcome, names, domains
        self._columns, self._origins = zip(*map(near_zero, columns), strict=True)
        self._is_binary, self.resolution = is_zero_or_one(columns[0]), resolution_of(columns[0])

    def estimate(self, fit: WeightFit) -> Estimate:
        weights, domains = fit.weights, self.subgroups
        totals = np.array([weights.sum()])
        table = np.array([[(weights * column).sum() for column in self._columns]]) / totals
        if domains is not None:
            within = partial(group_means, domains.codes, len(domains.names), weights)
            lines, sizes = zip(*map(within, self._columns), strict=True)
            table, totals = np.vstack([table, np.transpose(lines)]), np.r_[totals, sizes[0]]

        def derivative(by_domain: bool) -> Derivative:
            line = 1 + domains.codes if domains is not None and by_domain else [0]
            gaps = np.transpose(self._columns) - table[line]
            return Derivative(np.nan_to_num(gaps / totals[line, None], copy=False))

        def shares() -> Shares:
            sizes = np.array([effective_size(weights)])
            if domains is not None:
                sizes = np.r_[sizes, effective_sizes(domains.codes, len(domains.names), weights)]
            return Shares(values.reshape(-1, 1), sizes.repeat(len(self.names))[:, None])

        values = (table + self._origins).clip(0, 1) if self._is_binary else table + self._origins
        pooled, by_domain = partial(derivative, False), partial(derivative, True)
        means = Estimate(values[0], pooled) if len(self.names) == 1 else None
        return Estimate(
            values.ravel(), pooled, by_domain, means, shares if self._is_binary else None
        )

    def title(self, estimand: str) -> str:
        return f"Population mean of {self.outcome}"
