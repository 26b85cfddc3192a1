"""Time to an event under the weights: curves, differences, restricted means and hazard ratios."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.data.columns import Numeric, read_numbers, read_outcome
from cvxcausal.data.design import Design
from cvxcausal.errors import InputError
from cvxcausal.estimators.base import Subgroups
from cvxcausal.estimators.by_arm import ByArm, Grouping, Measured
from cvxcausal.estimators.cox import HazardRatios
from cvxcausal.estimators.glm import NEGATIVE_WEIGHTS
from cvxcausal.estimators.kaplan_meier import RiskSets
from cvxcausal.linalg.arrays import Array, Mask, is_zero_or_one
from cvxcausal.linalg.features import require_dense
from cvxcausal.results.effect import Effect
from cvxcausal.results.inference import Inference
from cvxcausal.results.models.summaries import as_shares, read_points
from cvxcausal.results.report import Report, Reported

#: Times are taken in batches whose derivatives have about this many entries.
_BATCH_CELLS = 2**21
#: Each statistic of a curve, with the effective sizes for its score intervals.
_HEIGHT = RiskSets.survival, RiskSets.sizes
_AREA = RiskSets.area, RiskSets.area_sizes


@dataclass(frozen=True, eq=False, repr=False)
class Survival(Reported):
    """Weighted Kaplan-Meier curves, and the effects that they give.

    Censoring is taken to be unrelated to the event, within each weighted arm.

    Attributes
    ----------
    time, event : str
        The names of the two columns.
    """

    time: str
    event: str
    _inference: Inference
    _design: Design
    _times: Array
    _events: Mask
    _as_read: tuple[pd.Series, Numeric]

    @property
    def arm_names(self) -> dict[Any, str]:
        """What a legend calls each level in the ``arm`` column."""
        return {level: self._design.arm_name(arm) for arm, level in enumerate(self._design.levels)}

    def curve(self, times: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Give each arm's chance of having had no event by some times.

        Parameters
        ----------
        times : float or list of float, optional
            The default is the times of events while every arm is followed, thinned to 50, or
            to as few as 10 on large data.
        level : float

        Returns
        -------
        DataFrame
            ``arm``, ``time``, ``estimate``, ``std_error``, ``conf_low`` and ``conf_high``, with a
            row for each arm and time. Cohorts are pooled.
        """
        times = self._default_times() if times is None else self._followed(times, "times")
        n_arms, frames = len(self._design.levels), []
        pooled = replace(self._grouping, subgroups=None, rows=self._grouping.rows[:n_arms])
        step = max(_BATCH_CELLS // (len(self._times) * n_arms), 1)
        for start in range(0, len(times), step):
            effect = self._survival(pooled, times[start : start + step], compares=False)
            frames.append(effect.to_frame(level))
        frame = pd.concat(frames, ignore_index=True)
        frame[["conf_low", "conf_high"]] = frame[["conf_low", "conf_high"]].clip(0, 1)
        frame.insert(0, "time", times.repeat(n_arms))
        frame.insert(0, "arm", list(self._design.levels) * len(times))
        by_arm = np.arange(len(frame)).reshape(-1, n_arms).T.ravel()
        return frame.iloc[by_arm].reset_index(drop=True)

    def steps(self) -> pd.DataFrame:
        """Give each arm's whole curve, with no errors: ``arm``, ``time`` and ``estimate``.

        There is a row for time 0, each event and the end of the arm's follow-up.
        """
        frames = []
        for level, (risk, weights, end, _) in zip(self._design.levels, self._groups, strict=False):
            end = min(end, risk.times[weights != 0][-1])
            times = np.unique(np.r_[0, risk.event_times, end].clip(0, max(end, 0)))
            columns = {"time": times, "estimate": risk.survival(times, weights).values}
            frames.append(pd.DataFrame({"arm": [level] * len(times)} | columns))
        return pd.concat(frames, ignore_index=True)

    def at_risk(self, times: Any) -> pd.DataFrame:
        """Count the rows with weight that are still followed, by arm (rows) and time (columns)."""
        times = read_points(times, "times")
        followed = [risk.times[weights != 0] for risk, weights, *_ in self._arms]
        counts = [len(each) - np.searchsorted(each, times) for each in followed]
        arms = pd.Index(self._design.levels, name="arm")
        return pd.DataFrame(counts, arms, pd.Index(times, name="time"))

    def difference(self, time: float) -> Effect:
        """Estimate the effect on the chance of having had no event by `time`."""
        if not self._design.has_treatment:
            raise InputError("Calibrated weights have no arms to compare. Use curve().")
        times = self._followed(time, "time")
        require_dense(len(self._times), len(times) * len(self._design.levels), copies=6)
        return self._survival(self._grouping, times, compares=True)

    def rmst(self, horizon: float) -> Effect:
        """Estimate the effect on the mean time without an event, up to `horizon`.

        The result's ``means`` has each arm's. After calibration it is the population's.
        """
        at = self._followed(horizon, "horizon")
        if len(at) > 1 or at[0] == 0:
            raise InputError(f"horizon must be one positive number, not {horizon!r}.")
        what, label = (f"restricted mean {name}to {at[0]:g}" for name in (f"{self.time} ", ""))
        return self._effect(self._grouping, _AREA, at[0], what, [label], True, at[0])

    def hazard_ratio(self) -> Effect:
        """Estimate the hazard ratio of a Cox model, for each arm or for one unit of a dose."""
        if not self._design.has_treatment:
            raise InputError("Calibrated weights have no treatment, so there is no hazard ratio.")
        fit = self._inference.analysed
        rows = fit.sample.layout.frame_rows
        order = rows[self._times[rows].argsort()]
        ratios = HazardRatios(
            fit, self._design.reference, self.event, self._times, self._events, order
        )
        return self._inference.effect(ratios, self._as_read)

    @cached_property
    def _grouping(self) -> Grouping:
        design, sample = self._design, self._inference.fit.sample
        if design.has_treatment and not design.has_arms:
            raise InputError(
                f"Curves are for a treatment's levels, and {design.treatment!r} is continuous. Use "
                "hazard_ratio()."
            )
        return Grouping.of(sample, design, Subgroups.of_cohorts(sample), self._times)

    @cached_property
    def _groups(self) -> list[tuple[RiskSets, Array, float, bool]]:
        """Each group's risk sets and weights, and what `RiskSets.follow_up` says of them."""
        weights, groups = self._inference.analysed.weights, []
        for rows in self._grouping.rows:
            risk, own = RiskSets(self._times[rows], self._events[rows]), weights[rows]
            groups.append((risk, own, *risk.follow_up(own)))
        return groups

    @property
    def _arms(self) -> list[tuple[RiskSets, Array, float, bool]]:
        return self._groups[: len(self._design.levels)]

    @cached_property
    def _last_time(self) -> float:
        return max(float(risk.times[weights != 0][-1]) for risk, weights, *_ in self._arms)

    def _followed(self, given: Any, name: str) -> Array:
        times = read_points(given, name)
        if times.min() < 0:
            raise InputError(f"{name} cannot be negative, and {times.min():g} is.")
        for arm, (*_, end, is_cancelled) in enumerate(self._arms):
            if times.max() > (end := min(end, self._last_time)):
                why = f"By then the weight at risk cancels out. {NEGATIVE_WEIGHTS}"
                raise InputError(
                    f"{name}={times.max():g} is past the follow-up of {self._design.arm_name(arm)}"
                    f", which ends at {max(end, 0):g}. "
                    + (why if is_cancelled else "Choose an earlier time.")
                )
        return times

    def _default_times(self) -> Array:
        end = min(end for *_, end, _ in self._arms)
        times = np.unique(np.concatenate([risk.event_times for risk, *_ in self._arms]))
        times = times[times <= end]
        if not len(times):
            return self._followed(max(end, 0), "times")
        # Each time's errors take a pass over the rows.
        count = int(np.clip(5e6 / len(self._times), 10, 50))
        return times[np.unique(np.linspace(0, len(times) - 1, count).round().astype(int))]

    def _survival(self, grouping: Grouping, times: Array, compares: bool) -> Effect:
        labels = [f"survival at {time:g}" for time in times]
        what = f"survival at {self.time}={times[0]:g}" if len(labels) == 1 else "survival"
        return self._effect(grouping, _HEIGHT, times, what, labels, compares, 1.0)

    def _effect(
        self,
        grouping: Grouping,
        statistic: tuple[Any, Any],
        times: Any,
        what: str,
        labels: list[str],
        compares: bool,
        whole: float,
    ) -> Effect:
        groups, (measure, sizes) = self._groups[: len(grouping.rows)], statistic
        measures = [
            partial(_where_followed, partial(measure, risk, times), times <= end)
            for risk, _, end, _ in groups
        ]
        estimator = ByArm(grouping, measures, self.event, what, labels, compares)
        estimator.resolution = 1e-12 * whole
        return as_shares(
            self._inference.effect(estimator, self._as_read),
            estimator,
            lambda: [sizes(risk, times, weights) for risk, weights, *_ in groups],
            whole,
        )

    def _report(self) -> Report:
        fit = self._inference.analysed
        arms, has_weight = fit.sample.layout.arm_of_row, fit.weights != 0
        rows = pd.DataFrame({"event": self._events, "time": self._times})[has_weight]
        table = rows.groupby(arms[has_weight]).agg(
            rows=("event", "size"), events=("event", "sum"), follow_up=("time", "max")
        )
        table.index = table.index.map(self._design.arm_name)
        advice = "Use curve(times), difference(time), rmst(horizon) or hazard_ratio()."
        return Report.of(f"Time ({self.time}) to {self.event}", [table, advice])


def survival(inference: Inference, time: Any, status: Any, event: Any, reference: Any) -> Survival:
    """Read the times, and the `status` column in which the value `event` marks an event."""
    sample = inference.fit.sample
    series = inference.column(time, "time")
    if series.dtype.kind in "mM":
        raise InputError(
            f"{series.name!r} holds dates or durations. Give the time since follow-up began as "
            "a number, as from .dt.days."
        )
    times = read_numbers(series, "time")
    if times.min() < 0:
        raise InputError(
            f"{series.name!r} has negative times, down to {times.min():.4g}. Count time from "
            "the start of follow-up."
        )
    try:
        column = read_outcome(inference.column(status, "event"), False, event)
    except InputError as error:  # Here event= names the column, so the remedy has another name.
        raise InputError(str(error).replace("event=", "event_value=")) from None
    assert isinstance(column, Numeric)
    if not is_zero_or_one(column.values):
        raise InputError(
            f"{column.name!r} must be 1 for an event and 0 for censoring. If it has two other "
            "values, say which is the event with event_value=."
        )
    events = sample.on_frame(column.values == 1)
    if not inference.analysed.weights[events].any():
        raise InputError(f"{column.name!r} has no events on the rows that have weight.")
    design = sample.design.with_reference(reference)
    names = str(series.name), str(column.name)
    as_read = series, Numeric(series.name, times)
    return Survival(*names, inference, design, sample.on_frame(times), events, as_read)


def _where_followed(
    measure: Callable[[Array], Measured], is_followed: Mask, weights: Array
) -> Measured:
    """Leave a cohort without an estimate past its own follow-up."""
    found = measure(weights)
    return found._replace(values=np.where(is_followed, found.values, np.nan))
