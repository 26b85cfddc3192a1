"""Seeded inputs for timing: skewed and binary columns of mixed scale."""

import numpy as np
from scipy.special import expit


def mixed_columns(n_rows, n_columns, rng, correlation=0.0):
    """Log-normal, binary and normal columns in turn, on scales from 0.1 to 10,000.

    They are made from normal columns whose neighbours have that `correlation`.
    """
    features = rng.standard_normal((n_rows, n_columns))
    for column in range(1, n_columns if correlation else 0):
        features[:, column] *= (1 - correlation**2) ** 0.5
        features[:, column] += correlation * features[:, column - 1]
    for column in range(n_columns):
        values = features[:, column]
        if column % 3 == 1:
            values[:] = values > rng.uniform(0, 1.3)
        else:
            values[:] = np.exp(0.75 * values) if column % 3 == 0 else values + 4
            values *= 10.0 ** rng.integers(-1, 5)
    return features


def selection_score(features, rng):
    """A random direction with SD 0.7, capped so that the target needs no single extreme row."""
    head = features[:100_000]
    direction = rng.standard_normal(features.shape[1]) / head.std(axis=0)
    score = features @ direction
    return (0.7 * (score - score.mean()) / score.std()).clip(-3, 3)


def balancing(n_rows, n_columns, seed=0, correlation=0.0):
    """Features, and the means of a tilted population as the target."""
    rng = np.random.default_rng(seed)
    features = mixed_columns(n_rows, n_columns, rng, correlation)
    tilt = np.exp(selection_score(features, rng))
    return features, tilt @ features / tilt.sum()


def stacking(n_rows, n_candidates, seed=0):
    """Noisy, miscalibrated versions of a true propensity, and the treatment."""
    rng = np.random.default_rng(seed)
    logit = rng.standard_normal(n_rows) - 0.5
    noise = rng.standard_normal((n_rows, n_candidates)) * rng.uniform(0.2, 1, n_candidates)
    predictions = expit(logit[:, None] * rng.uniform(0.4, 1.3, n_candidates) + noise)
    return predictions, (rng.random(n_rows) < expit(logit)).astype(int)


def study(n_rows, n_columns, seed=0):
    """Normal covariates whose effects on the treatment fall off as 1 / j, and that treatment."""
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((n_rows, n_columns))
    score = features @ (1 / np.arange(1, n_columns + 1))
    return features, (rng.random(n_rows) < expit(score / score.std() - 0.5)).astype(int)
