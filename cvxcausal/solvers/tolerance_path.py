"""The price of balance: a path of solutions over tolerances."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from cvxcausal.errors import InfeasibleError, InputError, SolveError
from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.threads import one_blas_thread
from cvxcausal.problems import Balancing, Solution, Stats
from cvxcausal.problems.balancing.wide.following import Waypoint, can_follow, follow
from cvxcausal.problems.inputs import as_tolerance, read_only
from cvxcausal.problems.results import updated
from cvxcausal.solvers.solving import solve

Result = TypeVar("Result")

#: Tolerances are followed and certified this many at a time, or fewer if the rows are very many.
_BATCH, _BATCH_CELLS = 34, 2**22


def walk_path(
    tolerances: Sequence[Array], solve_at: Callable[[int, Result | None], Result]
) -> Iterator[tuple[int, str, Result | None]]:
    """Call ``solve_at(place, last_result)`` for each tolerance, from loose to tight.

    The loosest is the easiest, and one proof of infeasibility covers every tighter tolerance.
    Yields each place with ``"certified"`` and its result, or ``"infeasible"`` or ``"failed"``
    and None.
    """
    last: Result | None = None
    ruled_out: list[Array] = []
    for place in _loose_to_tight(tolerances):
        status = "infeasible"
        if not any(np.all(tolerances[place] <= box) for box in ruled_out):
            try:
                status, last = "certified", solve_at(place, last)
            except InfeasibleError:
                ruled_out.append(tolerances[place])
            except SolveError:
                status = "failed"
        yield place, status, last if status == "certified" else None


def _loose_to_tight(tolerances: Sequence[Array]) -> list[int]:
    boxes = np.array(tolerances).reshape(len(tolerances), -1)
    free = np.isinf(boxes)
    return np.lexsort([-np.where(free, 0, boxes).sum(axis=1), -free.sum(axis=1)]).tolist()


def solve_tolerances(
    problem: Balancing,
    tolerances: Sequence[Array],
    accuracy: float = 1e-6,
    ridges: Sequence[Array] | None = None,
) -> Iterator[tuple[int, str, Solution | None]]:
    """Solve a problem at each of some raw `tolerances` by term, as `walk_path` yields them.

    Each may come with its own ridge. Equal tolerances keep the order in which they were given.
    """
    order, ready = _loose_to_tight(tolerances), dict[int, Solution]()
    follower = _BatchedPath(accuracy)

    def solve_at(place: int, last: Solution | None) -> Solution:
        if place not in ready:
            coming = order[order.index(place) :][:_BATCH]
            found = follower.solutions([tolerances[each] for each in coming])
            ready.update(zip(coming, found, strict=False))
        if place in ready:
            return ready.pop(place)
        posed = problem.with_tolerance(tolerances[place])
        posed = posed if ridges is None else posed.with_ridge(ridges[place])
        is_smooth = not posed.refusal("oracle")
        warm: dict[str, Any] = {"start": last} if last is not None and is_smooth else {}
        follower.stop()
        solution = solve(posed, accuracy=accuracy, explain=False, **warm)
        if is_smooth and ridges is None:
            follower.resume(posed, solution)
        return solution

    limits = tolerances
    if ridges is not None:  # A proof says nothing of the terms that have a ridge.
        limits = [np.where(r > 0, np.inf, t) for t, r in zip(tolerances, ridges, strict=True)]
    return walk_path(limits, solve_at)


class _BatchedPath:
    """Certified solutions from the follower, for as long as it keeps up."""

    def __init__(self, accuracy: float) -> None:
        self._accuracy, self._behind = accuracy, list[Waypoint]()
        self._failures = self._rest = 0

    def stop(self) -> None:
        self._behind = []

    def resume(self, problem: Balancing, solution: Any) -> None:
        """Go on from a solution of `solve`, after a rest that grows with each false start."""
        self._problem, self._rest = problem, self._rest - 1
        if self._rest < 0 and not solution.boundary_terms and can_follow(problem.data):
            theta, intercept = np.asarray(solution.multipliers), solution.duals["total"]
            with np.errstate(all="ignore"):
                self._behind = [Waypoint.at(problem.data, theta, intercept)]

    def solutions(self, tolerances: list[Array]) -> list[Solution]:
        """Those at the first few of the next `tolerances`, or none."""
        if not self._behind:
            return []
        problem, data, began = self._problem, self._problem.data, perf_counter()
        # The same terms must be exact, and the same ones free.
        boxes = np.array(tolerances[: max(_BATCH_CELLS // problem.n_rows, 2)])
        alike = (np.sign(boxes) + np.isinf(boxes)) == np.sign(data.limit) + np.isinf(data.limit)
        boxes = read_only(boxes[np.logical_and.accumulate(alike.all(axis=1))])
        if not len(boxes):
            return []
        found = []
        with np.errstate(all="ignore"), one_blas_thread():
            points = follow(data, self._behind, list(boxes), self._accuracy)
            spent = (perf_counter() - began) / max(len(points), 1)
            shared = Stats("newton", "dual", "converged", solve_time=spent, verdict="certified")
            for point in points:
                here, answer = point.answer(data)
                stats = updated(shared, iterations=point.iterations)
                solution = problem.with_data(here).solution(answer, stats, self._accuracy)
                if not solution.certificate.ok:
                    break
                posed = problem.with_data(data.at_tolerance(point.tolerance))
                found.append(updated(solution, problem=posed))
                self._behind = [self._behind[-1], point]
        self._failures = 0 if found else self._failures + 1
        self._rest = 2**self._failures // 4
        return found


def frontier(
    problem: Balancing, tolerances: Iterable[Any], *, standardised: bool = False
) -> pd.DataFrame:
    """Solve a balancing problem at each tolerance, starting each solve from the last.

    Parameters
    ----------
    problem : Balancing
        Its own tolerance is replaced, except that the terms it frees stay free.
    tolerances : iterable
        Each is a number or has one per term, in raw units like the problem's own.
    standardised : bool
        Read the tolerances in SDs instead.

    Returns
    -------
    DataFrame
        A row per tolerance, in the order given: ``tolerance``, ``status`` (``"certified"``, or
        ``"infeasible"`` or ``"failed"`` with NaN after it), ``ess``, ``objective``,
        ``max_imbalance`` in SDs, and ``multiplier[term]`` for each term.
    """
    if not isinstance(problem, Balancing):
        raise InputError(f"frontier takes a balancing problem, not a {type(problem).__name__}.")
    if not np.iterable(tolerances) or not (tolerances := list(tolerances)):
        raise InputError("tolerances must list at least one, such as [0, 0.01, 0.1].")
    free = np.isinf(problem.tolerance) & np.isfinite(problem.tolerance).any()
    raw = np.array([as_tolerance(t, len(free), problem.data.term_labels) for t in tolerances])
    raw *= problem.scale if standardised else 1.0
    raw[:, free] = np.inf

    statuses, values = [""] * len(raw), np.full((len(raw), 3 + len(free)), np.nan)
    for place, status, found in solve_tolerances(problem, list(raw)):
        statuses[place] = status
        if found is not None:
            values[place, :3] = found.ess, found.objective, found.certificate.max_imbalance
            values[place, 3:] = found.multipliers

    names = range(len(free)) if problem.names is None else problem.names
    columns = ["ess", "objective", "max_imbalance", *(f"multiplier[{name}]" for name in names)]
    path = pd.DataFrame(values, columns=columns, copy=False)
    path.insert(0, "status", statuses)
    path.insert(0, "tolerance", pd.Series(tolerances))
    return path
