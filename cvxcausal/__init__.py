"""Causal weighting as convex optimization: any solver may solve, and none is believed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cvxcausal.errors import CvxCausalError, InfeasibleError, InputError, SolveError
from cvxcausal.problems import (
    Answer,
    Balancing,
    Certificate,
    CressieRead,
    Divergence,
    EntropyBalancing,
    JointBalancing,
    L1Balancing,
    LikelihoodBalancing,
    LInfBalancing,
    LogitBalancing,
    LogitStacking,
    LogLossStacking,
    Loss,
    MultinomialLogitStacking,
    Oracle,
    Point,
    Problem,
    Program,
    QuadraticBalancing,
    RegressionStacking,
    Solution,
    SquaredErrorStacking,
    Stacking,
    Stats,
    TiltingBalancing,
)
from cvxcausal.problems.kernels.kernel import Kernel
from cvxcausal.problems.kernels.problem import KernelBalancing
from cvxcausal.problems.sensitivity.problem import MarginalSensitivity
from cvxcausal.solvers import Run, Solver
from cvxcausal.solvers.registry import (
    list_problems,
    list_solvers,
    make_problem,
    register_problem,
    register_solver,
)
from cvxcausal.solvers.solving import solve
from cvxcausal.solvers.tolerance_path import frontier

if TYPE_CHECKING:
    from cvxcausal import datasets, plots
    from cvxcausal.propensity import StackedPropensity, StackedRegressor
    from cvxcausal.solvers.comparison import compare
    from cvxcausal.study import (
        Derivative,
        Effect,
        Estimate,
        Estimator,
        Variance,
        WeightFit,
        Weighting,
        balance,
        calibrate,
        inverse_propensity,
    )

__version__ = "0.2.0"

# Loaded on first use, because scikit-learn and matplotlib take longer to import than all the rest.
# Any other name that is not imported above comes from `study`.
_LAZY = {
    "datasets": "datasets",
    "plots": "plots",
    "CrossValidation": "weighting.tuned.settings",
    "Tuning": "weighting.tuned.settings",
    "Regression": "results.models.regression",
    "Survival": "results.models.survival",
    "compare": "solvers.comparison",
    "StackedPropensity": "propensity",
    "StackedRegressor": "propensity",
}

__all__ = [
    "Answer",
    "Balancing",
    "Certificate",
    "CressieRead",
    "CrossValidation",
    "CvxCausalError",
    "Derivative",
    "Divergence",
    "Effect",
    "EntropyBalancing",
    "Estimate",
    "Estimator",
    "InfeasibleError",
    "InputError",
    "JointBalancing",
    "Kernel",
    "KernelBalancing",
    "L1Balancing",
    "LInfBalancing",
    "LikelihoodBalancing",
    "LogLossStacking",
    "LogitBalancing",
    "LogitStacking",
    "Loss",
    "MarginalSensitivity",
    "MultinomialLogitStacking",
    "Oracle",
    "Point",
    "Problem",
    "Program",
    "QuadraticBalancing",
    "Regression",
    "RegressionStacking",
    "Run",
    "Solution",
    "SolveError",
    "Solver",
    "SquaredErrorStacking",
    "StackedPropensity",
    "StackedRegressor",
    "Stacking",
    "Stats",
    "Summary",
    "Survival",
    "TiltingBalancing",
    "Tuning",
    "Variance",
    "WeightFit",
    "Weighting",
    "balance",
    "calibrate",
    "compare",
    "datasets",
    "frontier",
    "indirect",
    "inverse_propensity",
    "list_problems",
    "list_solvers",
    "longitudinal",
    "make_problem",
    "plots",
    "pool",
    "register_problem",
    "register_solver",
    "solve",
    "with_weights",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'cvxcausal' has no attribute {name!r}")
    module = import_module(f"cvxcausal.{_LAZY.get(name, 'study')}")
    globals()[name] = module if name in ("datasets", "plots") else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
