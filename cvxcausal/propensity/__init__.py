"""The cross-validated propensity stack, as a scikit-learn estimator."""

from cvxcausal.propensity.folds import make_folds
from cvxcausal.propensity.library import default_candidates
from cvxcausal.propensity.nested import NestedAssessment
from cvxcausal.propensity.stack import StackedPropensity

__all__ = ["NestedAssessment", "StackedPropensity", "default_candidates", "make_folds"]
