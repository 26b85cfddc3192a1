"""Read the arguments that several calls share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.data.columns import check_frame, per_row, read_weights
from cvxcausal.data.design import Design
from cvxcausal.data.sample import InputWeights, Sample
from cvxcausal.data.source import Source, choice
from cvxcausal.data.terms import Expansion
from cvxcausal.data.treatment import read_censoring, read_cohorts, read_treatment
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Index
from cvxcausal.problems.snapshot import captured_variables, snapshot
from cvxcausal.results.longitudinal import LongitudinalWeighting
from cvxcausal.results.weighting import Weighting
from cvxcausal.solvers.registry import list_problems
from cvxcausal.study.keywords import LevelKeywords, ProgramKeywords, TermKeywords, changed
from cvxcausal.study.outside_target import with_table_error
from cvxcausal.weighting.balancing import BalancingMethod
from cvxcausal.weighting.chaining import FittedWeights, FixedFactors
from cvxcausal.weighting.conditions import Conditions
from cvxcausal.weighting.kernels.fit import kernel_fit
from cvxcausal.weighting.own_terms.joint import JointMethod
from cvxcausal.weighting.own_terms.method import OwnTermsMethod
from cvxcausal.weighting.tuned.search import with_looseness
from cvxcausal.weighting.tuned.settings import Request

_Result = Weighting | LongitudinalWeighting


def read_source(data: Any, sampling_weights: Any) -> tuple[Source, InputWeights]:
    """Read the frame and its sampling weights, which may be an earlier result."""
    if not isinstance(sampling_weights, _Result):
        source = Source.read(data, sampling_weights)
        if source.kept is None:
            return source, InputWeights(source.sampling)
        return source, InputWeights(source.spread(source.sampling, np.arange(len(source)), 0))
    earlier, data = sampling_weights.fit, check_frame(data)
    places = _places(data, sampling_weights, "sampling_weights")
    weights = FittedWeights.of(earlier, places, as_factors=False)
    read_weights(pd.Series(weights.values, data.index, name="weight"), "sampling_weights")
    # A row that the earlier fit gave no weight stays, if it may get some in a replicate.
    source = Source.read(data, ~weights.excluded)
    kept = slice(None) if source.kept is None else source.kept
    plan = earlier.sample.source.plan.on_rows(places)
    return replace(source, sampling=weights.values[kept], plan=plan), weights


def read_groups(
    source: Source, treatment: Any, estimand: str, options: LevelKeywords
) -> tuple[Source, Design, Index, Index | None]:
    """Give the source with its censoring, the design, and each row's arm and cohort."""
    levels = options["treated"], options["focal"], options["reference"]
    design, arms = read_treatment(source, treatment, estimand, options["treatment_type"], *levels)
    design, cohorts = read_cohorts(source, design, options["by"])
    return *read_censoring(source, design, options["censored"]), arms, cohorts


def read_expansion(covariates: Any, options: Mapping[str, Any]) -> Expansion:
    return Expansion(covariates, **{name: options[name] for name in TermKeywords.__annotations__})


def read_base(sample: Sample, base_weights: Any) -> InputWeights | None:
    """Read base weights as factors on the sampling weights, so that those never count twice."""
    if base_weights is None:
        return None
    source = sample.source
    base: InputWeights
    if isinstance(base_weights, _Result):
        places = _places(source.data, base_weights, "base_weights")
        earlier = base_weights.fit.as_base_for(sample, places)
        base = FittedWeights.of(earlier, places, as_factors=True)
        series = source.per_row(base.values, "base_weights")
        read_weights(series, "base_weights")
    else:
        series = source.per_row(base_weights, "base_weights")
        base = FixedFactors(sample.on_frame(read_weights(series, "base_weights")))
    values = sample.gather(base.values)
    for cell in sample.design.reweighted_cells:
        if not values[sample.cell(*cell)].any():
            raise InputError(
                f"Column {series.name!r} (given as base_weights) is zero throughout "
                f"{sample.design.cell_name(*cell)}. Give some rows a positive weight."
            )
    return base


def balanced(
    sample: Sample, conditions: Conditions, options: ProgramKeywords, total: float | None = None
) -> Weighting:
    """Check the options of `balance` and `calibrate`, and solve for the weights."""
    if not sample.terms.names:
        raise InputError("There is nothing to balance. Name at least one covariate.")
    kernel = options.get("kernel")
    if isinstance(divergence := options["divergence"], str):
        suffix = "_balancing"
        known = [name.removesuffix(suffix) for name in list_problems() if name.endswith(suffix)]
        divergence = choice(divergence, "divergence", known)
    terms = {
        name: snapshot(options[name], parameters=True)
        for name in ("constraints", "penalty", "objective")
    }
    _check_combination(sample, options, divergence, terms)
    kind: Any = JointMethod if options["joint"] else OwnTermsMethod
    if not options["joint"] and all(term is None for term in terms.values()):
        kind, terms = BalancingMethod, {"constraints": None, "penalty": None}
    method = kind(
        conditions,
        np.zeros(len(sample.terms.names)),
        read_base(sample, options["base_weights"]),
        divergence,
        options["bounds"],
        solver=options["solver"],
        accuracy=options["accuracy"],
        total=total,
        **terms,
    )
    method = with_looseness(method, sample, options["tolerance"], options["ridge"])
    fit = method.fit(sample) if kernel is None else kernel_fit(method, sample, kernel)
    return Weighting(with_table_error(fit))


def _check_combination(
    sample: Sample, options: Mapping[str, Any], divergence: Any, terms: Mapping[str, Any]
) -> None:
    design, joint = sample.design, options["joint"]
    if not isinstance(joint, bool | np.bool_):
        raise InputError(f"joint must be True or False, not {joint!r}.")
    if terms["objective"] is not None and divergence != "entropy":
        raise InputError("objective replaces the divergence, so leave one out, or use penalty.")
    if options.get("kernel") is not None:
        for name in {"objective", "joint", "ridge"}.intersection(changed(options, ProgramKeywords)):
            raise InputError(f"A kernel sets the whole program, so leave out {name}.")
    if joint or options.get("kernel") is not None:
        for name in ("tolerance", "ridge"):
            if Request.read(name, options[name], sample.terms).search:
                other = "a joint program" if joint else "a kernel"
                raise InputError(f"{name}='cv' cannot be chosen for {other}. Pass a number.")
    n_programs = len(design.cohorts) if joint else len(design.reweighted_cells)
    if n_programs > 1 and (shared := captured_variables(*terms.values())):
        remedy = "Cohorts are always apart" if joint else "Pass joint=True for one program"
        raise InputError(
            f"Your terms share the cvxpy variable {shared[0].name()} among groups, but each group "
            f"is solved alone, so it would not tie them together. {remedy}; to give each group "
            "its own, use v.variable(name, shape) or create it inside the function."
        )


def _places(data: pd.DataFrame, earlier: _Result, role: str) -> Index:
    """Find each row of `data` in the frame of an earlier result, by label."""
    index = earlier.fit.sample.source.data.index
    return per_row(data, pd.Series(np.arange(len(index)), index), role).to_numpy()
