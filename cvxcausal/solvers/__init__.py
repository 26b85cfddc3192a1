"""Backends: conic solvers through cvxpy, and Newton's method on a problem's oracle."""

from cvxcausal.solvers.base import Run, Solver
from cvxcausal.solvers.conic import ConicSolver, installed_conic_solvers
from cvxcausal.solvers.newton import Newton

__all__ = ["ConicSolver", "Newton", "Run", "Solver", "installed_conic_solvers"]
