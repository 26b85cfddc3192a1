"""What can go wrong: the input is bad, the problem has no solution, or a solver failed."""

from typing import Any


class CvxCausalError(Exception):
    """Base class of every error that cvxcausal raises."""


class InputError(CvxCausalError, ValueError):
    """An argument cannot be used. The message names the cause and the remedy."""


class InfeasibleError(CvxCausalError):
    """No weights meet the constraints, and a proof of that was checked.

    Attributes
    ----------
    direction : ndarray or Series of shape (p,)
        The proof, in the features' raw units. Without bounds,
        ``(features - target) @ direction > tolerance @ abs(direction)`` on every row. With
        bounds, that holds for the weighted mean under all weights within them.
    min_tolerance : float, ndarray, Series or None
        The smallest tolerance, equal in SDs across terms, that has a solution, in the units of the
        call that raised. Passing it back as ``tolerance`` solves. None where no tolerance helps.
    terms : tuple
        The terms that the proof uses, the most important first.
    cause : {"target", "bounds", "constraints", "unbounded"}
        ``"bounds"`` if the problem has a solution without its bounds, and ``"constraints"`` if it
        has one without the user's own constraints. ``"unbounded"`` if a cvxpy program has no
        finite optimum.
    reason : str
        The proof in words: the message without its remedy.
    stats : Stats or None
        What the solver said, if one was run.
    """

    stats: Any = None

    def __init__(
        self,
        message: str,
        direction: Any = None,
        min_tolerance: Any = None,
        terms: tuple[Any, ...] = (),
        cause: str = "target",
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.direction = direction
        self.min_tolerance = min_tolerance
        self.terms = terms
        self.cause = cause
        self.reason = message if reason is None else reason


class SolveError(CvxCausalError):
    """The solver failed, or its answer did not certify.

    Attributes
    ----------
    solution : Solution or None
        What the solver returned, with the certificate that refused it; None if it returned nothing.
    stats : Stats or None
        The solver's own status and timings, and every attempt that was made.
    """

    def __init__(self, message: str, solution: Any = None, stats: Any = None) -> None:
        super().__init__(message)
        self.solution = solution
        self.stats = stats

    def during(self, work: str) -> "SolveError":
        """The same error, which first says that `work`, a capitalised phrase, failed."""
        return SolveError(f"{work} failed. {self}", self.solution, self.stats)
