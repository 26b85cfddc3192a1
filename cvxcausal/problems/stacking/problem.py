"""What all stacking problems share: inputs, constraints and the certificate."""

from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd

from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.blocks import sum_blocks
from cvxcausal.linalg.features import as_features
from cvxcausal.linalg.memory import require_memory
from cvxcausal.problems.base import Point, Problem
from cvxcausal.problems.conditioning import checked_moments, resistant_sds, term_sds
from cvxcausal.problems.conic.auxiliary import solve_auxiliary
from cvxcausal.problems.conic.units import residual_unit
from cvxcausal.problems.infeasibility import Feasibility
from cvxcausal.problems.inputs import (
    Table,
    align_rows,
    as_matrix,
    as_shares,
    as_tolerance,
    as_vector,
    labelled,
    require,
    require_finite,
)
from cvxcausal.problems.program import Answer, Program, RowScaling
from cvxcausal.problems.proximal import Simplex
from cvxcausal.problems.results import Certificate, Solution, Stats, frozen_duals
from cvxcausal.problems.stacking import programs
from cvxcausal.problems.stacking.constraints import (
    CandidateImbalance,
    ConstrainedStep,
    WeightConstraints,
)
from cvxcausal.problems.stacking.oracle import Loss, ScoreMatrix, StackingOracle
from cvxcausal.problems.terms import SLIGHT_IMBALANCE, UserTerms


class StackingSolution(Solution):
    """The simplex has an interior, so the multipliers exist, and the gradient fixes them."""

    multipliers_unique = dual_attained = True
    boundary_terms = ()

    def prices(self) -> dict[str, tuple[Any, str]]:
        balance = self.duals.get("balance")
        rise, fall = "rise in the loss per unit of", "fall in the loss per unit of"
        return {
            "nonnegative": (self.multipliers, f"{rise} weight forced on the candidate"),
            "total": (self.duals["total"], f"{fall} total weight"),
            "balance": (balance, f"{rise} imbalance demanded, in the term's own units"),
            "tolerance": (
                None if balance is None else abs(balance),
                f"{fall} the term's tolerance, in its own units",
            ),
            "exact": (None, "these terms are priced by balance"),
        }


class Stacking(Problem):
    """Minimise the mean loss of a mixture of candidates over the simplex.

    The multipliers are those of ``w >= 0``: how fast the loss would rise if an unused candidate
    were given weight. A subclass sets `loss`, which by default is applied to ``P w - A``.

    Parameters
    ----------
    predictions : array_like or DataFrame of shape (n, k)
        Each candidate's out-of-fold probability of treatment; 0 and 1 are valid. A float64 array
        is not copied, so leave it unchanged while the problem is in use.
    treatment : array_like or Series of length n
        0 or 1. For more levels, pass ones, with the probabilities of the observed levels.
    sample_weights : array_like or Series of length n, optional
    constraints, penalty : callable, optional
        Functions of ``v`` that return cvxpy constraints (a list, or a dict to name them) and a
        convex scalar. ``v.weights`` is ``w`` and ``v.names`` lists the candidates. With `features`
        there is also ``v.imbalance``, in SDs.
    features : array_like or DataFrame of shape (n, p), optional
        Terms ``c(X)``, whose overlap-weighted imbalance ``mean((A - P w) c(X))`` the certificate
        then reports.
    tolerance : float or array_like of length p, optional
        A limit on that imbalance, in raw units. ``solution.duals["balance"]`` prices it: the loss
        falls by its absolute value per unit of tolerance.
    """

    loss: Loss
    oracle_type = StackingOracle

    def __init__(
        self,
        predictions: Any,
        treatment: Any,
        sample_weights: Any = None,
        constraints: Callable[[Any], Any] | None = None,
        penalty: Callable[[Any], Any] | None = None,
        *,
        features: Any = None,
        tolerance: Any = None,
    ) -> None:
        table = as_matrix(predictions, "predictions")
        n_rows, n_candidates = table.values.shape
        # A step holds a few copies of the Hessian, or with constraints a cvxpy program as large.
        is_plain = constraints is None and penalty is None and tolerance is None
        require_memory(
            16 * table.values.size + (48 if is_plain else 500) * n_candidates**2,
            f"A stack of {n_candidates:,} candidates on {n_rows:,} rows",
            "Pass fewer candidates, with one column for each and one row for each unit.",
        )
        self.predictions, self.n_rows, self._candidates = table.values, n_rows, table.columns
        treated = as_vector(treatment, "treatment", n_rows, table.rows, finite=False)
        self._check(table, treated)
        shares = as_shares(sample_weights, "sample_weights", n_rows, table.rows)

        self._balance, typical = None, {"weights": np.full(n_candidates, 0.5)}
        if features is not None:
            self._balance = _read_balance(table, treated, shares, features, tolerance)
            typical["imbalance"] = np.full(len(self._balance.scale), SLIGHT_IMBALANCE)
        elif tolerance is not None:
            raise InputError("tolerance limits the imbalance of features. Pass features= too.")
        self.terms = None
        if constraints is not None or penalty is not None:
            names = list(range(n_candidates) if table.columns is None else table.columns)
            self.terms = UserTerms(constraints, penalty, typical, names=names)

        keep = slice(None) if sample_weights is None or shares.all() else shares > 0
        self._rows, self._notes = self._prepare(table.values[keep], treated[keep], shares[keep])

    def _check(self, table: Table, treatment: Array) -> None:
        """Refuse predictions and labels that the loss cannot take."""
        # Read as integers, the doubles in [0, 1] are the lowest: NaN and negatives come after 1.
        values, rows, columns = table
        if values.view(np.uint64).max() > np.float64(1).view(np.uint64):
            require_finite(values, "predictions", rows, columns)
            remedy = "Pass probabilities in [0, 1], not logits or percentages."
            require((values >= 0) & (values <= 1), values, "predictions", remedy, rows, columns)
        remedy = "Code it as 1 for treated and 0 for control."
        require((treatment == 0) | (treatment == 1), treatment, "treatment", remedy, rows)

    def _prepare(
        self, predictions: Array, treatment: Array, shares: Array
    ) -> tuple[ScoreMatrix, tuple[str, ...]]:
        """Each row's score under each candidate, and notes on any change to the predictions."""
        return ScoreMatrix(predictions, treatment, shares), ()

    def combine(self, predictions: Any, weights: Any) -> Array:
        """The stack's probability of treatment, from the candidates' (n, k) `predictions`."""
        table = as_matrix(predictions, "predictions")
        weights = as_vector(weights, "weights", table.values.shape[1], table.columns)
        return self._mix(table.values, weights)

    def _mix(self, predictions: Array, weights: Array) -> Array:
        return (predictions @ weights).clip(0, 1)

    def __repr__(self) -> str:
        return "{}({:,} rows, {:,} candidates)".format(type(self).__name__, *self.predictions.shape)

    @property
    def _on_simplex_alone(self) -> bool:
        return self.terms is None and (self._balance is None or not len(self._balance.held))

    def _constraints(self) -> WeightConstraints:
        return WeightConstraints(self.predictions.shape[1], self._balance, self.terms)

    @property
    def n_coefficients(self) -> int:
        return self._rows.matrix.size

    def program(self, form: str, conditioning: bool, scaling: RowScaling) -> Program:
        return self.primal(conditioning) if form == "primal" else self.dual(conditioning)

    def primal(self, conditioning: bool = True) -> Program:
        return programs.primal(self._rows, self.loss, self._constraints(), conditioning)

    def dual(self, conditioning: bool = True) -> Program:
        prices = cp.Variable(len(self._rows.shares))
        if self.terms is not None or self.loss.dual_expression(prices) is None:
            return super().dual(conditioning)
        return programs.dual(self._rows, self.loss, self._balance, conditioning)

    def oracle(self) -> StackingOracle:
        kink = Simplex() if self._on_simplex_alone else ConstrainedStep(self._constraints())
        return self.oracle_type(self._rows, self.loss, kink)

    def certify(self, weights: Any, multipliers: Any = None, accuracy: float = 1e-6) -> Certificate:
        size = self.predictions.shape[1]
        weights = as_vector(weights, "weights", size, self._candidates)
        if multipliers is not None:
            multipliers = as_vector(multipliers, "multipliers", size, self._candidates)
        with np.errstate(all="ignore"):
            return self._audit(self._evaluate(weights), multipliers, accuracy)[0]

    def _evaluate(self, weights: Array) -> Point:
        return self.oracle_type(self._rows, self.loss, Simplex()).evaluate(weights)

    def _audit(
        self, point: Point, multipliers: Array | None, accuracy: float
    ) -> tuple[Certificate, dict[str, Array]]:
        """The loss is convex, so it lies above its tangent plane, whose minimum is easy to find.

        The user's own variables come too, with the values at which they were checked.
        """
        weights, objective, gradient, *_ = point
        residuals = {"total": abs(weights.sum() - 1), "bounds": max(-weights.min(), 0.0)}
        if multipliers is not None:
            residuals["complementarity"] = max(
                np.abs(weights * multipliers).max(), -multipliers.min()
            )
        imbalance, own = None, {}
        if (balance := self._balance) is not None:
            raw = weights @ balance.imbalance
            excess = (np.abs(raw) - balance.tolerance) / balance.residual_scale
            residuals["balance"] = excess.max(initial=0)
            imbalance = labelled(raw / balance.scale, balance.labels, "imbalance")

        if not np.isfinite(gradient).all():
            gap = np.inf
        elif self._on_simplex_alone:
            gap = self.loss.gap(max(gradient @ weights - gradient.min(), 0.0))
            if multipliers is not None:
                residuals["stationarity"] = np.abs(gradient - gradient.min() - multipliers).max()
        else:
            constraints = self._constraints()
            # Pricing w >= 0 keeps the bound valid, and spoils it if the prices are too high.
            slope = gradient if multipliers is None else gradient - multipliers.clip(0)
            tangent = constraints.program(slope @ constraints.weights)
            residuals["own subproblem"], gap = solve_auxiliary(tangent).error, np.inf
            if np.isfinite(residuals["own subproblem"]):
                constraints.assign(weights)
                penalty, own = float(constraints.own.penalty.value), constraints.own.values()
                residuals["own constraints"] = constraints.own.violation()
                objective, gap = objective + penalty, gradient @ weights + penalty - tangent.value
        # A rare treatment makes every loss small, and the gap must then be small in proportion.
        gap_unit = max(float(residual_unit(1e-4, 10 * point.value)), 1e-4 * abs(objective))
        return Certificate.judge(accuracy, objective, gap, imbalance, residuals, gap_unit), own

    def solution(self, answer: Answer, stats: Stats, accuracy: float) -> Solution:
        weights, multipliers = answer.weights, answer.multipliers
        if abs(weights.sum() - 1) <= accuracy and weights.min() >= -accuracy:
            weights = weights.clip(0) / weights.clip(0).sum()
        if self.terms is None:
            weights = _shared_equally(weights, self.predictions)
        point = self._evaluate(weights)
        if (noise := (weights > 0) & (weights < 1e-9)).any():
            rounded = self._evaluate(np.where(noise, 0.0, weights) / (1 - weights[noise].sum()))
            # A tiny weight is no noise if a row depends on that candidate alone.
            if np.abs(rounded.gradient - point.gradient).max() <= accuracy:
                point, weights = rounded, rounded.x
        duals = {"total": -(point.gradient @ weights), **answer.duals}
        if multipliers is None and self._on_simplex_alone:
            multipliers = point.gradient - point.gradient.min()
        certificate, own = self._audit(point, multipliers, accuracy)
        if multipliers is None:
            multipliers = np.full(len(weights), np.nan)
        elif certificate.ok:
            multipliers = np.where(multipliers < weights, 0.0, multipliers)
        duals["nonnegative"] = labelled(multipliers, self._candidates, "multipliers")
        if self._balance is not None:
            prices = duals.get("balance", np.zeros(len(self._balance.scale)))
            duals["balance"] = labelled(prices, self._balance.labels, "balance")
        return StackingSolution(
            labelled(weights, self._candidates, "weights"),
            duals["nonnegative"],
            frozen_duals(duals),
            certificate,
            stats,
            notes=self._notes,
            variables=frozen_duals(own),
        )

    def check_feasible(self, explain: bool = True, deadline: float = np.inf) -> None:
        if self._on_simplex_alone:
            return
        size, terms = self.predictions.shape[1], self.terms
        one = np.ones(1)
        balance = self._balance or CandidateImbalance(np.zeros((size, 1)), one, one, np.inf * one)

        def rules(weights: cp.Expression, imbalance: cp.Expression) -> list[cp.Constraint]:
            assert terms is not None
            return list(terms.express(weights=weights, imbalance=imbalance).constraints.values())

        Feasibility(
            as_features(balance.imbalance),
            np.full(size, 1 / size),
            0 * balance.scale,
            balance.tolerance,
            balance.scale,
            (0.0, np.inf),
            balance.labels,
            balance.labels,
            "candidate's imbalance",
        ).check(
            explain, rules if terms and terms.constrains else None, by_row=True, deadline=deadline
        )


def _read_balance(
    predictions: Table, treatment: Array, shares: Array, features: Any, tolerance: Any
) -> CandidateImbalance:
    if isinstance(features, pd.DataFrame | pd.Series) and predictions.rows is not None:
        features = align_rows(features, predictions.rows, "features")
    table = as_matrix(features, "features")
    if len(table.values) != len(shares):
        raise InputError(
            f"features has {len(table.values):,} rows and predictions has {len(shares):,}. "
            "Pass one row per unit in both."
        )
    scale = term_sds(checked_moments(as_features(table.values), shares, table.rows, table.columns))
    tolerance = as_tolerance(np.inf if tolerance is None else tolerance, len(scale), table.columns)

    def sums(rows: slice) -> Array:
        residuals = (treatment[rows, None] - predictions.values[rows]) * shares[rows, None]
        return residuals.T @ table.values[rows]

    resistant = np.minimum(scale, resistant_sds(as_features(table.values), shares))
    imbalance = sum_blocks(sums, table.values)
    return CandidateImbalance(imbalance, scale, resistant, tolerance, table.columns)


def _shared_equally(weights: Array, predictions: Array) -> Array:
    """Average the weights of identical candidates, among which the optimum is indifferent."""
    glimpse = predictions[:: max(len(predictions) // 64, 1)] + 0.0
    weights = weights.copy()
    alike: dict[bytes, list[list[int]]] = {}
    for candidate, column in enumerate(predictions.T):
        groups = alike.setdefault(glimpse[:, candidate].tobytes(), [])
        twins = next((g for g in groups if np.array_equal(predictions[:, g[0]], column)), None)
        if twins is None:
            groups.append([candidate])
        else:
            twins.append(candidate)
            weights[twins] = weights[twins].mean()
    return weights
