"""Data to try the package on."""

from cvxcausal.datasets.bundled import nhefs
from cvxcausal.datasets.simulated import Simulation, hainmueller, kang_schafer

__all__ = ["Simulation", "hainmueller", "kang_schafer", "nhefs"]
