"""An analysis and a variance together: errors, intervals, tests and the covariance matrix."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import stdtrit

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.features import require_dense
from cvxcausal.linalg.regression import ratio
from cvxcausal.variance.analysis import Analysis, Batch
from cvxcausal.variance.base import Covariance, Variance
from cvxcausal.variance.intervals import Intervals, ScoreIntervals
from cvxcausal.variance.joint import JointTest, joint_test

#: An error this much smaller than it would be under known weights is what rounding left of it.
_NOISE = 1e-7


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Each value's standard error and interval. `df` is NaN where the data cannot give them."""

    analysis: Analysis
    variance: Variance
    values: Array
    errors: Array
    df: Array
    intervals: Intervals

    @classmethod
    def of(cls, analysis: Analysis, variance: Variance) -> "Uncertainty":
        variance = variance.prepare(analysis)
        values, shares = analysis.estimate.values, analysis.estimate.shares
        found = [_measure(analysis, variance, batch) for batch in analysis.batches()]
        errors, df, floor = map(np.concatenate, zip(*found, strict=True))
        is_noise = errors <= np.maximum(floor, analysis.estimator.resolution)
        defined = np.where(np.isfinite(values), values, np.nan)
        shown = np.where(np.isnan(defined), np.nan, errors)
        if shares is None or not variance.has_score_intervals:
            return cls(
                analysis, variance, defined, shown, df, Intervals(defined, shown, df, is_noise)
            )
        plain = Intervals(values, errors, df, is_noise)
        intervals = ScoreIntervals.of(plain, shares(), analysis.estimator.scale)
        return cls(analysis, variance, values, shown, df, intervals)

    def mean_errors(self) -> Array:
        """Give the standard error of each arm's mean."""
        return _measure(self.analysis, self.variance, self.analysis.means_batch())[0]

    def skewness(self) -> Array:
        """Estimate each pooled value's skewness, from the third moment of its units' influence."""
        parts = self.variance.covariance(self.analysis, next(self.analysis.batches())).deviations
        squares = parts * parts  # A third power takes many times as long as two products.
        return ratio((squares * parts).sum(axis=0), squares.sum(axis=0) ** 1.5)

    def influence(self) -> Array:
        """Give each row's influence on each value."""
        analysis, fit = self.analysis, self.variance.fit_to_differentiate(self.analysis.fit)
        require_dense(len(fit.weights), len(self.values), copies=2)
        parts = (batch.unpacked(batch.influence(fit)) for batch in analysis.batches())
        return np.hstack([part.toarray() if sparse.issparse(part) else part for part in parts])

    def covariance_matrix(self) -> Array:
        analysis, parts, width = self.analysis, [], 0
        for batch in analysis.batches():
            width += batch.on_weights.shape[1]
            require_dense(int(analysis.units.counts.sum()), width)
            parts.append(self.variance.covariance(analysis, batch))
        known = np.where(np.isnan(self.errors), np.nan, 1)
        return Covariance.matrix(parts) * np.outer(known, known)

    def test(self, contrasts: Array, independent: bool = False) -> JointTest:
        """Test that ``contrasts @ values`` is zero."""
        used = np.flatnonzero(contrasts.any(axis=0))
        contrasts, intervals = contrasts[:, used], self.intervals
        values, df = self.values[used], self.df[used]
        if contrasts.shape == (1, 1):
            p_value = float(intervals.p_values()[used[0]])
            return JointTest(float(stdtrit(df[0], p_value / 2) ** 2), 1, float(df[0]), p_value)
        # Errors are read off the intervals, so that an arm with few events has its full width.
        widths = np.diff(intervals.limits(0.95), axis=0)[0, used] / (2 * stdtrit(df, 0.975))
        widths[intervals.is_noise[used]] = np.nan
        covariance = self.covariance_matrix()[np.ix_(used, used)]
        covariance[np.diag_indices(len(used))] = np.maximum(covariance.diagonal(), widths**2)
        return joint_test(values, covariance, df, contrasts, independent)

    @property
    def notes(self) -> list[str]:
        """Say what the errors count, and why any is missing."""
        analysis, variance = self.analysis, self.variance
        of = " of the log ratio" if analysis.estimator.scale.endswith("ratio") else ""
        over = f" over {analysis.units.description}" if analysis.units.description else ""
        notes = [f"Standard error{of}: {variance.description}{over}. {variance.counted(analysis)}"]
        if np.isnan(self.df).any():
            unit = "cluster" if analysis.units.is_clustered else "row"
            notes.append(
                f"There is no standard error where an arm or domain is one {unit}, or has no more "
                f"{unit}s than terms: nothing is left to show how its outcome varies."
            )
        if (~np.isfinite(self.values)).any():
            notes.append(
                "An estimate has no standard error where a mean at 0 or 1 makes it infinite."
            )
        if self.intervals.is_noise.any():
            notes.append(
                "The terms and the treatment determine the outcome, so the error is rounding noise "
                "and nothing is tested."
            )
        return [*notes, *variance.notes, *analysis.estimator.notes(variance.resamples)]


def _measure(analysis: Analysis, variance: Variance, batch: Batch) -> tuple[Array, Array, Array]:
    """Give a batch's errors, their degrees of freedom, and the size of rounding noise in them."""
    covariance = variance.covariance(analysis, batch)
    df = np.where(analysis.rests_on_one_unit(batch), np.nan, covariance.df)
    if_known = Covariance(batch.unpacked(analysis.fit.weights[:, None] * batch.on_weights))
    errors = np.where(np.isnan(df), np.nan, np.sqrt(covariance.variances()))
    return errors, df, _NOISE * np.sqrt(if_known.variances())
