"""The first table of a paper: each arm's covariates before and after weighting."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from cvxcausal.data.columns import as_names
from cvxcausal.data.design import find_level
from cvxcausal.data.sample import Sample
from cvxcausal.data.source import whole_number
from cvxcausal.data.terms import Expansion
from cvxcausal.data.variables import MISSING_LEVEL
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Mask
from cvxcausal.linalg.moments import Moments
from cvxcausal.results import table
from cvxcausal.results.paper.exports import Table1
from cvxcausal.results.paper.labels import label_terms, read_labels
from cvxcausal.weighting.base import WeightFit

_COUNTS = ["n", "Sum of weights", "Effective n"]
_DAY = 86_400


def table1(
    fit: WeightFit, covariates: Any, labels: Any, arms: Any, categorical: Any, digits: int
) -> Table1:
    """See `Weighting.table1`."""
    digits = min(whole_number(digits, "digits", 0), 15)
    sample = _described(fit.sample, covariates, categorical)
    is_share, names = _is_indicator(sample), _group_names(sample, arms)
    kinds = {str(name): dtype.kind for name, dtype in sample.source.data.dtypes.items()}
    writers = [
        partial(_share, digits) if share else _mean_writer(sample, term, kinds, digits)
        for term, share in enumerate(is_share)
    ]
    terms = zip(label_terms(sample.terms.names, labels), is_share, strict=True)
    rows = [f"{label}, {'n (%)' if share else 'mean (SD)'}" for label, share in terms]
    balance = table.balance_table(sample, fit.weights, sample.cohorts, ks=False)
    measure, title = ("smd", "SMD") if "smd_before" in balance else ("correlation", "Correlation")

    columns = []
    for stage, weights in (("before", sample.sampling), ("after", sample.gather(fit.weights))):
        groups = table.groups_of(sample, weights, sample.cohorts)
        moments = table.observed_moments(sample, weights, groups)
        for name, group, own in zip(names, groups, moments, strict=True):
            cells = _counts(group) + [
                write(each, bool(group.blocks)) if each.total and np.isfinite(each.mean[0]) else ""
                for write, each in zip(writers, own, strict=True)
            ]
            columns.append((f"{stage.title()}: {name}", cells))
        gaps = [_number(gap, 3) for gap in balance[f"{measure}_{stage}"]]
        columns.append((f"{stage.title()}: {title}", [""] * len(_COUNTS) + gaps))
    headers, texts = zip(*columns, strict=True)
    return Table1(list(zip(*texts, strict=True)), [*_COUNTS, *rows], list(headers))


def _described(sample: Sample, covariates: Any, categorical: Any) -> Sample:
    """Give the sample with the covariates themselves as terms, without powers or products."""
    population, terms = sample.population, sample.terms
    if covariates is None and population is not None and population.source is None:
        return sample  # The target is known for the fitted terms alone.
    columns = {str(name): name for name in sample.source.data.columns}
    if covariates is None:
        fitted = dict.fromkeys(name for names in terms.sources for name in names)
        covariates = [columns[name] for name in fitted if name in columns]
    if not (covariates := list(as_names(covariates))):
        raise InputError("There are no covariates to describe. Name some, as in table1(['age']).")
    pairs = zip(terms.names, terms.sources, strict=True)
    by_level = [name for term, names in pairs for name in names if _is_level(term, name)]
    factors = [*as_names(categorical), *(columns[name] for name in by_level if name in columns)]
    expansion = Expansion(covariates, list(dict.fromkeys(factors)), missing="indicator")
    described = table.with_other_terms(sample, expansion)
    # The mean of a column that is coded 1 and 2 says less than its two counts.
    is_coded = described.terms.two_valued & ~_is_indicator(described)
    coded = [columns[name] for name in compress(described.terms.names, is_coded) if name in columns]
    if not coded:
        return described
    return table.with_other_terms(sample, replace(expansion, categorical=[*factors, *coded]))


def _is_level(term: str, covariate: str) -> bool:
    """Whether a term shows that the fit took this covariate as a factor."""
    parts = f"*{term}".replace(f"*{covariate}={MISSING_LEVEL}", "")
    return f"*{covariate}=" in parts or f"*C({covariate})=" in parts


def _is_indicator(sample: Sample) -> Mask:
    """Mark the terms that are 0 or 1 wherever they were observed."""
    ends = np.concatenate([block.extremes() for block in sample.blocks])
    marked = sample.terms.two_valued & np.isin(ends, (0, 1)).all(axis=0)
    for term in sample.terms.missing_flags:  # The median that fills a 0/1 column may be a half.
        observed, is_observed = table.observed_rows(sample, term)
        marked[term] = np.isin(observed.features().column(0)[is_observed], (0, 1)).all()
    return marked


def _group_names(sample: Sample, arms: Any) -> list[str]:
    design = sample.design
    names = [design.arm_name(arm) if design.has_arms else "sample" for arm in design.arms]
    for level, label in read_labels(arms, "arms").items():
        names[find_level(level, design.levels, "arms")] = label
    return names if sample.population is None else [*names, "target"]


def _counts(group: table.Group) -> list[str]:
    if not group.blocks:
        return [""] * len(_COUNTS)
    total, squares = group.moments.total, group.moments.squares
    return [
        str(sum(map(np.count_nonzero, group.weights))),
        _count(total),
        _count(total**2 / squares),
    ]


def _share(digits: int, moments: Moments, has_rows: bool) -> str:
    percent = f"({_number(100 * moments.mean[0], digits)})"
    return f"{_count(moments.mean[0] * moments.total)} {percent}" if has_rows else percent


def _mean_writer(
    sample: Sample, term: int, kinds: dict[str, str], digits: int
) -> Callable[[Moments, bool], str]:
    """Choose one format for a whole row. Dates and durations, which are seconds, become days."""
    kind = kinds.get(sample.terms.names[term])
    unit, suffix = (_DAY, " days") if kind in ("M", "m") else (1, "")
    decimals = max(digits, 1 - int(np.floor(np.log10(sample.scale[term] / unit))))

    def write(moments: Moments, has_rows: bool) -> str:
        mean, sd = moments.mean[0], np.sqrt(moments.unbiased_variance(np.zeros(1, bool))[0])
        text = _number(mean / unit, decimals) + suffix
        if kind == "M":
            text = str(np.datetime64(int(mean // _DAY), "D"))
        return f"{text} ({_number(sd / unit, decimals)}{suffix})" if has_rows else text

    return write


def _count(value: Any) -> str:
    """Write a weighted count with one decimal, and a whole one with none."""
    return _number(value, 0 if abs(value - round(value)) <= 1e-9 * max(value, 1) else 1)


def _number(value: Any, decimals: int) -> str:
    return f"{value:z.{decimals}f}" if np.isfinite(value) else ""
