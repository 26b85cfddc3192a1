"""A balancing problem's checked data, on the rows that can carry weight."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from cvxcausal.linalg.arrays import Array, Index, Mask, every, largest
from cvxcausal.linalg.blocks import sample_pays
from cvxcausal.linalg.features import Features
from cvxcausal.linalg.independence import are_independent
from cvxcausal.linalg.moments import Moments, weighted_moments
from cvxcausal.linalg.whitening import DesignMatrix, Whitened, whiten
from cvxcausal.problems.balancing.divergence import Link
from cvxcausal.problems.conditioning import Coordinates, is_far, joint_basis
from cvxcausal.problems.results import updated
from cvxcausal.problems.terms import UserTerms

#: From this many terms on, it pays to work on some of them.
MANY_TERMS = 64


class Face(NamedTuple):
    """``(x - target) @ direction`` is `level` on the rows left, and less on the `dropped` ones."""

    direction: Array
    level: float
    dropped: Index


class Products(NamedTuple):
    """Some weights with their imbalance, and some multipliers with their scores.

    The terms marked `independent` are known to have no constant combination.
    """

    weights: Array
    imbalance: Array
    multipliers: Array
    scores: Array
    independent: Mask | bool = False


@dataclass(frozen=True, eq=False)
class BalancingData:
    """The arrays that the programs, the oracle and the certificate share.

    `features`, `base` and `moments` cover only the `rows` of `all_features` that are in play (None
    means all of them), so `base` can sum to less than 1. `sd` holds the terms' own SDs, and `scale`
    those in which imbalance is reported. On large data, `distances` rank the rows by how far out
    they lie, so that a sample can include the tails. A term with a positive `ridge` may exceed its
    tolerance, at a cost of ``excess**2 / (2 ridge)`` for an excess in `scale`.
    """

    all_features: Features
    row_labels: pd.Index | None
    term_labels: pd.Index | None
    features: Features
    base: Array
    moments: Moments
    distances: Array | None
    target: Array
    tolerance: Array
    sd: Array
    scale: Array
    link: Link
    terms: UserTerms | None
    rows: Index | None = None
    faces: tuple[Face, ...] = ()
    rewhitened: Whitened | None = None
    ridge: Array | None = None
    memo: dict[bytes, Any] = field(default_factory=dict, init=False)
    known: Products | None = field(default=None, init=False)

    def at_tolerance(self, tolerance: Array, known: Products | None = None) -> "BalancingData":
        """The problem at a tolerance that is 0 and inf on the same terms, without a ridge.

        It keeps what has been computed, and need not take the `known` products again.
        """
        other = updated(self, tolerance=tolerance, limit=tolerance, known=known)
        vars(other).pop("coordinates", None)
        return other

    def knows(self, weights: Array, multipliers: Array | None = None) -> bool:
        """Whether the `known` products are those of exactly these weights and multipliers."""
        if (known := self.known) is None:
            return False
        is_same = weights is known.weights or every(weights == known.weights)
        return is_same and (multipliers is None or every(multipliers == known.multipliers))

    def whitened(self, columns: Mask) -> Whitened:
        """Some terms, whitened under the base weights."""
        return whiten(
            self.features, self.base, columns, moments=self.moments, rough=True, sample=self.sample
        )

    @cached_property
    def sample(self) -> tuple[Features, Array] | None:
        """Some rows that stand for all, with their weights, if the data are tall enough."""
        features = self.features
        pays = sample_pays(features.shape, features.n_stored)
        return features.sampled(self.base, self.distances) if pays else None

    def flat_among(self, columns: Mask) -> Array:
        """The combinations of some terms that are constant."""
        terms = columns.nonzero()[0]
        is_known = every(~columns | (self.known is not None and self.known.independent))
        if is_known or are_independent(self.features, self.base, terms, self.moments):
            return np.empty((len(columns), 0))
        part = self.on_terms(terms) if len(columns) > MANY_TERMS + 2 * len(terms) else self
        if part is self:
            return self.whitened(columns).flat
        found = part.whitened(columns[terms]).flat
        flat = np.zeros((len(columns), found.shape[1]))
        flat[terms] = found
        return flat

    @cached_property
    def limit(self) -> Array:
        """The imbalance that each term can never exceed. A ridge makes it infinite."""
        if self.ridge is None:
            return self.tolerance
        return np.where(self.ridge > 0, np.inf, self.tolerance)

    @cached_property
    def loose(self) -> Index:
        """The terms that are not exact. A free one counts only if the user's terms may use it."""
        if not np.count_nonzero(self.limit):
            return np.zeros(0, np.intp)
        priced = np.isfinite(self.tolerance) | (self.terms is not None)
        return np.flatnonzero((self.limit > 0) & priced)

    @cached_property
    def exact(self) -> Whitened:
        """The terms that must balance exactly."""
        return self.rewhitened or self.whitened(self.limit == 0)

    @cached_property
    def coordinates(self) -> Coordinates:
        """The conditioned terms."""
        return Coordinates.of(self.exact, self.loose, self.tolerance, self.sd)

    @cached_property
    def basis(self) -> Any:
        """The basis of `coordinates`, which here is sparse if it is large."""
        return joint_basis(self.exact, self.loose, self.sd)

    def design(self, features: Features) -> DesignMatrix:
        """``[1, z]`` on some rows of the features."""
        return DesignMatrix(features, self.target, self.basis, self.sd)

    def loose_coordinates(self) -> sparse.csr_array:
        """The matrix from the imbalance, in `scale`, to ``z``. It is zero on the exact terms."""
        loose, places = self.loose, self.exact.rank + np.arange(len(self.loose))
        cells = (self.scale / self.sd)[loose], (places, loose)
        return sparse.csr_array(cells, self.basis.shape[::-1])

    @cached_property
    def largest_base(self) -> float:
        """The largest base weight."""
        return largest(self.base)

    @cached_property
    def mass(self) -> float:
        """The share of the base weight that is in play."""
        return float(self.base.sum()) if self.faces else 1.0

    @cached_property
    def lost_value(self) -> float:
        """What the rows forced to zero add to the objective, unless that is infinite."""
        if not self.faces:
            return 0.0
        with np.errstate(divide="ignore"):
            at_zero = float(self.link.divergence.value(np.zeros(1))[0])
        return (1 - self.mass) * at_zero if np.isfinite(at_zero) else 0.0

    @cached_property
    def is_far(self) -> bool:
        """Whether raw columns must be centred before any product, to keep their digits."""
        return is_far(self.target, self.sd, self.exact.basis)

    def imbalance(self, weights: Array, far: bool = False) -> Array:
        """``(features - target)' weights``, in raw units."""
        if not (far or self.is_far):
            if self.known is not None and self.knows(weights):
                return self.known.imbalance
            return self.features.rmatvec(weights) - weights.sum() * self.target
        return self.features.sum_blocks(lambda at, x: x.centred(self.target).rmatvec(weights[at]))

    def scores(
        self, multipliers: Array, row_prices: Array | None = None, far: bool = False
    ) -> Array:
        """Each row's score, before the intercept."""
        if far or self.is_far:
            scores = self.features.centred(self.target).matvec(multipliers)
        else:
            scores = self.features.matvec(multipliers) - self.target @ multipliers
        return scores if row_prices is None else scores + row_prices

    def gaps(self, rows: Index) -> Features:
        """Some of the user's rows, less the target."""
        return self.all_features.take_rows(rows).centred(self.target)

    def keeping(self, keep: Mask, direction: Array | None = None) -> "BalancingData":
        """The same problem on fewer rows: without zero base weights, or on a face of the hull."""
        rows, kept = np.arange(len(keep)) if self.rows is None else self.rows, np.flatnonzero(keep)
        features, base = self.features.take_rows(kept), self.base[kept]
        moments, faces = self.moments, self.faces
        distances = None if self.distances is None else self.distances[kept]
        if direction is not None:
            moments = weighted_moments(features, base)
            level = -float(np.where(direction, self.tolerance, 0.0) @ np.abs(direction))
            faces = (*faces, Face(direction, level, rows[~keep]))
        return replace(
            self,
            features=features,
            base=base,
            moments=moments,
            distances=distances,
            rows=rows[kept],
            faces=faces,
        )

    def on_terms(self, terms: Index) -> "BalancingData":
        """The problem for a solver that leaves the other terms free."""
        if len(terms) == len(self.target):
            return self
        mean, variance = self.moments.mean[terms], self.moments.variance[terms]
        return replace(
            self,
            term_labels=None,
            features=self.features.take_columns(terms),
            moments=self.moments._replace(mean=mean, variance=variance),
            target=self.target[terms],
            tolerance=self.tolerance[terms],
            sd=self.sd[terms],
            scale=self.scale[terms],
            ridge=None if self.ridge is None else self.ridge[terms],
        )

    def gather(self, values: Array) -> Array:
        """The entries of a per-row vector that are in play."""
        return values if self.rows is None else values[self.rows]

    def scatter(self, values: Array) -> Array:
        """A vector on all the user's rows, zero on those out of play."""
        if self.rows is None:
            return values
        full = np.zeros((self.all_features.shape[0], *values.shape[1:]))
        full[self.rows] = values
        return full
