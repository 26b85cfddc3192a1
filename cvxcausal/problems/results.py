"""What a solve returns: the solution, its certificate and the solver's statistics."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from cvxcausal.linalg.arrays import max_norm
from cvxcausal.linalg.blocks import inner
from cvxcausal.problems.display.explanation import Explanation, explain
from cvxcausal.problems.inputs import labelled, read_only

Value = TypeVar("Value")
_MOST_SHOWN = 6


def updated(result: Value, **changes: Any) -> Value:
    """A shallow copy with some changes. The standard ways would be a tenth of a small solve."""
    other = object.__new__(type(result))
    vars(other).update(vars(result), **changes)
    return other


def _fresh(value: Any) -> Any:
    """A new read-only view. ``series *= 2`` swaps a Series' data, so none is handed out twice."""
    if isinstance(value, np.ndarray):
        return read_only(value)
    if isinstance(value, pd.Series):
        return labelled(value.to_numpy(), value.index, value.name)
    return value


def _fresh_views(*fields: str) -> Callable[[type[Value]], type[Value]]:
    """Make some fields of a frozen dataclass give a new view each time they are read."""

    def field_named(name: str) -> property:
        return property(
            lambda self: _fresh(self.__dict__[name]),
            lambda self, value: self.__dict__.update({name: value}),
        )

    def decorate(kind: type[Value]) -> type[Value]:
        for name in fields:
            setattr(kind, name, field_named(name))
        return kind

    return decorate


class FrozenMapping(Mapping[str, Value]):
    """A mapping that cannot change and, unlike ``MappingProxyType``, pickles."""

    def __init__(self, items: Mapping[str, Value]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Value:
        value = self._items[key]
        return value if type(value) is float else _fresh(value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


def frozen_duals(duals: Mapping[str, Any]) -> FrozenMapping[Any]:
    """Named multipliers as floats and read-only arrays."""
    numbers = {name: float(x) for name, x in duals.items() if getattr(x, "ndim", None) == 0}
    return FrozenMapping({**duals, **numbers})


@_fresh_views("imbalance")
@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """How far weights are from feasible and optimal, measured in NumPy on the original data.

    Attributes
    ----------
    accuracy : float
        The accuracy that was asked for.
    objective : float
        The objective at the weights, the user's penalty included.
    duality_gap : float
        The objective less a lower bound on its minimum. It can be slightly negative, since the
        weights are feasible only up to the residuals.
    imbalance : ndarray, Series or None
        Weighted mean minus target for each term, in SDs. None if the problem has no features.
    residuals, limits : mapping of str to float
        The KKT residuals by name, and the most that each may be.
    scope : str
        What it covers and what it does not, if that needs saying.
    """

    accuracy: float
    objective: float
    duality_gap: float
    imbalance: Any
    residuals: Mapping[str, float]
    limits: Mapping[str, float]
    scope: str = ""

    @classmethod
    def judge(
        cls,
        accuracy: float,
        objective: float,
        duality_gap: float,
        imbalance: Any,
        residuals: Mapping[str, float],
        gap_unit: float | None = None,
    ) -> "Certificate":
        """Set each residual's limit from `accuracy`, and add the gap as a residual.

        The gap is measured in `gap_unit`, by default ``max(1, abs(objective))``.
        """
        residuals = {name: float(size) + 0.0 for name, size in residuals.items()}
        residuals["gap"] = abs(float(duality_gap)) / (gap_unit or max(1.0, abs(float(objective))))
        limits = dict.fromkeys(residuals, accuracy)
        # It adds up over all rows, and interior-point solvers resolve it only as sqrt(gap).
        limits["stationarity"] = 20 * accuracy
        checks = FrozenMapping(residuals), FrozenMapping(limits)
        return cls(accuracy, float(objective), float(duality_gap), imbalance, *checks)

    @cached_property
    def failures(self) -> tuple[str, ...]:
        """The names of the residuals that are above their limits, or not numbers."""
        sizes, limits = self.residuals, self.limits
        return tuple([name for name in sizes if not sizes[name] <= limits[name]])

    @property
    def ok(self) -> bool:
        """Whether the weights are feasible and optimal to the accuracy asked for."""
        return not self.failures

    @property
    def max_imbalance(self) -> float | None:
        """The largest absolute imbalance in SDs, whether or not a tolerance allows it."""
        return None if self.imbalance is None else max_norm(np.asarray(self.imbalance))

    def __repr__(self) -> str:
        failures = self.failures
        verdict = f"REFUSED ({', '.join(failures)})" if failures else "ok"
        lines = [f"Certificate: {verdict} at accuracy {self.accuracy:g}"]
        if self.imbalance is not None:
            lines.append(f"  max imbalance  {self.max_imbalance:.1e} SD")
        lines.append(f"  duality gap    {self.duality_gap:.1e}")
        label = "KKT residuals"
        for name, size in self.residuals.items():
            excess = f"  > {self.limits[name]:g}" if name in failures else ""
            if name != "gap":
                lines.append(f"  {label:<15}{name:<16}{size:.1e}{excess}")
                label = ""
        if self.scope:
            lines.append(f"  {self.scope}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Stats:
    """What a solver says of its own run. None of it is taken as evidence.

    Attributes
    ----------
    solver, form : str
        The backend, and the form that it worked on.
    status : str
        The solver's status, in its own words.
    iterations : int or None
        None if the solver does not count them.
    compile_time, solve_time : float
        Seconds spent building the solver's input, and in the solver.
    verdict : str
        ``"certified"``, ``"refused"`` (by the certificate) or ``"failed"`` (no answer).
    trace : tuple of float
        The optimality residual after each iteration, from solvers that record it.
    attempts : tuple of Stats
        Every run that the call made, this one last.
    options : mapping
        Every setting that the solver was given, from solvers that record them.
    """

    solver: str
    form: str
    status: str
    iterations: int | None = None
    compile_time: float = 0.0
    solve_time: float = 0.0
    verdict: str = "failed"
    trace: tuple[float, ...] = field(default=(), repr=False)
    attempts: tuple["Stats", ...] = field(default=(), repr=False)
    options: Mapping[str, Any] = field(
        default_factory=lambda: FrozenMapping({}), repr=False, compare=False
    )


@_fresh_views("weights", "multipliers")
@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """Weights, multipliers and the certificate that vouches for them.

    Attributes
    ----------
    weights : ndarray or Series
        One per row for balancing, and one per candidate for stacking; these sum to 1. For other
        programs, see `Program.of`.
    multipliers : ndarray or Series
        For balancing, the derivative of the optimal value in each term's target, in raw units.
        For stacking, those of ``weights >= 0``, which are zero for a candidate in use.
    duals : mapping
        Every named constraint's multiplier, the user's too.
    certificate : Certificate
    stats : Stats
    notes : tuple of str
        Anything unusual about this solution, in words.
    variables : mapping
        Your own variables' values by name; for a problem given by its primal alone, all of them.
    problem : Problem or None
        What was solved. It holds the data, so a pickle leaves it out.
    """

    weights: Any
    multipliers: Any
    duals: Mapping[str, Any]
    certificate: Certificate
    stats: Stats
    notes: tuple[str, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=lambda: FrozenMapping({}))
    problem: Any = field(default=None, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"problem": None}

    def explain(self, problem: Any = None) -> Explanation:
        """The primal beside the dual, each constraint's price, and each KKT condition's residual.

        Parameters
        ----------
        problem : Problem, optional
            The problem that this solves. Only a solution that was pickled or copied needs it.

        Returns
        -------
        Explanation
            It prints as text, and a notebook shows it as mathematics.
        """
        return explain(self, self.problem if problem is None else problem)

    def prices(self) -> dict[str, tuple[Any, str]]:
        """Multipliers and their meaning, by constraint, where they are not cvxpy's own."""
        return {}

    @property
    def objective(self) -> float:
        """The optimal value."""
        return self.certificate.objective

    @property
    def ess(self) -> float:
        """The effective number of rows or candidates, ``1 / sum(weights**2)``."""
        weights = np.asarray(self.weights)
        return float(np.divide(1, inner(weights, weights)))

    def __repr__(self) -> str:
        stats = self.stats
        shown = dict(self.variables) or {"weights": self.weights}
        lines = [
            f"Solution by {stats.solver} ({stats.form}), {stats.iterations} iterations",
            f"  objective      {self.objective:.8g}",
            *(f"  {name:<14} {_brief(values)}" for name, values in shown.items()),
            f"  multipliers    {_brief(self.multipliers)}",
            repr(self.certificate),
        ]
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


def _brief(values: Any) -> str:
    """The first few entries. If those are all 0, the first few others with their labels."""
    entries, places = np.ravel(values), np.arange(min(np.size(values), _MOST_SHOWN))
    has_names = isinstance(values, pd.Series) and values.index.dtype.kind not in "iu"
    skips_zeros = not entries[places].any() and entries.any()
    if skips_zeros:
        places = np.flatnonzero(entries)[:_MOST_SHOWN]
    labels = values.index[places] if isinstance(values, pd.Series) else places
    shown = [f"{value:.4g}" for value in entries[places]]
    if has_names or skips_zeros:
        shown = [f"{label}: {text}" for label, text in zip(labels, shown, strict=True)]
    if len(entries) > len(shown):
        zeros = f", {np.count_nonzero(entries == 0):,} of them 0" if skips_zeros else ""
        shown.append(f"... ({len(entries):,} in all{zeros})")
    return ", ".join(shown)
