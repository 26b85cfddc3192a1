"""The result of `Weighting.sensitivity`: bounds by gamma, and the gamma that breaks a finding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import stdtrit

from cvxcausal.data.design import Design
from cvxcausal.errors import InputError
from cvxcausal.estimators.sensitivity import Bound, MovableWeights, SensitivityBounds
from cvxcausal.linalg.arrays import Array
from cvxcausal.problems.sensitivity.problem import LARGEST_GAMMA, SIGNS, read_gamma
from cvxcausal.results.effect import Effect
from cvxcausal.results.inference import Inference
from cvxcausal.results.models.treatment_effect import treatment_effect
from cvxcausal.results.sensitivity.covariates import covariate_gammas
from cvxcausal.variance.analysis import Analysis
from cvxcausal.variance.corrected import Corrected
from cvxcausal.variance.uncertainty import Uncertainty

#: Bounds are computed together until their derivatives have this many cells.
_BATCH_CELLS = 2**21
#: From here on, skewness moves a limit by under a hundredth of its distance.
_DF_WITHOUT_SKEW = 10_000


@dataclass(frozen=True, eq=False)
class _Bounding:
    """Computes bounds around an `effect`, on the scale of its standard error."""

    inference: Inference
    effect: Effect
    design: Design
    movable: MovableWeights
    level: float

    @property
    def contrasts(self) -> pd.Index:
        return pd.Index(self.effect._found.analysis.estimator.names, name="contrast")

    def values(self, bounds: Sequence[Bound]) -> Array:
        """Give a line of contrasts for each bound."""
        return self._analysis(bounds).estimate.values.reshape(len(bounds), -1)

    def with_limits(self, bounds: Sequence[Bound]) -> Array:
        """Give `values`, and each one's confidence limit on its outer side."""
        analysis, variance = self._analysis(bounds), self.inference.variance
        found = Uncertainty.of(analysis, variance)
        low, high = found.intervals.limits(self.level)
        is_upper = np.repeat([each.side == "upper" for each in bounds], len(self.contrasts))
        limits = np.where(is_upper, high, low)
        if variance.name == Corrected.name:
            estimator: Any = analysis.estimator
            limits += estimator.optimism()
            if analysis.estimate.shares is None:  # A score interval has its own asymmetry.
                limits += self._skew_allowance(found, np.where(is_upper, 1, -1))
            if analysis.estimate.shares is not None and self.effect.scale == "difference":
                limits = limits.clip(-1, 1)
        return np.reshape([analysis.estimate.values, limits], (2, len(bounds), -1))

    def _skew_allowance(self, found: Uncertainty, outward: Array) -> Array:
        """Give the Cornish-Fisher term for the skewness that moving the weights has added.

        A sample that lacks the far tail has both too narrow a bound and too small an error.
        """
        if not (found.df < _DF_WITHOUT_SKEW).any():
            return np.zeros(len(outward))
        own = self.effect._found.skewness()[: len(self.contrasts)]
        added = outward * (found.skewness() - np.resize(own, len(outward)))
        quantile = stdtrit(found.df, (1 + self.level) / 2)
        return outward * np.nan_to_num(added.clip(0) * found.errors * (2 * quantile**2 + 1) / 6)

    def _analysis(self, bounds: Sequence[Bound]) -> Analysis:
        point = self.effect._found.analysis
        corrected = self.inference.variance.name == Corrected.name
        known = partial(getattr, point, "estimate")  # Unlike a lambda, it pickles.
        estimator = SensitivityBounds(
            point.estimator, known, self.design, self.movable, bounds, corrected
        )
        return replace(point, estimator=estimator)


class Sensitivity(pd.DataFrame):
    """Bounds on an effect by ``gamma``: ``lower``, ``upper``, ``conf_low`` and ``conf_high``.

    With more than two arms, the index has the contrast first. Frames that are derived from this
    one are plain DataFrames.
    """

    _metadata = ["_bounding"]  # noqa: RUF012
    _bounding: _Bounding

    @property
    def effect(self) -> Effect:
        """The effect with no hidden confounding, which is the row for ``gamma=1``."""
        return self._bounding.effect

    @property
    def level(self) -> float:
        """The level of the confidence limits."""
        return self._bounding.level

    def breakdown(self, null: float | None = None) -> pd.Series | pd.DataFrame:
        """Find the least ``gamma`` at which the effect could be `null`.

        Parameters
        ----------
        null : float, optional
            The default is no effect: 0, or 1 for a ratio.

        Returns
        -------
        Series, or a DataFrame with a row for each contrast if there are several
            The ``gamma`` at which the bounds on the ``estimate`` reach `null`, and the one at which
            the confidence ``limit`` does. It is infinite if 10,000 is not enough.
        """
        bounding = self._bounding
        target, estimates = _read_null(null, self.effect.scale), self.effect._found.values
        measures: dict[str, Callable[[list[Bound]], Array]] = {
            "estimate": bounding.values,
            "limit": lambda bounds: bounding.with_limits(bounds)[1],
        }

        def search(contrast: int, measure: Callable[[list[Bound]], Array]) -> float:
            side = "lower" if estimates[contrast] > target else "upper"
            return _first_reached(
                lambda gamma: SIGNS[side] * (target - measure([Bound(gamma, side)])[0, contrast])
            )

        places = range(len(bounding.contrasts))
        found = {name: [search(k, measure) for k in places] for name, measure in measures.items()}
        table = pd.DataFrame(found, bounding.contrasts)
        return table if len(table) > 1 else table.iloc[0].rename("gamma")

    def covariate_gammas(self) -> pd.DataFrame:
        """Give the ``gamma`` that each covariate would amount to, if it had not been measured.

        Returns
        -------
        DataFrame
            A row for each covariate, the strongest first. Leaving it out of a logistic model of the
            treatment changes each row's odds by some factor, up or down. ``gamma`` is the largest
            of these, and ``gamma_95`` is enough for 95% of the rows.
        """
        return covariate_gammas(self._bounding.inference.fit.sample)


def sensitivity(
    inference: Inference,
    outcome: Any,
    gamma: Any,
    scale: str,
    level: float,
    event: Any,
    reference: Any,
) -> Sensitivity:
    """See `Weighting.sensitivity`."""
    is_listed = np.iterable(gamma) and not isinstance(gamma, str)
    gammas = list(dict.fromkeys(map(read_gamma, gamma if is_listed else [gamma])))
    if not gammas:
        raise InputError("gamma is empty. Give one or more values, such as [1, 1.5, 2].")
    design = _bounded_design(inference).with_reference(reference)
    effect = treatment_effect(inference, outcome, event, scale, reference, None, None)
    effect.conf_int(level)  # This refuses a bad level before the long part.
    point = effect._found.analysis
    values = point.estimator.outcome_values
    assert values is not None
    bounding = _Bounding(inference, effect, design, MovableWeights.of(point.fit, values), level)

    bounds = [Bound(each, side) for each in gammas for side in SIGNS]
    cells = len(values) * len(bounding.contrasts)
    step = len(bounds) if inference.variance.resamples else max(_BATCH_CELLS // cells, 1)
    parts = [bounding.with_limits(bounds[k : k + step]) for k in range(0, len(bounds), step)]
    # The axes are value or limit, gamma, side and contrast.
    found = effect._natural(np.hstack(parts)).reshape(2, len(gammas), 2, -1)
    index = pd.MultiIndex.from_product([bounding.contrasts, gammas], names=["contrast", "gamma"])
    table = Sensitivity(
        found.transpose(3, 1, 0, 2).reshape(-1, 4),
        index if len(bounding.contrasts) > 1 else index.droplevel(0),
        ["lower", "upper", "conf_low", "conf_high"],
    )
    table._bounding = bounding
    return table


def _bounded_design(inference: Inference) -> Design:
    sample = inference.fit.sample
    design = sample.design
    if not design.has_arms:
        raise InputError(
            "sensitivity needs a treatment with levels, since gamma limits the odds of each. For a "
            "continuous treatment, use effect(...).e_value()."
        )
    if design.target_follows_scores:
        raise InputError(
            "The ATO has no such bounds, since a hidden confounder would change its population as "
            "well. Fit the ATT, ATC or ATE, or use effect(...).e_value()."
        )
    if sample.population is not None or design.estimand not in ("ATT", "ATC", "ATE"):
        raise InputError(
            "sensitivity bounds the ATT, ATC or ATE of the rows themselves, and these weights are "
            "for another population. Fit one of those, or use effect(...).e_value()."
        )
    fit = inference.fit
    if not np.allclose(
        np.bincount(sample.layout.arm_of_row, fit.weights) / fit.population.sum(), 1
    ):
        raise InputError(
            "sensitivity is for a treatment that is given once, and these weights are not one "
            "treatment's inverse probabilities. Use effect(...).e_value()."
        )
    return design


def _read_null(null: Any, scale: str) -> float:
    """Put it on the scale of the standard error."""
    if null is None:
        return 0.0
    is_ratio = scale.endswith("ratio")
    if not (isinstance(null, Real) and (0 if is_ratio else -np.inf) < float(null) < np.inf):
        kind = "a positive ratio" if is_ratio else "a finite number"
        raise InputError(f"null must be {kind}, not {null!r}.")
    return float(np.log(float(null))) if is_ratio else float(null)


def _first_reached(margin: Callable[[float], float]) -> float:
    """Find the gamma at which a `margin` that falls with it reaches zero."""

    @cache
    def at(log_gamma: float) -> float:  # The arctangent makes an infinite ratio finite.
        return float(np.arctan(margin(min(np.exp(log_gamma), LARGEST_GAMMA))))

    if not at(0.0) > 0:
        return np.nan if np.isnan(at(0.0)) else 1.0
    low = 0.0
    for high in np.log([2, 5, 30, LARGEST_GAMMA]):
        if at(high) <= 0:
            return float(np.exp(brentq(at, low, high, xtol=1e-6)))
        low = high
    return np.inf
