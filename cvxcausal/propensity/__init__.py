"""The cross-validated propensity stack, as a scikit-learn estimator."""

from cvxcausal.propensity.folds import make_folds

__all__ = ["make_folds"]
