"""The balancing problem as users and solvers see it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import cvxpy as cp
import numpy as np
import pandas as pd

from cvxcausal.errors import InfeasibleError, InputError
from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.blocks import sample_pays
from cvxcausal.linalg.features import Features
from cvxcausal.problems.balancing import faces, multipliers, programs, resamples
from cvxcausal.problems.balancing.certificate import audit
from cvxcausal.problems.balancing.data import BalancingData
from cvxcausal.problems.balancing.divergence import Divergence, Link
from cvxcausal.problems.balancing.general import kkt
from cvxcausal.problems.balancing.general.dispersion import Dispersion
from cvxcausal.problems.balancing.oracle import BalancingOracle
from cvxcausal.problems.balancing.penalties import penalty_of
from cvxcausal.problems.balancing.solution import assemble, described, dual_point
from cvxcausal.problems.base import Problem
from cvxcausal.problems.conditioning import checked_moments, term_sds
from cvxcausal.problems.infeasibility import Feasibility
from cvxcausal.problems.inputs import (
    as_ridge,
    as_shares,
    as_tolerance,
    as_vector,
    read_features,
    read_only,
    require,
)
from cvxcausal.problems.program import Answer, Program, RowScaling
from cvxcausal.problems.results import Certificate, Solution, Stats, updated
from cvxcausal.problems.terms import SLIGHT_IMBALANCE, UserTerms, scatter


class Balancing(Problem):
    """Minimise ``sum q f(w / q)`` subject to ``|C'w - m| <= tolerance`` and ``sum w = 1``.

    The Lagrangian is ``sum q f(w / q) - theta'(C - m)'w - nu (sum w - 1)``, so that ``theta[j]`` is
    the derivative of the optimal value in ``m[j]``. A subclass sets `divergence`, which is ``f``.

    Parameters
    ----------
    features : array_like, DataFrame, SciPy sparse array or Features of shape (n, p)
        ``C``. A float64 array is not copied, so leave it unchanged while the problem is in use.
    target : array_like, Series or mapping of length p
        ``m``. This and the other vectors are matched by label where both sides have labels.
    base_weights : array_like or Series of length n, optional
        ``q``, on any scale. A row with base weight 0 gets weight 0.
    tolerance : float or array_like of length p
        In the features' raw units. ``inf`` frees a term.
    bounds : (float, float), default (0, inf)
        Limits on ``w / q``, with both summing to 1.
    constraints, penalty : callable, optional
        Functions of ``v`` that return cvxpy constraints (a list, or a dict to name them) and a
        convex scalar. ``v.weights`` is ``w`` and ``v.imbalance`` is ``C'w - m`` in SDs;
        ``v.features``, ``v.target``, ``v.base_weights`` and ``v.names`` are constants, and
        ``v.variable(name, shape)`` is a variable of your own that they share. They add to
        `tolerance`, so pass ``tolerance=np.inf`` to leave the imbalance to them.
    objective : callable, optional
        A function of ``v`` whose convex scalar replaces the divergence.
    ridge : float or array_like of length p, optional
        Where it is positive, a term may exceed its tolerance, and ``excess**2 / (2 * ridge)`` joins
        the objective, with the excess in SDs.
    divergence : Divergence, optional
        In place of the class's own.
    names : sequence of length p, optional
        What messages call the terms. By default, the features' columns.
    scale : array_like of length p, optional
        The SDs for ``v.imbalance``, the reported imbalance and `min_tolerance`. By default, the
        features' own under the base weights, and 1 for a constant. A large one loosens no check.

    Attributes
    ----------
    data : BalancingData
        The checked arrays that its programs, its oracle and its certificate share.
    """

    divergence: Divergence
    #: Whether the divergence's conjugate certifies an answer. If not, the conic form does.
    _is_smooth = True

    def __init__(
        self,
        features: Any,
        target: Any,
        base_weights: Any = None,
        tolerance: Any = 0.0,
        bounds: tuple[float | None, float | None] | None = None,
        constraints: Callable[[Any], Any] | None = None,
        penalty: Callable[[Any], Any] | None = None,
        *,
        objective: Callable[[Any], Any] | None = None,
        ridge: Any = None,
        divergence: Divergence | None = None,
        names: Any = None,
        scale: Any = None,
    ) -> None:
        self.divergence = divergence or getattr(self, "divergence", None)  # type: ignore[assignment]
        if objective is not None:
            self.divergence = Dispersion()
        if not isinstance(self.divergence, Divergence):
            raise InputError(
                f"divergence is {self.divergence!r}. Pass an instance of a Divergence subclass or "
                "an objective, or use a class such as EntropyBalancing."
            )
        features, rows, columns = read_features(features)
        n_rows, n_terms = features.shape
        self._names = columns if names is None else names
        if names is not None and len(names) != n_terms:
            raise InputError(f"names has {len(names)} entries for {n_terms} terms. Give one each.")
        base = as_shares(base_weights, "base_weights", n_rows, rows)
        target = as_vector(target, "target", n_terms, columns)
        tolerance = as_tolerance(tolerance, n_terms, columns)
        distances = np.empty(n_rows) if sample_pays(features.shape, features.n_stored) else None
        moments = checked_moments(features, base, rows, columns, distances)
        if np.count_nonzero(moments.constant):  # Its mean, found elsewhere, is off by rounding.
            same = moments.constant & (np.abs(target - moments.mean) <= 1e-12 * np.abs(target))
            target[same] = moments.mean[same]
        if scale is not None:
            scale = as_vector(scale, "scale", n_terms, columns)
            require(scale > 0, scale, "scale", "Every SD must be positive.", columns)
        sd, link, target = term_sds(moments), Link(self.divergence, bounds), read_only(target)
        scale = read_only(sd if scale is None else scale)
        data = BalancingData(
            all_features=features,
            row_labels=rows,
            term_labels=columns,
            features=features,
            base=base,
            moments=moments,
            distances=distances,
            target=target,
            tolerance=tolerance,
            sd=sd,
            scale=scale,
            link=link,
            terms=None,
            ridge=as_ridge(ridge, n_terms, columns),
        )
        self.n_rows, self._base, self._bounds = n_rows, base, bounds
        self.data = data if base_weights is None or base.all() else data.keeping(base > 0)
        if not (constraints is None and penalty is None and objective is None):
            vars(self).update(vars(self.with_terms(constraints, penalty, objective)))

    @property
    def features(self) -> Array:
        """``C``, of shape (n, p)."""
        return _dense(self.data.all_features)

    @property
    def target(self) -> Array:
        """``m``."""
        return self.data.target

    @property
    def base_weights(self) -> Array:
        """``q``, summing to 1."""
        return self._base

    @property
    def tolerance(self) -> Array:
        """Each term's tolerance, in raw units."""
        return self.data.tolerance

    @property
    def ridge(self) -> Array:
        """Each term's ridge, which is 0 where its tolerance is a hard limit."""
        return np.zeros(len(self.target)) if self.data.ridge is None else self.data.ridge

    @property
    def bounds(self) -> tuple[float, float]:
        """The limits on ``w / q``."""
        return self.data.link.low, self.data.link.high

    @property
    def scale(self) -> Array:
        """The SD in which each term's imbalance is reported."""
        return self.data.scale

    @cached_property
    def names(self) -> pd.Index | None:
        """The terms' names, if they have any."""
        return None if self._names is None else pd.Index(self._names, tupleize_cols=False)

    @property
    def terms(self) -> UserTerms | None:
        """The user's own objective, penalty and constraints, if any."""
        return self.data.terms

    @property
    def constants(self) -> dict[str, Any]:
        """What ``v`` holds beside its variables."""
        data = self.data
        return {
            "features": partial(_dense, data.all_features),
            "target": data.target,
            "base_weights": self._base,
            "names": list(range(len(data.target)) if self._names is None else self._names),
        }

    @property
    def n_coefficients(self) -> int:
        """How many numbers the conic programs hold."""
        return self.data.features.n_stored

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_rows:,} rows, {len(self.target):,} terms)"

    def with_tolerance(self, tolerance: Any) -> Self:
        """The same problem with another tolerance, without reading the data again."""
        tolerance = as_tolerance(tolerance, len(self.target), self.data.term_labels)
        return self.with_data(replace(self.data, tolerance=tolerance))

    def with_ridge(self, ridge: Any) -> Self:
        """The same problem with another ridge, without reading the data again."""
        ridge = as_ridge(ridge, len(self.target), self.data.term_labels)
        return self.with_data(replace(self.data, ridge=ridge))

    def with_terms(
        self,
        constraints: Callable[[Any], Any] | None = None,
        penalty: Callable[[Any], Any] | None = None,
        objective: Callable[[Any], Any] | None = None,
        context: Mapping[str, Any] | None = None,
        counts: Array | None = None,
    ) -> Self:
        """The same problem with these terms in place of any that it has.

        `context` holds further constants of ``v``. `counts` says how many people each row stands
        for in a resample, so that a term such as a cap on each weight holds for each of them.
        """
        typical = {"weights": self._base, "imbalance": np.full(len(self.target), SLIGHT_IMBALANCE)}
        constants = self.constants | dict(context or {})
        terms = UserTerms(constraints, penalty, typical, objective, counts=counts, **constants)
        other = self.with_data(replace(self.data, terms=terms))
        if objective is not None:
            other.divergence, other._is_smooth = Dispersion(), False
            other.data = replace(other.data, link=Link(other.divergence, self._bounds))
        return other

    def with_prices(self, prices: Array) -> Self:
        """The same problem, with ``prices @ weights`` added to its objective."""
        terms = self.terms or self.with_terms().terms
        return self.with_data(replace(self.data, terms=terms and terms.with_prices(prices)))

    def fresh(self) -> Self:
        return self.with_data(replace(self.data))

    def refusal(self, route: str) -> str | None:
        if not self._is_smooth and route == "oracle":
            return "an objective that is not a smooth divergence needs a conic solver"
        if self.terms is not None and self.terms.on_weights and route == "oracle":
            return "terms on v.weights need a conic solver"
        return None

    def primal(self, conditioning: bool = True) -> Program:
        return programs.primal(self.data, conditioning, price_rows=self._is_smooth)

    def plain_primal(self, conditioning: bool = True) -> Program:
        """The primal with no variables beyond the weights, the imbalance and the user's own."""
        return programs.primal(self.data, conditioning)

    def dual(self, conditioning: bool = True) -> Program:
        if self.terms is not None:
            return super().dual(conditioning)
        return programs.dual(self.data, conditioning)

    def program(self, form: str, conditioning: bool, scaling: RowScaling) -> Program:
        if not self._is_smooth:
            return super().program(form, conditioning, scaling)
        if form == "primal" and conditioning:
            return programs.primal(self.data, conditioning, scaling, price_rows=True)
        return self.primal(conditioning) if form == "primal" else self.dual(conditioning)

    def oracle(self) -> BalancingOracle:
        self._require("oracle")
        data = self.data
        return BalancingOracle(data, data.features, data.base, penalty_of(data))

    def presolved(self) -> Self:
        data = self.data
        while self._is_smooth and (narrower := faces.single_term_face(data)) is not None:
            data = narrower
        return self.with_data(data)

    def restated(self, solution: Solution | None, deadline: float = math.inf) -> Self | None:
        if not self._is_smooth:
            return None
        weights = None if solution is None else np.asarray(solution.weights)
        data = faces.general_face(self.data, weights, deadline)
        return None if data is None else self.with_data(data)

    def with_data(self, data: BalancingData) -> Self:
        """The same problem on other checked `data`."""
        return self if data is self.data else updated(self, data=data)

    def curvature(self, weights: Any) -> Array:
        """The derivative of each weight in its row's score ``nu + theta'(x - m)``.

        It is zero where a bound holds the weight. Influence functions are built from it.
        """
        data = self.data
        weights = as_vector(weights, "weights", len(self._base), data.row_labels)
        return data.scatter(multipliers.curvature(data, data.gather(weights)))

    def solve_resamples(
        self, solution: Solution, bases: Array, targets: Array, accuracy: float = 1e-6
    ) -> Array | None:
        """Solve many resamples of a small, exactly balanced problem at once, from its solution.

        Each row of `bases` and `targets` is a resample. Its row of the result holds certified
        weights, or NaN if it needs `solve`. None means that all of them do.
        """
        with np.errstate(all="ignore"):
            if not (self._is_smooth and resamples.suits(self.data, np.asarray(solution.weights))):
                return None
            theta = np.asarray(solution.multipliers)
            return resamples.solve_resamples(self.data, theta, bases, targets, accuracy)

    def certify(self, weights: Any, multipliers: Any = None, accuracy: float = 1e-6) -> Certificate:
        rows, columns = self.data.row_labels, self.data.term_labels
        weights = as_vector(weights, "weights", len(self._base), rows)
        if multipliers is not None:
            multipliers = as_vector(multipliers, "multipliers", len(self.target), columns)
        with np.errstate(all="ignore"):
            if not self._is_smooth:
                return self._judged(Answer(weights, multipliers), accuracy, settle=False)[0]
            data = self.presolved().data
            while (narrower := faces.general_face(data, weights)) is not None:
                data = narrower
            theta, prices = dual_point(data, Answer(weights, multipliers))
            return audit(data, weights, theta, accuracy, None, prices)[0]

    def solution(self, answer: Answer, stats: Stats, accuracy: float) -> Solution:
        data = self.data
        if self._is_smooth:
            return assemble(data, self._base, self._names, answer, stats, accuracy)
        certificate, answer = self._judged(answer, accuracy, settle=True)
        weights = kkt.without_noise(data, answer.weights, accuracy)
        return described(data, replace(answer, weights=weights), certificate, stats)

    def _judged(self, answer: Answer, accuracy: float, settle: bool) -> tuple[Certificate, Answer]:
        """Certify an answer without a smooth divergence. To `settle` is to break any ties."""
        return kkt.certified(self.primal(), self.data, answer, accuracy)

    def feasibility(self) -> Feasibility:
        """The built-in constraints alone, which can prove that no weights meet them."""
        data, keep = self.data, self._base > 0
        features = data.all_features if keep.all() else data.all_features.take_rows(keep)
        return Feasibility(
            features,
            self._base[keep],
            data.target,
            data.limit,
            data.scale,
            self.bounds,
            self.names,
            data.term_labels,
        )

    def min_tolerance(self) -> float:
        """The smallest tolerance in SDs, the same for every term that is not free, that solves.

        It is rounded up, is 0 if exact balance is possible, and ignores the user's own constraints.
        """
        return self.feasibility().min_tolerance()

    def check_feasible(self, explain: bool = True, deadline: float = math.inf) -> None:
        terms = self.terms
        if terms is None:
            return self.feasibility().check(explain, deadline=deadline)

        def rules(weights: cp.Expression, imbalance: cp.Expression) -> list[cp.Constraint]:
            size, rows = len(self._base), np.flatnonzero(self._base)
            weights = scatter(weights, rows, size) if terms.on_weights else cp.Variable(size)
            return list(terms.express(weights=weights, imbalance=imbalance).constraints.values())

        own = rules if terms.constrains else None
        self.feasibility().check(explain, own, terms.on_weights, deadline)
        if terms.penalises:  # The user's objective may be unbounded, or have a domain.
            try:
                super().check_feasible(explain, deadline)
            except InfeasibleError as error:
                error.direction = None  # The conic form's ray is no direction among the terms.
                raise


def _dense(features: Features) -> Array:
    return read_only(features.to_dense())
