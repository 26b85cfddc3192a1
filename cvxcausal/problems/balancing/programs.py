"""Balancing as cvxpy programs, each beside the map from its solution back to the user's units."""

import cvxpy as cp
import numpy as np

from cvxcausal.problems.balancing.pose import Pose
from cvxcausal.problems.base import Answer, Program
from cvxcausal.problems.inputs import Array


def _terms(pose: Pose, conditioning: bool) -> tuple[Array, cp.Constant, cp.Constant, Array]:
    """The basis of the terms, and in it the features, the target and the tolerances."""
    basis, radius, exact, soft, _ = pose.coordinates
    if conditioning or not len(exact) + len(soft):
        features, target = (pose.features - pose.target) @ basis, np.zeros(len(radius))
    else:
        held = np.sort(np.concatenate([exact, soft]))
        basis, radius = np.eye(len(pose.target))[:, held], pose.tolerance[held]
        features, target = pose.features[:, held], pose.target[held]
    return basis, cp.Constant(features, name="features"), cp.Constant(target, name="target"), radius


def primal(pose: Pose, conditioning: bool) -> Program:
    """Minimise ``sum q f(w / q)`` subject to balance, ``sum w = 1`` and the bounds.

    The variable is the ratio ``w / q``, whose size does not depend on the number of rows.
    """
    link, base = pose.link, cp.Constant(pose.base, name="base")
    basis, features, target, radius = _terms(pose, conditioning)
    ratio = cp.Variable(len(pose.base), name="ratio", nonneg=link.divergence.least_ratio == 0)
    weights = cp.multiply(base, ratio)

    objective = base @ link.divergence.expression(ratio)
    if pose.lost_value:
        objective += pose.lost_value
    rules = {"balance": features.T @ weights == target, "total": cp.sum(weights) == 1}
    if link.has_low:
        rules["lower"] = ratio >= link.low
    if link.has_high:
        rules["upper"] = ratio <= link.high

    own = None
    if radius.any() or pose.terms:
        imbalance = cp.Variable(len(pose.target), name="imbalance")
        slack = (basis * pose.scale[:, None] * (radius > 0)).T @ imbalance
        rules["balance"] = features.T @ weights == target + slack
        twin = None
        if pose.terms and pose.terms.on_weights:
            # The twin's multiplier is what the user's terms charge each row, for the certificate.
            twin = cp.multiply(base, cp.Variable(len(pose.base), name="twin"))
            rules["row_prices"] = twin.args[1] == ratio
        tolerances, own = pose.allowed(imbalance, twin)
        rules |= tolerances | own.constraints
        if pose.terms and pose.terms.penalises:
            objective += own.penalty

    def answer() -> Answer:
        duals = own.duals() if own else {}
        if rules["balance"].dual_value is None:
            return Answer(pose.scatter(weights.value))
        if "row_prices" in rules:
            duals["row_prices"] = pose.scatter(rules["row_prices"].dual_value / pose.base)
        return Answer(pose.scatter(weights.value), -basis @ rules["balance"].dual_value, duals)

    return Program.of(cp.Minimize(objective), rules, answer, weights=weights)


def dual(pose: Pose, conditioning: bool) -> Program:
    """Maximise ``theta'm + nu - sum q f*(nu + C theta) - tolerance'|theta|``.

    The rows' scores are a variable, so that the multipliers of their definition are the weights.
    """
    link, base = pose.link, cp.Constant(pose.base, name="base")
    basis, features, target, radius = _terms(pose, conditioning)
    theta = cp.Variable(len(radius), name="multipliers")
    scores = cp.Variable(len(pose.base), name="scores")

    objective = theta @ target
    if radius.any():
        objective -= cp.Constant(radius, name="tolerance") @ cp.abs(theta)
    if link.is_softmax and SOFTMAX:
        definition = features @ theta == scores
        objective -= cp.log_sum_exp(scores + cp.Constant(np.log(pose.base), name="log_base"))
    else:
        nu = cp.Variable(name="total")
        tilt = nu + features @ theta
        if link.has_low:
            lower = cp.Variable(len(pose.base), name="lower", nonneg=True)
            tilt, objective = tilt + lower, objective + link.low * (base @ lower)
        if link.has_high:
            upper = cp.Variable(len(pose.base), name="upper", nonneg=True)
            tilt, objective = tilt - upper, objective - link.high * (base @ upper)
        definition = tilt == scores
        objective += nu - base @ link.divergence.conjugate_expression(scores) + pose.lost_value

    def answer() -> Answer:
        return Answer(pose.scatter(definition.dual_value), basis @ theta.value)

    return Program.of(cp.Maximize(objective), {"weights": definition}, answer)


SOFTMAX = True
