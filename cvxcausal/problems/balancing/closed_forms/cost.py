"""A cost of the imbalance whose proximal point is a formula, but for one scalar.

Each term may have limits, and a linear, absolute and squared cost. One piece may tie the terms
together: a limit on a sum of such entries, or a Euclidean norm in the penalty. At the right
multiplier, that piece acts like one more cost on each term.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.constraints import Equality, Inequality
from scipy.optimize import brentq

from cvxcausal.linalg.arrays import Array, Index, Mask
from cvxcausal.problems.balancing.closed_forms.reading import (
    ABSOLUTE,
    ENTRY,
    LINEAR,
    SQUARE,
    Reading,
    UnrecognisedError,
    summands,
)

#: A multiplier this large stands for an infinite one, as a norm has at zero.
_HUGE = 1e30
#: An imbalance within this many SDs of a kink counts as on it.
_ON_KINK = 1e-5


class _Box(NamedTuple):
    """One constraint's limits on some terms. Its `factors` convert prices to its own units."""

    terms: Index
    low: Array
    high: Array
    factors: Array
    is_equality: bool


class _Tie(NamedTuple):
    """``factors'ENTRY[kind](u)``, at most `limit`. With no `name`, its root is in the penalty."""

    name: str | None
    factors: Array
    kind: int
    limit: float = 0.0
    is_root: bool = True

    def at(self, u: Array) -> float:
        return float(self.factors @ ENTRY[self.kind](u))


class Proximal(NamedTuple):
    """The imbalance `u` that minimises ``h(u) - pull'u + stiffness'u**2 / 2``.

    `slope` is a subgradient of ``h`` there.
    `costs` include the tie's at its `multiplier`. `unlimited` is `u` before its limits apply.
    """

    u: Array
    slope: Array
    unlimited: Array
    costs: Array
    multiplier: float


class ImbalanceCost:
    """``h(u)``, read from a `penalty` and `rules` on `u`. It raises UnrecognisedError otherwise."""

    def __init__(
        self, penalty: cp.Expression, rules: Mapping[str, cp.Constraint], u: cp.Variable
    ) -> None:
        self._costs = np.zeros((len(ENTRY), u.size))
        self.low, self.high = np.full(u.size, -np.inf), np.full(u.size, np.inf)
        self._boxes: dict[str, _Box] = {}
        self._tie: _Tie | None = None
        self._shapes = {name: rule.shape for name, rule in rules.items()}
        u.value = np.random.default_rng(0).standard_normal(u.size)
        for reading in summands(penalty, u)[0]:
            self._add_penalty(reading)
        for name, rule in rules.items():
            if not isinstance(rule, Equality | Inequality):
                raise UnrecognisedError
            readings, constant = summands(rule.expr, u)
            if len(readings) != 1:
                raise UnrecognisedError
            self._add_limit(name, readings[0], -constant, isinstance(rule, Equality))
        if not (self.low <= self.high).all():
            raise UnrecognisedError

    def _add_penalty(self, reading: Reading) -> None:
        factors = self._on_every_term(reading)
        if reading.summary in (None, "sum"):
            self._costs[reading.kind] += factors
        elif reading.summary == "root" and self._tie is None:
            self._tie = _Tie(None, factors, SQUARE)
        else:
            raise UnrecognisedError

    def _add_limit(self, name: str, reading: Reading, limit: Any, is_equality: bool) -> None:
        terms, factors, kind, summary = reading
        if summary in (None, "max") and kind != SQUARE and factors.all():
            edge, is_even = limit / factors, kind == ABSOLUTE
            high = np.where(is_equality | (factors > 0), edge, np.inf)
            low = -edge if is_even else np.where(is_equality | (factors < 0), edge, -np.inf)
            self._boxes[name] = _Box(terms, low, high, factors, is_equality)
            self.low[terms] = np.maximum(self.low[terms], low)
            self.high[terms] = np.minimum(self.high[terms], high)
        elif summary in ("sum", "root") and self._tie is None and not is_equality:
            limit, is_root = np.asarray(limit).item(), summary == "root"
            # A ball with no inside may have no multiplier.
            if not (-np.inf if kind == LINEAR else 0) < limit < np.inf:
                raise UnrecognisedError
            factors = self._on_every_term(reading)
            self._tie = _Tie(name, factors, kind, limit**2 if is_root else limit, is_root)
        else:
            raise UnrecognisedError

    def _on_every_term(self, reading: Reading) -> Array:
        return np.bincount(reading.terms, reading.factors, len(self.low)).astype(float)

    def value(self, u: Array) -> float:
        """The penalty, less its constant."""
        value = sum(float(cost @ entry(u)) for cost, entry in zip(self._costs, ENTRY, strict=True))
        tie = self._tie
        return value + tie.at(u) ** 0.5 if tie and tie.name is None else value

    def proximal(self, pull: Array, stiffness: Array | float = 1.0) -> Proximal:
        """The proximal point. Its slope is NaN if no imbalance meets the constraints."""
        tie = self._tie
        if tie is None:
            return self._at(pull, stiffness, 0.0)
        tried: dict[float, Proximal] = {}

        def shortfall(multiplier: float) -> float:
            """It rises with the multiplier, and in a straight line for a plain ball."""
            if multiplier not in tried:
                tried[multiplier] = self._at(pull, stiffness, multiplier)
            size = tie.at(tried[multiplier].u)
            if tie.name is None:
                return 2 * multiplier * size**0.5 - 1
            if tie.kind == SQUARE:
                return (tie.limit / max(size, 1e-100 * tie.limit)) ** 0.5 - 1
            return tie.limit - size

        if not shortfall(0.0) < 0:
            return tried[0.0]
        low, high = 0.0, 1.0
        while not shortfall(high) >= 0:
            if high > _HUGE:
                return (
                    tried[high]._replace(slope=np.nan * pull)
                    if tie.name is not None
                    else tried[high]
                )
            low, high = high, high * max(high, 16)
        return tried[brentq(shortfall, low, high, xtol=1e-300, rtol=1e-14, disp=False)]

    def _at(self, pull: Array, stiffness: Array | float, multiplier: float) -> Proximal:
        costs, tie = self._costs, self._tie
        if tie and multiplier:
            costs = costs.copy()
            costs[tie.kind] += multiplier * tie.factors
        net, least = pull - costs[LINEAR], costs[ABSOLUTE]
        unlimited = (net - np.minimum(np.maximum(net, -least), least)) / (
            stiffness + 2 * costs[SQUARE]
        )
        u = np.minimum(np.maximum(unlimited, self.low), self.high)
        return Proximal(u, pull - stiffness * u, unlimited, costs, multiplier)

    def give(self, at: Proximal) -> Array:
        """Each term's move per unit of its slope, at a fixed multiplier: 0 on a kink, up to inf."""
        on_kink = (
            (at.u <= self.low) | (at.u >= self.high) | ((at.u == 0) & (at.costs[ABSOLUTE] > 0))
        )
        with np.errstate(divide="ignore"):
            return np.where(on_kink, 0.0, 0.5 / at.costs[SQUARE])

    def tangent(self, at: Proximal) -> tuple[Array, float] | None:
        """``(a, b)`` such that ``a'du + b dm = 0`` for the multiplier ``m``, if the tie binds."""
        tie, multiplier = self._tie, at.multiplier
        if tie is None or not 0 < multiplier <= _HUGE:
            return None
        slopes = 1.0 if tie.kind == LINEAR else np.sign(at.u) if tie.kind == ABSOLUTE else 2 * at.u
        return tie.factors * slopes, 0.5 / multiplier**3 if tie.name is None else 0.0

    def kinks(self, u: Array) -> Mask:
        """The terms whose multipliers the imbalance does not settle."""
        pointed, tie = self._costs[ABSOLUTE] > 0, self._tie
        if tie and (tie.kind == ABSOLUTE or (tie.name is None and tie.at(u) < _ON_KINK**2)):
            pointed = pointed | (tie.factors > 0)
        at_limit = np.minimum(u - self.low, self.high - u) < _ON_KINK
        kinks = at_limit | (pointed & (np.abs(u) < _ON_KINK))
        # A limit that binds has a multiplier of its own, which other kinks may share out.
        is_binding = tie and tie.name is not None and tie.at(u) > tie.limit - _ON_KINK
        if tie and is_binding and (tie.kind != SQUARE or kinks.any()):
            kinks |= tie.factors != 0
        return kinks

    def duals(self, at: Proximal) -> dict[str, Any]:
        """The constraints' multipliers, in cvxpy's convention. The first of equal limits pays."""
        u, (linear, absolute, square) = at.u, at.costs
        found: dict[str, Any] = {}
        if self._boxes:
            signs = np.sign(np.where(u, u, at.unlimited))
            unpaid = (at.slope - linear - absolute * signs - 2 * square * u) * (u != at.unlimited)
        for name, box in self._boxes.items():
            prices = unpaid[box.terms]
            prices *= u[box.terms] == np.where(prices > 0, box.high, box.low)
            unpaid[box.terms] -= prices
            found[name] = prices / box.factors if box.is_equality else np.abs(prices / box.factors)
        if (tie := self._tie) and tie.name is not None:
            found[tie.name] = np.array([at.multiplier * (2 * tie.limit**0.5 if tie.is_root else 1)])
        return {name: _shaped(found[name], shape) for name, shape in self._shapes.items()}


def _shaped(prices: Array, shape: tuple[int, ...]) -> Any:
    """A limit on the largest entry pays for them all."""
    return prices if prices.shape == shape else prices.sum().reshape(shape)[()]
