"""Causal weighting as convex optimization."""

from cvxcausal.errors import CvxCausalError, InfeasibleError, InputError, SolveError

__all__ = ["CvxCausalError", "InfeasibleError", "InputError", "SolveError"]
