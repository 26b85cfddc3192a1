"""A design, and its score over seeded draws."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cvxcausal as cc

LEAST, MOST, WIDEST = 93, 97.5, 1.2


class Design(NamedTuple):
    """`analyse(seed)` draws data, fits, and returns a function from error options to an Effect.

    `truth` is a number, or a function that computes it. A `discrete` outcome may cover more often
    than the upper limit. A design is not `judged` where the method's assumptions fail.
    """

    analyse: Callable
    truth: float | Callable
    draws: int = 2000
    discrete: bool = False
    judged: bool = True

    def is_met_by(self, score):
        covers = LEAST <= score.coverage <= (100 if self.discrete else MOST)
        return not self.judged or (covers and score.width <= WIDEST)


class Score(NamedTuple):
    """Coverages in percent, and the median half-width over the absolute error's 95% point."""

    draws: int
    coverage: float
    width: float
    bias_in_sds: float
    sandwich: float


def coverage(design, draws):
    """Score the draws that have weights. One with no interval counts as a miss."""
    truth = design.truth() if callable(design.truth) else design.truth
    rows = []
    for seed in range(draws):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Extreme propensity")
                effect_with = design.analyse(seed)
        except cc.InfeasibleError:
            continue
        effect = effect_with()
        try:
            plain = effect_with(variance="sandwich", adjust=False).conf_int()
        except cc.InputError:  # such as a ratio with no events
            plain = np.nan, np.nan
        rows.append([effect.estimate, *effect.conf_int(), *plain, truth])
    with np.errstate(divide="ignore", invalid="ignore"):
        rows = np.log(rows) if effect.scale.endswith("ratio") else np.array(rows)
        estimate, low, high, plain_low, plain_high = (rows[:, :-1] - rows[:, -1:]).T
        finite = estimate[np.isfinite(estimate)]
        return Score(
            len(rows),
            100 * np.mean((low <= 0) & (high >= 0)),
            np.nanmedian(high - low) / 2 / np.nanquantile(np.abs(estimate), 0.95, method="higher"),
            finite.mean() / finite.std(),
            100 * np.mean((plain_low <= 0) & (plain_high >= 0)),
        )
