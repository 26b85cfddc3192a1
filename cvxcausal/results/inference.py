"""From a fit, an estimator and the options for its errors to an `Effect`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd

from cvxcausal.data.columns import (
    Column,
    Factor,
    level_text,
    read_factor,
    read_outcome,
    suggestion,
)
from cvxcausal.data.columns.values import crossed
from cvxcausal.data.sample import Sample
from cvxcausal.data.source import choice, whole_number
from cvxcausal.data.treatment import grouping_columns, read_flags
from cvxcausal.errors import InputError
from cvxcausal.estimators.base import Estimator, Subgroups
from cvxcausal.estimators.population_means import PopulationMeans
from cvxcausal.linalg.arrays import Mask
from cvxcausal.linalg.features import require_dense
from cvxcausal.results.cautions import cautions
from cvxcausal.results.effect import Effect
from cvxcausal.variance.analysis import Analysis
from cvxcausal.variance.base import Variance
from cvxcausal.variance.bootstrap import Bootstrap
from cvxcausal.variance.corrected import Corrected
from cvxcausal.variance.replicates import BalancedHalves, Jackknife, PublishedReplicates
from cvxcausal.variance.sandwich import FixedWeights, Sandwich
from cvxcausal.variance.uncertainty import Uncertainty
from cvxcausal.variance.units import Units
from cvxcausal.weighting.adjusted import AdjustedFit, has_rows_to_adjust
from cvxcausal.weighting.base import WeightFit
from cvxcausal.weighting.designs.adjusted_sequence import adjusted_sequence
from cvxcausal.weighting.designs.sequence import SequenceFit
from cvxcausal.weighting.designs.survey import Subpopulation

_ADJUSTED = "The estimate is adjusted by regression for the imbalance that the weights leave."
_NOT_ADJUSTED = (
    "These weights leave imbalance by construction. The estimate is not adjusted for it, and the "
    "interval does not allow for that bias."
)


@dataclass(frozen=True)
class ErrorOptions:
    """The arguments about standard errors that every estimate takes. See `Weighting.effect`."""

    cluster: Any = None
    strata: Any = None
    variance: str | Variance = "corrected"
    adjust: bool | None = None
    replicates: int = 1000
    random_state: int | None = 0
    n_jobs: int | None = None
    progress: bool = True
    subset: Any = None

    @cached_property
    def seed(self) -> int:
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**32))
        return whole_number(self.random_state, "random_state", 0)


VARIANCES: dict[str, Callable[[ErrorOptions], Variance]] = {
    "corrected": lambda _: Corrected(),
    "sandwich": lambda _: Sandwich(),
    "bootstrap": lambda asked: Bootstrap(
        whole_number(asked.replicates, "replicates", 2), asked.seed, asked.n_jobs, asked.progress
    ),
    "jackknife": lambda asked: Jackknife(asked.n_jobs, asked.progress),
    "brr": lambda asked: BalancedHalves(asked.n_jobs, asked.progress),
    "replicates": lambda asked: PublishedReplicates(asked.n_jobs, asked.progress),
    "fixed": lambda _: FixedWeights(),
}


@dataclass(frozen=True, eq=False)
class Inference:
    """The user's `fit` with the options for its errors, ready for any estimator."""

    fit: WeightFit
    units: Units
    variance: Variance
    adjust: bool | None
    seed: int
    inside: Mask | None = None

    @classmethod
    def read(cls, fit: WeightFit, asked: ErrorOptions) -> "Inference":
        variance, units = asked.variance, Units.read(fit.sample, asked.cluster, asked.strata)
        if variance == "corrected" and asked.cluster is asked.strata is None:
            variance = fit.sample.source.plan.variance or variance
        if not isinstance(variance, Variance):
            variance = VARIANCES[choice(variance, "variance", list(VARIANCES))](asked)
        if not isinstance(asked.adjust, bool | np.bool_ | None):
            raise InputError(f"adjust must be True, False or None, not {asked.adjust!r}.")
        if asked.adjust and not (fit.sample.terms.names or fit.steps):
            raise InputError("adjust=True needs covariates to adjust for. Name them in the fit.")
        if units.clusters is not None:
            fit = fit.for_clusters(units.clusters)
        inference = cls(fit, units, variance, asked.adjust, asked.seed)
        if asked.subset is None:
            return inference
        if fit.sample.design.has_treatment:
            raise InputError(
                "The groups are not balanced within a subset. Fit with by=, or on those rows alone."
            )
        return inference.within(read_flags(inference.column(asked.subset, "subset"), "subset"))

    def within(self, inside: Mask) -> "Inference":
        """Estimate for only the rows marked `inside`, in source order, without refitting."""
        inside = self.fit.sample.on_frame(inside)
        inside = inside if self.inside is None else inside & self.inside
        if not self.fit.weights[inside].any():
            raise InputError("No row with weight is left to estimate from. Check the subset.")
        return replace(self, inside=inside)

    def column(self, given: Any, role: str) -> pd.Series:
        """Read an argument that came after the fit, in source order.

        It may be missing on rows that have no weight. Those borrow other rows' values, so that
        they add no level and change no range.
        """
        fit, source = self.fit, self.fit.sample.source
        series = later_column(fit.sample, given, role)
        if self.inside is None and not series.hasnans:
            return series
        # A row that has no weight in this fit may still get some in a replicate.
        may_move = self.variance.resamples or len(fit.linearisations()) > 1
        missing = fit.sample.on_frame(series.isna().to_numpy())
        unused = missing & (fit.excluded if may_move else fit.weights == 0)
        if self.inside is not None:
            unused |= ~self.inside
        unused = source.restrict(pd.Series(unused)).to_numpy()
        lenders = np.flatnonzero(~unused & series.notna().to_numpy())
        if not len(lenders):
            return series
        rows = np.arange(len(series))
        rows[unused] = np.resize(lenders, unused.sum())
        return series.iloc[rows].set_axis(series.index)

    @property
    def adjusts(self) -> bool:
        return self.fit.leaves_imbalance if self.adjust is None else bool(self.adjust)

    @cached_property
    def analysed(self) -> WeightFit:
        """The weights that an estimator gets: adjusted where that is due, and within any subset."""
        return Subpopulation.of(self.adjusted or self.fit, self.inside)

    @cached_property
    def adjusted(self) -> WeightFit | None:
        """The fit with its regression adjustment, if one is due and there are rows for it."""
        if not self.adjusts:
            return None
        if self.fit.steps:
            return adjusted_sequence(cast(SequenceFit, self.fit))
        return AdjustedFit.of(self.fit) if has_rows_to_adjust(self.fit) else None

    def effect(
        self,
        estimator: Estimator,
        outcome: tuple[pd.Series, Column] | None = None,
        plain: Estimator | None = None,
    ) -> Effect:
        """Apply an estimator, under adjusted weights if those are called for.

        The `outcome` that it uses, if given, is checked for slips. `plain` is given if the
        estimator has an outcome model, and is the same estimator without it.
        """
        fit = unadjusted = Subpopulation.of(self.fit, self.inside)
        notes = []
        if self.adjusted:
            fit, plain = self.analysed, plain or estimator
            notes = [_ADJUSTED]
        elif plain is None and self.adjust:
            raise InputError(
                "The terms are too many to adjust this estimate by regression. Pass adjust=False, "
                "or balance fewer terms."
            )
        elif plain is None and self.fit.leaves_imbalance:
            notes = [_NOT_ADJUSTED]
        analysis = Analysis(estimator, fit, self.units)
        _check_defined(analysis, self.variance)
        return Effect(
            estimator.outcome,
            fit.sample.design.estimand,
            estimator.scale,
            Uncertainty.of(analysis, self.variance),
            None if plain is None else plain.estimate(unadjusted).values,
            tuple(notes),
            partial(cautions, self.fit, outcome),
        )

    def domains(self, by: Any) -> Subgroups | None:
        """Read the columns whose combinations of levels each get an estimate."""
        factors = [read_factor(self.column(each, "by")) for each in self._grouping(by)]
        if not factors:
            return None
        codes, cells = crossed(factors)
        names = [", ".join(map(_level_name, factors, cell)) for cell in cells]
        return Subgroups(self.fit.sample.on_frame(codes), names)

    def answered(self, outcome: Any, by: Any, missing: str) -> "Inference":
        """Leave out, if `missing` says so, the rows that lack the outcome or a domain."""
        if choice(missing, "missing", ("raise", "drop")) == "raise":
            return self
        roles = [(outcome, "outcome"), *((each, "by") for each in self._grouping(by))]
        columns = (later_column(self.fit.sample, *each) for each in roles)
        return self.within(np.all([_is_present(series) for series in columns], axis=0))

    def _grouping(self, by: Any) -> list[Any]:
        source = self.fit.sample.source
        if isinstance(by, list) and len(by) == len(source.data) and np.ndim(by[0]) == 0:
            by = by if all(each in source.data.columns for each in by) else np.array(by, object)
        return grouping_columns(source, by)

    def population_mean(self, outcome: Any, event: Any, by: Any) -> Effect:
        sample, domains = self.fit.sample, self.domains(by)
        series = self.column(outcome, "outcome")
        column = read_outcome(series, True, event)
        if isinstance(column, Factor):
            require_dense(len(column.codes), len(column.levels), copies=6)
            names = [_level_name(column, level) for level in column.levels]
            columns = [1.0 * (column.codes == code) for code in range(len(names))]
        else:
            names, columns = ["mean"], [column.values]
        columns = [sample.on_frame(each) for each in columns]
        return self.effect(
            PopulationMeans(str(column.name), names, columns, domains), (series, column)
        )


def later_column(sample: Sample, given: Any, role: str) -> pd.Series:
    """Read an argument that came after the fit, in source order."""
    columns = sample.source.data.columns
    if isinstance(given, str) and given not in columns:
        raise InputError(
            f"There is no column {given!r} (given as {role}) in the data as they were at the fit. "
            f"{suggestion(given, columns)} Pass a newer column as a Series."
        )
    return sample.source.per_row(given, role)


def _check_defined(analysis: Analysis, variance: Variance) -> None:
    """Refuse a pooled ratio that is undefined, unless a score interval can still bound it."""
    estimate, estimator, design = analysis.estimate, analysis.estimator, analysis.fit.sample.design
    is_bounded = estimate.shares is not None and variance.has_score_intervals
    if estimate.means and not (
        is_bounded or np.isfinite(estimate.values[: len(estimator.names)]).all()
    ):
        names = map(design.arm_name, design.arms)
        listed = ", ".join(map("{:.4g} for {}".format, estimate.means.values, names))
        raise InputError(
            f"The {estimator.scale.replace('_', ' ')} of {estimator.outcome!r} is not defined, "
            f"because its means are {listed}. Use scale='difference'."
        )


def _level_name(factor: Factor, level: Any) -> str:
    return f"{factor.name}={level_text(level)}"


def _is_present(series: pd.Series) -> Mask:
    if series.dtype.kind == "O":  # Blank text is missing too.
        return read_factor(series, allow_missing=True).codes >= 0
    return series.notna().to_numpy()
