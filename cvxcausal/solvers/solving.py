"""`solve`: run backends on a problem, and return only what its certificate accepts."""

import inspect
import math
from collections.abc import Iterable
from numbers import Integral, Real
from time import perf_counter
from typing import Any

import numpy as np

from cvxcausal.errors import InfeasibleError, InputError, SolveError
from cvxcausal.linalg.blocks import SMALL_CELLS
from cvxcausal.problems import Problem, Solution, Stats
from cvxcausal.problems.results import updated
from cvxcausal.solvers.base import Solver
from cvxcausal.solvers.conic import RescaledPrimal
from cvxcausal.solvers.registry import FAST_SOLVERS, get_solver, list_solvers, require_problem

FORMS = ("primal", "dual")
_LIMITS: dict[str, Any] = {"max_iter": Integral, "time_limit": Real}


def require_settings(problem: Any, form: Any, accuracy: Any) -> None:
    """Refuse what no solver could work with."""
    require_problem(problem)
    if form not in FORMS:
        raise InputError(f"form is {form!r}. Pass 'primal' or 'dual'.")
    if not (isinstance(accuracy, float | Real) and 0 < float(accuracy) < 1):
        raise InputError(f"accuracy is {accuracy!r}. Pass a small positive number, such as 1e-6.")


def solve(
    problem: Problem,
    solver: str | Solver = "auto",
    form: str = "primal",
    accuracy: float = 1e-6,
    *,
    explain: bool = True,
    **options: Any,
) -> Solution:
    """Solve a problem and certify the answer.

    Parameters
    ----------
    problem : Problem
    solver : str or Solver
        A name from `list_solvers`, whose answer is then that solver's own. ``"auto"`` tries Newton
        where it applies, then Clarabel on each form and on a rescaled primal, until one certifies.
    form : {"primal", "dual"}
        The program that a conic solver gets. Both give weights and multipliers.
    accuracy : float
        The limit on the certificate's residuals.
    explain : bool
        If False, an InfeasibleError comes sooner, with a longer proof and no ``min_tolerance``.
    **options
        ``time_limit`` is in seconds for the whole call, and ``max_iter`` is for each run. A solver
        that cannot obey one refuses it. Other options are the solver's own, and with ``"auto"``
        they go to the first solver only.

    Returns
    -------
    Solution
        Always with ``certificate.ok``.

    Raises
    ------
    InputError
        If the solver is unknown, cannot take the problem, or refuses an option.
    InfeasibleError
        If no weights meet the constraints; it carries the proof.
    SolveError
        If the solver failed, or its answer did not certify.
    """
    require_settings(problem, form, accuracy)
    options = _checked_limits(options)
    deadline = perf_counter() + options.get("time_limit", math.inf)
    # Without conditioning, a solver gets the problem as it was written.
    may_restate = options.get("conditioning", True)
    posed = problem.presolved() if may_restate else problem
    attempts: list[Stats] = []
    best, examined = None, False
    for name, backend, route_form in _routes(problem, solver, form):
        while True:
            if "time_limit" in options:
                options["time_limit"] = max(deadline - perf_counter(), 0.0)
            solution, stats = _attempt(posed, name, backend, route_form, accuracy, options)
            attempts.append(stats)
            stats = updated(stats, attempts=tuple(attempts))
            best = best if solution is None else updated(solution, stats=stats)
            certified = stats.verdict == "certified"
            if not certified:
                if examined or perf_counter() > deadline:
                    break
                try:
                    problem.check_feasible(explain, deadline)
                except InfeasibleError as error:
                    error.stats = stats
                    raise
            found = solution if certified else None
            if not may_restate or (restated := posed.restated(found, deadline)) is None:
                examined = True
                break
            posed = restated
        if best is not None and certified:
            # What a small problem has cached is not worth the time that dropping it takes.
            is_small = 0 < problem.n_coefficients <= SMALL_CELLS
            return updated(best, problem=problem if is_small else problem.fresh())
        if perf_counter() > deadline:
            break
        options = {key: options[key] for key in options.keys() & _LIMITS}
    if not attempts:
        reason = get_solver("clarabel").refusal(problem, form)
        raise InputError(f"No solver can take this problem: {reason}.")
    raise SolveError(_failure(attempts, best, perf_counter() > deadline), best, stats)


def _checked_limits(options: dict[str, Any]) -> dict[str, Any]:
    """None and inf mean no limit of the caller's own."""
    for name, kind in _LIMITS.items():
        limit = options.pop(name, None)
        if limit is not None and not (isinstance(limit, Real) and limit == math.inf):
            if not (isinstance(limit, kind) and float(limit) >= 0):
                raise InputError(f"{name} is {limit!r}. Pass a nonnegative number, or None.")
            options[name] = min(int(limit), 2**31 - 1) if kind is Integral else float(limit)
    return options


def _auto_routes(form: str) -> Iterable[tuple[str, Solver, str]]:
    for name in *FAST_SOLVERS, "clarabel":
        yield name, get_solver(name), form
    yield "clarabel", get_solver("clarabel"), "dual" if form == "primal" else "primal"
    yield "clarabel", RescaledPrimal("clarabel"), "primal"


def _routes(problem: Problem, solver: str | Solver, form: str) -> Iterable[tuple[str, Solver, str]]:
    if isinstance(solver, str) and solver.lower() == "auto":
        return (route for route in _auto_routes(form) if not route[1].refusal(problem, route[2]))
    backend = get_solver(solver)
    name = solver.lower() if isinstance(solver, str) else backend.name
    if reason := backend.refusal(problem, form):
        raise InputError(
            f"{name} cannot solve this problem: {reason}. "
            f"Solvers that can, on the primal: {list_solvers(problem)}."
        )
    return [(name, backend, form)]


def _attempt(
    problem: Problem,
    name: str,
    backend: Solver,
    form: str,
    accuracy: float,
    options: dict[str, Any],
) -> tuple[Solution | None, Stats]:
    if options:
        try:
            inspect.signature(backend.run).bind(problem, form, accuracy, **options)
        except TypeError as error:
            raise InputError(f"{name} {error}. Leave that option out.") from error
    began = perf_counter()
    run = backend.run(problem, form, accuracy, **options)
    spent = perf_counter() - began - run.compile_time
    stats = Stats(
        name,
        run.form or form,
        run.status,
        run.iterations,
        run.compile_time,
        spent,
        trace=run.trace,
        options=run.options,
    )
    answer = run.answer
    if answer is None or not answer.is_finite():
        return None, stats
    with np.errstate(all="ignore"):
        solution = problem.solution(answer, stats, accuracy)
    return solution, updated(stats, verdict="certified" if solution.certificate.ok else "refused")


def _failure(attempts: list[Stats], refused: Solution | None, late: bool) -> str:
    tried = "; ".join(f"{run.solver} ({run.form}) said {run.status!r}" for run in attempts)
    remedy = "Try another solver or form, raise max_iter or time_limit, or ask for less accuracy."
    if late:
        remedy = "The time ran out before a solution or a proof was found. Raise time_limit."
    if refused is None:
        return f"No solver gave an answer: {tried}. {remedy}"
    return f"The answer did not certify: {tried}. {remedy}\n{refused.certificate!r}"
