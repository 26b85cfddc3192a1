"""Reading a cvxpy expression as weighted entries of the imbalance, or as a norm of them."""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.binary_operators import DivExpression
from cvxpy.atoms.affine.index import index, special_index
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.elementwise.power import Power

from cvxcausal.linalg.arrays import Array, Index

LINEAR, ABSOLUTE, SQUARE = range(3)
ENTRY = np.positive, np.abs, np.square
_SUMMARIES: dict[str | None, Any] = {
    None: np.asarray,
    "sum": np.sum,
    "max": np.max,
    "min": np.min,
    "root": lambda entries: np.sqrt(entries.sum()),
}


class UnrecognisedError(Exception):
    """The terms have no closed form here, and are left to a conic solver."""


class Reading(NamedTuple):
    """The entries ``factors * ENTRY[kind](u[terms])``, or a `summary` of them."""

    terms: Index
    factors: Array
    kind: int = LINEAR
    summary: str | None = None

    def at(self, u: Array) -> Any:
        """The value at some imbalance."""
        return _SUMMARIES[self.summary](self.factors * ENTRY[self.kind](u[self.terms]))

    def times(self, factor: Any) -> "Reading":
        """The reading of this expression times a constant."""
        if self.summary == "root":
            return self._replace(factors=self.factors * factor**2)
        summary = self.summary
        if summary in ("max", "min") and factor < 0:
            summary = "max" if summary == "min" else "min"
        return self._replace(factors=self.factors * factor, summary=summary)


def summands(expression: Any, u: cp.Variable) -> tuple[list[Reading], Any]:
    """Read a sum as its parts in `u` and its constant. `u` must hold an irregular point."""
    if expression.is_constant():
        return [], _constant(expression)
    if isinstance(expression, AddExpression):
        parts = [summands(part, u) for part in expression.args]
        return [reading for part in parts for reading in part[0]], sum(part[1] for part in parts)
    if isinstance(expression, NegExpression):
        readings, constant = summands(expression.args[0], u)
        return [reading.times(-1.0) for reading in readings], -constant
    return [_read(expression, u)], 0.0


def _read(node: Any, u: cp.Variable) -> Reading:
    """Every node's reading must give the value that cvxpy does, so that none is taken on trust."""
    if node is u:
        return Reading(np.arange(u.size), np.ones(u.size))
    # Any other variable has no arguments, and so is refused here.
    inner = [arg for arg in node.args if not arg.is_constant()]
    if len(inner) != 1 or node.ndim > 1:
        raise UnrecognisedError
    reading = _applied(node, _read(inner[0], u))
    ours, theirs = np.ravel(reading.at(np.asarray(u.value))), np.ravel(node.value)
    if ours.shape != theirs.shape or not (np.abs(ours - theirs) <= 1e-12 * np.abs(theirs)).all():
        raise UnrecognisedError
    return reading


def _applied(node: Any, inner: Reading) -> Reading:
    """The reading of an atom, given that of its one argument that is not constant."""
    terms, factors, kind, summary = inner
    constants = [_constant(arg) for arg in node.args if arg.is_constant()]
    if isinstance(node, NegExpression):
        return inner.times(-1.0)
    if isinstance(node, cp.multiply | DivExpression):
        factor = constants[0] if isinstance(node, cp.multiply) else 1 / constants[0]
        if summary is None or factor.size == 1:
            return inner.times(factor)
    is_square = isinstance(node, Power) and node.p.value == 2
    if is_square and summary == "root":
        return inner._replace(summary="sum")
    if summary is not None:
        raise UnrecognisedError
    if isinstance(node, index | special_index):
        chosen = np.ravel(node.numeric([np.arange(len(terms))])).astype(np.intp)
        if len(np.unique(chosen)) == len(chosen):
            return Reading(terms[chosen], factors[chosen], kind)
    name: str | None
    for atom, name in (Sum, "sum"), (cp.max, "max"), (cp.min, "min"):
        if isinstance(node, atom):
            return inner._replace(summary=name)
    if kind == LINEAR:
        for atom, name in (cp.abs, None), (cp.norm1, "sum"), (cp.norm_inf, "max"):
            if isinstance(node, atom):
                return Reading(terms, np.abs(factors), ABSOLUTE, name)
        if is_square:
            return Reading(terms, factors**2, SQUARE)
        if isinstance(node, cp.Pnorm) and node.p == 2:
            return Reading(terms, factors**2, SQUARE, "root")
        if isinstance(node, cp.quad_over_lin) and node.args[1].is_constant():
            return Reading(terms, factors**2 / constants[0], SQUARE, "sum")
    raise UnrecognisedError


def _constant(node: Any) -> Array:
    value = np.asarray(node.value)
    if value.dtype.kind not in "biuf" or value.ndim > 1 or np.isnan(value).any():
        raise UnrecognisedError
    return value.astype(float)
