"""The noise that a flexible outcome model adds where the weights do not balance its errors.

A sandwich takes the predictions as known. But an error that many rows share, as in a region with
few controls, does not average out. Each fold's model was fitted without one fold, so the estimates
under each of them alone are a jackknife of that error. They also differ by the rows' separate
errors, which the sandwich has counted, and so that part is taken out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.regression import ratio
from cvxcausal.variance.analysis import Analysis, Batch
from cvxcausal.variance.base import Covariance
from cvxcausal.variance.refits import all_values


@dataclass(frozen=True, eq=False)
class ModelNoise:
    """The `variances` to add to each value and then each mean, on `df` degrees of freedom."""

    variances: Array
    df: int

    @classmethod
    def of(
        cls, analysis: Analysis, sandwich: Callable[[Analysis, Batch], Covariance]
    ) -> "ModelNoise | None":
        """Measure it, if the estimate has such a model."""
        if analysis.estimate.by_fold is None:
            return None
        folds = [replace(analysis, estimator=each) for each in analysis.estimate.by_fold()]
        with np.errstate(invalid="ignore"):  # A ratio may be infinite.
            spread = np.var([all_values(fold.estimate) for fold in folds], axis=0)
        batches = (chain(fold.batches(), [fold.means_batch()]) for fold in folds)
        for same in zip(*batches, strict=True):
            spread[same[0].positions] -= _of_differences([sandwich(analysis, b) for b in same])
        return cls((len(folds) - 1) * np.fmax(spread, 0), len(folds) - 1)

    def added_to(self, covariance: Covariance, batch: Batch) -> Covariance:
        """Widen a batch's errors and keep their correlations, with Satterthwaite's `df`."""
        own, more = covariance.variances(), self.variances[batch.positions]
        factors = np.sqrt(1 + ratio(more, own))
        df = ratio((own + more) ** 2, own**2 / covariance.df + more**2 / self.df)
        centres = None if covariance.centres is None else covariance.centres * factors
        # The added part is rough, so it never makes a variance better known.
        df = np.where(more > 0, np.minimum(df, covariance.df), covariance.df)
        return Covariance(covariance.deviations * factors, df, centres)


def _of_differences(parts: list[Covariance]) -> Array:
    """Give the mean variance of several estimates' differences from their mean."""
    deviations = sum(part.deviations for part in parts) / len(parts)
    centres = [part.centres for part in parts if part.centres is not None]
    mean = Covariance(deviations, centres=np.mean(centres, axis=0) if centres else None)
    return np.mean([part.variances() for part in parts], axis=0) - mean.variances()
