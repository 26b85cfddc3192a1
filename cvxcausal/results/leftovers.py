"""What the weights left undone, by term. Differences that chance would explain are passed over."""

from collections.abc import Mapping

import numpy as np

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.moments import effective_size
from cvxcausal.results import table
from cvxcausal.results.ks_distance import largest_gaps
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
    for first, second in ((groups[a], groups[b]) for a, b in table.group_pairs(sample)):
        noise = max(noise, sum(g.moments.squares / g.moments.total**2 for g in (first, second)))
        if first.blocks and second.blocks:
            for j in np.flatnonzero(~sample.terms.two_valued).tolist():
                ks, share = _compare(_thinned(first, j), _thinned(second, j), len(names))
                shapes[names[j]] = max(shapes.get(names[j], 0), ks)
                outside[names[j]] = max(outside.get(names[j], 0), share)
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
    one: tuple[Array, Array], other: tuple[Array, Array], n_terms: int
) -> tuple[float, float]:
    """Give the KS distance and the most weight outside the other's range, each 0 unless notable."""
    if not (len(one[0]) and len(other[0])):
        return 0.0, 0.0
    (ks,) = largest_gaps(np.r_[one[0], other[0]], [np.r_[one[1], -other[1]]])
    noise = 1 / effective_size(one[1]) + 1 / effective_size(other[1])
    # Two samples of one distribution pass this limit, in any of the terms, once in 200 times.
    by_chance = np.sqrt(noise * np.log(400 * n_terms) / 2)
    share = max(
        weights[(values < rest.min()) | (values > rest.max())].sum()
        for (values, weights), (rest, _) in ((one, other), (other, one))
    )
    return ks * (ks > max(_NOTABLE, by_chance)), share * (share > max(_NOTABLE, 8 * noise))


def _listed(sizes: Mapping[str, float], unit: str) -> str:
    names = sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)
    shown = ", ".join(f"{name} ({unit.format(sizes[name])})" for name in names[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else "")
