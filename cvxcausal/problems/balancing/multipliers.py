"""One set of multipliers for every backend, where the problem leaves a choice."""

import numpy as np
from scipy.optimize import nnls

from cvxcausal.linalg.arrays import Array
from cvxcausal.problems.balancing.data import MANY_TERMS, BalancingData
from cvxcausal.problems.balancing.heavy_rows import heavy_scales
from cvxcausal.problems.balancing.penalties import penalty_of


def curvature(data: BalancingData, weights: Array) -> Array:
    """The derivative of each weight in its row's score; zero where a bound holds it."""
    if data.link.is_softmax:
        return np.maximum(weights, 0.0)
    with np.errstate(all="ignore"):
        scores = data.link.divergence.derivative(weights / data.base)
        slopes = data.base * data.link.curvature(scores, margin=1e-6)
    return np.nan_to_num(slopes, copy=False, posinf=0.0)


def inferred(data: BalancingData, weights: Array) -> Array:
    """The multipliers that the weights imply: the optimum of the dual's quadratic model at them.

    Under exact balance, this regresses the rows' scores ``f'(w / q)`` on the terms.
    """
    if data.terms is not None or len(data.loose) <= MANY_TERMS:
        return _regressed(data, weights)
    # Of many terms, only those at their tolerance can have a multiplier, and few of them need one.
    excess = (np.abs(data.imbalance(weights)) - data.tolerance) / data.sd
    nearest = np.argsort(-excess)[: 2 * len(weights) if data.ridge is None else None]
    terms = np.union1d(np.flatnonzero(data.limit == 0), nearest[excess[nearest] > -1e-3])
    theta = np.zeros(len(excess))
    if len(terms):
        theta[terms] = _regressed(data.on_terms(terms), weights)
    return theta


def _regressed(data: BalancingData, weights: Array) -> Array:
    design, slopes = data.design(data.features), curvature(data, weights)
    scores = np.where(slopes > 0, data.link.divergence.derivative(weights / data.base), 0.0)
    hessian, penalty = design.gram(slopes), penalty_of(data)
    hessian += (1e-14 * hessian.trace() + 1e-20) * np.eye(len(hessian))
    x = np.zeros(len(hessian))
    for _ in range(3):  # The later steps remove the ridge's bias.
        gradient = design.rmatvec(weights + slopes * (design.matvec(x) - scores))
        gradient[0] -= 1
        finite = np.isfinite(hessian).all() and np.isfinite(gradient).all()
        if not finite or (step := penalty.step(x, gradient, hessian)) is None:
            break
        x = step.x
    return design.basis @ x[1:]


def canonical(data: BalancingData, weights: Array, multipliers: Array) -> tuple[Array, bool]:
    """Multipliers that are zero on slack terms and least in norm, and whether they are unique."""
    if not (len(data.loose) or data.exact.flat.size):
        return multipliers, True
    given, is_exact = multipliers * data.sd, data.limit == 0
    theta = np.where(data.moments.constant & is_exact, 0.0, given)
    flat = data.exact.flat
    imbalance: Array | float = 0.0
    if len(data.loose) and data.terms is not None:
        # Which multipliers suit the user's terms is theirs to say, so only report collinearity.
        return theta / data.sd, not data.flat_among(penalty_of(data).kinks(weights)).size
    if len(data.loose):
        heavy = heavy_scales(data, weights)
        imbalance = data.imbalance(weights, heavy.far) / weights.sum()
        slack = (data.tolerance - np.abs(imbalance)) / heavy.sd
        theta[np.abs(theta) < np.minimum(slack, 1e-5)] = 0.0
        binding = is_exact | (theta != 0) | ((slack <= 1e-7) & (slack > -1e-5))
        flat = data.flat_among(binding & (data.limit < np.inf))  # A ridge leaves no choice.
    if flat.size:
        used, signs = flat.any(axis=1), -np.sign(imbalance) * (data.tolerance > 0)
        axes = np.linalg.qr((flat * data.sd[:, None])[used])[0]
        theta[used] = _least_norm(theta[used], axes, signs[used])
    return np.where(theta == given, multipliers, theta / data.sd), not flat.size


def _least_norm(theta: Array, flat: Array, signs: Array) -> Array:
    """The shortest ``theta + flat @ c`` with the given signs, where those are not zero."""
    shortest = theta - flat @ (flat.T @ theta)
    if (signs * shortest >= -1e-9).all():
        return shortest
    # Lawson and Hanson's reduction of a least-distance problem to nonnegative least squares.
    size = np.abs(shortest).max()
    system = np.vstack([flat.T * signs, -signs * shortest / size - 1e-12])
    unit = np.eye(1, len(system), len(system) - 1)[0]
    residual = system @ nnls(system, unit)[0] - unit
    if residual[-1] > -1e-9:
        return theta
    shortest -= size * flat @ residual[:-1] / residual[-1]
    return np.where(np.abs(shortest) < 1e-10 * size, 0.0, shortest)


def off_the_faces(data: BalancingData, multipliers: Array, intercept: float) -> tuple[Array, float]:
    """Move along each face's direction until the rows off it get a negligible weight."""
    for direction, level, dropped in reversed(data.faces):
        gaps, negligible = data.gaps(dropped), max(data.link.score(1e-14), -1e6)
        excess = intercept + gaps.matvec(multipliers) - negligible
        length = (excess / (level - gaps.matvec(direction))).max(initial=0.0)
        multipliers, intercept = multipliers + length * direction, intercept - length * level
    return multipliers, intercept
