"""What the weights left undone, by term. Differences that chance would explain are passed over."""

import math
from collections.abc import Mapping

import numpy as np

from cvxcausal.linalg.arrays import Array, largest, smallest
from cvxcausal.linalg.moments import effective_size
from cvxcausal.results import table
from cvxcausal.results.ks_distance import ks_distances
from cvxcausal.weighting.base import WeightFit

#: The least SMD, KS distance or share of the weight that is worth a note.
_NOTABLE = 0.1 + 1e-6
#: An SMD this large is reported however few the rows are.
_LARGE_SMD = 0.25
#: Distributions are compared on at most this many rows of each group.
_MOST_ROWS = 30_000
_MOST_NAMED = 4


def leftovers(fit: WeightFit) -> list[str]:
    """Name the terms whose means, distributions or ranges still differ between the groups."""
    sample, names = fit.sample, fit.sample.terms.names
    if not names:
        return []
    gaps, noise = np.abs(table.imbalance(sample, fit.weights)), 0.0
    shapes: dict[str, float] = {}
    outside: dict[str, float] = {}
    groups = table.groups_of(sample, sample.gather(fit.weights), sample.cohorts)
    pairs = table.group_pairs(sample)
    for pair in pairs:
        noise = max(
            noise, sum(groups[g].moments.squares / groups[g].moments.total ** 2 for g in pair)
        )
    if all(group.blocks for group in groups):
        for j in np.flatnonzero(~sample.terms.two_valued).tolist():
            thinned = [_thinned(group, j) for group in groups]
            shapes[names[j]], outside[names[j]] = _compare(thinned, pairs, len(names))
    least = np.clip(2 * np.sqrt(noise * len(sample.cohorts)), _NOTABLE, _LARGE_SMD)
    unbalanced = {name: gap for name, gap in zip(names, gaps, strict=True) if gap > least}
    shapes = {name: ks for name, ks in shapes.items() if name not in unbalanced}
    sentences = [
        (unbalanced, fit.conditions.measure + " {:.2g}", "The weights leave imbalance in {}."),
        (
            shapes,
            "KS {:.2g}",
            "The groups' distributions still differ in {}, which biases an effect if the outcome "
            "is not linear there. Balance more of it with moments= or quantiles=.",
        ),
        (
            outside,
            "{:.0%}",
            "Much of one group's weight lies outside the other's range of {}, so the comparison "
            "extrapolates. Restrict the data to the common range.",
        ),
    ]
    return [
        text.format(_listed(sizes, unit)) for sizes, unit, text in sentences if any(sizes.values())
    ]


def _thinned(group: table.Group, term: int) -> tuple[Array, Array]:
    """Give a group's values of a term and their shares of its weight, on rows that have some."""
    step = slice(None, None, -(-sum(map(len, group.weights)) // _MOST_ROWS))
    values = np.concatenate([block.column(term)[step] for block in group.blocks])
    weights = np.concatenate([part[step] for part in group.weights])
    return values[weights != 0], weights[weights != 0] / (weights.sum() or 1)


def _compare(
    groups: list[tuple[Array, Array]], pairs: list[tuple[int, int]], n_terms: int
) -> tuple[float, float]:
    """Give the largest notable KS distance in a pair, and share outside the other's range, or 0."""
    pairs = [pair for pair in pairs if all(len(groups[g][0]) for g in pair)]
    values, shares = zip(*groups, strict=True)
    noises = {g: 1 / effective_size(shares[g]) for g in set().union(*pairs)}
    ranges = {g: (smallest(values[g]), largest(values[g])) for g in noises}
    # Among many groups, one look at them all usually clears every pair.
    most = np.inf
    if len(noises) > 2:
        (most,) = ks_distances([values[g] for g in noises], [[shares[g] for g in noises]])
    distance = outside = 0.0
    for a, b in pairs:
        noise = noises[a] + noises[b]
        # Two samples of one distribution pass this limit, in any of the terms, once in 200 times.
        limit = max(_NOTABLE, distance, math.sqrt(noise * math.log(400 * n_terms) / 2))
        if most > limit:
            (ks,) = ks_distances([values[a], values[b]], [[shares[a], shares[b]]])
            distance = ks if ks > limit else distance
        for own, (low, high) in (a, ranges[b]), (b, ranges[a]):
            share = shares[own][(values[own] < low) | (values[own] > high)].sum()
            outside = max(outside, share * (share > max(_NOTABLE, 8 * noise)))
    return distance, outside


def _listed(sizes: Mapping[str, float], unit: str) -> str:
    names = sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)
    shown = ", ".join(f"{name} ({unit.format(sizes[name])})" for name in names[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else "")
