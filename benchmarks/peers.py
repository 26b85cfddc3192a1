"""The other ways to get these weights. Each takes raw arrays and returns weights, or None."""

from functools import partial

import cvxpy as cp
import empirical_calibration as ec
import numpy as np
from ebal import ebal_bin
from scipy.optimize import minimize


def empirical_calibration(features, target):
    weights, converged = ec.calibrate(
        features, target[None], autoscale=True, objective=ec.Objective.ENTROPY
    )
    return weights if converged else None


class _WeightsOnly(ebal_bin):
    """ebal without the outcome regression that its public call always runs."""

    def _get_wls_results(self, **_):
        return None


def ebal(features, target, kind=ebal_bin):
    # It wants one table, in which a single treated row carries the target.
    table, treated = np.vstack([features, target]), np.eye(1, len(features) + 1, len(features))[0]
    fit = kind(PCA=False, print_level=-1, constraint_tolerance=1e-7)
    result = fit.ebalance(treated, table, table[:, 0])
    return result["w"][:-1] if result["converged"] else None


def scipy_balancing(features, target):
    """L-BFGS-B on the standardised log-sum-exp dual, with its analytic gradient."""
    centred = features - target
    shift = np.ones(len(centred)) @ centred / len(centred)
    variance = np.einsum("ij,ij->j", centred, centred) / len(centred) - shift**2
    centred /= np.sqrt(np.where(variance > 0, variance, 1))

    def tilt(theta):
        scores = centred @ theta
        top = scores.max()
        scores -= top
        weights = np.exp(scores, out=scores)
        total = weights.sum()
        weights /= total
        return top + np.log(total), weights

    def dual(theta):
        value, weights = tilt(theta)
        return value, weights @ centred

    options = {"gtol": 1e-8, "ftol": 0, "maxiter": 2000, "maxcor": 30}
    found = minimize(dual, np.zeros(len(target)), jac=True, method="L-BFGS-B", options=options)
    return tilt(found.x)[1] if np.abs(found.jac).max() <= 1e-6 else None


def _solved(objective, constraints, weights):
    program = cp.Problem(objective, constraints)
    program.solve(cp.CLARABEL)
    return weights.value if program.status == cp.OPTIMAL else None


def textbook_balancing(features, target):
    weights = cp.Variable(len(features), nonneg=True)
    constraints = [features.T @ weights == target, cp.sum(weights) == 1]
    return _solved(cp.Maximize(cp.sum(cp.entr(weights))), constraints, weights)


def _likelihoods(predictions, treatment):
    likelihoods = predictions - (1.0 - treatment)[:, None]
    return np.abs(likelihoods, out=likelihoods)


def scipy_stacking(predictions, treatment):
    """SLSQP on the simplex, with analytic gradients."""
    likelihoods = _likelihoods(predictions, treatment)
    n_rows, size = likelihoods.shape

    def loss(weights):
        mixture = np.maximum(likelihoods @ weights, 1e-300)
        return -np.log(mixture).mean(), -(1 / mixture) @ likelihoods / n_rows

    total = {"type": "eq", "fun": lambda w: w.sum() - 1, "jac": lambda w: np.ones(size)}
    found = minimize(
        loss,
        np.full(size, 1 / size),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * size,
        constraints=total,
        options={"ftol": 1e-15, "maxiter": 1000},  # the gap is about the root of the last change
    )
    return found.x if found.success else None


def textbook_stacking(predictions, treatment):
    weights = cp.Variable(predictions.shape[1], nonneg=True)
    loss = -cp.sum(cp.log(_likelihoods(predictions, treatment) @ weights)) / len(treatment)
    return _solved(cp.Minimize(loss), [cp.sum(weights) == 1], weights)


BALANCING = {
    "empirical_calibration": empirical_calibration,
    "ebal": ebal,
    "ebal, weights only": partial(ebal, kind=_WeightsOnly),
    "SciPy": scipy_balancing,
    "textbook": textbook_balancing,
}
STACKING = {"SciPy": scipy_stacking, "textbook": textbook_stacking}
