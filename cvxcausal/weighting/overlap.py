"""Refuse propensity scores where the arms do not overlap, or where they are the other level's."""

import contextlib
import itertools

import numpy as np

from cvxcausal.data.sample import Sample
from cvxcausal.errors import InputError, SolveError
from cvxcausal.linalg.arrays import Array, largest, smallest
from cvxcausal.weighting.logistic import LogisticScores

#: Right scores make swapped ones this much more likely with a chance under exp(-10).
_SWAPPED_EVIDENCE = 10
#: With fewer rows for each term, some combination of the terms separates the arms by chance.
_ROWS_PER_TERM = 10


def check_no_term_separates(sample: Sample) -> None:
    """Refuse a number whose ranges in two arms are disjoint, or a factor with no common level."""
    design, terms = sample.design, sample.terms
    factors: dict[str, list[int]] = {}
    for j, (name, sources) in enumerate(zip(terms.names, terms.sources, strict=True)):
        if len(sources) == 1 and name.startswith(f"{sources[0]}=") and terms.two_valued[j]:
            factors.setdefault(sources[0], []).append(j)
    for pair in design.balance_pairs:
        first, second = (sample.arm_moments(arm) for arm in pair)
        found = [
            name
            for name, levels in factors.items()
            if len(levels) > 1 and not (first.mean[levels] * second.mean[levels]).any()
        ]
        # Few columns need their ranges read: disjoint ranges put the means far apart.
        is_far = np.abs(first.mean - second.mean) > 0.2 * (first.sd + second.sd)
        for j in is_far.nonzero()[0].tolist():
            one, other = ([sample.block(c, arm).column(j) for c in sample.cohorts] for arm in pair)
            if _is_below(one, other) or _is_below(other, one):
                found.append(terms.names[j])
        if found:
            arms = " and ".join(map(design.arm_name, pair))
            raise InputError(
                f"{found[0]!r} separates {arms} perfectly, so the groups do not overlap and no "
                "weights make them alike. Leave it out if it is an id or a result of the treatment."
            )


def _is_below(one: list[Array], other: list[Array]) -> bool:
    return max(map(largest, one)) < min(map(smallest, other))


def check_no_combination_separates(sample: Sample) -> None:
    """Refuse terms that together decide the treatment, which a learner's smoothing would hide."""
    if _ROWS_PER_TERM * len(sample.terms.names) <= np.bincount(sample.arms).min():
        with contextlib.suppress(SolveError):
            LogisticScores().score(sample)


def check_scores_are_not_swapped(sample: Sample, probabilities: Array) -> None:
    """Refuse scores that fit the treatment far better with two levels exchanged."""
    logs, design = np.log(probabilities.clip(1e-6)), sample.design
    for first, second in itertools.combinations(design.arms, 2):
        log_odds = logs[:, first] - logs[:, second]
        one, other = log_odds[sample.arms == first], log_odds[sample.arms == second]
        if other.sum() - one.sum() > _SWAPPED_EVIDENCE and one.mean() < other.mean() - 0.01:
            raise InputError(
                f"The scores give {design.arm_name(first)} a lower probability on its own rows "
                f"than on those of {design.arm_name(second)}, so they seem to be the other "
                "level's. Pass the probability of the treated level, or columns named by level."
            )
