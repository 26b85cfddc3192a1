"""The balance table, computed from the final weights and the terms alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cvxcausal.data.columns import level_text
from cvxcausal.data.sample import Sample
from cvxcausal.data.targets import frame_targets
from cvxcausal.data.terms import Expansion, Terms, build_terms
from cvxcausal.linalg.arrays import Array, Mask
from cvxcausal.linalg.features import Features
from cvxcausal.linalg.moments import Moments, pool, weighted_moments
from cvxcausal.results.ks_distance import ks_distances


class Group(NamedTuple):
    """The matrices that hold a group's rows, their weights, and their moments together."""

    name: str
    blocks: list[Features]
    weights: list[Array]
    moments: Moments


def balance_table(sample: Sample, weights: Array, cohorts: Sequence[int], ks: bool) -> pd.DataFrame:
    """Compare the groups under the sampling weights and under `weights`, which are in frame order.

    A term whose gaps were filled is described on the rows where it was observed.
    """
    table = _table(sample, sample.gather(weights), cohorts, ks)
    for term in sample.terms.missing_flags:
        observed, is_observed = observed_rows(sample, term)
        with np.errstate(divide="ignore", invalid="ignore"):
            row = _table(observed, sample.gather(weights) * is_observed, cohorts, ks)
        table.iloc[term] = row.iloc[0]
    return table


def imbalance(sample: Sample, weights: Array) -> Array:
    """Give each term's SMD or correlation, in the cohort where it is largest."""
    weights = sample.gather(weights)
    if sample.design.dose is not None:
        return _largest([_correlations(sample, weights, [c]) for c in sample.cohorts])
    pairs = group_pairs(sample)
    gaps = [_differences(groups_of(sample, weights, [c]), pairs) for c in sample.cohorts]
    return _largest(gaps) / sample.scale


def with_other_terms(sample: Sample, expansion: Expansion) -> Sample:
    """Give the same rows with other terms, and the population's values of them if it has any."""
    layout, population = sample.layout, sample.population
    if population is not None and population.source is not None:
        targets = frame_targets(sample.source, population.source, expansion)
        return Sample.with_target(layout, sample.input_weights, sample.design, targets)
    treatment = sample.design.treatment
    terms, blocks = build_terms(sample.source, layout.rows, layout.edges, expansion, treatment)
    population = population and replace(population, means=np.full(len(terms.names), np.nan))
    return replace(sample, terms=terms, blocks=blocks, population=population)


def groups_of(sample: Sample, weights: Array, cohorts: Sequence[int]) -> list[Group]:
    """Describe each arm under `weights` in sample order, and then any known population."""
    groups, design = [], sample.design
    for arm in design.arms:
        blocks = [sample.block(cohort, arm) for cohort in cohorts]
        parts = [weights[sample.cell(cohort, arm)] for cohort in cohorts]
        each = [weighted_moments(*pair) for pair in zip(blocks, parts, strict=True)]
        name = level_text(design.levels[arm]) if design.has_arms else "sample"
        groups.append(Group(name, blocks, parts, pool([m for m in each if m.total] or each[:1])))
    if (population := sample.population) is None:
        return groups
    if population.rows is None or population.source is None:
        unknown = np.full(len(population.means), np.nan)
        return [*groups, Group("target", [], [], Moments(1, 0, population.means, unknown))]
    rows, sampling = population.rows, population.source.sampling
    return [*groups, Group("target", [rows], [sampling], weighted_moments(rows, sampling))]


def observed_moments(sample: Sample, weights: Array, groups: list[Group]) -> list[list[Moments]]:
    """Give each of `groups` the moments of each term alone, on the rows where it was observed."""
    found = [
        [own._replace(mean=own.mean[[j]], variance=own.variance[[j]]) for j in range(len(own.mean))]
        for own in (group.moments for group in groups)
    ]
    for term in sample.terms.missing_flags:
        observed, is_observed = observed_rows(sample, term)
        with np.errstate(divide="ignore", invalid="ignore"):
            parts = groups_of(observed, weights * is_observed, sample.cohorts)
        for moments, part in zip(found, parts, strict=True):
            moments[term] = part.moments
    return found


def group_pairs(sample: Sample) -> list[tuple[int, int]]:
    """List the groups to subtract, as (first, second) for first less second."""
    design = sample.design
    if sample.population is None:
        return design.balance_pairs
    return [(arm, len(design.arms)) for arm in design.arms]


def common_group(pairs: list[tuple[int, int]]) -> int | None:
    """Give a group that is in every pair; None where every group is paired with every other."""
    return min(set.intersection(*map(set, pairs)), default=None)


def _table(sample: Sample, weights: Array, cohorts: Sequence[int], ks: bool) -> pd.DataFrame:
    stages = {"before": sample.sampling, "after": weights}
    compared = {stage: groups_of(sample, own, cohorts) for stage, own in stages.items()}
    if sample.design.dose is not None:
        table = {f"correlation_{s}": _correlations(sample, w, cohorts) for s, w in stages.items()}
        table |= {f"mean_{stage}": groups[0].moments.mean for stage, groups in compared.items()}
    else:
        pairs, both = group_pairs(sample), list(compared.values())
        differences = [_differences(groups, pairs) for groups in both]
        columns: dict[str, Any] = {
            "smd": differences / sample.scale,
            "difference": differences,
            "variance_ratio": [_variance_ratios(g, pairs, sample.terms.two_valued) for g in both],
            **({"ks": _ks(sample.terms, both, pairs)} if ks else {}),
        }
        table = {f"{key}_{s}": v[k] for key, v in columns.items() for k, s in enumerate(stages)}
        for stage, groups in compared.items():
            table |= {f"mean_{stage}[{group.name}]": group.moments.mean for group in groups}
    labels = pd.Index(sample.terms.names, name="term")
    return pd.DataFrame({**table, "sd": sample.scale, "sd_of": sample.scale_names}, labels)


def observed_rows(sample: Sample, term: int) -> tuple[Sample, Mask]:
    """Give a sample of one term in which its filled rows have no weight, and mark the others."""
    flags = sample.terms.missing_flags[term]

    def is_observed(block: Features) -> Mask:
        return np.logical_not(np.any([block.column(flag) for flag in flags], axis=0))

    only, terms, population = slice(term, term + 1), sample.terms, sample.population
    if population is not None:
        means, rows, source = population.means[only], population.rows, population.source
        if rows is not None and source is not None:
            source = replace(source, sampling=source.sampling * is_observed(rows))
            rows = rows.take_columns(only)
        population = replace(population, means=means, rows=rows, source=source)
    single = replace(
        sample,
        terms=Terms(terms.names[only], terms.sources[only], terms.steps[only]),
        blocks=[block.take_columns(only) for block in sample.blocks],
        population=population,
    )
    observed = np.concatenate([is_observed(block) for block in sample.blocks])
    return single.under(sample.scatter(sample.sampling * observed)), observed


def _largest(candidates: list[Array]) -> Array:
    """Pick, for each term, the value of largest magnitude."""
    stacked = np.array(candidates)
    return np.take_along_axis(stacked, np.abs(stacked).argmax(axis=0)[None], axis=0)[0]


def _differences(groups: list[Group], pairs: list[tuple[int, int]]) -> Array:
    return _largest([groups[a].moments.mean - groups[b].moments.mean for a, b in pairs])


def _variance_ratios(groups: list[Group], pairs: list[tuple[int, int]], two_valued: Mask) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = [np.log(group.moments.unbiased_variance(two_valued)) for group in groups]
        ratios = np.exp(_largest([logs[a] - logs[b] for a, b in pairs]))
    return np.where(two_valued, np.nan, ratios)


def _ks(terms: Terms, stages: list[list[Group]], pairs: list[tuple[int, int]]) -> Array:
    """Give the largest gap between the distribution functions of any of the `pairs`."""
    gaps = np.full((len(stages), len(terms.names)), np.nan)
    if not all(group.blocks for group in stages[0]):
        return gaps
    shares = [
        [np.concatenate(group.weights) / group.moments.total for group in groups]
        for groups in stages
    ]
    for stage, groups in enumerate(stages):  # With two values, the gap is the difference in shares.
        gaps[stage] = np.abs(_differences(groups, pairs)) / terms.steps
    for j in np.flatnonzero(~terms.two_valued).tolist():
        values = [np.concatenate([block.column(j) for block in g.blocks]) for g in stages[0]]
        gaps[:, j] = ks_distances(values, shares, common_group(pairs))
    return gaps


def _correlations(sample: Sample, weights: Array, cohorts: Sequence[int]) -> Array:
    """Give the covariance with the treatment within cohorts, over the SDs before weighting."""
    covariance, total = np.zeros(len(sample.terms.names)), 0.0
    for cohort in cohorts:
        rows = sample.cell(cohort, 0)
        part, dose = weights[rows], sample.dose[rows] - sample.dose[rows][0]
        block = sample.block(cohort, 0).centred(sample.cell_moments(cohort, 0).mean)
        covariance += block.rmatvec(part * (dose - part @ dose / part.sum()))
        total += part.sum()
    return covariance / total / (sample.scale * sample.dose_scale)
