"""Many solvers on the same problems, all judged by the same certificate."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from importlib import metadata
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import cpu_count
from threadpoolctl import threadpool_info

from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array
from cvxcausal.problems import Problem
from cvxcausal.solvers import Solver
from cvxcausal.solvers.attempts import Attempt, Runner, Task, attempt_here, isolated
from cvxcausal.solvers.parallel import progress_bar
from cvxcausal.solvers.registry import FAST_SOLVERS, get_solver, list_solvers, require_problem
from cvxcausal.solvers.solving import FORMS, require_settings

#: The verdicts that answer the question: with a solution, or with a proof that there is none.
SETTLED = ("certified", "infeasible")
COLUMNS = [
    "problem",
    "n_rows",
    "solver",
    "form",
    "conditioning",
    "status",
    "verdict",
    "certified",
    "iterations",
    "compile_time",
    "solve_time",
    "total_time",
    "objective",
    "duality_gap",
    "max_imbalance",
    "residual",
    "distance",
    "reason",
    "trace",
    "times",
    "time_spread",
    "peak_memory",
    "version",
    "options",
    "outcome",
]
_NUMBERS = [
    *COLUMNS[COLUMNS.index("compile_time") : COLUMNS.index("reason")],
    "time_spread",
    "peak_memory",
]


class KnownAnswer(ABC):
    """A problem with a judge of its own, which owes nothing to the certificate."""

    @abstractmethod
    def problem(self) -> Problem:
        """Build the problem."""

    @abstractmethod
    def is_solved_by(self, weights: Array) -> bool:
        """Whether these weights are the optimum."""

    def is_refuted_by(self, direction: Array) -> bool:
        """Whether this direction proves that there is no solution."""
        return False

    def judge(self, attempt: Attempt) -> str:
        """``"right"``, ``"wrong"``, ``"refused"`` if nothing was claimed, or ``"skipped"``."""
        verdict = attempt.row["verdict"]
        if verdict == "certified" and attempt.weights is not None:
            return "right" if self.is_solved_by(attempt.weights) else "wrong"
        if attempt.direction is not None:
            return "right" if self.is_refuted_by(attempt.direction) else "wrong"
        return "skipped" if verdict == "skipped" else "refused"


class _Entrant(NamedTuple):
    label: str
    solver: str | Solver
    options: Mapping[str, Any]


def compare(
    problem: Problem | KnownAnswer | Iterable[Any] | Mapping[Any, Any],
    solvers: Any = None,
    forms: str | Iterable[str] | None = None,
    repeats: int = 1,
    time_limit: float | None = None,
    *,
    conditioning: bool | Iterable[bool] = True,
    accuracy: float = 1e-6,
    isolate: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Run solvers side by side. Nothing that a solver does raises: it becomes a row.

    Every run starts cold, from a copy of the problem that holds nothing from an earlier run.

    Parameters
    ----------
    problem : Problem, or a list or mapping of them
        Or cases with known answers, such as `datasets.hard_suite`.
    solvers : list or mapping, optional
        Each is a name, a `Solver`, or ``(name, options)``. A mapping's keys label them. By default,
        every installed solver.
    forms : {"primal", "dual"} or a list of them, optional
        By default both. A solver that has one form of its own gets one row.
    repeats : int
        A run that ends in a solution or a proof is made this often. The row is that of the one
        with the median time.
    time_limit : float, optional
        Seconds for each run. Unless runs are isolated, the solver must obey it, and one that
        cannot, like ECOS, is skipped.
    conditioning : bool or list of bool
        False gives conic solvers the program on the raw columns; ``[True, False]`` runs both.
    accuracy : float
        The certificate's.
    isolate : bool
        Give each run a process of its own. Then the time limit is hard, a crash is a row, and no
        run can reuse memory that another has freed.
    progress : bool
        Show a bar once the comparison has taken two seconds.

    Returns
    -------
    DataFrame
        A row per problem, solver and form. ``status`` is the solver's own word, and ``verdict`` is
        ours: ``"certified"``, ``"refused"`` by the certificate, ``"failed"`` without an answer,
        proved ``"infeasible"``, or ``"skipped"``; ``reason`` explains all but the first. Times are
        in seconds, and ``total_time`` is the whole call with its certificate. ``residual`` is the
        certificate's largest, and ``distance`` is the L1 distance from the certified weights with
        the least residual. ``trace`` has Newton's residual after each iteration.

        ``times`` has every repeat's total time, and ``time_spread`` is their range.
        ``peak_memory`` is the most that resident memory was seen to rise, in bytes. ``version`` and
        ``options`` are the solver's, and ``attrs["environment"]`` describes the machine. Where the
        answer is known, ``outcome`` is ``"right"``, ``"refused"``, ``"wrong"`` or ``"skipped"``.
    """
    problems = _problems(problem)
    forms = FORMS if forms is None else _listed(forms)
    if not (isinstance(repeats, Integral) and repeats >= 1):
        raise InputError(f"repeats is {repeats!r}. Pass a whole number, 1 or more.")
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
        raise InputError(f"time_limit is {time_limit!r}. Pass seconds above 0, or None.")
    limit = {} if time_limit is None or isolate else {"time_limit": time_limit}
    runs = [
        (
            entrant,
            form,
            limit | ({} if conditioned else {"conditioning": False}) | {**entrant.options},
        )
        for entrant in _entrants(solvers)
        for form, conditioned in _variants(entrant, forms, _listed(conditioning))
    ]

    rows = []
    bar = progress_bar(None, len(problems) * len(runs), progress, None)
    with bar, isolated(time_limit) if isolate else nullcontext(attempt_here) as run:
        for name, given in problems.items():
            known = given if isinstance(given, KnownAnswer) else None
            posed = known.problem() if known else given
            for form in forms:
                require_settings(posed, form, accuracy)
            attempts = []
            for entrant, form, options in runs:
                bar.set_description(f"{entrant.label} ({form})", refresh=False)
                backend = _backend(entrant.solver)
                # A process of its own knows none of the solvers that were registered in this one.
                solver = backend if backend and isolate else entrant.solver
                task = Task(posed, solver, form, accuracy, options, backend.name if backend else "")
                attempt = _repeated(run, task, repeats)
                row = {"problem": name, "n_rows": posed.n_rows, "solver": entrant.label}
                row |= {"form": form, "conditioning": options.get("conditioning", True)}
                row |= {"status": "", "trace": (), "times": (), "options": dict(options)}
                row["version"] = _version(backend.package if backend else "cvxcausal")
                row["outcome"] = known.judge(attempt) if known else ""
                attempts.append(replace(attempt, row=row | attempt.row))
                bar.update()
            distances = zip(attempts, _distances(attempts), strict=True)
            rows += [each.row | {"distance": distance} for each, distance in distances]
    return _table(rows, FAST_SOLVERS[1:] if solvers is None else ())


def _table(rows: list[dict[str, Any]], specialists: Iterable[str]) -> pd.DataFrame:
    """`specialists` take one family of problems each, and are left out if it is not there."""
    idle = set(specialists) - {row["solver"] for row in rows if row["verdict"] != "skipped"}
    table = pd.DataFrame([row for row in rows if row["solver"] not in idle], columns=COLUMNS)
    table["certified"] = table["verdict"] == "certified"
    table = table.astype(dict.fromkeys(_NUMBERS, float) | {"iterations": "Int64"})
    table.attrs["environment"] = _environment()
    return table


def _listed(value: Any) -> list[Any]:
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def _problems(problem: Any) -> Mapping[Any, Any]:
    if isinstance(problem, Problem | KnownAnswer):
        return {type(problem).__name__: problem}
    problems = problem if isinstance(problem, Mapping) else dict(enumerate(_listed(problem)))
    # Find a mistake before the runs begin, unless that would draw every case of a suite.
    for each in problems.values() if isinstance(problems, dict) else ():
        if not isinstance(each, KnownAnswer):
            require_problem(each)
    return problems


def _entrants(solvers: Any) -> list[_Entrant]:
    def entrant(entry: Any, label: Any = None) -> _Entrant:
        if isinstance(entry, Mapping) and label is not None:  # {"scs": {"max_iters": 50}}
            entry, label = (label, entry), None
        solver, options = entry if isinstance(entry, tuple) else (entry, {})
        if label is None:
            label = solver.name if isinstance(solver, Solver) else str(solver).lower()
            if options:
                label += f"({', '.join(f'{key}={value}' for key, value in options.items())})"
        return _Entrant(label, solver, options)

    if isinstance(solvers, Mapping):
        return [entrant(entry, label) for label, entry in solvers.items()]
    return [entrant(entry) for entry in (list_solvers() if solvers is None else _listed(solvers))]


def _variants(
    entrant: _Entrant, forms: Iterable[str], conditionings: list[bool]
) -> list[tuple[str, bool]]:
    """Forms and conditioning are properties of the cvxpy programs, which some solvers never see."""
    backend = _backend(entrant.solver)
    variants = [(form, bool(conditioned)) for form in forms for conditioned in conditionings]
    return variants if backend and backend.uses_form else [(form, True) for form, _ in variants[:1]]


def _backend(solver: str | Solver) -> Solver | None:
    try:
        return get_solver(solver)
    except InputError:  # "auto", or a name whose row will say what is wrong with it
        return None


@cache
def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return ""


def _environment() -> dict[str, Any]:
    packages = "cvxcausal", "cvxpy", "numpy", "scipy"
    return {
        "python": platform.python_version(),
        **{name: _version(name).removeprefix(f"{name} ") for name in packages},
        "platform": platform.platform(),
        "cpus": cpu_count(),
        "threads": max((pool["num_threads"] for pool in threadpool_info()), default=1),
    }


def _repeated(run: Runner, task: Task, repeats: int) -> Attempt:
    """The repeat with the median time, or the first that settles nothing, with every time."""
    attempts = [run(task)]
    while len(attempts) < repeats and attempts[-1].row["verdict"] in SETTLED:
        attempts.append(run(task))
    shown = attempts[-1]
    if shown.row["verdict"] == "skipped":
        return replace(shown, row=shown.row | {"peak_memory": np.nan})
    if shown.row["verdict"] in SETTLED:
        shown = sorted(attempts, key=lambda each: each.row["total_time"])[(repeats - 1) // 2]
    times = tuple(each.row["total_time"] for each in attempts)
    summary = {
        "times": times,
        "time_spread": np.ptp(times) if len(times) > 1 else np.nan,
        "peak_memory": np.max([each.row["peak_memory"] for each in attempts]),
        "options": {**task.options, **shown.row.get("options", {})},
    }
    return replace(shown, row=shown.row | summary)


def _distances(attempts: list[Attempt]) -> list[float]:
    certified = [each for each in attempts if each.row["verdict"] == "certified"]
    best = min(certified, key=lambda each: each.row["residual"]).weights if certified else None
    return [
        np.nan if best is None or each.weights is None else np.abs(each.weights - best).sum()
        for each in attempts
    ]
