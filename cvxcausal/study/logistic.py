"""Maximum-likelihood logistic regression, with the derivatives that its sandwich needs."""

import itertools

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from cvxcausal.errors import InputError, SolveError
from cvxcausal.problems.inputs import Array
from cvxcausal.study.moments import covariance, whitening
from cvxcausal.study.sample import Sample
from cvxcausal.study.scores import Scorer, Scores

_GRADIENT_LIMIT = 1e-7
_PERFECT_LOSS = 1e-6


class LogisticScores(Scorer):
    """Unpenalised logistic regression on the terms; multinomial for more than two arms.

    Its model is an array with each arm's intercept and slopes.
    """

    description = "logistic regression"

    def score(self, sample: Sample, replicate: bool = False) -> Scores:
        design, means, basis = _whitened(sample)
        shares = sample.sampling / sample.sampling.sum()
        observed = np.eye(len(sample.arms))[sample.arm_of_row]

        def log_probabilities(coefficients: Array) -> Array:
            logits = np.zeros(observed.shape, order="F")
            logits[:, 1:] = design @ coefficients.reshape(-1, design.shape[1]).T
            return log_softmax(logits, axis=1)

        def loss(coefficients: Array) -> tuple[float, Array]:
            logs = log_probabilities(coefficients)
            errors = shares[:, None] * (np.exp(logs) - observed)
            return -float(shares @ (logs * observed).sum(axis=1)), (errors.T[1:] @ design).ravel()

        def hessian(coefficients: Array) -> Array:
            return _information(design, shares, np.exp(log_probabilities(coefficients)))

        start = np.zeros((len(sample.arms) - 1) * design.shape[1])
        result = minimize(loss, start, jac=True, hess=hessian, method="trust-exact", tol=1e-10)
        if result.fun < _PERFECT_LOSS:
            raise InputError(
                f"The covariates predict {sample.design.treatment!r} perfectly, so the groups do "
                "not overlap and no weights make them alike. Leave out the covariate that decides "
                "the treatment."
            )
        if not np.abs(result.jac).max() < _GRADIENT_LIMIT:
            raise SolveError(f"The logistic regression did not converge: {result.message}")
        lines = np.vstack([np.zeros(design.shape[1]), result.x.reshape(-1, design.shape[1])])
        slopes = lines[:, 1:] @ basis.T
        lines = np.c_[lines[:, 0] - slopes @ means, slopes]
        return Scores(np.exp(log_probabilities(result.x)), lines)


def logistic_influence(sample: Sample, probabilities: Array, sensitivity: Array) -> Array:
    """Give each row's influence, through the coefficients, on a statistic of the scores.

    ``sensitivity[i, k]`` is the statistic's derivative in the log of row i's probability of arm k.
    """
    design = _whitened(sample)[0]
    shares = sample.sampling / sample.sampling.sum()
    in_logits = sensitivity - sensitivity.sum(axis=1, keepdims=True) * probabilities
    basis = whitening(_information(design, shares, probabilities))
    response = basis @ (basis.T @ (in_logits.T[1:] @ design).ravel())
    errors = np.eye(len(sample.arms))[sample.arm_of_row] - probabilities
    return shares * (errors[:, 1:] * (design @ response.reshape(-1, design.shape[1]).T)).sum(axis=1)


def _whitened(sample: Sample) -> tuple[Array, Array, Array]:
    """Give an intercept and uncorrelated columns ``(terms - means) @ basis``; and those two."""
    matrix = sample.matrix()
    means, spread = covariance(matrix, sample.sampling)
    matrix -= means
    basis = whitening(spread)
    design = np.ones((len(matrix), 1 + basis.shape[1]), order="F")
    np.matmul(basis.T, matrix.T, out=design.T[1:])
    return design, means, basis


def _information(design: Array, shares: Array, probabilities: Array) -> Array:
    free, width = probabilities.T[1:], design.shape[1]
    information = np.empty((len(free), width, len(free), width))
    for j, k in itertools.combinations_with_replacement(range(len(free)), 2):
        block = design.T @ (design * (shares * free[j] * ((j == k) - free[k]))[:, None])
        information[j, :, k] = information[k, :, j] = block
    return information.reshape(len(free) * width, -1)
