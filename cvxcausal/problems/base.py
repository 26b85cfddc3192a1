"""What a problem offers to solvers: cvxpy programs, a smooth oracle, and a judge of answers."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import cvxpy as cp
import numpy as np

from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array
from cvxcausal.problems.conic import audit, variables
from cvxcausal.problems.conic.form import ConicForm
from cvxcausal.problems.conic.units import SOLVERS_RANGE
from cvxcausal.problems.program import Answer, Program, RowScaling
from cvxcausal.problems.proximal import NonsmoothPart, Step, norm_step
from cvxcausal.problems.results import Certificate, FrozenMapping, Solution, Stats, frozen_duals
from cvxcausal.problems.snapshot import Packed
from cvxcausal.problems.terms import require_continuous

NO_DUALS: Mapping[str, Any] = FrozenMapping({})


class Point(NamedTuple):
    """The smooth function at `x`. `scores`, one per row, are kept for the Hessian.

    `error` is the size of the rounding in the value and the gradient, if that is more than usual.
    """

    x: Array
    value: float
    gradient: Array
    scores: Array = np.zeros(0)
    error: float = 0.0


class Unconstrained(NonsmoothPart):
    """No nonsmooth part at all, so that each step is Newton's."""

    def step(self, x: Array, gradient: Array, hessian: Array) -> Step:
        return norm_step(x, gradient, hessian, np.zeros(len(x)))


class Oracle(ABC):
    """A problem in its small space: minimise a smooth function plus a nonsmooth one.

    Attributes
    ----------
    form : str
        Whether the small space is the ``"primal"`` or the ``"dual"``.
    kink : NonsmoothPart
        The nonsmooth part, which knows how to minimise a quadratic model against itself.
    hessian_cost : float
        What a Hessian costs in calls of `evaluate`; 0 if the data are too small for it to matter.
    large : bool
        Whether each further digit costs a noticeable time.
    has_pole : bool
        Whether a row's curvature can run to infinity, so that quadratic models reach only so far.
    """

    form = "primal"
    kink: NonsmoothPart = Unconstrained()
    hessian_cost: float = 0.0
    large: bool = False
    has_pole: bool = False

    def is_hopeless(self, value: float) -> bool:
        """Whether the sum has fallen lower than it can if the problem is feasible."""
        return False

    def aim_for(self, goal: float) -> None:  # noqa: B027
        """Learn the residual at which a search will stop, so as to spare the digits beyond it."""

    @abstractmethod
    def start(self, guess: Any = None) -> tuple[Array, float]:
        """A first `x`, near `guess` (in the user's units) if given, and the kink's value there."""

    @abstractmethod
    def evaluate(self, x: Array) -> Point:
        """Value and gradient at `x`, or at a point found on the way that is no worse."""

    @abstractmethod
    def hessian(self, point: Point) -> Array:
        """The Hessian of the smooth function."""

    def first_hessian(self, point: Point) -> Array | None:
        """An estimate of the Hessian at the cold start, if one comes free."""
        return None

    def coarse(self, near: Point | None = None) -> "Oracle | None":
        """The same problem on a sample of the rows, or None if there are few.

        The sample holds the rows that matter most at the point `near`, if that is given.
        """
        return None

    def narrowed(self, guess: Any) -> "tuple[Oracle, Any]":
        """An oracle on fewer coordinates to begin with, and `guess` for it. Restarts widen it."""
        return self, guess

    def restarted(self, point: Point, residual: float) -> "tuple[Oracle, Any] | None":
        """A better posed oracle and a guess for its `start`, if ending at `point` calls for one.

        `residual` is the one that the run converged to, or inf if it did not converge.
        """
        return None

    def answer(self, point: Point, duals: Mapping[str, Any] = NO_DUALS) -> Answer:
        """Map a point, and the duals from the kink's last step, back to the user's units."""
        return Answer(point.x)


class Problem(ABC):
    """A method as a convex program. Subclass it to add a family of problems.

    Only `primal` must be written. By default the dual, the certificate and the proofs of
    infeasibility come from its conic form, and a family overrides those that it can do better.

    Attributes
    ----------
    n_rows : int
        The number of units in the data.
    n_coefficients : int
        About how many coefficients the primal has, so that one too large is never built.
    """

    n_rows = 0
    n_coefficients: Any = 0

    @staticmethod
    def from_cvxpy(program: cp.Problem) -> "Problem":
        """Give any DCP program a certificate, a dual, and a place in `solve` and `compare`.

        Parameters
        ----------
        program : cvxpy.Problem
            It is copied, and its variables are never set: read ``solution.variables[name]`` and
            ``solution.duals["constraint_0"]``. Its Parameters are read at each solve.

        Returns
        -------
        Problem
        """
        return CvxpyProblem(program)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_rows:,} rows)"

    @abstractmethod
    def primal(self, conditioning: bool = True) -> Program:
        """A fresh cvxpy program in the weights; on the raw columns if not `conditioning`."""

    def dual(self, conditioning: bool = True) -> Program:
        """A fresh cvxpy program in the multipliers; on the raw columns if not `conditioning`."""
        primal = self.primal(conditioning)
        form = ConicForm(primal.cvxpy)
        objective, constraints, read = form.dual(conditioning)
        return Program.of(objective, constraints, lambda: primal.answer_at(read(), form))

    def certify(self, weights: Any, multipliers: Any = None, accuracy: float = 1e-6) -> Certificate:
        """Audit weights from anywhere, exactly as given.

        Parameters
        ----------
        weights : array_like or Series
            Like a solution's. Balancing and stacking match a Series by label, and other problems
            also take a mapping of variables by name.
        multipliers : array_like or Series, optional
            Balancing and stacking check them too. Without them, they are inferred.
        accuracy : float

        Returns
        -------
        Certificate
        """
        if multipliers is not None:
            raise InputError("This problem infers its multipliers. Pass the weights alone.")
        return _certify_values(self.primal(), weights, accuracy)

    def solution(self, answer: Answer, stats: Stats, accuracy: float) -> Solution:
        """Label an answer, and attach its certificate."""
        primal = self.primal()
        certificate = primal.certify_point(answer, accuracy)
        certificate = certificate or _certify_values(primal, answer.weights, accuracy)
        found = primal.answer()
        multipliers = np.zeros(0) if found.multipliers is None else found.multipliers
        values = frozen_duals(
            {name: variables.dense(x.value) for name, x in primal.variables.items()}
        )
        duals = frozen_duals(found.duals)
        return Solution(found.weights, multipliers, duals, certificate, stats, variables=values)

    def program(self, form: str, conditioning: bool, scaling: RowScaling) -> Program:
        """The primal or the dual for a backend, which reads it through ``answer()`` alone."""
        return self.conic_primal(conditioning) if form == "primal" else self.dual(conditioning)

    def conic_primal(self, conditioning: bool, leeway: float = SOLVERS_RANGE) -> Program:
        """The primal in conic form, where every solver returns the multipliers of every cone.

        Conditioning brings its rows and variables to within a factor `leeway` of size 1.
        """
        primal = self.primal(conditioning)
        form = ConicForm(primal.cvxpy)
        program, read = form.primal(conditioning, leeway)
        return Program(program, {}, {}, lambda: primal.answer_at(read(), form))

    def refusal(self, route: str) -> str | None:
        """Why there is no ``"primal"``, ``"dual"``, ``"oracle"`` or other route, or None."""
        lacks_oracle = route == "oracle" and type(self).oracle is Problem.oracle
        return "this problem has no smooth oracle" if lacks_oracle else None

    def oracle(self) -> Oracle:
        """The problem in its small space, for Newton-type solvers."""
        raise InputError(f"{type(self).__name__} has no smooth oracle. Use a conic solver.")

    def _require(self, route: str) -> None:
        if reason := self.refusal(route):
            raise InputError(f"For this {type(self).__name__}, {reason}.")

    def fresh(self) -> Self:
        """The same problem on the same arrays, without anything that a solve has cached."""
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(other)[name]
        return other

    def presolved(self) -> Self:
        """An equivalent problem that is easier to solve, if one is cheap to find."""
        return self

    def restated(self, solution: Solution | None, deadline: float = math.inf) -> Self | None:
        """An equivalent problem to solve instead, given a certified `solution` or a failure."""
        return None

    def check_feasible(self, explain: bool = True, deadline: float = math.inf) -> None:
        """Raise an InfeasibleError if, by `deadline` on ``perf_counter``'s clock, it is proved."""
        audit.raise_if_proved_unsolvable(self.primal().cvxpy, deadline)


def _certify_values(primal: Program, weights: Any, accuracy: float) -> Certificate:
    values = variables.read_values(primal.cvxpy, weights)
    with np.errstate(all="ignore"):
        certificate = audit.certify_values(primal.cvxpy, values, accuracy)
    given = variables.joined(list(values.values()))
    if not isinstance(weights, Mapping) and not np.array_equal(primal.answer().weights, given):
        raise InputError(
            "This problem's weights are not its program's variables. Pass a mapping of the "
            "variables by name, or give the problem its own certify and solution."
        )
    return certificate


class CvxpyProblem(Problem):
    """A user's cvxpy program. See `Problem.from_cvxpy`."""

    def __init__(self, program: cp.Problem) -> None:
        if not isinstance(program, cp.Problem):
            raise InputError(f"from_cvxpy takes a cp.Problem, not a {type(program).__name__}.")
        for part in (program.objective, *program.constraints):
            if not part.is_dcp():
                raise InputError(f"This is not DCP: {part}. Rewrite it with cvxpy's atoms.")
        require_continuous(program)
        variables.require_readable(program)
        self._parts = Packed((program.objective, program.constraints), cp.Parameter)
        self.n_rows = max(variable.size for variable in program.variables())

    def primal(self, conditioning: bool = True) -> Program:
        return Program.of(*self._parts.copy())

    def __repr__(self) -> str:
        return f"Problem.from_cvxpy(\n{self.primal()!r}\n)"
