"""Data to try the package on."""

from cvxcausal.datasets.bundled import nhefs

__all__ = ["nhefs"]
