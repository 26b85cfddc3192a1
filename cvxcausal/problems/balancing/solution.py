"""From a solver's answer to a labelled, certified solution of a balancing problem."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.linalg.arrays import Array, smallest
from cvxcausal.problems.balancing import multipliers, programs
from cvxcausal.problems.balancing.certificate import audit
from cvxcausal.problems.balancing.data import BalancingData
from cvxcausal.problems.balancing.divergence import Link
from cvxcausal.problems.balancing.penalties import UserPenalty
from cvxcausal.problems.conic.auxiliary import solve_auxiliary
from cvxcausal.problems.inputs import label_of, labelled, term_name
from cvxcausal.problems.program import Answer
from cvxcausal.problems.results import Certificate, Solution, Stats, frozen_duals
from cvxcausal.problems.terms import EXACT_ALREADY


@dataclass(frozen=True, eq=False, repr=False)
class BalancingSolution(Solution):
    """A `Solution` that also describes the geometry of its problem.

    Attributes
    ----------
    multipliers_unique : bool
        False if terms are collinear. The multipliers are then those of least norm in SDs.
    dual_attained : bool
        False if the multipliers run to infinity, as when the target is on the hull's boundary.
        The finite ones reported give the rows off that boundary a negligible weight.
    boundary_terms : tuple
        The terms along which the target is on the boundary.
    """

    multipliers_unique: bool = True
    dual_attained: bool = True
    boundary_terms: tuple[Any, ...] = ()

    def prices(self) -> dict[str, tuple[Any, str]]:
        duals, theta = self.duals, self.multipliers
        rise, fall = "rise in the optimum per unit of", "fall in the optimum per unit of"
        return {
            "balance": (theta, f"{rise} the term's target, in its own units"),
            "total": (duals.get("total"), f"{rise} total weight, at the same means"),
            "tolerance": (abs(theta), f"{fall} the term's tolerance, in its own units"),
            "exact": (None, "these terms are priced by balance"),
            "lower": (duals.get("lower"), f"{rise} the row's least weight"),
            "upper": (duals.get("upper"), f"{fall} the row's greatest weight"),
            "row_prices": (duals.get("row_prices"), "what your own terms add to the row's score"),
        }


def dual_point(data: BalancingData, answer: Answer) -> tuple[Array, Array | None]:
    """An answer's multipliers and row prices, found afresh where it has none."""
    theta, prices = answer.multipliers, answer.duals.get("row_prices")
    if data.terms is not None and data.terms.on_weights:
        if prices is None:
            program = programs.primal(data, conditioning=True, price_rows=True)
            if not np.isfinite(solve_auxiliary(program.cvxpy).error):
                return np.zeros(len(data.target)), np.zeros(len(data.base))
            solved = program.answer()
            theta = solved.multipliers if theta is None else theta
            prices = solved.duals["row_prices"]
        prices = data.gather(prices)
        if theta is not None:
            prices = _without_noise(data, data.gather(answer.weights), theta, prices)
    if theta is None:
        theta = multipliers.inferred(data, data.gather(answer.weights))
    return theta, prices


def _without_noise(data: BalancingData, weights: Array, theta: Array, prices: Array) -> Array:
    """Lower any price that gives a row of tiny base weight far more weight than it has.

    A solver hardly resolves such prices, and the certificate's bound holds for any.
    """
    wanted = data.link.divergence.derivative(np.maximum(weights / data.base, 1e-9))
    shortfall = wanted - data.scores(theta, prices)
    shortfall -= weights @ shortfall  # This mean is the intercept.
    return np.where((data.base < 1e-4 / len(weights)) & (shortfall < 0), prices + shortfall, prices)


def assemble(
    data: BalancingData,
    base: Array,
    names: Any,
    answer: Answer,
    stats: Stats,
    accuracy: float,
) -> Solution:
    """Clean, certify and label an answer. `base` covers all the user's rows."""
    link = data.link
    weights = _cleaned(answer.weights, base, link, accuracy)
    theta, prices = dual_point(data, answer)
    theta, unique = multipliers.canonical(data, data.gather(weights), theta)
    certificate, nu = audit(data, weights, theta, accuracy, answer.duals.get("total"), prices)

    duals = dict(answer.duals)
    on_face, (theta, duals["total"]) = theta, multipliers.off_the_faces(data, theta, nu)
    if link.has_low or link.has_high:
        scores = nu + data.scores(on_face, prices)
        duals["lower"] = data.scatter((link.low_score - scores).clip(0))
        duals["upper"] = data.scatter((scores - link.high_score).clip(0))
        for _, _, dropped in data.faces:
            scores = duals["total"] + data.gaps(dropped).matvec(theta)
            duals["lower"][dropped] = (link.low_score - scores).clip(0)
    if data.terms is not None and data.terms.has_variables and certificate.ok:
        duals["own variables"] = _CheckedVariables(data).at(data.gather(weights), on_face, prices)
    boundary = _boundary_terms(data)
    names = pd.Index(names, tupleize_cols=False) if boundary and names is not None else None
    attained = not boundary or bool(np.isfinite(link.score(0.0)))
    return _labelled(
        data,
        Answer(weights, theta, duals),
        certificate,
        stats,
        multipliers_unique=unique,
        dual_attained=attained,
        boundary_terms=tuple(label_of(names, term) for term in boundary),
        notes=_notes(data, names, unique, attained, boundary),
    )


def described(
    data: BalancingData, answer: Answer, certificate: Certificate, stats: Stats
) -> BalancingSolution:
    """Label an answer that has its certificate already."""
    theta = np.zeros(len(data.target)) if answer.multipliers is None else answer.multipliers
    theta, unique = multipliers.canonical(data, data.gather(answer.weights), theta)
    answer, notes = replace(answer, multipliers=theta), _notes(data, None, unique, True, [])
    return _labelled(data, answer, certificate, stats, multipliers_unique=unique, notes=notes)


def _labelled(
    data: BalancingData, answer: Answer, certificate: Certificate, stats: Stats, **geometry: Any
) -> BalancingSolution:
    duals = dict(answer.duals)
    for name in duals.keys() & programs.BY_ROW:
        duals[name] = labelled(duals[name], data.row_labels, name)
    duals["balance"] = labelled(np.asarray(answer.multipliers), data.term_labels, "multipliers")
    own = frozen_duals(duals.pop("own variables", {}))
    weights, theta = labelled(answer.weights, data.row_labels, "weights"), duals["balance"]
    return BalancingSolution(
        weights, theta, frozen_duals(duals), certificate, stats, variables=own, **geometry
    )


class _CheckedVariables(UserPenalty):
    """The values that the certificate's own solve gives the user's variables."""

    def expression(self, *args: Any, **kwargs: Any) -> Any:
        rules, self._own = super().expression(*args, **kwargs)
        return rules, self._own

    def at(self, weights: Array, theta: Array, prices: Array | None) -> dict[str, Array]:
        self.conjugate(weights, theta, prices)
        return self._own.values()


def _cleaned(weights: Array, base: Array, link: Link, accuracy: float) -> Array:
    """Restore the sum and the bounds, if that moves no more than rounding noise."""
    total = weights.sum()
    if 1e-14 < abs(total - 1) <= accuracy:
        weights = weights / total
    if link.high < np.inf or link.low > 0 or (link.low > -np.inf and smallest(weights) < 0):
        clipped = weights if link.low == -np.inf else np.maximum(weights, link.low * base)
        clipped = np.minimum(clipped, link.high * base) if link.high < np.inf else clipped
        if np.abs(clipped - weights).sum() <= accuracy:
            return clipped
    return weights


def _boundary_terms(data: BalancingData) -> list[int]:
    if not data.faces:
        return []
    sizes = np.abs([face.direction for face in data.faces]) * data.sd
    return np.flatnonzero((sizes > 1e-6).any(axis=0)).tolist()


def _notes(
    data: BalancingData, names: pd.Index | None, unique: bool, attained: bool, boundary: list[int]
) -> tuple[str, ...]:
    notes = []
    if boundary:
        count = sum(len(face.dropped) for face in data.faces)
        ending = "." if attained else " and the dual optimum is not attained."
        terms = ", ".join(term_name(names, term) for term in boundary)
        rows = "1 row gets" if count == 1 else f"{count:,} rows get"
        notes.append(
            f"The target is on the boundary of the hull along {terms}, so {rows} weight 0{ending}"
        )
    elif not unique and data.terms is not None and data.tolerance.any():
        notes.append("Terms are collinear, so the multipliers may not be unique.")
    elif not unique:
        notes.append(
            "Terms are collinear, so the multipliers are not unique: these are the least in "
            "norm on the standardised scale."
        )
    if data.terms is not None and data.terms.on_imbalance and not data.limit.any():
        notes.append(EXACT_ALREADY)
    return tuple(notes)
