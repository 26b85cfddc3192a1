"""Weights from propensity scores: the target's density over the probability of the arm received."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.data.sample import Sample
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index, largest, smallest
from cvxcausal.problems.inputs import read_only
from cvxcausal.weighting.base import WeightFit, through_scaling
from cvxcausal.weighting.designs.censoring import CensoringFactors
from cvxcausal.weighting.scores import Scorer, Scores

EXTREME = 0.01


def _clipped(probabilities: Array, clip: float) -> Array:
    return probabilities.clip(clip, 1 - clip) if clip else read_only(probabilities)


@dataclass(frozen=True, eq=False)
class PropensityFit(WeightFit):
    """Inverse propensity weights, times any `censoring` factors.

    They are scaled within each arm, unless they are a factor in a product over time.
    """

    scorer: Scorer
    scores: Scores
    clip: float
    censoring: CensoringFactors | None
    is_scaled: bool

    @classmethod
    def of(
        cls,
        sample: Sample,
        scorer: Scorer,
        clip: float,
        censoring: CensoringFactors | None = None,
        is_scaled: bool = True,
        scores: Scores | None = None,
    ) -> "PropensityFit":
        """Invert the `scores`, or those that the `scorer` fits to the sample."""
        design, scores = sample.design, scores or scorer.score(sample)
        probabilities = _clipped(scores.probabilities, clip)
        factors = design.inverse_weights(probabilities, sample.arms)
        factors = np.where(sample.observed_sampling, factors, 0)
        if not largest(factors) < 1e150:
            infinite = ~(factors < 1e150)
            level = design.arm_name(sample.arms[infinite][0])
            raise InputError(
                f"{infinite.sum():,} of the rows would get an infinite weight: the propensity "
                f"gives probability 0 to the level that they have ({level}). Use a smoother model, "
                "estimand='ATO', or clip= to limit the scores."
            )
        weights, population = sample.sampling * factors, sample.sampling * sample.in_target()
        if censoring is not None:
            weights *= sample.gather(censoring.values)
        if design.target_follows_scores:
            population *= design.density(probabilities)
        for cohort, arm in design.reweighted_cells:
            rows, total = sample.cell(cohort, arm), population[sample.target(cohort)].sum()
            if not ((own := weights[rows].sum()) and total):
                raise InputError(
                    f"The scores give every row of {design.cell_name(cohort, arm)} weight zero: "
                    "the groups do not overlap."
                )
            if is_scaled:
                weights[rows] *= total / own
        parts = scorer, scores, clip, censoring, is_scaled
        return cls(sample, sample.scatter(weights), sample.scatter(population), *parts)

    def refit(self, row_weights: Array) -> "PropensityFit":
        sample = self.sample.resampled(row_weights)
        censoring = self.censoring and self.censoring.refit(row_weights)
        return self.of(sample, self.scorer, self.clip, censoring, self.is_scaled)

    def pullback(self, on_weights: Array, on_population: Array | None = None) -> Array:
        sample = self.sample
        weights, population = sample.gather(self.weights), sample.gather(self.population)
        on_weights = sample.gather(on_weights)
        on_target = np.zeros_like(on_weights)
        if self.is_scaled:
            on_weights, on_target = through_scaling(sample, weights, on_weights)
        if on_population is not None:
            on_target += sample.gather(on_population)
        on_log_weights, on_log_target = (
            weights[:, None] * on_weights,
            population[:, None] * on_target,
        )
        on_logs = on_log_weights + on_log_target
        if self.scorer.is_differentiable:
            of_weights, of_target = self._elasticities()
            for k in range(on_logs.shape[1]):
                on_scores = on_log_weights[:, k, None] * of_weights
                on_scores += on_log_target[:, k, None] * of_target
                on_logs[:, k] += self.scorer.pullback(sample, self.scores, on_scores)
        if self.censoring is None:
            return sample.pullback(on_logs)
        return sample.pullback(on_logs) + self.censoring.pullback(sample.scatter(on_log_weights))

    def leverage(self, clusters: Index | None = None) -> Array:
        sample = self.sample
        leverage = np.zeros(len(sample.layout.rows))
        if self.scorer.is_differentiable:
            own = None if clusters is None else sample.gather(clusters)
            leverage = self.scorer.leverage(sample, self.scores, self._elasticities()[0], own)
        leverage = sample.scatter(leverage)
        if self.censoring is not None:
            leverage = 1 - (1 - leverage) * (1 - self.censoring.leverage(clusters))
        return np.maximum(leverage, sample.input_weights.leverage(clusters))

    def for_clusters(self, clusters: Index) -> "PropensityFit":
        inputs = self.sample.input_weights.for_clusters(clusters)
        scorer = self.scorer.for_clusters(
            self.sample.source.restrict(pd.Series(clusters)).to_numpy()
        )
        if scorer is self.scorer and inputs is self.sample.input_weights:
            return self
        sample = replace(self.sample, input_weights=inputs)
        censoring = self.censoring and self.censoring.for_clusters(clusters)
        return self.of(sample, scorer, self.clip, censoring, self.is_scaled)

    def as_base_for(self, sample: Sample, places: Index) -> WeightFit:
        ours, theirs = self.sample.design, sample.design
        if not theirs.has_treatment:  # There is no estimand to follow.
            return self
        arms = sample.gather(self.sample.scatter(self.sample.arms, fill=-1)[places])
        if arms.min() < 0:
            raise InputError(
                "base_weights has no score for rows whose sampling weight was zero there. Give "
                "both calls the same sampling_weights."
            )
        if ours.levels != theirs.levels or not np.array_equal(arms, sample.arms):
            raise InputError(
                f"base_weights models the treatment {ours.treatment!r}, whose values differ from "
                f"those of {theirs.treatment!r} here. Fit both on the same treatment."
            )
        design = replace(ours, estimand=theirs.estimand, focal=theirs.focal)
        own = replace(self.sample, design=design)
        return self.of(own, self.scorer, self.clip, self.censoring, scores=self.scores)

    def propensities(self) -> Array:
        return _clipped(self.scores.probabilities, self.clip)

    def propensity_model(self) -> Any:
        return self.scores.model

    def scarce_rows(self) -> int:
        """Count the rows of the target population that have next to no chance of some arm."""
        probabilities = self.propensities()
        if self.censoring is None and smallest(probabilities.T) >= EXTREME:
            return 0
        least = EXTREME * self.sample.design.density(probabilities)
        is_scarce = (probabilities < least[:, None]).any(axis=1)
        if self.censoring is not None:
            is_scarce |= self.sample.gather(self.censoring.chances()) < least
        return int(is_scarce.sum())

    @property
    def leaves_imbalance(self) -> bool:
        return self.scorer.is_regularised

    @property
    def has_heavy_tails(self) -> bool:
        return self.scorer.is_differentiable

    @property
    def name(self) -> str:
        return f"Inverse propensity weights from {self.scorer.description}"

    def counted(self, resampled: bool) -> str:
        text = self.scorer.counted(resampled)
        if self.censoring is None:
            return text
        return f"{text} {self.censoring.counted('censoring weights', resampled)}"

    @property
    def notes(self) -> Sequence[str]:
        raw, notes = self.scores.probabilities, []
        if extreme := int((raw < EXTREME).any(axis=1).sum()):
            notes.append(
                f"{extreme:,} rows have an extreme propensity: under a {EXTREME:.0%} chance of "
                f"some arm, and as little as {raw.min():.2g}."
            )
        if clipped := int((self.propensities() != raw).any(axis=1).sum()):
            notes.append(f"{clipped:,} rows' scores were clipped at {self.clip:g}.")
        return notes

    def _elasticities(self) -> tuple[Array, Array | float]:
        """Differentiate a row's log weight, and log weight in the target, in its log scores."""
        design, used = self.sample.design, self.propensities()
        of_density = design.density_elasticity(used)
        of_weights = (of_density.T - (np.arange(used.shape[1])[:, None] == self.sample.arms)).T
        if self.clip:
            is_unclipped = used == self.scores.probabilities
            of_weights, of_density = of_weights * is_unclipped, of_density * is_unclipped
        return of_weights, of_density if design.target_follows_scores else 0.0
