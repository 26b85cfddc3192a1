"""The result of every call that weights a data frame."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.data.columns import suggestion
from cvxcausal.data.design import find_level
from cvxcausal.data.sample import Sample
from cvxcausal.data.terms import Expansion
from cvxcausal.errors import InputError
from cvxcausal.results import diagnostics, labelling, table
from cvxcausal.results.certificate import BalanceCertificate
from cvxcausal.results.effect import Effect
from cvxcausal.results.frontier import tolerance_frontier
from cvxcausal.results.inference import ErrorOptions, Inference
from cvxcausal.results.models.treatment_effect import treatment_effect
from cvxcausal.results.outcomes import Outcomes
from cvxcausal.results.report import Report, Reported
from cvxcausal.weighting.base import WeightFit


@dataclass(frozen=True, eq=False, repr=False)
class Weighting(Outcomes, Reported):
    """Weights for a data frame's rows, with their diagnostics and effects.

    It never changes: each property is computed when asked for, and gives a new object. Mappings
    with an entry for each reweighted group are keyed by level, or by (cohort, level) with ``by``.

    Parameters
    ----------
    fit : WeightFit
        The way of weighting that it presents.
    """

    fit: WeightFit

    @property
    def data(self) -> pd.DataFrame:
        """The data frame as it was when the weights were fitted."""
        return self._sample.source.snapshot()

    @property
    def estimand(self) -> str:
        """The population that the weights represent."""
        return self._sample.design.estimand

    @property
    def treatment(self) -> Any:
        """The treatment's column name; None after calibration."""
        return self._sample.design.treatment

    @property
    def weights(self) -> pd.Series:
        """The final weights on the data's index, sampling weights included.

        A focal group keeps its sampling weights. Each reweighted group sums to the target
        population's total.
        """
        return pd.Series(self.fit.weights, self._sample.source.data.index, name="weight", copy=True)

    @property
    def sampling_weights(self) -> pd.Series:
        """The weights beforehand: those given, or ones."""
        return self._on_index(self._sample.sampling, 0.0).rename("sampling_weight")

    @property
    def groups(self) -> pd.Series:
        """Each row's treatment level, or ``"all"``; missing where the sampling weight is 0."""
        design, codes = self._sample.design, self._on_index(self._sample.arms, -1)
        levels = pd.Categorical.from_codes(codes, list(design.levels))
        return pd.Series(levels, codes.index, name=design.treatment if design.has_arms else None)

    @property
    def terms(self) -> pd.DataFrame:
        """The value of every term on every row; NaN where the sampling weight is 0."""
        return self._on_index(self._sample.features().to_dense(), np.nan, self._sample.terms.names)

    @property
    def multipliers(self) -> pd.Series | pd.DataFrame:
        """The balance constraints' multipliers by term, with a column for each group if several.

        Each is the derivative of the group's divergence in the term's target, in raw units.
        """
        return labelling.multipliers(self.fit)

    @property
    def solutions(self) -> dict[Any, Any]:
        """Each reweighted group's `Solution`. Inverse propensity weights have none."""
        return labelling.solutions(self.fit)

    @property
    def problems(self) -> dict[Any, Any]:
        """Each reweighted group's problem, whose ``primal()`` and ``dual()`` are cvxpy programs."""
        key = self._sample.design.cell_key
        return {key(*cell): solved.problem for cell, solved in self.fit.solved.items()}

    @property
    def certificate(self) -> BalanceCertificate:
        """What the weights are proved to balance."""
        sample, key = self._sample, self._sample.design.cell_key
        gaps = table.imbalance(sample, self.fit.weights)
        return BalanceCertificate(
            pd.Series(gaps, pd.Index(sample.terms.names, name="term"), name="imbalance"),
            self.fit.conditions.measure,
            {key(*cell): each.solution.certificate for cell, each in self.fit.solved.items()},
        )

    @property
    def ess(self) -> pd.Series:
        """Each level's effective sample size, ``sum(w)**2 / sum(w**2)``."""
        return self.weight_table()["ess"]

    @property
    def propensity(self) -> pd.Series | pd.DataFrame:
        """The probability of the treated level, or a column for each of more than two levels.

        For balancing weights these are the scores that the divergence implies.
        """
        design = self._sample.design
        scores = self.fit.propensities()
        if len(design.levels) == 2:
            return self._on_index(scores[:, 1 - design.reference], np.nan).rename("propensity")
        return self._on_index(scores, np.nan, design.levels)

    @property
    def propensity_model(self) -> Any:
        """The model behind `propensity`.

        For entropy, tilting and ``propensity="logistic"``, the log-odds coefficients against the
        control or reference level. For a classifier, the fitted `StackedPropensity`, whose classes
        are the levels' positions. For your own scores, None.
        """
        return labelling.model(self.fit)

    @property
    def tuning(self) -> Any:
        """The path and the choice of ``tolerance="cv"`` or ``ridge="cv"``; otherwise None."""
        return self.fit.tuning

    @property
    def notes(self) -> tuple[str, ...]:
        """Anything unusual about the weights, in words."""
        return tuple(diagnostics.notes(self.fit))

    def effect(
        self,
        outcome: Any,
        scale: str = "difference",
        cluster: Any = None,
        variance: Any = "corrected",
        outcome_model: Any = None,
        *,
        adjust: bool | None = None,
        event: Any = None,
        strata: Any = None,
        reference: Any = None,
        cross_fit: bool | int | None = None,
        replicates: int = 1000,
        random_state: int | None = 0,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Effect:
        """Estimate the treatment's effect on an outcome.

        Parameters
        ----------
        outcome : column name, Series or array
            Numbers, or yes and no. A name refers to the data as they were at the fit.
        scale : {"difference", "risk_ratio", "odds_ratio"}
            A continuous treatment gives the weighted least-squares slope.
        cluster, strata : column name, Series or array, optional
            The units that were sampled independently, and the strata that they were drawn in. The
            default is what `calibrate` declared.
        variance : {"corrected", "sandwich", "bootstrap", "jackknife", "brr", "fixed"}
            The default is the sandwich corrected for leverage, with t intervals, or score intervals
            for a 0/1 outcome. ``"sandwich"`` is the large-sample formula, as in R. ``"fixed"``
            takes the weights as known (HC0), where the others count them as estimated. Replicate
            weights that `calibrate` declared take the default's place.
        outcome_model : scikit-learn regressor or "stack", optional
            Makes the estimate doubly robust. A copy is fitted on the terms in each arm.
            ``"stack"`` is ``StackedRegressor(cv=3)``.
        adjust : bool, optional
            Whether to remove, by regression on the terms, the bias from imbalance that the weights
            leave. By default, only where they leave some by construction: under tolerances, ridges,
            kernels, your own terms or learned scores. An `outcome_model`'s residuals get it too.
        event : optional
            The value that counts as the event, for an outcome such as Alive and Dead, or 1 and 2.
        reference : level, optional
            With more than two levels, the one to compare with.
        cross_fit : bool or int, optional
            Whether to cross-fit `outcome_model`, or on how many folds (True means 5). The default
            is to do so only for ``"stack"`` and for inverse propensity weights.
        replicates : int
            How many the bootstrap draws.
        random_state : int or None
            Seeds the bootstrap, the folds and an unseeded `outcome_model`.
        n_jobs : int, optional
            joblib's number of workers. The result does not depend on it.
        progress : bool
            Show a progress bar during a long bootstrap.

        Returns
        -------
        Effect

        Raises
        ------
        SolveError
            If more than a fifth of the bootstrap's replicates fail.
        """
        if not self._sample.design.has_treatment:
            raise InputError("Calibrated weights have no treatment. Use mean() instead.")
        asked = ErrorOptions(
            cluster, strata, variance, adjust, replicates, random_state, n_jobs, progress
        )
        inference = Inference.read(self.fit, asked)
        return treatment_effect(
            inference, outcome, event, scale, reference, outcome_model, cross_fit
        )

    def mean(
        self,
        outcome: Any,
        cluster: Any = None,
        strata: Any = None,
        variance: Any = "corrected",
        *,
        by: Any = None,
        subset: Any = None,
        missing: str = "raise",
        adjust: bool | None = None,
        event: Any = None,
        replicates: int = 1000,
        random_state: int | None = 0,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Effect:
        """Estimate an outcome's population mean from calibrated weights.

        An outcome with text levels gives each level's share. The arguments that are not listed
        here are those of `effect`.

        Parameters
        ----------
        by : column name, Series or array, or a list of them, optional
            Add the mean within each combination of their levels.
        subset : column name, Series or array, optional
            True on the rows of a subpopulation. The whole design still counts in the error.
        missing : {"raise", "drop"}
            ``"drop"`` describes those who answered, under the weights as they are.
        """
        if self._sample.design.has_treatment:
            raise InputError(
                "mean() is for calibrated weights. Use effect(), whose means are each level's."
            )
        asked = ErrorOptions(
            cluster, strata, variance, adjust, replicates, random_state, n_jobs, progress, subset
        )
        inference = Inference.read(self.fit, asked).answered(outcome, by, missing)
        return inference.population_mean(outcome, event, by)

    def balance_table(
        self, covariates: Any = None, *, cohort: Any = None, ks: bool = True, **expansion: Any
    ) -> pd.DataFrame:
        """Compare the groups before and after weighting, with a row for each term.

        Parameters
        ----------
        covariates : list of column names, or formula, optional
            Further covariates to show, below those that were fitted.
        cohort : level, optional
            Show one cohort of ``by`` and not the pool.
        ks : bool
            Whether to compute Kolmogorov-Smirnov distances. They take most of the time.
        **expansion
            ``categorical``, ``moments``, ``interactions``, ``quantiles`` and ``missing`` for
            `covariates`, as in `balance`.

        Returns
        -------
        DataFrame
            ``smd``, ``difference``, ``variance_ratio``, ``ks`` and each group's ``mean``, with the
            suffixes ``_before`` and ``_after``. Differences are treated less control; with more
            levels, the largest. ``smd`` is ``difference / sd``, ``sd_of`` says whose SD that is,
            and ``fitted`` whether the weights were fitted on the term. A continuous treatment has
            ``correlation`` and ``mean``.
        """
        known = [each.name for each in fields(Expansion)]
        for name in expansion.keys() - known:
            raise InputError(f"balance_table has no argument {name!r}. {suggestion(name, known)}")
        sample, weights = self._sample, self.fit.weights
        cohorts = list(sample.cohorts)
        if cohort is not None:
            if not sample.design.by:
                raise InputError("cohort= picks a level of by=, and this fit has none.")
            cohorts = [find_level(cohort, sample.design.cohorts, "cohort")]
        own = table.balance_table(sample, weights, cohorts, ks).assign(fitted=True)
        if covariates is None:
            if expansion:
                raise InputError(f"{', '.join(expansion)} applies to covariates=, so give some.")
            return own
        sample = table.with_other_terms(sample, Expansion(covariates, **expansion))
        other = table.balance_table(sample, weights, cohorts, ks).assign(fitted=False)
        return pd.concat([own, other[~other.index.isin(own.index)]])

    def weight_table(self) -> pd.DataFrame:
        """Give each level's rows, effective sizes, zeros, and range of weights over their mean."""
        return diagnostics.weight_table(self.fit)

    def extreme_weights(self, n: int = 5) -> pd.DataFrame:
        """List the `n` heaviest rows of each reweighted level, with their share of its weight."""
        return diagnostics.extreme_weights(self.fit, n)

    def frontier(
        self, tolerances: Any = None, outcome: Any = None, *, progress: bool = True
    ) -> pd.DataFrame:
        """Refit at several tolerances, to see what balance costs in effective sample size.

        Parameters
        ----------
        tolerances : sequence of float, optional
            Each applies to every term that the fit did not free. The default runs from 0 to 0.2.
        outcome : column name, Series or array, optional
            Add the pooled effect or mean, with its standard error and 95% interval.
        progress : bool
            Show a progress bar on a long path.

        Returns
        -------
        DataFrame
            A row for each tolerance: ``tolerance``, ``status``, ``ess`` (of the reweighted groups
            together), ``max_imbalance`` and, with an `outcome`, ``estimate``, ``std_error``,
            ``conf_low`` and ``conf_high``.
        """
        estimate = Weighting.effect if self._sample.design.has_treatment else Weighting.mean
        effect_of = None if outcome is None else lambda fit: estimate(Weighting(fit), outcome)
        return tolerance_frontier(self.fit, tolerances, effect_of, progress)

    def summary(self) -> Report:
        """Describe the weights, the balance and the certificate, as text that a notebook styles."""
        return self._report(
            diagnostics.details(self.balance_table(ks=False), self.extreme_weights(3))
        )

    def _report(self, details: Any = ()) -> Report:
        design = self._sample.design
        sizes = self.weight_table().set_axis(map(design.arm_name, design.arms))
        sizes = sizes.rename(columns={"min": "min/mean", "max": "max/mean"})
        parts = [sizes, *details, *self.certificate.statement, *self.notes]
        return Report.of(self.fit.name + design.purpose, parts)

    def _on_index(self, values: Any, fill: float, columns: Any = None) -> Any:
        full, index = self._sample.scatter(values, fill), self._sample.source.data.index
        if columns is None:
            return pd.Series(full, index, copy=False)
        return pd.DataFrame(full, index, list(columns), copy=False)

    @property
    def _sample(self) -> Sample:
        return self.fit.sample
