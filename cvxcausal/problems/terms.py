"""The user's own cvxpy objective, penalty and constraints."""

import copy
import re
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array
from cvxcausal.problems.conic.variables import dense
from cvxcausal.problems.row_counts import People
from cvxcausal.problems.snapshot import snapshot
from cvxcausal.problems.squares import rescaled, square_sizes

#: Names under which problems report their own multipliers.
RESERVED = frozenset(
    {"balance", "total", "lower", "upper", "nonnegative", "row_prices", "exact", "tolerance"}
)
#: A typical imbalance, in SDs.
SLIGHT_IMBALANCE = 0.03
EXACT_ALREADY = (
    "tolerance=0 balances every term exactly, so your terms on v.imbalance change nothing. Pass "
    "tolerance=np.inf to leave the imbalance to them."
)


class WrittenTerms(NamedTuple):
    """A penalty and named constraints on some program's variables, and on the user's own."""

    penalty: cp.Expression
    constraints: dict[str, cp.Constraint]
    variables: Mapping[str, cp.Variable] = {}

    def values(self) -> dict[str, Array]:
        """The current values of the user's own variables."""
        return {name: dense(variable.value) for name, variable in self.variables.items()}

    def duals(self, unit: float = 1.0) -> dict[str, Any]:
        """The constraints' multipliers, in cvxpy's convention."""
        values = {name: rule.dual_value for name, rule in self.constraints.items()}
        return {
            name: [unit * part for part in value] if isinstance(value, list) else unit * value
            for name, value in values.items()
        }

    def violation(self) -> float:
        """How far the variables' current values are from meeting the constraints."""
        sizes = [np.max(rule.violation()) for rule in self.constraints.values()]
        return float(np.max(sizes, initial=0.0))


class Variables(SimpleNamespace):
    """The ``v`` of the user's functions. A constant given as a `partial` is made on demand."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return value() if isinstance(value, partial) else value

    def __getattr__(self, name: str) -> Any:
        offered = ", ".join(f"v.{key}" for key in vars(self))
        raise InputError(f"Your terms use v.{name}, but this problem offers {offered}.")


class UserTerms:
    """The user's functions, checked once and written on any program's variables.

    `typical` has values of the size that each variable is likely to take. `view` makes ``v`` from
    the variables and the `constants`. `counts` says how many times each row counts, if not once.

    Attributes
    ----------
    on_weights, on_imbalance : bool
        Whether any term involves ``v.weights``, or ``v.imbalance``.
    constrains : bool
        Whether there is any constraint.
    penalises : bool
        Whether there is a penalty or an objective.
    has_objective, has_variables : bool
        Whether the user has an objective, or variables, of their own.
    """

    def __init__(
        self,
        constraints: Callable[[Any], Any] | None,
        penalty: Callable[[Any], Any] | None,
        typical: Mapping[str, Array],
        objective: Callable[[Any], Any] | None = None,
        view: Callable[..., Variables] = Variables,
        counts: Array | None = None,
        **constants: Any,
    ) -> None:
        functions = {"objective": objective, "penalty": penalty, "constraints": constraints}
        for name, term in functions.items():
            if term is not None and not callable(term):
                raise InputError(
                    f"{name} must be a function of the variables, not a {type(term).__name__}. "
                    f"Write {name}=lambda v: ..., using v.weights or v.imbalance."
                )
        self._functions = {name: snapshot(f) for name, f in functions.items() if f is not None}
        self._view, self._counts, self._constants = view, counts, constants
        self._prices: Array | None = None
        self._left_out: frozenset[str] = frozenset()
        variables = {name: cp.Variable(len(x), name=name) for name, x in typical.items()}
        trial = self._written(variables)
        used = [
            v for term in (trial.penalty, *trial.constraints.values()) for v in term.variables()
        ]
        require_continuous(cp.Problem(cp.Minimize(trial.penalty), list(trial.constraints.values())))
        values = {variables[name]: value for name, value in typical.items()}
        self._sizes = {name: square_sizes(rule, values) for name, rule in trial.constraints.items()}
        self.on_weights = any(v is variables["weights"] for v in used)
        self.on_imbalance = any(v is variables.get("imbalance") for v in used)
        self.constrains = bool(trial.constraints)
        self.has_objective, self.has_variables = objective is not None, bool(trial.variables)
        self.penalises = penalty is not None or self.has_objective

    def with_prices(self, prices: Array) -> "UserTerms":
        """The same terms, with ``prices @ v.weights`` added to the penalty."""
        other = copy.copy(self)
        other._prices, other.on_weights, other.penalises = prices, True, True
        return other

    def without(self, names: frozenset[str]) -> "UserTerms":
        """The same terms, less the constraints of these names."""
        other = copy.copy(self)
        other._left_out = self._left_out | names
        return other

    def express(self, **variables: cp.Expression) -> WrittenTerms:
        """Write the terms on `variables`."""
        penalty, rules, own = self._written(variables)
        rules = {
            name: rescaled(rule, iter(self._sizes.get(name, ())))
            for name, rule in rules.items()
            if name not in self._left_out
        }
        for parameter in (p for term in (penalty, *rules.values()) for p in term.parameters()):
            if parameter.value is None:
                raise InputError(f"The Parameter {parameter} in your terms has no value. Set it.")
        if self._prices is not None:
            penalty = penalty + self._prices @ variables["weights"]
        return WrittenTerms(penalty, rules, own)

    def _written(self, variables: Mapping[str, cp.Expression]) -> WrittenTerms:
        given = {**variables, **self._constants}
        if self._counts is None:
            penalty, rules = self._called(given)
        else:
            people = People(given["weights"], given["base_weights"], self._counts)
            each = self._called(given | {"weights": people.weights, "base_weights": people.base})
            with np.errstate(all="ignore"):  # Absent rows have no base weight to divide by.
                penalty, whole = self._called(given, check=False)
            penalty = people.expression(penalty, each[0])
            found = {k: people.constraint(rule, each[1].get(k, rule)) for k, rule in whole.items()}
            rules = {name: rule for name, rule in found.items() if rule is not None}
        ours = {v.id for expression in variables.values() for v in expression.variables()}
        used = {v.id: v for term in (penalty, *rules.values()) for v in term.variables()}
        return WrittenTerms(
            penalty, rules, _by_name([used[key] for key in used if key not in ours])
        )

    def _called(
        self, given: Mapping[str, Any], check: bool = True
    ) -> tuple[cp.Expression, dict[str, cp.Constraint]]:
        made: dict[str, cp.Variable] = {}

        def variable(name: str, shape: Any = (), **attributes: Any) -> cp.Variable:
            return made.setdefault(name, cp.Variable(shape, name=name, **attributes))

        v = self._view(**given, variable=variable)
        parts = {name: function(v) for name, function in self._functions.items()}
        rules = parts.pop("constraints", [])
        if not isinstance(rules, Mapping):
            rules = rules if hasattr(rules, "__iter__") else [rules]
            rules = {f"constraint_{place}": rule for place, rule in enumerate(rules)}
        costs = {name: _as_cost(name, part) for name, part in parts.items()}
        if check:
            _require_convex(costs, rules)
        first, *others = list(costs.values()) or [cp.Constant(0.0)]
        return sum(others, first), dict(rules)


def _as_cost(name: str, value: Any) -> cp.Expression:
    if isinstance(value, cp.Minimize | cp.Maximize):
        value = value.expr if isinstance(value, cp.Minimize) else -value.expr
    if not isinstance(value, cp.Expression | Real):
        raise InputError(f"{name} must return a cvxpy expression, not {type(value).__name__}.")
    cost = cp.Expression.cast_to_const(value)
    return cp.sum(cost) if cost.shape and cost.is_scalar() else cost  # No float has shape (1,).


def _by_name(variables: list[cp.Variable]) -> dict[str, cp.Variable]:
    """A variable with no name, or with another's, also gets its place."""
    named: dict[str, cp.Variable] = {}
    for place, variable in enumerate(variables):
        name = variable.name()
        if re.fullmatch(r"var\d+", name):
            name = f"variable_{place}"
        named[f"{name}_{place}" if name in named else name] = variable
    return named


def _require_convex(costs: Mapping[str, cp.Expression], rules: Mapping[str, Any]) -> None:
    remedy = "Rewrite it with cvxpy's atoms so that it follows the DCP rules."
    for name, cost in costs.items():
        if not cost.is_scalar():
            raise InputError(f"The {name} has shape {cost.shape}. Sum it to a scalar.")
        if not cost.is_convex():
            raise InputError(f"The {name} {cost} is not convex by the DCP rules. {remedy}")
    for name, rule in rules.items():
        if name in RESERVED:
            raise InputError(f"The name {name!r} is taken by a built-in constraint. Use another.")
        if not isinstance(rule, cp.Constraint):
            raise InputError(
                f"{name} is a {type(rule).__name__}, not a cvxpy constraint. "
                "Return comparisons such as [cp.norm(v.imbalance) <= 0.1]."
            )
        if not rule.is_dcp():
            raise InputError(f"{name} is not DCP: {rule}. {remedy}")


def require_continuous(program: cp.Problem) -> None:
    """Refuse integer variables, and the finite sets that cvxpy rewrites with them."""
    finite_sets = any(isinstance(rule, cp.FiniteSet) for rule in program.constraints)
    if finite_sets or program.is_mixed_integer():
        raise InputError(
            "An integer variable or a FiniteSet is not convex. Relax it to an interval."
        )


def scatter(values: cp.Expression, positions: np.ndarray | None, size: int) -> cp.Expression:
    """A vector of `size` with `values` at `positions` and zeros elsewhere."""
    if positions is None or len(positions) == size:
        return values
    return sparse.eye_array(size, format="csc")[:, positions] @ values
