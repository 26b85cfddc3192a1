"""An estimator applied to a fit, with its derivatives cut into batches that fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from cvxcausal.estimators.base import Derivative, Estimate, Estimator
from cvxcausal.linalg.arrays import Array, Index, Mask
from cvxcausal.variance.units import Units
from cvxcausal.weighting.base import WeightFit

_BATCH_CELLS = 2**20


@dataclass(frozen=True, eq=False)
class Batch:
    """The derivatives of the statistics at some `positions`, as matrices of shape (n, k).

    With `lines`, it stands for ``n_lines * k`` statistics on rows that never affect each other: a
    row's entries are those of the k statistics on its own line.
    """

    positions: slice
    on_weights: Array
    on_population: Array | None
    on_log_sampling: Array | None
    loadings: Array
    leverage: Callable[[Index | None], Array] | None
    lines: Index | None = None
    n_lines: int = 1
    on_target: Array | None = None

    def influence(self, fit: WeightFit) -> Array:
        influence = fit.pullback(self.on_weights, self.on_population)
        if self.on_log_sampling is not None:
            influence += fit.sample.input_weights.pullback(self.on_log_sampling)
        known = fit.sample.population
        if self.on_target is not None and known is not None and known.sampled is not None:
            known.sampled.note_rows(self.on_target)
        return influence

    def unpacked(self, matrix: Array) -> Any:
        """Give each statistic a column of its own."""
        if self.lines is None:
            return matrix
        n_rows, width = matrix.shape
        columns = width * self.lines[:, None] + np.arange(width)
        parts = matrix.ravel(), columns.ravel(), width * np.arange(n_rows + 1)
        return sparse.csr_array(parts, (n_rows, width * self.n_lines))


@dataclass(frozen=True, eq=False)
class Analysis:
    """What a variance works on."""

    estimator: Estimator
    fit: WeightFit
    units: Units

    @cached_property
    def estimate(self) -> Estimate:
        return self.estimator.estimate(self.fit)

    @cached_property
    def leverage(self) -> Array:
        return self.fit.leverage(self.units.clusters)

    @cached_property
    def stratum_leverage(self) -> Array:
        return self.fit.leverage(self.units.stratum_of_unit[self.units.of_row])

    def __getstate__(self) -> dict[str, Any]:
        # An estimate holds functions, so it is computed again after pickling.
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def batches(self) -> Iterator[Batch]:
        """Cover the estimate's values in order."""
        yield self._batch(0, self.estimate.derivative())
        subgroups, by_subgroup = self.estimator.subgroups, self.estimate.by_subgroup
        if subgroups is None or by_subgroup is None:
            return
        derivative, (codes, names) = by_subgroup(), subgroups
        n_rows, width = derivative.on_weights.shape
        are_cohorts = codes is self.fit.sample.layout.cohort_of_row
        are_apart = self.fit.keeps_cohorts_apart if are_cohorts else self.fit.keeps_rows_apart
        if are_apart and derivative.through_model is None:
            parts = (
                derivative.on_weights,
                derivative.on_population,
                None,
                self._loadings(derivative),
                derivative.leverage,
            )
            yield Batch(slice(width, width * (1 + len(names))), *parts, codes, len(names))
            return
        step = max(_BATCH_CELLS // (n_rows * width), 1)
        for first in range(0, len(names), step):
            yield self._batch(width * (1 + first), derivative, range(len(names))[first:][:step])

    def means_batch(self) -> Batch:
        """Cover the arms' means, whose positions come after those of the values."""
        assert self.estimate.means is not None
        return self._batch(len(self.estimate.values), self.estimate.means.derivative())

    def cells(self, batch: Batch) -> tuple[Index, tuple[int, int]]:
        """Give each row's place in a table of the batch's lines by the arms, and its shape."""
        layout = self.fit.sample.layout
        cells = layout.arm_of_row
        if batch.lines is not None:
            cells = batch.lines * layout.n_arms + cells
        return cells, (batch.n_lines, layout.n_arms)

    def rests_on_one_unit(self, batch: Batch) -> Mask:
        """Mark the statistics that some arm informs through a single row or cluster."""
        (cells, shape), clusters = self.cells(batch), self.units.clusters
        n_cells, found = shape[0] * shape[1], []
        for column in batch.loadings.T:
            is_everywhere = np.count_nonzero(column) == len(column)
            rows = slice(None) if is_everywhere else np.flatnonzero(column)
            own = cells[rows]
            if clusters is not None:
                own = pd.unique(clusters[rows] * n_cells + own) % n_cells
            counts = np.bincount(own, minlength=n_cells).reshape(shape)
            found.append((counts == 1).any(axis=1))
        return np.array(found).T.ravel()

    def _loadings(self, derivative: Derivative) -> Array:
        if derivative.loadings is not None:
            return derivative.loadings
        weights, shape = self.fit.weights[:, None], derivative.on_weights.shape
        return weights if weights.shape == shape else np.broadcast_to(weights, shape)

    def _batch(self, start: int, derivative: Derivative, subgroups: range | None = None) -> Batch:
        """Give a pooled derivative as it is, or a column for each statistic of some `subgroups`."""
        parts = [derivative.on_weights, derivative.on_population, self._loadings(derivative)]
        if subgroups is not None:
            assert self.estimator.subgroups is not None
            inside = np.equal.outer(subgroups, self.estimator.subgroups.codes)[:, None]
            parts = [None if p is None else np.concatenate(inside * p.T).T for p in parts]
        on_weights, on_population, loadings = parts
        assert on_weights is not None and loadings is not None
        on_log_sampling, on_target = (
            None if part is None else np.hstack([part(g) for g in subgroups or [None]])
            for part in (derivative.through_model, derivative.on_target)
        )
        positions = slice(start, start + on_weights.shape[1])
        rest = on_weights, on_population, on_log_sampling, loadings, derivative.leverage
        return Batch(positions, *rest, on_target=on_target)
