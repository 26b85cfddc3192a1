"""From weights and an outcome to an `Effect`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.columns import read_numbers
from cvxcausal.errors import InputError
from cvxcausal.problems.inputs import Array
from cvxcausal.study.effect import Effect
from cvxcausal.study.estimator import LINKS, Estimator
from cvxcausal.study.method import Fitted, Method
from cvxcausal.study.moments import effective_size
from cvxcausal.study.sample import Sample
from cvxcausal.study.source import Source, choice, whole_number
from cvxcausal.study.units import Units

_DEFAULT_FOLDS = 5
_FEW_UNITS = 30


@dataclass(frozen=True)
class Request:
    """The arguments of `Weighting.effect`."""

    outcome: Any
    scale: str
    cluster: Any
    strata: Any
    variance: str
    outcome_model: Any
    cross_fit: Any
    reference: Any
    replicates: int
    random_state: int | None
    n_jobs: int | None
    progress: bool


def infer(source: Source, sample: Sample, method: Method, fitted: Fitted, asked: Request) -> Effect:
    design = sample.design.with_reference(asked.reference)
    variance = choice(asked.variance, "variance", ("sandwich", "bootstrap", "fixed"))
    scale = choice(asked.scale, "scale", (*LINKS, *(["slope"] * (design.kind == "continuous"))))
    series = source.per_row(asked.outcome, "outcome")
    outcome, name = read_numbers(series, "the outcome"), str(series.name)
    _check_scale(scale, name, outcome, design.has_arms)
    units = Units.read(source, sample, asked.cluster, asked.strata)
    if asked.random_state is None:
        seed = int(np.random.default_rng().integers(2**32))
    else:
        seed = whole_number(asked.random_state, "random_state", 0)
    model = None
    if asked.outcome_model is not None:
        from cvxcausal.study.outcome_model import OutcomeModel

        clusters = None
        if asked.cluster is not None and units.of_row is not None:
            clusters = sample.in_source_order(units.of_row)
        folds = _folds(asked.cross_fit, by_default=fitted.scores is not None)
        model = OutcomeModel.read(
            asked.outcome_model, source, sample, outcome, folds, clusters, seed
        )

    estimator = Estimator(design, outcome, scale, model)
    means = estimator.means(sample, fitted)
    contrasts = estimator.contrasts(means.table)
    if np.isnan(contrasts[0]).any():
        found = ", ".join(f"{means.table[0, a]:.4g} for {design.arm_name(a)}" for a in sample.arms)
        raise InputError(
            f"The {scale.replace('_', ' ')} of {name!r} is not defined, because its means are "
            f"{found}. Use scale='difference'."
        )
    notes = [_error_note(variance, method, units, scale)]
    draws = None
    failures: dict[str, int] = {}
    if variance == "bootstrap":
        from cvxcausal.study.bootstrap import bootstrap, describe_failures

        replicates = whole_number(asked.replicates, "replicates", 2)
        draws, failures = bootstrap(
            sample,
            method,
            fitted,
            estimator,
            units,
            contrasts.ravel(),
            replicates=replicates,
            seed=seed,
            n_jobs=asked.n_jobs,
            progress=asked.progress,
        )
        errors = draws.std(axis=0, ddof=1).reshape(contrasts.shape)
        if failures:
            notes.append(f"{describe_failures(failures, replicates)} They are left out.")
    else:
        if model is not None and (honest := model.for_errors()) is not model:
            summands = replace(estimator, model=honest).means(sample, fitted).summands
            means = means._replace(summands=summands)
        variances = [
            [units.variance(*line) for line in estimator.influences(sample, fitted, means, each)]
            for each in ([None] if variance == "fixed" else method.linearisations())
        ]
        errors = np.sqrt(np.max(variances, axis=0))
    errors[np.isnan(contrasts)] = np.nan
    for cohort in sample.cohorts if design.by else ():
        if any(units.is_single(sample.cell(cohort, arm)) for arm in sample.arms):
            errors[cohort + 1] = np.nan
    if np.isnan(errors).any():
        notes.append(
            "A cohort has no standard error where an arm is one row or cluster, and no ratio where "
            "a mean is 0 or 1."
        )
    notes += _cautions(sample, fitted, units, estimator, name, variance)

    arm_means = pd.Series(means.table[0, : len(design.levels)], list(design.levels), name=name)
    return Effect(
        name,
        design.estimand,
        {"continuous": "slope", "survey": "mean"}.get(design.kind, scale),
        variance,
        sum(failures.values()),
        tuple(notes),
        tuple(estimator.labels),
        contrasts.ravel(),
        errors.ravel(),
        contrasts.shape[1],
        None if design.kind == "continuous" else arm_means,
        draws,
    )


def _check_scale(scale: str, name: str, outcome: Array, has_arms: bool) -> None:
    if not scale.endswith("ratio"):
        return
    if not has_arms:
        raise InputError(f"scale={scale!r} compares levels, and this treatment has none.")
    low, high = outcome.min(), outcome.max()
    if low < 0 or (scale == "odds_ratio" and high > 1):
        need = "between 0 and 1" if scale == "odds_ratio" else "of zero or more"
        raise InputError(
            f"scale={scale!r} needs an outcome {need}, but {name!r} runs from {low:.4g} to "
            f"{high:.4g}. Recode it, or use scale='difference'."
        )


def _folds(cross_fit: Any, by_default: bool) -> int | None:
    cross_fit = by_default if cross_fit is None else cross_fit
    if isinstance(cross_fit, bool | np.bool_):
        return _DEFAULT_FOLDS if cross_fit else None
    return whole_number(cross_fit, "cross_fit", 2)


def _error_note(variance: str, method: Method, units: Units, scale: str) -> str:
    kind = {"fixed": "HC0 sandwich", "sandwich": "M-estimation sandwich"}.get(variance, variance)
    of = " of the log ratio" if scale.endswith("ratio") else ""
    over = f" over {units.description}" if units.description else ""
    scope = "It takes the weights as known." if variance == "fixed" else None
    return f"Standard error{of}: {kind}{over}. {scope or method.accounts_for(variance)}"


def _cautions(
    sample: Sample, fitted: Fitted, units: Units, estimator: Estimator, name: str, variance: str
) -> list[str]:
    design, model, notes = sample.design, estimator.model, []
    if model is not None:
        how = f"cross-fitted on {model.folds} folds" if model.folds else "fitted on all rows"
        note = f"Doubly robust, with {type(model.estimator).__name__} in each arm, {how}."
        if variance == "bootstrap":
            note += " Each replicate refits it."
        elif model.is_linear:
            note += " The error counts its coefficients as estimated."
        else:
            note += (
                " The error takes its predictions as known, which needs the weights to be right."
            )
            if not model.folds:
                note += " It uses out-of-fold residuals, and cross_fit=True lessens the bias."
        notes.append(note)
    if variance != "bootstrap":
        notes += _few_units(sample, fitted, units)
    if design.kind != "survey":
        if fitted.solved and name in sample.terms.names:
            notes.append(f"{name} is among the balanced terms, so the weights remove its effect.")
        notes.append("It is a causal effect only if there is no unmeasured confounding.")
    return notes


def _few_units(sample: Sample, fitted: Fitted, units: Units) -> list[str]:
    """Warn where an arm, or an arm within a cohort, rests on few rows or clusters."""
    n_terms = len(sample.terms.names) if fitted.solved else 0

    def scarce(cohorts: Sequence[int]) -> float | None:
        rows, fewest = np.inf, np.inf
        for arm in sample.arms:
            cells = [sample.cell(cohort, arm) for cohort in cohorts]
            weights = np.concatenate([fitted.weights[cell] for cell in cells])
            rows = min(rows, effective_size(weights))
            if units.of_row is not None:
                of_row = np.concatenate([units.of_row[cell] for cell in cells])
                fewest = min(fewest, effective_size(np.bincount(of_row, weights).astype(float)))
        fewest = min(fewest, rows)
        return fewest if fewest < _FEW_UNITS or rows < 3 * n_terms * len(cohorts) else None

    advice = "may be too small. Compare with variance='bootstrap'."
    if (fewest := scarce(sample.cohorts)) is not None:
        return [f"With as few as {fewest:,.0f} effective units, this large-sample error {advice}"]
    small = [c for c in sample.cohorts if sample.design.by and scarce([c]) is not None]
    if not small:
        return []
    named = ", ".join(map(sample.design.cohort_name, small[:3]))
    more = f" and {len(small) - 3:,} more" if len(small) > 3 else ""
    return [f"With few effective units, the large-sample errors for {named}{more} {advice}"]
