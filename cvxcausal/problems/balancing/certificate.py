"""The certificate of a balancing problem, from the user's own columns."""

from typing import Any, NamedTuple

import numpy as np

from cvxcausal.linalg.arrays import Array, largest, max_norm, smallest
from cvxcausal.linalg.blocks import LARGE_CELLS
from cvxcausal.linalg.features import Features
from cvxcausal.linalg.moments import EPS
from cvxcausal.problems.balancing.data import BalancingData
from cvxcausal.problems.balancing.heavy_rows import Scales, heavy_scales
from cvxcausal.problems.balancing.penalties import LowerBound, penalty_of
from cvxcausal.problems.inputs import labelled
from cvxcausal.problems.results import Certificate


class _Sums(NamedTuple):
    """The sums over rows. The implied weights are those that the multipliers give."""

    imbalance: Array
    total: float
    divergence: float
    conjugate: float
    implied_total: float
    distance_from_implied: float


def _sums(
    data: BalancingData, weights: Array, bound: LowerBound, intercept: float, far: bool
) -> _Sums:
    """Every sum that the certificate needs, in one pass."""

    def row_sums(rows: slice, scores: Array) -> list[Any]:
        weight, base = weights[rows], data.base[rows]
        conjugate, ratio = data.link.conjugate(scores)
        implied = base * ratio
        divergence = base.dot(data.link.value(weight / base))
        distance = np.abs(weight - implied).sum()
        return [weight.sum(), divergence, base.dot(conjugate), implied.sum(), distance]

    if data.known and not far and data.knows(weights, bound.multipliers):
        return _Sums(data.known.imbalance, *row_sums(slice(None), data.known.scores + intercept))
    offset = 0 * data.target if far else data.target
    shift = intercept - offset.dot(bound.multipliers)

    def sums(rows: slice, block: Features) -> Array:
        block = block.centred(data.target) if far else block
        scores = block.matvec(bound.multipliers)
        scores += shift if bound.row_prices is None else shift + bound.row_prices[rows]
        return np.concatenate([block.rmatvec(weights[rows]), row_sums(rows, scores)])

    totals = data.features.sum_blocks(sums, LARGE_CELLS)
    return _Sums(totals[:-5] - totals[-5] * offset, *totals[-5:].tolist())


def _within_rounding(
    data: BalancingData,
    weights: Array,
    bound: LowerBound,
    intercept: float,
    heavy: Scales,
    accuracy: float,
) -> tuple[float, float]:
    """The distance from the implied weights and the conjugate's sum, if scores may be rounded.

    Near a pole, the last digit of a score changes its weight entirely. So each score may move by
    its own rounding error, though never by more than `accuracy`, however large the multipliers.
    """
    link, scores = (
        data.link,
        intercept + data.scores(bound.multipliers, bound.row_prices, heavy.far),
    )
    wanted = link.divergence.derivative((weights / data.base).clip(link.low, link.high))
    size = np.abs(data.target - heavy.exact.centre) + heavy.sd
    size += 0 if heavy.far else np.abs(data.target)
    rounding = 32 * EPS * (1 + abs(intercept) + float(size @ np.abs(bound.multipliers)))
    rounding = min(rounding, accuracy * max(1, np.nansum(np.abs(weights * wanted))))
    implied = data.base * link.ratio(wanted.clip(scores - rounding, scores + rounding))
    distance = np.abs(weights - implied)[~(np.abs(wanted - scores) <= rounding)].sum()
    # Any intercept gives a valid bound, so lower it to keep every score short of a pole.
    lower = 0.0 if link.has_high else max(scores.max() + rounding - link.high_score, 0.0)
    return distance, float(data.base @ link.conjugate(scores - lower)[0]) + lower


def audit(
    data: BalancingData,
    all_weights: Array,
    multipliers: Array,
    accuracy: float,
    intercept: float | None = None,
    row_prices: Array | None = None,
) -> tuple[Certificate, float]:
    """Certify weights against multipliers; also return the best intercept ``nu``.

    Weak duality makes the gap a true bound whatever the multipliers are, so nothing that a solver
    supplies can make bad weights pass. A given `intercept` only saves a search.
    """
    link, weights = data.link, data.gather(all_weights)
    bound = penalty_of(data).conjugate(weights, multipliers, row_prices)
    heavy = heavy_scales(data, weights)
    sums = None if intercept is None else _sums(data, weights, bound, intercept, heavy.far)
    given = intercept
    if intercept is None or sums is None or not abs(sums.implied_total - 1) <= accuracy / 10:
        intercept = link.intercept(
            data.scores(bound.multipliers, bound.row_prices, heavy.far), data.base
        )
        sums = _sums(data, weights, bound, intercept, heavy.far)
    for nu in (intercept, given):
        if nu is not None and not sums.distance_from_implied <= accuracy:
            distance, conjugate = _within_rounding(data, weights, bound, nu, heavy, accuracy)
            if distance < np.inf and not sums.distance_from_implied <= distance:
                intercept = nu
                sums = sums._replace(distance_from_implied=distance, conjugate=conjugate)

    imbalance, total, stray = sums.imbalance, sums.total, 0.0
    if data.rows is not None and np.count_nonzero(all_weights) > np.count_nonzero(weights):
        rows = np.setdiff1d(np.flatnonzero(all_weights), data.rows)
        imbalance = imbalance + data.gaps(rows).rmatvec(all_weights[rows])
        total, stray = total + all_weights[rows].sum(), np.abs(all_weights[rows]).sum()

    ratio = weights / data.base
    excess = (np.abs(imbalance) - data.limit) / np.minimum(data.scale, heavy.sd)
    # Nearly collinear terms can each look balanced while their difference is far off.
    joint = imbalance @ data.exact.basis
    if heavy.exact is not data.exact:
        joint = np.append(joint, imbalance @ heavy.exact.basis)
    residuals = {
        "balance": max(largest(excess), 0.0),
        "joint balance": max_norm(joint),
        "total": abs(total - 1),
        "bounds": max(link.low - smallest(ratio), largest(ratio) - link.high, 0),
        "stationarity": max(sums.distance_from_implied + stray, bound.distance),
        **bound.residuals,
    }
    primal = sums.divergence + bound.value + data.lost_value
    dual = intercept - sums.conjugate + bound.offset + data.lost_value
    in_sds = labelled(imbalance / data.scale, data.term_labels, "imbalance")
    return Certificate.judge(accuracy, primal, primal - dual, in_sds, residuals), intercept
