"""The Kolmogorov-Smirnov distance between weighted groups, without sorting most of the rows."""

from collections.abc import Iterable, Sequence

import numpy as np

from cvxcausal.linalg.arrays import Array, Index, Mask, largest, max_norm, smallest

#: Fewer values than this are quickest to sort outright.
_FEW = 10_000


def ks_distances(
    values: Sequence[Array], shares: Sequence[Sequence[Array]], reference: int | None = None
) -> list[float]:
    """Give the largest gap between two groups' distribution functions, under each set of `shares`.

    `values` has an array for each group, and so has each set. With a `reference` group, only the
    gaps from it count.
    """
    joined, edges = np.concatenate(values), np.cumsum([0, *map(len, values)])
    low, high = smallest(joined), largest(joined)
    if len(joined) < _FEW or not 1e-290 < high - low < np.inf:
        bins, n_bins = np.zeros(len(joined), np.intp), 1
    else:
        n_bins = min(len(joined) // (25 * len(values)), 2**14) + 2
        bins = ((joined - low) * ((n_bins - 1) / (high - low))).astype(np.intp)
    has_ties = n_bins > 1 and len(np.unique(joined[:500])) < 500
    is_mixed = _has_several_values(joined, bins, n_bins) if has_ties else np.ones(n_bins, bool)
    return [_distance(joined, edges, bins, is_mixed, each, reference) for each in shares]


def _has_several_values(values: Array, bins: Index, n_bins: int) -> Mask:
    one_of_each = np.zeros(n_bins)
    one_of_each[bins] = values
    return np.bincount(bins[values != one_of_each[bins]], minlength=n_bins) > 0


def _distance(
    values: Array,
    edges: Index,
    bins: Index,
    is_mixed: Mask,
    shares: Sequence[Array],
    reference: int | None,
) -> float:
    """Find the gap at each bin's edge, and then sort the bins that could hide a larger one."""
    by_group = zip(np.split(bins, edges[1:-1]), shares, strict=True)
    masses = np.array([np.bincount(own_bins, own, len(is_mixed)) for own_bins, own in by_group])
    ends = masses.cumsum(axis=1)
    at_edges, is_open = largest(_gaps(ends, ends, reference)), is_mixed
    if all(smallest(own) >= 0 for own in shares):  # Each function then rises within a bin.
        is_open = is_mixed & (_gaps(ends, ends - masses, reference) > at_edges)
    rows = np.flatnonzero(is_open[bins])
    rows = rows[values[rows].argsort()]
    steps = np.flatnonzero(np.diff(values[rows]))
    skipped, step_bins = (masses * ~is_open).cumsum(axis=1), bins[rows[steps]]

    def function_of(group: int) -> Array:
        own, places = shares[group], rows - edges[group]
        rises = own.take(places, mode="clip") * ((places >= 0) & (places < len(own)))
        return rises.cumsum()[steps] + skipped[group, step_bins]

    functions = map(function_of, range(len(shares)))
    return max(at_edges, max_norm(_spread(functions, reference)))


def _gaps(upper: Array, lower: Array, reference: int | None) -> Array:
    """Give the most that one group's `upper` value exceeds another's `lower`, in each column."""
    if reference is None:
        return upper.max(axis=0) - lower.min(axis=0)
    return np.maximum(upper.max(axis=0) - lower[reference], upper[reference] - lower.min(axis=0))


def _spread(functions: Iterable[Array], reference: int | None) -> Array:
    """Give the same for functions that come one at a time, so that many groups fit in memory."""
    most, least, own = np.full(1, -np.inf), np.full(1, np.inf), None
    for group, function in enumerate(functions):
        most, least = np.maximum(most, function), np.minimum(least, function)
        own = function if group == reference else own
    return most - least if own is None else np.maximum(most - own, own - least)
