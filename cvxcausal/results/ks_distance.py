"""The Kolmogorov-Smirnov distance between weighted groups, without sorting most of the rows."""

import numpy as np

from cvxcausal.linalg.arrays import Array, Index, Mask, largest, max_norm, smallest

#: Fewer values than this are quickest to sort outright.
_FEW = 10_000


def largest_gaps(values: Array, signed_shares: list[Array]) -> list[float]:
    """Give the KS distance of two groups, for each set of shares that are negative in one."""
    low, high = smallest(values), largest(values)
    if len(values) < _FEW or not 1e-290 < high - low < np.inf:
        order = values.argsort()
        steps = np.flatnonzero(np.diff(values[order]))
        return [max_norm(shares[order].cumsum()[steps]) for shares in signed_shares]
    bins = ((values - low) * (min(len(values) // 50, 2**14) / (high - low))).astype(np.intp)
    is_mixed = _has_several_values(values, bins) if len(np.unique(values[:500])) < 500 else True
    return [_by_bins(values, bins, is_mixed, shares) for shares in signed_shares]


def _has_several_values(values: Array, bins: Index) -> Mask:
    one_of_each = np.zeros(bins.max() + 1)
    one_of_each[bins] = values
    return np.bincount(bins[values != one_of_each[bins]], minlength=len(one_of_each)) > 0


def _by_bins(values: Array, bins: Index, is_mixed: Mask | bool, shares: Array) -> float:
    """Find the gap at each bin's edge, and then sort the bins that could hide a larger one."""
    net, gross = np.bincount(bins, shares), np.bincount(bins, np.abs(shares))
    at_edges = net.cumsum()
    # Within a bin the gap strays from the mean of its two ends by at most half of the bin's weight.
    is_open = is_mixed & (np.abs(at_edges - net / 2) + gross / 2 > max_norm(at_edges))
    rows = np.flatnonzero(is_open[bins])
    rows = rows[values[rows].argsort()]
    inside = shares[rows].cumsum() + (net * ~is_open).cumsum()[bins[rows]]
    return max(max_norm(at_edges), max_norm(inside[np.flatnonzero(np.diff(values[rows]))]))
