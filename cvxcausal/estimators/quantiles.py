"""Weighted quantiles, whose errors come from those of the shares below them (Woodruff, 1952)."""

from collections.abc import Sequence

import numpy as np

from cvxcausal.estimators.base import resolution_of
from cvxcausal.estimators.by_arm import ByArm, Grouping, Measured
from cvxcausal.linalg.arrays import Array, Index

#: A sum of shares that is this close to a probability has reached it, but for rounding.
_ROUNDING = 1e-10


class Distribution:
    """The distribution of ascending `values` under `weights`, with some of its quantiles.

    Attributes
    ----------
    size : float
        The effective number of rows.
    quantiles : ndarray
        For each of `probabilities`, the least value whose share of the weight reaches it.
    slopes : ndarray
        How fast each quantile grows with its probability.
    spreads : ndarray
        The variance of a row's being below each quantile.
    """

    def __init__(self, values: Array, weights: Array, probabilities: Array) -> None:
        self.probabilities, self._values, total = probabilities, values, weights.sum()
        self.quantiles = np.full(len(probabilities), np.nan)
        self.slopes, self.spreads, self._tied = np.zeros((3, len(probabilities)))
        self._has_ties = np.zeros(1, bool)
        self.size, self._support, self._reached = np.nan, self.quantiles[:1], np.ones(1)
        if not total > 0:
            return
        self.size = total**2 / (weights @ weights)
        values, shares = values[weights != 0], weights[weights != 0].cumsum()
        is_last = np.r_[values[1:] != values[:-1], True]
        self._support, shares = values[is_last], np.r_[0, shares[is_last] / shares[-1]]
        self._has_ties = np.diff(np.flatnonzero(is_last), prepend=-1) > 1
        # Negative weights can make the shares fall back, and then the first crossing counts.
        reached = np.maximum.accumulate(shares).clip(max=1)
        self._reached = reached[1:]
        places = self._places(probabilities)
        self.quantiles, mass = self._support[places], shares[places + 1] - shares[places]
        # The rows at a quantile count as below it by the fraction that completes its probability.
        self._tied = (probabilities - shares[places]) / mass
        self.spreads = probabilities * (1 - probabilities) - mass * self._tied * (1 - self._tied)
        self.slopes = self._slopes((reached[1:] + reached[:-1]) / 2)

    def at(self, probabilities: Array) -> Array:
        """Give quantiles, which are infinite where a probability is not between 0 and 1."""
        found = self._support.take(self._places(probabilities), mode="clip")
        found[probabilities <= 0], found[probabilities > 1] = -np.inf, np.inf
        return found

    def is_tied(self, quantiles: Array) -> bool:
        """Whether several rows with weight share any of these `quantiles`."""
        places = self._support.searchsorted(quantiles[np.isfinite(quantiles)])
        return bool(self._has_ties[places].any())

    def measure(self, weights: Array) -> Measured:
        """Give the quantiles under other `weights`, to first order in the shares below them.

        A quantile itself moves in jumps, which neither a derivative nor a jackknife can follow.
        """
        total, values, quantiles = weights.sum() or np.nan, self._values, self.quantiles[:, None]
        below = (values < quantiles) + self._tied[:, None] * (values == quantiles)
        shares = below @ weights / total
        shortfall = self.probabilities - shares
        return Measured(
            self.quantiles + self.slopes * shortfall * (np.abs(shortfall) > _ROUNDING),
            lambda: np.nan_to_num((shares[:, None] - below) * (self.slopes / total)[:, None]),
        )

    def _places(self, probabilities: Array) -> Index:
        return self._reached.searchsorted(probabilities * (1 - _ROUNDING))

    def _slopes(self, midpoints: Array) -> Array:
        """Take a secant across a 95% interval's reach. Joining the steps' midpoints spans ties."""
        p, (first, last) = self.probabilities, midpoints[[0, -1]]
        width = np.minimum(4 * np.sqrt(p * (1 - p) / self.size), last - first)
        start = np.clip(p - width / 2, first, last - width)
        low, high = np.interp([start, start + width], midpoints, self._support)
        return (high - low) / np.where(width, width, 1)


class Quantiles(ByArm):
    """Quantiles of `values`, linearised at the `weights` that the estimate uses."""

    def __init__(
        self, grouping: Grouping, outcome: str, values: Array, weights: Array, probabilities: Array
    ) -> None:
        self.distributions = [
            Distribution(values[rows], weights[rows], probabilities) for rows in grouping.rows
        ]
        labels = ["median" if p == 0.5 else f"{p:.10g} quantile" for p in probabilities]
        what = labels[0] if len(labels) == 1 else "quantiles"
        super().__init__(grouping, [d.measure for d in self.distributions], outcome, what, labels)
        self.resolution = resolution_of(np.r_[0, *(d.slopes for d in self.distributions)])

    def notes(self, resampled: bool) -> Sequence[str]:
        if not resampled:
            return ()
        return ["A replicate moves each quantile in proportion to the share of weight below it."]
