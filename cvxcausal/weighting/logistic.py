"""Maximum-likelihood logistic regression, with the derivatives that its sandwich needs."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from cvxcausal.data.sample import Sample
from cvxcausal.errors import InputError, SolveError
from cvxcausal.linalg.arrays import Array, Index, Mask, largest, max_norm
from cvxcausal.linalg.blocks import LARGE_CELLS, hessian_cost, weighted_sample
from cvxcausal.linalg.curvature import inverse_root
from cvxcausal.linalg.moments import pool
from cvxcausal.linalg.stacked import stacked
from cvxcausal.linalg.whitening import DesignMatrix, Whitened, whiten
from cvxcausal.problems.base import Oracle, Point
from cvxcausal.problems.proximal import Smooth
from cvxcausal.solvers.newton import minimise
from cvxcausal.weighting.scores import Scorer, Scores

_GRADIENT_LIMIT = 1e-7
_PERFECT_LOSS = 1e-6


@dataclass(frozen=True, eq=False)
class _LogisticFit(Scores):
    """Scores with the whitened terms behind them, and the inverse of the information there.

    With a large factor, that is a multiple of the identity, and is stored as the number alone.
    """

    design: Whitened
    inverse_information: Array


class _LogLoss(Oracle):
    """The mean log loss in the whitened coefficients. A point's scores are its probabilities."""

    kink = Smooth()

    def __init__(self, design: DesignMatrix, shares: Array, arms: Index, n_arms: int) -> None:
        self._design, self._shares, self._arms, self._n_arms = design, shares, arms, n_arms
        self._observed = shares * _indicators(arms, n_arms)
        # The information has a block for each pair of arms, and a pass serves every arm.
        self.hessian_cost = hessian_cost(design.shape, design.features.n_stored) * n_arms / 2
        self.large = design.shape[0] * design.shape[1] > LARGE_CELLS

    def start(self, guess: Any = None) -> tuple[Array, float]:
        x, totals = np.zeros((self._n_arms - 1, self._design.shape[1])), self._observed.sum(axis=1)
        x[:, 0] = np.log((totals + 1e-12) / (abs(1 - totals.sum()) + 1e-12))
        return x.ravel(), 0.0

    def evaluate(self, x: Array) -> Point:
        probabilities = np.empty((self._n_arms, len(self._shares)))

        def errors_and_loss(rows: slice, logits: Array) -> tuple[Array, float]:
            logits, odds = logits.reshape(self._n_arms - 1, -1), probabilities[:, rows]
            shares, observed = self._shares[rows], self._observed[:, rows]
            loss, odds[0] = -np.vdot(observed, logits), 1.0
            if largest(logits) > 500:  # Their exponentials would overflow.
                top = logits.max(axis=0, initial=0.0)
                logits, odds[0], loss = logits - top, np.exp(-top), loss + shares @ top
            np.exp(logits, out=odds[1:])
            total = odds[0] + odds[1] if len(odds) == 2 else odds.sum(axis=0)
            odds /= total
            loss += shares.dot(np.log(total))
            return (shares * odds[1:] - observed)[0 if len(logits) == 1 else ...], float(loss)

        if self._n_arms == 2:
            gradient, loss = self._design.round_trip(x, errors_and_loss)
        else:
            errors, loss = errors_and_loss(slice(None), _logits(self._design, x))
            gradient = self._design.rmatvec(errors.T).T.ravel()
        return Point(x, loss, gradient, probabilities)

    def hessian(self, point: Point) -> Array:
        return _information(self._design, self._shares, point.scores)

    def first_hessian(self, point: Point) -> Array | None:
        if self._n_arms > 2:
            return None
        # At the start every row has the same chances, and the design is whitened.
        return point.scores.item(0) * point.scores.item(-1) * np.eye(len(point.x))

    def is_hopeless(self, value: float) -> bool:
        return value < _PERFECT_LOSS / 10

    def coarse(self, near: Point | None = None) -> "_LogLoss | None":
        design = self._design
        if _is_by_level(design, self._n_arms):  # A sample would bring its dense Hessian.
            return None
        if near is not None or not (drawn := weighted_sample(design.shape, self._shares)):
            return None
        return _LogLoss(design.on_rows(drawn[0]), drawn[1], self._arms[drawn[0]], self._n_arms)


class LogisticScores(Scorer):
    """Unpenalised logistic regression on the terms; multinomial for more than two arms."""

    description = "logistic regression"
    is_differentiable = True

    def score(self, sample: Sample) -> Scores:
        shares = sample.sampling / sample.sampling.sum()
        moments = pool([sample.arm_moments(arm) for arm in sample.design.arms])._replace(total=1.0)
        design = whiten(stacked(sample.blocks), shares, moments=moments, rough=True)
        loss = _LogLoss(design, shares, sample.arms, len(sample.design.arms))
        point = minimise(loss, 1e-9 if loss.large else 1e-11, *design.shape)
        if point.value < _PERFECT_LOSS:
            raise InputError(
                f"The covariates predict {sample.design.treatment!r} perfectly, so the groups do "
                "not overlap and no weights make them alike. Leave out the covariate that decides "
                "the treatment."
            )
        if not max_norm(point.gradient) < _GRADIENT_LIMIT:
            raise SolveError(
                "The logistic regression did not converge. Use fewer or coarser terms."
            )
        whitened = point.x.reshape(-1, design.shape[1])
        lines = np.zeros((1, 1 + len(whitened), 1 + len(design.centre)))
        lines[0, 1:, 1:] = slopes = (design.basis @ whitened[:, 1:].T).T
        lines[0, 1:, 0] = whitened[:, 0] - slopes @ design.centre
        if _is_by_level(design, len(point.scores)):
            variances = shares * point.scores[0] * point.scores[1]
            design, inverse = whiten(design.features, variances), np.array(1 / variances.sum())
            return _LogisticFit(point.scores.T, lines, design, inverse)
        return _LogisticFit(point.scores.T, lines, design, _inverse(loss.hessian(point)))

    def pullback(self, sample: Sample, scores: Scores, on_log_scores: Array) -> Array:
        assert isinstance(scores, _LogisticFit)
        probabilities = scores.probabilities
        on_logits = _on_logits(on_log_scores, probabilities)
        response = scores.inverse_information.dot(scores.design.rmatvec(on_logits.T).T.ravel())
        changes = _errors(sample, probabilities) * _logits(scores.design, response)
        return functools.reduce(np.add, changes) * (sample.sampling / sample.sampling.sum())

    def leverage(
        self, sample: Sample, scores: Scores, elasticity: Array, clusters: Index | None
    ) -> Array:
        # A row pulls the coefficients towards itself, and so lowers its own weight.
        assert isinstance(scores, _LogisticFit)
        probabilities, design = scores.probabilities, scores.design.for_many_products()
        on_logits, errors = (
            _on_logits(elasticity, probabilities).T,
            _errors(sample, probabilities).T,
        )
        width, leverage = design.shape[1], np.zeros(len(errors))
        inverse = scores.inverse_information
        for j, k in itertools.product(range(errors.shape[1]), repeat=2):
            if inverse.ndim:
                block = inverse.reshape(errors.shape[1], width, -1, width)[j, :, k]
                forms = design.quadratic_forms(block)
            else:
                forms = inverse * design.row_norms()
            leverage -= on_logits[:, j] * errors[:, k] * forms
        leverage = (leverage * sample.sampling / sample.sampling.sum()).clip(0)
        # Leaving a row out raises its influence by that share, and the variance by its square.
        return 1 - 1 / (1 + leverage) ** 2

    def counted(self, resampled: bool) -> str:
        if resampled:
            return super().counted(resampled)
        return "It counts the logistic regression's coefficients as estimated."


def _is_by_level(design: DesignMatrix, n_arms: int) -> bool:
    """Whether whitening, which is quick for a large factor, can stand in for the information."""
    return n_arms == 2 and sparse.issparse(design.basis)


def _inverse(information: Array) -> Array:
    """Invert it, in all but the directions along which some rows are predicted perfectly."""
    if (root := inverse_root(information, 1e10)) is not None:
        return root @ root.T
    return np.linalg.pinv(information, 1e-13, hermitian=True).astype(float)


def _logits(design: DesignMatrix, coefficients: Array) -> Array:
    """Give a line of logits for each arm but the first, whose logits are zero."""
    return design.matvec(coefficients.reshape(-1, design.shape[1]).T).T


def _errors(sample: Sample, probabilities: Array) -> Array:
    """Give a line of residuals for each arm but the first."""
    return _indicators(sample.arms, probabilities.shape[1]) - probabilities.T[1:]


def _indicators(arms: Index, n_arms: int) -> Mask:
    return np.arange(1, n_arms)[:, None] == arms


def _on_logits(on_log_scores: Array, probabilities: Array) -> Array:
    """Turn derivatives in the log scores into a line of derivatives in each arm's logits."""
    lines = on_log_scores.T
    return lines[1:] - functools.reduce(np.add, lines) * probabilities.T[1:]


def _information(design: DesignMatrix, shares: Array, probabilities: Array) -> Array:
    free, width = probabilities[1:], design.shape[1]
    if len(free) == 1:
        return design.gram(shares * free[0] * probabilities[0])
    information = np.zeros((len(free), width, len(free), width))
    for j, k in itertools.combinations_with_replacement(range(len(free)), 2):
        gram = design.gram(shares * free[j] * (1 - free[k] if j == k else free[k]))
        information[j, :, k] = information[k, :, j] = gram if j == k else -gram
    return information.reshape(len(free) * width, -1)
