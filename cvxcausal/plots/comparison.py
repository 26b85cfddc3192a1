"""Plots of the table that `compare` returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cvxcausal.errors import InputError
from cvxcausal.plots.axes import add_legend, axes_for, colour, label_axes
from cvxcausal.problems import Solution

_FLOOR = 1e-16  # where an exact zero is drawn on a log scale


def _entrants(table: Any) -> Iterator[tuple[str, dict[str, Any], pd.DataFrame]]:
    """Each solver and form that ran: its label, its look (a colour a solver), and its rows."""
    if not isinstance(table, pd.DataFrame) or "verdict" not in table:
        raise InputError("Pass the DataFrame that cc.compare returns.")
    ran = table[table["verdict"] != "skipped"]
    if ran.empty:
        raise InputError("No solver ran in this comparison. See its 'reason' column.")
    for place, (solver, rows) in enumerate(ran.groupby("solver", sort=False)):
        # A solver with one form has one row a problem, though the form varies with the problem.
        several = rows["problem"].duplicated().any()
        variants = rows.groupby(["form", "conditioning"], sort=False)
        for (form, conditioned), part in variants if several else [(("primal", True), rows)]:
            label = f"{solver}, {form}{'' if conditioned else ', raw'}" if several else str(solver)
            variant = (form == "dual") + 2 * (not conditioned)
            dashes = ("-", "--", ":", "-.")[variant]
            yield label, {"color": colour(place), "marker": "os^D"[variant], "ls": dashes}, part


def time_accuracy(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw each run's time against its certificate's largest residual; refused runs are hollow.

    Parameters
    ----------
    table : DataFrame from `compare`
    ax : Axes, optional
    """
    entrants, ax, entries = list(_entrants(table)), axes_for(ax), []
    for label, look, rows in entrants:
        look |= {"ls": "", "markersize": 7}
        for certified, face in ((False, "none"), (True, look["color"])):
            part = rows[rows["certified"] == certified]
            residuals = part["residual"].clip(lower=_FLOOR)
            (line,) = ax.loglog(part["total_time"], residuals, markerfacecolor=face, **look)
        entries.append((line, label if rows["residual"].notna().any() else f"{label} (no answer)"))
    ax.grid(color="0.92")
    label_axes(ax, "Seconds, certificate included", "Largest residual (hollow: refused)")
    add_legend(ax, entries)
    return ax


def scaling(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw each solver's median certified time against the number of rows.

    Parameters
    ----------
    table : DataFrame from `compare` on problems of several sizes
    ax : Axes, optional
    """
    entrants, ax, entries = list(_entrants(table)), axes_for(ax), []
    for label, look, rows in entrants:
        times = rows["total_time"].where(rows["certified"]).groupby(rows["n_rows"]).median()
        entries.append((ax.plot(times.index, times, **look)[0], label))
    ax.set(xscale="log", yscale="log")
    ax.grid(color="0.92")
    label_axes(ax, "Rows", "Seconds to a certified answer")
    add_legend(ax, entries)
    return ax


def performance_profile(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the share of problems that each solver settles within a factor of the fastest's time.

    A problem is settled by a certified answer, or by a proof that it has none.

    Parameters
    ----------
    table : DataFrame from `compare` on several problems
    ax : Axes, optional
    """
    entrants, ax, entries = list(_entrants(table)), axes_for(ax), []
    settled = table[table["verdict"].isin(["certified", "infeasible"])]
    fastest = settled.groupby("problem")["total_time"].transform("min")
    factors = settled["total_time"] / fastest
    end = 2 * np.max(factors.to_numpy(), initial=1)
    for label, look, rows in entrants:
        own = np.sort(factors[factors.index.isin(rows.index)])
        shares = np.append(np.arange(len(own) + 1), len(own)) / table["problem"].nunique()
        (line,) = ax.step([1, *own, end], shares, where="post", **look | {"marker": ""})
        entries.append((line, label))
    ax.set(xscale="log", xlim=(0.9, end), ylim=(-0.02, 1.03))
    ax.grid(color="0.92")
    label_axes(ax, "Time as a multiple of the fastest", "Share of problems settled")
    add_legend(ax, entries)
    return ax


def convergence(source: Solution | pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw Newton's residual after each iteration.

    Parameters
    ----------
    source : Solution, or DataFrame from `compare`
    ax : Axes, optional
    """
    if isinstance(source, Solution):
        traces = [(source.stats.solver, source.stats.trace)]
    else:
        traces = [
            (label if source["problem"].nunique() == 1 else f"{row.problem}: {label}", row.trace)
            for label, _, rows in _entrants(source)
            for row in rows.itertuples()
        ]
    if not (traces := [(label, trace) for label, trace in traces if len(trace)]):
        raise InputError("No run here recorded a trace. Solve with solver='newton'.")
    ax, entries = axes_for(ax), []
    for place, (label, trace) in enumerate(traces):
        steps, residuals = np.arange(1, len(trace) + 1), np.maximum(trace, _FLOOR)
        entries.append((ax.semilogy(steps, residuals, "o-", color=colour(place))[0], label))
    ax.locator_params(axis="x", integer=True)
    ax.grid(color="0.92")
    label_axes(ax, "Iteration", "Optimality residual")
    add_legend(ax, entries)
    return ax
