"""The sandwich, corrected for small samples and uneven weights.

A fit is drawn towards its heaviest rows, so their residuals are too small. Each row's influence is
therefore divided by ``sqrt(1 - leverage)``. The variance then rests on few rows, which a t interval
on Satterthwaite's degrees of freedom allows for.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.linalg.arrays import Array, Index, smallest
from cvxcausal.linalg.regression import group_sums, ratio
from cvxcausal.variance.analysis import Analysis, Batch
from cvxcausal.variance.base import Covariance
from cvxcausal.variance.model_noise import ModelNoise
from cvxcausal.variance.sandwich import Sandwich, over_units
from cvxcausal.variance.units import Units
from cvxcausal.weighting.base import WeightFit

#: Above this leverage a row is fitted almost exactly, and its residual says nothing.
_SATURATED = 0.98


@dataclass(frozen=True, eq=False)
class Corrected(Sandwich):
    """The sandwich with leverages, t intervals, and score intervals for shares."""

    _model_noise: ModelNoise | None = None

    name = "corrected"
    description = "sandwich corrected for leverage"
    has_score_intervals = True

    def prepare(self, analysis: Analysis) -> "Corrected":
        return replace(self, _model_noise=ModelNoise.of(analysis, super().covariance))

    def covariance(self, analysis: Analysis, batch: Batch) -> Covariance:
        own, noise = super().covariance(analysis, batch), self._model_noise
        return own if noise is None else noise.added_to(own, batch)

    def counted(self, analysis: Analysis) -> str:
        more = " It adds the outcome model's noise between folds." if self._model_noise else ""
        return super().counted(analysis) + more

    def linearised(self, analysis: Analysis, batch: Batch, fit: WeightFit) -> Covariance:
        units, influence = analysis.units, batch.influence(fit)
        if not fit.sample.design.has_treatment and batch.lines is None:
            influence -= _stratum_means(influence, units)
        leverage = analysis.leverage
        if batch.leverage is not None:
            leverage = np.maximum(leverage, batch.leverage(units.clusters))
        groups, df, known = _Groups.of(analysis, batch), [], []
        for column, loadings in zip(influence.T, batch.loadings.T, strict=True):
            own = np.maximum(leverage, groups.shares(loadings, groups.parts))
            if len(units.counts) > 1:
                own = groups.beyond_strata(own, loadings, analysis)
            rows_left, has_residuals = groups.inflate(column, loadings, own)
            df.append(groups.satterthwaite(column, loadings, rows_left))
            if fit.has_heavy_tails and analysis.estimate.shares is None:
                df[-1] = np.minimum(df[-1], groups.observed_df(column))
            known.append(has_residuals)
            if units.of_row is not None:
                of_design = groups.design_df(units, loadings)
                is_survey = not fit.sample.design.has_treatment
                df[-1] = of_design if is_survey else np.minimum(df[-1], of_design)
        # Without strata, the leverages already allow for the estimated mean as G / (G - 1) would.
        factors = units.factors if len(units.counts) > 1 else np.ones(1)
        covariance = over_units(batch.unpacked(influence), units, factors)
        return replace(covariance, df=np.where(known, np.maximum(df, 1), np.nan).T.ravel())


def _stratum_means(influence: Array, units: Units) -> Array:
    """Give each row's part of its stratum's mean unit. A total's is large, and is no residual."""
    if units.of_row is None:
        return influence.sum(axis=0) / units.counts[0]
    strata = units.stratum_of_unit[units.of_row]
    means = group_sums(strata, len(units.counts)) @ influence / units.counts[:, None]
    return means[strata] / np.bincount(units.of_row)[units.of_row, None]


@dataclass(frozen=True, eq=False)
class _Groups:
    """The rows of a batch by `cells`, which are its lines' arms, and by clusters within those."""

    cells: Index
    shape: tuple[int, int]
    parts: Index | None
    cell_of_part: Index
    cluster_of_part: Index

    @classmethod
    def of(cls, analysis: Analysis, batch: Batch) -> "_Groups":
        cells, shape = analysis.cells(batch)
        if (clusters := analysis.units.clusters) is None:
            return cls(cells, shape, None, cells, cells)
        parts, keys = pd.factorize(clusters * np.prod(shape) + cells)
        # A cluster counts once on each line, however many arms it has there.
        return cls(cells, shape, parts, keys % np.prod(shape), pd.factorize(keys // shape[1])[0])

    def shares(self, loadings: Array, parts: Index | None) -> Array:
        """Give each row's share of its cell's weight, or its part's: its leverage in their mean."""
        size = np.abs(loadings)
        own = size if parts is None else np.bincount(parts, size)[parts]
        return own * ratio(1, self._by_cell(size))[self.cells]

    def beyond_strata(self, leverage: Array, loadings: Array, analysis: Analysis) -> Array:
        """Take out of the leverages what centring within strata allows for already."""
        units = analysis.units
        assert units.of_row is not None
        strata = units.stratum_of_unit[units.of_row]
        layers = pd.factorize(strata * np.prod(self.shape) + self.cells)[0]
        of_stratum = np.maximum(analysis.stratum_leverage, self.shares(loadings, layers))
        once: Array = 1.0 * (loadings != 0)  # Each unit is counted once, through any of its rows.
        if self.parts is not None:
            once = ratio(once, np.bincount(self.parts, once)[self.parts])
        covered = np.bincount(layers, once)[layers] / units.counts[strata]
        absorbed = ratio(of_stratum, np.bincount(layers, once * leverage)[layers]).clip(max=1)
        return leverage * (1 - covered * absorbed) * units.factors[strata]

    def inflate(self, influence: Array, loadings: Array, leverage: Array) -> tuple[Array, Array]:
        """Correct `influence` in place.

        Returns the share of each cell's residual variation that the fit leaves, and whether each
        line has residuals in all its arms.
        """
        size, left = np.abs(loadings), 1 - leverage
        has_residuals = np.ones(self.shape[0], bool)
        if smallest(left) < 1 - _SATURATED:
            # The other rows of its arm stand in for a saturated one.
            is_saturated, squares = left < 1 - _SATURATED, size**2
            whole, rest = self._by_cell(squares), self._by_cell(squares * ~is_saturated)
            has_residuals = ((rest > 0) | (whole == 0)).reshape(self.shape).all(axis=1)
            stand_in = np.sqrt(np.maximum(ratio(whole, rest), 1))[self.cells]
            left = np.maximum(left, 1e-12)
            influence *= np.where(is_saturated, np.sqrt(left), stand_in)
        influence /= np.sqrt(left)
        is_used = 1.0 * (size > 0)
        return ratio(self._by_cell(left * is_used), self._by_cell(is_used)), has_residuals

    def satterthwaite(self, influence: Array, loadings: Array, left: Array) -> Array:
        """Give each line's ``(sum a)**2 / sum a**2``, with `a` each unit's expected variance.

        Within an arm, that is taken to be in proportion to its squared loadings. For equal weights
        the result is Welch's. A cluster's also grows with the correlation among its rows.
        """
        squares, variances = loadings * loadings, self._by_cell(influence * influence)
        if self.parts is None:
            spread: Any = ratio(
                self._by_cell(squares * squares), self._by_cell(squares) ** 2 * left
            )
            spread = self._by_line(variances**2 * spread)
            total = self._by_line(variances)
            return np.where(spread, ratio(total**2, spread), np.inf)
        cells, size = self.cell_of_part, len(variances)
        clustered: Any = np.bincount(cells, np.bincount(self.parts, influence) ** 2, size)
        shared = np.maximum(clustered - variances, 0)
        expected: Any = 0.0
        for variance, sizes in (
            (clustered - shared, np.bincount(self.parts, squares)),
            (shared, np.bincount(self.parts, loadings) ** 2),
        ):
            expected += sizes * ratio(variance, np.bincount(cells, sizes, size))[cells]
        lines, clusters = cells // self.shape[1], self.cluster_of_part
        scaled = ratio(expected, np.sqrt(left)[cells])
        spread = np.bincount(lines, scaled * np.bincount(clusters, scaled)[clusters], self.shape[0])
        total = np.bincount(lines, expected, self.shape[0])
        return np.where(spread, ratio(total**2, spread), np.inf)

    def observed_df(self, influence: Array) -> Array:
        """Give each line's degrees of freedom with the squared influences as expected variances."""
        squares = influence**2
        total, spread = (self._by_line(self._by_cell(each)) for each in (squares, squares**2))
        return np.where(spread, ratio(total**2, spread), np.inf)

    def design_df(self, units: Units, loadings: Array) -> Array:
        """Count each line's sampling units less its strata."""
        assert units.of_row is not None
        used, n_lines = np.flatnonzero(loadings), self.shape[0]
        keys = pd.unique(units.of_row[used] * n_lines + self.cells[used] // self.shape[1])
        strata = pd.unique(units.stratum_of_unit[keys // n_lines] * n_lines + keys % n_lines)
        counts = (np.bincount(each % n_lines, minlength=n_lines) for each in (keys, strata))
        return np.subtract(*counts).astype(float)

    def _by_line(self, by_cell: Any) -> Any:
        return by_cell.reshape(self.shape).sum(axis=1)

    def _by_cell(self, values: Any) -> Any:
        if self.shape[0] > 1:
            return np.bincount(self.cells, values, self.shape[0] * self.shape[1])
        return self._members.dot(values)

    @cached_property
    def _members(self) -> Array:
        # For a few long cells, a product with their indicators is several times quicker.
        return 1.0 * (np.arange(self.shape[1])[:, None] == self.cells)
