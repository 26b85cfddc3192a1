"""Data frames in, effects out: terms, estimands, weights, inference and diagnostics."""

from cvxcausal.study.balancing import balance
from cvxcausal.study.calibration import calibrate
from cvxcausal.study.certificate import BalanceCertificate
from cvxcausal.study.effect import Effect
from cvxcausal.study.inverse import inverse_propensity
from cvxcausal.study.weighting import Weighting

__all__ = [
    "BalanceCertificate",
    "Effect",
    "Weighting",
    "balance",
    "calibrate",
    "inverse_propensity",
]
