"""Quantile regression on many rows, by Portnoy and Koenker's preprocessing.

A sample of the rows places the plane roughly. Rows far above it are then merged into one, and so
are those far below it, which leaves a small program on the band between. Its solution is exact if
every merged row is still on its side of the plane.
"""

from typing import NamedTuple

import numpy as np

from cvxcausal.linalg.arrays import Array, Mask
from cvxcausal.linalg.whitening import DesignMatrix
from cvxcausal.problems.sensitivity.interior import (
    ExtendedDesign,
    QuantilePlane,
    StepBudget,
    interior_point,
)

#: The band reaches this many standard errors of the sample's plane, to each side.
_BAND = 3.0
#: With fewer rows than this, or a sample above this share of them, one program is faster.
_FEW_ROWS, _LARGE_SAMPLE = 4000, 0.25
#: A merged row is put this many band widths away, so that the band keeps its digits.
_FAR = 1e3


class QuantileRegression(NamedTuple):
    """The quantile of `outcome` at `level`, under `weights`. `norms` are the design's rows'."""

    design: DesignMatrix
    outcome: Array
    weights: Array
    norms: Array
    level: float

    def solve(self, budget: StepBudget, jitter: float = 0.0) -> QuantilePlane:
        """Solve it exactly, once each outcome has moved by up to `jitter` of their mean size.

        A discrete outcome puts a large share of the rows on the plane itself, where no band could
        hold them. The jitter gives them sides. Small programs need none, and get none.
        """
        design, outcome, weights, norms, level = self
        n_rows = int(np.count_nonzero(weights))
        n_drawn = n_rows ** (2 / 3) * np.sqrt(design.shape[1])
        size = float(weights @ np.abs(outcome) / weights.sum()) or 1.0
        if n_rows < _FEW_ROWS or n_drawn > _LARGE_SAMPLE * n_rows:
            return self._solve_band(weights > 0, np.zeros(design.shape[1]), outcome, budget)
        # Each draw has its own seed, or the sample would be the rows with the lowest jitter.
        rng = np.random.default_rng([n_rows, int(jitter > 0)])
        if jitter:
            moved = outcome + jitter * size * rng.uniform(-1, 1, len(outcome))
            return self._replace(outcome=moved).solve(budget)

        chances = np.minimum(weights * norms * (n_drawn / (weights @ norms)), 1)
        drawn = np.flatnonzero(rng.random(len(chances)) < chances)
        parts = outcome[drawn], weights[drawn] / chances[drawn], norms[drawn]
        guess = QuantileRegression(design.on_rows(drawn), *parts, level).solve(budget)
        error = np.sqrt(level * (1 - level) * design.shape[1] / n_drawn)
        n_band = max(int(2 * _BAND * error * n_rows), 20 * design.shape[1])
        return self._refine(guess.coefficients, n_band, budget, n_band > 2 * _FEW_ROWS)

    def _refine(
        self, guess: Array, n_band: int, budget: StepBudget, rough: bool = False
    ) -> QuantilePlane:
        """Let the band grow until no row outside it is on the wrong side.

        A wide band is solved only to a `rough` answer, about which a narrow band is then drawn.
        """
        counted, residuals = self.weights > 0, self.outcome - self.design.matvec(guess)
        in_band = _least(np.abs(residuals) / self.norms, counted, n_band)
        while True:
            plane = self._solve_band(in_band, guess, residuals, budget, rough)
            found = self.outcome - self.design.matvec(plane.coefficients)
            outside = counted & ~in_band
            misplaced = outside & (np.abs((found > 0) - plane.ranks) > (0.5 if rough else 1e-9))
            n_misplaced = np.count_nonzero(misplaced)
            if not (n_misplaced or rough) or budget.limit_reached:
                return plane
            if n_band > 50 * n_misplaced and n_band > _FEW_ROWS:
                # The plane is nearly right, so a narrow band about it is enough.
                return self._refine(plane.coefficients, n_band // 6, budget)
            if n_misplaced > n_band:
                # The band could not hold the plane. The rows that it passed first would have.
                passed = np.abs(residuals) / (np.abs(residuals - found) + 1e-300)
                misplaced = _least(passed, misplaced, n_band)
                n_band = int(1.3 * n_band)
            in_band |= misplaced

    def _solve_band(
        self, in_band: Mask, guess: Array, residuals: Array, budget: StepBudget, rough: bool = False
    ) -> QuantilePlane:
        """Solve with one rank for all rows above the band, and one for all below it."""
        rows, is_above = np.flatnonzero(in_band), residuals > 0
        near = self.design if in_band.all() else self.design.on_rows(rows)
        weights, values = self.weights[rows], residuals[rows]
        size = float(weights @ np.abs(values) / weights.sum()) or 1.0
        values = values / size
        outside = self.weights * ~in_band
        merged = {side: outside * (is_above == side) for side in (False, True)}
        merged = {side: own for side, own in merged.items() if own.any()}
        design: DesignMatrix | ExtendedDesign = near
        if merged:
            totals = np.array([own.sum() for own in merged.values()])
            sums = np.array([self.design.rmatvec(own) for own in merged.values()])
            design = ExtendedDesign(near, sums / totals[:, None])
            far = np.where(list(merged), _FAR, -_FAR)
            weights, values = np.r_[weights, totals], np.r_[values, far]
        found = interior_point(design, values, weights, self.level, budget, rough)
        of_side = dict(zip(merged, found.ranks[len(rows) :], strict=True))
        ranks = np.where(is_above, of_side.get(True, 1.0), of_side.get(False, 0.0))
        ranks[rows] = found.ranks[: len(rows)]
        return QuantilePlane(ranks, guess + size * found.coefficients)


def _least(values: Array, among: Mask, count: int) -> Mask:
    """Mark the `count` least of the values that are marked already, and any that tie with them."""
    marked = values[among]
    place = min(count, len(marked) - 1)
    return among & (values <= np.partition(marked, place)[place])
