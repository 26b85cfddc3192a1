"""The study as arrays, with rows sorted by cohort and then arm so that each group is a slice.

Two row orders matter. *Frame order* is the user's, and has every row. *Sample order* is the sorted
one, without the rows whose sampling weight is zero. `gather` and `scatter` go between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from cvxcausal.data.design import Design
from cvxcausal.data.source import Source
from cvxcausal.data.targets import KnownPopulation
from cvxcausal.data.terms import Expansion, Terms, build_terms
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index, Mask
from cvxcausal.linalg.features import Features, as_features, join_rows
from cvxcausal.linalg.moments import Moments, pool, weighted_moments


@dataclass(frozen=True, eq=False)
class InputWeights:
    """Sampling weights in frame order. Subclasses stand for weights that were themselves fitted."""

    values: Array

    #: Whether they come from a model that a replicate fits again.
    estimated = False

    def refit(self, row_weights: Array) -> Self:
        """Give the weights when each row counts `row_weights` times."""
        return type(self)(self.values * row_weights)

    def pullback(self, on_log_values: Array) -> Array:
        """Turn derivatives in the log of each value into each row's influence."""
        return on_log_values

    def leverage(self, clusters: Index | None) -> Array | float:
        """Give each row's leverage in the fit behind these weights."""
        return 0.0

    def for_clusters(self, clusters: Index) -> Self:
        """Give the weights that suit an analysis by these clusters."""
        return self

    def counted(self, role: str, resampled: bool) -> str:
        """Say what a standard error counts of these weights, which it calls by their `role`."""
        return f"It takes the {role} as known."

    @property
    def fits(self) -> Sequence[Any]:
        """The earlier fits that gave these weights."""
        return ()

    @property
    def sampled(self) -> Mask:
        """The rows that the first step of the study had."""
        return self.values > 0

    @property
    def excluded(self) -> Mask:
        """The rows that have no weight in any replicate."""
        return self.values == 0


def sorted_cells(cells: Index, n_cells: int) -> tuple[Index, list[int]]:
    """Give the order that sorts the rows by cell, and the edges of the cells in that order."""
    # NumPy sorts narrow integers by radix, in linear time.
    rows = np.argsort(cells.astype(np.min_scalar_type(n_cells)), kind="stable")
    return rows, [0, *np.bincount(cells, minlength=n_cells).cumsum().tolist()]


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each row is. `rows` holds positions in source order, and `edges` bounds the cells."""

    source: Source
    rows: Index
    edges: list[int]
    n_arms: int

    @classmethod
    def of(
        cls, source: Source, design: Design, arms: Index, cohorts: Index | None = None
    ) -> "Layout":
        """Sort the rows by their `cohorts` and `arms`, which are in source order."""
        n_arms = len(design.levels)
        n_cells = n_arms * len(design.cohorts)
        cells = arms if cohorts is None else cohorts * n_arms + arms
        rows, edges = sorted_cells(cells, n_cells)
        if len(set(edges)) < len(edges):
            counts = np.diff(edges)
            raise InputError(
                f"There are no rows for {design.cell_name(*divmod(int(counts.argmin()), n_arms))}."
                " Merge that cohort with another, or leave it out."
            )
        if source.censored is not None:
            lost = source.restrict(pd.Series(source.censored)).to_numpy()
            if not (counts := np.bincount(cells[~lost], minlength=n_cells)).all():
                raise InputError(
                    f"Every row of {design.cell_name(*divmod(int(counts.argmin()), n_arms))} is "
                    "censored. Check that censored is 1 where the outcome is unobserved."
                )
        return cls(source, rows, edges, n_arms)

    def cut(self, matrix: Features) -> list[Features]:
        """Give each cell's rows of a matrix that is in source order."""
        parts = np.split(self.rows, self.edges[1:-1])
        return [matrix.take_rows(part) for part in parts] if parts[1:] else [matrix]

    @cached_property
    def n_frame_rows(self) -> int:
        return len(self.source.data)

    @cached_property
    def frame_rows(self) -> Index:
        return self.rows if self.source.kept is None else self.source.kept[self.rows]

    @cached_property
    def cell_of_row(self) -> Index:
        """Each row's cell in frame order. Rows outside the study have no weight, and get 0."""
        cells = np.zeros(self.n_frame_rows, np.intp)
        cells[self.frame_rows] = self.cell_in_order
        return cells

    @property
    def cell_in_order(self) -> Index:
        """Each row's cell in sample order."""
        sizes = [stop - start for start, stop in pairwise(self.edges)]
        return np.arange(len(sizes)).repeat(sizes)

    @cached_property
    def arm_of_row(self) -> Index:
        is_one_cohort = len(self.edges) == self.n_arms + 1
        return self.cell_of_row if is_one_cohort else self.cell_of_row % self.n_arms

    @cached_property
    def cohort_of_row(self) -> Index:
        return self.cell_of_row // self.n_arms


@dataclass(frozen=True, eq=False)
class Sample:
    """What the weights are computed from.

    `blocks` holds each cell's terms. `population` is the target, if the rows do not stand for it
    themselves. `row_weights` says how many times each row counts in a replicate, in frame order.
    """

    design: Design
    layout: Layout
    terms: Terms
    blocks: list[Features]
    input_weights: InputWeights
    population: KnownPopulation | None = None
    row_weights: Array | None = None
    _moments: dict[tuple[int, int], Moments] = field(default_factory=dict, init=False)

    @classmethod
    def build(
        cls,
        source: Source,
        weights: InputWeights,
        design: Design,
        expansion: Expansion,
        arms: Index,
        cohorts: Index | None = None,
    ) -> "Sample":
        """Sort the rows into cells, and build each cell's terms."""
        layout = Layout.of(source, design, arms, cohorts)
        rows, edges, in_target = layout.rows, layout.edges, None
        if expansion.quantiles is not None:
            in_target = (source.sampling * np.isin(arms, design.target_arms))[rows]
        terms, blocks = build_terms(source, rows, edges, expansion, design.treatment, in_target)
        return cls(design, layout, terms, blocks, weights)

    @classmethod
    def with_target(
        cls,
        layout: Layout,
        weights: InputWeights,
        design: Design,
        target: tuple[Terms, Features, KnownPopulation],
    ) -> "Sample":
        """Cut into cells the terms that were built, in source order, with an outside target's."""
        terms, matrix, population = target
        return cls(design, layout, terms, layout.cut(matrix), weights, population)

    def resampled(self, row_weights: Array) -> "Sample":
        """Give the same rows, with each counted `row_weights` times."""
        weights = self.input_weights.refit(row_weights)
        parts = self.design, self.layout, self.terms, self.blocks
        return Sample(*parts, weights, self.population and self.population.redrawn(), row_weights)

    def under(self, weights: Array) -> "Sample":
        """Give the same rows with other sampling weights, in frame order."""
        return replace(self, input_weights=InputWeights(weights))

    def pullback(self, on_log_sampling: Array) -> Array:
        """Turn derivatives in log sampling weights, in sample order, into each row's influence."""
        return self.input_weights.pullback(self.scatter(on_log_sampling))

    def gather(self, values: Any) -> Any:
        """Take a vector or the rows of a matrix from frame order to sample order."""
        return values.T.take(self.layout.frame_rows, axis=-1).T

    def scatter(self, values: Any, fill: float = 0) -> Any:
        """Take them back, with `fill` on the rows outside the study."""
        n_rows, rows = self.layout.n_frame_rows, self.layout.frame_rows
        full = np.empty((n_rows, *values.shape[1:]), values.dtype, order="F")
        if len(rows) < n_rows:
            full.fill(fill)
        if values.ndim == 1:
            full[rows] = values
        else:
            for column, own in zip(full.T, values.T, strict=True):  # That is quicker than by rows.
                column[rows] = own
        return full

    def on_frame(self, values: Any) -> Any:
        """Take a vector from source order to frame order, with 0 on the rows outside the study."""
        return values if self.source.kept is None else self.scatter(values[self.layout.rows])

    @property
    def source(self) -> Source:
        return self.layout.source

    @cached_property
    def sampling(self) -> Array:
        """The sampling weights in sample order."""
        return self.gather(self.input_weights.values)

    @cached_property
    def observed_sampling(self) -> Array:
        """The same, with 0 on the censored rows."""
        censored = self.source.censored
        return self.sampling if censored is None else self.sampling * ~self.gather(censored)

    @cached_property
    def arms(self) -> Index:
        """Each row's arm in sample order."""
        cells = self.layout.cell_in_order
        return cells % self.layout.n_arms if self.design.by else cells

    @cached_property
    def dose(self) -> Array:
        """A continuous treatment in sample order."""
        assert self.design.dose is not None
        return self.design.dose[self.layout.rows]

    @property
    def cohorts(self) -> range:
        return range(len(self.design.cohorts))

    def block(self, cohort: int, arm: int) -> Features:
        return self.blocks[cohort * self.layout.n_arms + arm]

    def features(self) -> Features:
        """Join every cell's terms into one matrix."""
        return join_rows(self.blocks)

    def covariate_frame(self) -> pd.DataFrame:
        """Give a learner the user's own columns, or the terms if they add to those."""
        plain, source = self.terms.plain, self.source
        if plain is None:
            values = self.features().take_rows(self.layout.rows.argsort()).to_dense()
            return pd.DataFrame(values, columns=list(self.terms.names))
        factors = {name: "category" for name, declared in plain.items() if declared}
        return source.restrict(source.data[list(plain)]).astype(factors)

    def cell(self, cohort: int, arm: int) -> slice:
        start = cohort * self.layout.n_arms + arm
        return slice(*self.layout.edges[start : start + 2])

    def target(self, cohort: int) -> slice:
        """Give the rows that stand for the cohort's target population."""
        arms = self.design.target_arms
        return slice(self.cell(cohort, arms[0]).start, self.cell(cohort, arms[-1]).stop)

    def in_target(self) -> Mask:
        """Mark the rows that stand for the target population, in sample order."""
        mask = np.zeros(len(self.layout.rows), bool)
        for cohort in self.cohorts:
            mask[self.target(cohort)] = True
        return mask

    def cell_moments(self, cohort: int, arm: int) -> Moments:
        if (cohort, arm) not in self._moments:
            rows = self.cell(cohort, arm)
            found = weighted_moments(self.block(cohort, arm), self.sampling[rows])
            if self.row_weights is not None:
                # A row that counts twice is two rows, and not one that is twice as heavy.
                counts = self.row_weights[self.layout.frame_rows[rows]].clip(1)
                found = found._replace(squares=self.sampling[rows] ** 2 @ (1 / counts))
            self._moments[cohort, arm] = found
        return self._moments[cohort, arm]

    def arm_moments(self, arm: int) -> Moments:
        return pool([self.cell_moments(cohort, arm) for cohort in self.cohorts])

    def target_moments(self, cohort: int) -> Moments:
        return pool([self.cell_moments(cohort, arm) for arm in self.design.target_arms])

    @property
    def scale(self) -> Array:
        """The one SD for each term that tolerances and the balance table are measured in."""
        return self._scale_and_fallback[0]

    @property
    def scale_names(self) -> list[str]:
        """Whose SD each term's scale is."""
        usual = self.design.scale_name
        return ["all rows" if fallback else usual for fallback in self._scale_and_fallback[1]]

    @cached_property
    def dose_scale(self) -> float:
        return float(weighted_moments(as_features(self.dose[:, None]), self.sampling).sd[0])

    @cached_property
    def _scale_and_fallback(self) -> tuple[Array, Mask]:
        # Correlations divide by the uncorrected SD, so that they are Pearson's before weighting.
        design = self.design
        uncorrected = self.terms.two_valued | (design.dose is not None)
        variances = [self.arm_moments(a).unbiased_variance(uncorrected) for a in design.target_arms]
        variance = sum(variances[1:], variances[0]) / len(variances)
        constant = variance == 0
        if np.count_nonzero(constant):
            everyone = pool([self.arm_moments(arm) for arm in design.arms])
            overall = everyone.unbiased_variance(uncorrected)
            variance = np.where(constant, np.where(overall > 0, overall, 1), variance)
        return np.sqrt(variance), constant
