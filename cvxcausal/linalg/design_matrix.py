"""An intercept beside combinations of centred features, without a copy of the features."""

import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from cvxcausal.linalg.arrays import Array, largest, smallest
from cvxcausal.linalg.blocks import SMALL_CELLS, gram_cells
from cvxcausal.linalg.features import (
    DenseFeatures,
    Features,
    Selection,
    join_columns,
    require_dense,
)
from cvxcausal.linalg.increments import Increments, Respond, is_worth_a_copy, raw_round_trip

#: A product with the raw columns may cancel by this factor. A Gram matrix loses its square.
SAFE_CANCELLATION = 2e3


class DesignMatrix:
    """The matrix ``D = [1, (features - centre) @ basis]``, known through its products.

    Large data are not copied: the basis is applied on the small side of each product. Only the
    columns of ``D`` that would lose their digits that way are computed once and stored. `size` is
    the typical distance of each feature from `centre`, by which that is judged. A large `basis`
    may be a SciPy sparse array.
    """

    _increments: Increments | None = None

    def __init__(self, features: Features, centre: Array, basis: Any, size: Array) -> None:
        self.features, self.centre, self.basis, self.size = features, centre, basis, size
        self.shape = (features.shape[0], 1 + basis.shape[1])

    @cached_property
    def _factors(self) -> tuple[Features, "_Lift | None"]:
        """``(M, L)`` with ``D = [1, M] @ L``, or ``(D, None)`` where ``D`` is small."""
        features, centre, basis = self.features, self.centre, self.basis
        if features.shape[0] * features.shape[1] <= SMALL_CELLS:
            return DenseFeatures(self.block(slice(None))), None
        if self._cancellation > SAFE_CANCELLATION:
            features, centre = features.centred(centre), 0 * centre
            stored = self.size**2 @ (basis * basis) > SAFE_CANCELLATION**2
            if stored.any():
                extra = DenseFeatures(features.matvec(as_array(basis[:, stored])))
                features = join_columns([features, extra])
                own = sparse.eye_array(len(stored), format="csr")[stored]
                both = sparse.vstack([sparse.csr_array(basis * ~stored), own], "csc")
                basis = both if sparse.issparse(basis) else both.toarray()
                centre = np.zeros(basis.shape[0])
        return features, _Lift.of(centre, basis)

    @cached_property
    def _cancellation(self) -> float:
        """By what factor a product with the raw columns cancels, at most."""
        squares = (np.abs(self.centre) + self.size) ** 2 @ (self.basis * self.basis)
        return float(squares.max(initial=1.0)) ** 0.5

    def for_search(self, goal: float) -> "DesignMatrix":
        """The same matrix, whose round trips at nearby points may err by `goal` to save time."""
        if not is_worth_a_copy(self.features) or self._cancellation > SAFE_CANCELLATION:
            return self
        sizes = np.where(self.size > 0, self.size, 1.0)
        if smallest(sizes) < 1e-15 or largest(sizes) > 1e15:  # Products must stay in range.
            return self
        other = copy.copy(self)
        gain = float((self.size**2 @ (self.basis * self.basis)).max(initial=1.0)) ** 0.5
        other._increments = Increments(self.features, self.centre, gain, goal)
        return other

    @property
    def error(self) -> float:
        """How far off the last round trip may have been."""
        return 0.0 if self._increments is None else self._increments.error

    def matvec(self, c: Array) -> Array:
        """``D @ c``, for a vector or a matrix `c`."""
        matrix, lift = self._factors
        if lift is None:
            return matrix.matvec(c)
        raw = lift.matrix @ c
        product = matrix.matvec(raw[1:])
        product += raw[0]
        return product

    def rmatvec(self, w: Array) -> Array:
        """``D.T @ w``, for a vector or a matrix `w`."""
        matrix, lift = self._factors
        if lift is None:
            return matrix.rmatvec(w)
        return lift.transposed @ np.concatenate([[w.sum(axis=0)], matrix.rmatvec(w)])

    def round_trip(self, c: Array, respond: Respond) -> tuple[Array, float]:
        """``D.T @ w`` for weights that depend on ``D @ c``, in one pass over the data.

        ``respond(rows, (D @ c)[rows])`` gives those rows' weights and a number. The sum of these
        numbers is returned too.
        """
        matrix, lift = self._factors
        if lift is None:
            values = matrix.to_dense()
            weights, number = respond(slice(None), values.dot(c))
            return weights.dot(values), number
        if self._increments is not None:
            return self._increments.round_trip(c, lift.matrix @ c, respond, lift.transposed.dot)
        totals = raw_round_trip(matrix, lift.matrix @ c, respond)
        return lift.transposed @ totals[1:], totals[0]

    def gram(self, w: Array) -> Array:
        """``D.T @ diag(w) @ D``."""
        matrix, lift = self._factors
        if lift is None:
            return matrix.gram(w)
        cells = gram_cells(matrix.shape[1])
        raw = matrix.sum_blocks(lambda rows, block: block.bordered_gram(w[rows]), cells)
        return lift.transposed @ raw @ lift.matrix

    def row_norms(self) -> Array:
        """The squared norm of each row of ``D``."""
        matrix, lift = self._factors
        if lift is None:
            return np.einsum("ij,ij->i", matrix.to_dense(), matrix.to_dense())
        shift, basis = as_array(lift.matrix[:1, 1:])[0], lift.matrix[1:, 1:]
        return matrix.row_norms(basis) + 2 * matrix.matvec(basis @ shift) + (1 + shift @ shift)

    def quadratic_forms(self, form: Array) -> Array:
        """``d @ form @ d`` for each row ``d`` of ``D``."""
        matrix, lift = self._factors
        if lift is None:
            return np.einsum("ij,ij->j", form.dot(matrix.to_dense().T), matrix.to_dense().T)
        form = (form + form.T) / 2
        forms = self.matvec(np.r_[form[0, 0], 2 * form[0, 1:]])
        values, vectors = np.linalg.eigh(form[1:, 1:])
        for sign in (1, -1):
            if (kept := sign * values > 0).any():
                basis = self.basis @ (vectors[:, kept] * np.sqrt(sign * values[kept]))
                part = DesignMatrix(self.features, self.centre, basis, self.size)
                forms += sign * (part.row_norms() - 1)
        return forms

    def for_many_products(self) -> "DesignMatrix":
        """The same matrix, stored if it is so wide that its basis costs as much as its rows."""
        if self.features.is_dense and self.shape[0] <= 20 * self.shape[1] and self._factors[1]:
            stored = copy.copy(self)
            stored._factors = DenseFeatures(self.block(slice(None))), None
            return stored
        return self

    def on_rows(self, rows: Selection) -> "DesignMatrix":
        """The same columns on some of the rows."""
        return DesignMatrix(self.features.take_rows(rows), self.centre, self.basis, self.size)

    def hats(self, w: Array, averaging: Any = None) -> tuple[Array, Array] | None:
        """``|d|**2`` and ``d @ gram(w) @ d`` for each row ``d``, if there is a quick way to them.

        The rows are those of ``D``, or of ``averaging @ D``.
        """
        return None

    def block(self, rows: Selection) -> Array:
        """Some rows of ``D``, as an array."""
        features = self.features.take_rows(rows)
        require_dense(features.shape[0], self.shape[1], copies=2)
        block = np.empty((features.shape[0], self.shape[1]), order="F")
        block[:, 0] = 1.0
        if features.is_dense:
            as_array(self.basis).T.dot((features.to_dense() - self.centre).T, out=block.T[1:])
        else:
            block[:, 1:] = features.centred(self.centre).matvec(as_array(self.basis))
        return block


class _Lift(NamedTuple):
    """The matrix ``[[1, -centre @ basis], [0, basis]]``, which is sparse if the basis is."""

    matrix: Any
    transposed: Any

    @classmethod
    def of(cls, centre: Array, basis: Any) -> "_Lift":
        if sparse.issparse(basis):
            top = [sparse.eye_array(1), sparse.csr_array((-centre @ basis)[None])]
            lift = sparse.block_array([top, [None, basis]], format="csr")
        else:
            lift = np.zeros((1 + basis.shape[0], 1 + basis.shape[1]))
            lift[0, 0], lift[0, 1:], lift[1:, 1:] = 1.0, -centre @ basis, basis
        return cls(lift, lift.T)


def as_array(matrix: Any) -> Array:
    """A basis as an array, if memory allows."""
    if isinstance(matrix, np.ndarray):
        return matrix
    require_dense(*matrix.shape)
    return matrix.toarray()
