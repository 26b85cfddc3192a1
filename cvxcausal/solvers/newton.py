"""Damped proximal Newton in a problem's small space."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from cvxcausal.linalg.arrays import Array, max_norm
from cvxcausal.linalg.curvature import SecantCurvature
from cvxcausal.linalg.threads import borrowed_threads
from cvxcausal.problems import Oracle, Problem
from cvxcausal.problems.base import Point
from cvxcausal.problems.proximal import Step
from cvxcausal.solvers.base import Run, Solver, require_options
from cvxcausal.solvers.corrected_sample import CorrectedSample

_OPTIONS = ("goal", "max_iter", "start", "time_limit")
_LEAST_DAMPING = 1e-9
_MOST_STEPS = 200
_MOST_RESTARTS = 40
#: Secant steps come first where a Hessian costs at least this many passes over the data.
_DEAR_HESSIAN = 6
_MOST_SECANT_STEPS = 2000


class _State(NamedTuple):
    """A point, an upper bound on the kink there, and the curvature to step with, if known."""

    point: Point
    kink: float
    hessian: Array | None = None


class _Outcome(NamedTuple):
    state: _State
    status: str
    duals: Mapping[str, Any]
    trace: list[float]


class Newton(Solver):
    """Newton's method on the multipliers (balancing) or the weights (stacking).

    On large data it starts from the solution and the Hessian of a sample of the rows, and updates
    that Hessian by BFGS for as long as that is cheaper than a new one. With many terms it works on
    those that may bind, and takes limited-memory steps until they have cost a few Hessians.

    Its options are ``max_iter`` (by default 200 from each start), ``time_limit`` in seconds,
    ``start`` (an earlier solution, or its multipliers for balancing or weights for stacking) and
    ``goal``, the residual to stop at. That is ``accuracy / 100`` where each digit costs a pass over
    large data, and 1e-12 elsewhere.
    """

    name = "newton"

    def run(self, problem: Problem, form: str, accuracy: float, **options: Any) -> Run:
        began = perf_counter()
        require_options(self, options, _OPTIONS)
        deadline = began + options.get("time_limit", np.inf)
        with np.errstate(all="ignore"), _threads_for(problem.n_rows, problem.n_coefficients):
            oracle = problem.oracle()
            compile_time = perf_counter() - began
            goal = options.get("goal") or min(accuracy / 100, 1.0 if oracle.large else 1e-12)
            oracle, outcome = _minimise_and_restart(oracle, goal, deadline, options)
            point, kink, _ = outcome.state
            # Refusing a large answer that is known to be wrong would cost more than the solve.
            is_lost = outcome.status == "unbounded" and oracle.large
            is_lost = is_lost and oracle.is_hopeless(point.value + kink)
            answer = None if is_lost else oracle.answer(point, outcome.duals)
        trace = tuple(outcome.trace)
        return Run(answer, outcome.status, len(trace), compile_time, oracle.form, trace)


def minimise(oracle: Oracle, goal: float, n_rows: int, n_columns: int) -> Point:
    """Where Newton's method ends on an oracle that belongs to no problem. Check the gradient."""
    with np.errstate(all="ignore"), _threads_for(n_rows, n_rows * n_columns):
        state = _first_state(oracle, None, np.inf)
        return _minimise(oracle, state, goal, _MOST_STEPS, np.inf).state.point


def _threads_for(n_rows: int, n_cells: int) -> AbstractContextManager[None]:
    # BLAS starts no threads for a few thousand cells, and asking it takes a while.
    return nullcontext() if 0 < n_cells <= min(2**13, 16 * n_rows) else borrowed_threads()


def _minimise_and_restart(
    oracle: Oracle, goal: float, deadline: float, options: Mapping[str, Any]
) -> tuple[Oracle, _Outcome]:
    """Go on for as long as the oracle offers a better posed successor."""
    (oracle, guess), trace = oracle.narrowed(options.get("start")), list[float]()
    for restarts_left in reversed(range(_MOST_RESTARTS)):
        left = options["max_iter"] - len(trace) if "max_iter" in options else _MOST_STEPS
        oracle.aim_for(goal)
        state = _first_state(oracle, guess, deadline)
        outcome = _minimise(oracle, state, goal, left, deadline, "max_iter" in options)
        del state  # Each point holds a number for every row.
        trace += outcome.trace
        spent = not restarts_left or len(trace) == options.get("max_iter")
        if spent or outcome.status in ("unbounded", "time limit"):
            break
        residual = trace[-1] if outcome.status == "converged" else np.inf
        if (restart := oracle.restarted(outcome.state.point, residual)) is None:
            break
        oracle, guess = restart
    return oracle, _Outcome(*outcome[:3], trace)


def _first_state(oracle: Oracle, guess: Any, deadline: float) -> _State:
    coarse = oracle.coarse()
    if guess is not None:
        x, kink = oracle.start(guess)
        point = oracle.evaluate(x)
        if point.value < np.inf:
            return _State(point, kink, coarse.hessian(coarse.evaluate(x)) if coarse else None)
    for _ in range(3):
        if coarse is None:
            break
        rough = _minimise(coarse, _first_state(coarse, None, deadline), 3e-3, 100, deadline)
        if rough.status != "converged":
            break
        point = oracle.evaluate(rough.state.point.x)
        if point.value < rough.state.point.value + 0.5:
            if coarse.has_pole:
                return _by_corrected_samples(oracle, _State(point, rough.state.kink), deadline)
            return _State(point, rough.state.kink, coarse.hessian(rough.state.point))
        coarse = oracle.coarse(point)  # the sample missed rows that matter there
    x, kink = oracle.start()
    point = oracle.evaluate(x)
    return _State(point, kink, None if _secant_budget(oracle) else oracle.first_hessian(point))


def _by_corrected_samples(oracle: Oracle, state: _State, deadline: float) -> _State:
    """Get past the stretch along a pole, where each of Newton's steps gains little."""
    for _round in range(2):
        point, kink, _ = state
        if (coarse := oracle.coarse(point)) is None:
            break
        model = CorrectedSample(coarse, point)
        end, status = _minimise(model, _State(model.anchor, kink), 1e-5, 50, deadline)[:2]
        step = Step(end.point.x, end.kink, 0.0, {})
        if status != "converged" or (found := _search(oracle, point, kink, step)) is None:
            break
        point, kink, length = found
        state = _State(point, kink, model.hessian(end.point) if length == 1 else None)
    return state


def _secant_budget(oracle: Oracle) -> int:
    """How many steps to try without a Hessian: about as many as would pay for Newton's method."""
    if oracle.large and oracle.kink.takes_secants and oracle.hessian_cost >= _DEAR_HESSIAN:
        return min(int(4 * oracle.hessian_cost), _MOST_SECANT_STEPS)
    return 0


def _minimise(
    oracle: Oracle, state: _State, goal: float, max_iter: int, deadline: float, strict: bool = False
) -> _Outcome:
    """Secant steps if they suit, and then Newton's. Only if `strict` does `max_iter` count both."""
    goal = max(goal, oracle.kink.resolution)
    if state.hessian is not None or not (budget := _secant_budget(oracle)):
        return _newton_steps(oracle, state, goal, max_iter, deadline)
    first = _secant_steps(
        oracle, state, goal, min(budget, max_iter) if strict else budget, deadline
    )
    if first.status != "iteration limit":
        return first
    then = _newton_steps(oracle, first.state, goal, max_iter - strict * len(first.trace), deadline)
    return then._replace(trace=first.trace + then.trace)


def _secant_steps(
    oracle: Oracle, state: _State, goal: float, max_iter: int, deadline: float
) -> _Outcome:
    point, kink, _ = state
    duals: Mapping[str, Any] = {}
    trace: list[float] = []
    model, status = SecantCurvature.identity(len(point.x)), "iteration limit"
    while len(trace) < max_iter and status == "iteration limit":
        step = oracle.kink.secant_step(point.x, point.gradient, model)
        if step is None or (found := _search(oracle, point, kink, step)) is None:
            break
        previous, (point, kink, length), duals = point, found, step.duals
        trace.append(max_norm(point.gradient + step.subgradient))
        if length == 1 and _is_converged(point, trace[-1], goal):
            status = "converged"
        elif 2 * trace[-1] > max(trace[-2:]) and oracle.is_hopeless(point.value + kink):
            status = "unbounded"
        elif perf_counter() > deadline:
            status = "time limit"
        else:
            model = model.after(point.x - previous.x, point.gradient - previous.gradient)
    return _Outcome(_State(point, kink), status, duals, trace)


def _is_converged(point: Point, residual: float, goal: float) -> bool:
    # Large multipliers magnify the residual in the duality gap.
    return residual <= goal and point.error <= goal and residual * max_norm(point.x) <= 30 * goal


def _newton_steps(
    oracle: Oracle, state: _State, goal: float, max_iter: int, deadline: float
) -> _Outcome:
    point, kink, hessian = state
    duals: Mapping[str, Any] = {}
    trace: list[float] = []
    residual, damping, status, stalls = 1.0, _LEAST_DAMPING, "iteration limit", 0
    extent = max(max_norm(point.x), 1.0)
    while len(trace) < max_iter:
        fresh = hessian is None
        if hessian is None:
            hessian = oracle.hessian(point)
        size = sum(hessian.diagonal().tolist()) / len(hessian)
        # The ridge turns a flat direction into a long step, for the kink or the search to cut.
        ridge = 1e-14 * min(size, 1.0) + damping * min(residual, 1.0) / extent + 1e-300
        step = None
        if size < np.inf:
            damped = hessian.copy()
            damped.ravel()[:: len(damped) + 1] = hessian.diagonal() * (1 + 1e-14) + ridge
            step = oracle.kink.step(point.x, point.gradient, damped)
        found = None if step is None else _search(oracle, point, kink, step)
        if step is None or found is None:
            if fresh and damping >= 1:
                status = "stalled"
                break
            hessian, damping = None, damping * (1e3 if fresh else 1)
            continue

        previous = Point(point.x, point.value, point.gradient)  # Its scores can now be freed.
        before = residual if trace else np.inf
        point, kink, length = found
        duals, damping = step.duals, max(damping / 10, _LEAST_DAMPING)
        residual = max_norm(point.gradient + step.subgradient)
        extent = max(max_norm(point.x), 1.0)
        trace.append(residual)
        if length == 1 and _is_converged(point, residual, goal):
            status = "converged"
            break
        if residual <= before / 2:
            stalls = 0
        else:
            flat = abs(previous.value - point.value) <= 1e-13 * (1 + abs(point.value))
            stalls = stalls + 1 if flat else 0
            if stalls == 5:
                status = "stalled"
                break
            if oracle.is_hopeless(point.value + kink) or not extent < 1e15 * max(-point.value, 1):
                status = "unbounded"
                break
        if perf_counter() > deadline:
            status = "time limit"
            break
        rate = residual / before
        if length < 1 or not (oracle.hessian_cost and rate**oracle.hessian_cost < 0.1):
            # One more step at the last rate may be all that is left to do.
            hessian = hessian if length == 1 and 0 < rate * residual < goal / 3 else None
        else:
            hessian = _bfgs(hessian, previous, point)
    return _Outcome(_State(point, kink), status, duals, trace)


def _search(
    oracle: Oracle, point: Point, kink: float, step: Step
) -> tuple[Point, float, float] | None:
    """Backtrack along the step. The kink is convex, so its chord bounds it from above."""
    move = step.x - point.x
    rise = step.value - kink
    slope = float(point.gradient.dot(move)) + rise
    noise = max(1e-14, oracle.kink.resolution) * (1 + abs(point.value) + abs(kink))
    length = 1.0
    for _ in range(60):
        trial = oracle.evaluate(step.x if length == 1 else point.x + length * move)
        change = trial.value - point.value + length * rise
        blur = 30 * abs(trial.error - point.error)
        if change <= 1e-4 * length * slope + noise + blur:
            return trial, kink + length * rise, length
        if trial.value < np.inf and trial.gradient @ move + rise <= -slope / 2 < 1e-9:
            return trial, kink + length * rise, length  # slopes keep their digits after values do
        if not slope < 0:
            return None
        # The minimum of the parabola through what is known, kept within safe limits.
        vertex = -slope * length / (2 * (change - length * slope)) if change < np.inf else 0.3
        length *= min(max(vertex, 0.1), 0.5)
    return None


def _bfgs(hessian: Array, previous: Point, point: Point) -> Array | None:
    move, turn = point.x - previous.x, point.gradient - previous.gradient
    image = hessian.dot(move)
    seen, expected = float(turn.dot(move)), float(image.dot(move))
    if not (seen > 0 and expected > 0):
        return None
    return hessian + turn[:, None] * (turn / seen) - image[:, None] * (image / expected)
