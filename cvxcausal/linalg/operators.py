"""Matrices of features as operators, so that a sparse one never turns dense unseen."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from cvxcausal.linalg.arrays import Array, Index, Mask, smallest
from cvxcausal.linalg.blocks import (
    SMALL_CELLS,
    column_sums,
    gram,
    gram_cells,
    sum_blocks,
    weighted_sample,
)
from cvxcausal.linalg.memory import require_memory

Integer = int | np.integer
Selection = Index | Mask | slice


def require_dense(n_rows: Integer, n_columns: Integer, copies: int = 1) -> None:
    """Refuse dense matrices of this shape if the process could not hold them."""
    if n_rows * n_columns > SMALL_CELLS:
        what = f"A dense matrix of {n_rows:,} by {n_columns:,} terms"
        remedy = "Use fewer terms: drop interactions or moments, or merge factor levels."
        require_memory(8.0 * copies * int(n_rows) * int(n_columns), what, remedy)


class Features(ABC):
    """A matrix ``X`` of n rows and p terms, known through its products. It never changes.

    Attributes
    ----------
    shape : (int, int)
    n_stored : int
        How many of its cells are stored.
    is_dense : bool
        Whether every cell is stored, so that `to_dense` costs nothing.
    """

    shape: tuple[int, int]
    n_stored: int
    is_dense = False

    @abstractmethod
    def matvec(self, x: Array) -> Array:
        """``X @ x`` as a new array, for `x` of shape (p,) or (p, k)."""

    @abstractmethod
    def rmatvec(self, w: Any) -> Array:
        """``X.T @ w``, for `w` of shape (n,) or (n, k). A matrix may be sparse."""

    @abstractmethod
    def gram(self, w: Array) -> Array:
        """``X.T @ diag(w) @ X``."""

    @abstractmethod
    def squared(self) -> "Features":
        """The square of every cell."""

    @abstractmethod
    def row_norms(self, basis: Array) -> Array:
        """The squared norm of each row of ``X @ basis``."""

    @abstractmethod
    def column(self, j: Integer) -> Array:
        """One column. Do not write to it."""

    @abstractmethod
    def take_rows(self, index: Selection) -> "Features":
        """The rows at some positions, in a slice or under a mask."""

    @abstractmethod
    def take_columns(self, index: Selection) -> "Features":
        """The columns at some positions, in a slice or under a mask."""

    @abstractmethod
    def centred(self, centre: Array) -> "Features":
        """``X - centre``. Sparse columns stay sparse."""

    @abstractmethod
    def scale_rows(self, v: Array) -> "Features":
        """``diag(v) @ X``. Sparse columns stay sparse."""

    @abstractmethod
    def to_dense(self) -> Array:
        """All cells as an array, if memory allows. It may be a view: do not write to it."""

    @abstractmethod
    def to_matrix(self) -> Any:
        """An array, or a SciPy sparse array if most cells are zero."""

    @abstractmethod
    def as_part_sparse(self) -> "PartSparseFeatures":
        """The same matrix in the form in which matrices are joined."""

    def bordered_gram(self, w: Array, centre: Array | None = None) -> Array:
        """The `gram` of ``[1, X - centre]``. It may copy the matrix, so take it in blocks."""
        block = self if centre is None else self.centred(centre)
        inner = block.gram(w)
        product = np.empty((1 + len(inner), 1 + len(inner)))
        product[0, 0], product[1:, 1:] = w.sum(), inner
        product[0, 1:] = product[1:, 0] = block.rmatvec(w)
        return product

    def sampled(self, weights: Array, *rankings: Array | None) -> "tuple[Features, Array] | None":
        """The rows and weights of a `weighted_sample`, or None if there are few rows anyway."""
        drawn = weighted_sample(self.shape, weights, *rankings)
        return drawn and (self.take_rows(drawn[0]), drawn[1])

    def square_sums(self, w: Array) -> Array:
        """``w @ X**2``, which is the diagonal of `gram`."""
        return self.sum_blocks(lambda rows, block: block.squared().rmatvec(w[rows]))

    def extremes(self) -> Array:
        """Each column's least and greatest value, in two rows."""
        return np.array([(x.min(), x.max()) for x in map(self.column, range(self.shape[1]))]).T

    def sum_blocks(self, work: Callable[[slice, "Features"], Any], cells: int = SMALL_CELLS) -> Any:
        """Sum ``work(rows, X[rows])`` over blocks of rows that together cover the matrix."""
        return work(slice(None), self)


class DenseFeatures(Features):
    """A two-dimensional float array, which is not copied."""

    is_dense = True

    def __init__(self, values: Array) -> None:
        self.values, self.n_stored, self.shape = values, values.size, (len(values), values.shape[1])

    def matvec(self, x: Array) -> Array:
        return self.values @ x

    def rmatvec(self, w: Any) -> Array:
        return column_sums(w.T, self.values).T

    def gram(self, w: Array) -> Array:
        values = self.values
        require_dense(self.shape[1], self.shape[1], copies=3)
        if len(w) and smallest(w) < 0:
            return sum_blocks(lambda rows: (values[rows].T * w[rows]) @ values[rows], values)
        if values.size <= (cells := gram_cells(self.shape[1])):
            return gram(values, w)
        return sum_blocks(lambda rows: gram(values[rows], w[rows]), values, cells)

    def squared(self) -> Features:
        return DenseFeatures(self.values * self.values)

    def row_norms(self, basis: Array) -> Array:
        norms = np.empty(self.shape[0])

        def fill(rows: slice) -> int:
            block = self.values[rows] @ basis
            norms[rows] = np.einsum("ij,ij->i", block, block)
            return 0

        sum_blocks(fill, self.values)
        return norms

    def column(self, j: Integer) -> Array:
        return self.values[:, j]

    def take_rows(self, index: Selection) -> Features:
        values = self.values
        if isinstance(index, slice) or index.dtype == bool or not values.flags.forc:
            return DenseFeatures(values[index])
        # This is several times quicker than indexing, and keeps the order in memory.
        by_rows = values.flags.c_contiguous
        return DenseFeatures(values.take(index, 0) if by_rows else values.T.take(index, 1).T)

    def take_columns(self, index: Selection) -> Features:
        return DenseFeatures(self.values[:, index])

    def centred(self, centre: Array) -> Features:
        return DenseFeatures(self.values - centre)

    def scale_rows(self, v: Array) -> Features:
        return DenseFeatures(self.values * v[:, None])

    def to_dense(self) -> Array:
        return self.values

    def to_matrix(self) -> Array:
        return self.values

    def as_part_sparse(self) -> "PartSparseFeatures":
        nothing = sparse.csc_array((self.shape[0], 0))
        return PartSparseFeatures(self.values, nothing, np.zeros(self.shape[1], bool))

    def extremes(self) -> Array:
        return np.array([self.values.min(axis=0), self.values.max(axis=0)])

    def sum_blocks(self, work: Callable[[slice, Features], Any], cells: int = SMALL_CELLS) -> Any:
        if self.values.size <= cells:
            return work(slice(None), self)
        return sum_blocks(lambda rows: work(rows, self.take_rows(rows)), self.values, cells)


class PartSparseFeatures(Features):
    """The columns of `dense` and, where `is_sparse`, those of ``thin - carriers @ shifts``.

    The second term has low rank. It records centring, for which the carrier is a column of ones,
    without filling in the zeros of `thin`.
    """

    def __init__(
        self,
        dense: Array,
        thin: sparse.csc_array,
        is_sparse: Mask,
        carriers: Array | None = None,
        shifts: Array | None = None,
    ) -> None:
        self.dense, self.thin, self.is_sparse = dense, thin, is_sparse
        self.carriers = np.empty((len(dense), 0)) if carriers is None else carriers
        self.shifts = np.empty((0, thin.shape[1])) if shifts is None else shifts
        self.shape, self.n_stored = (len(dense), len(is_sparse)), dense.size + thin.nnz
        self._places = np.where(is_sparse, is_sparse.cumsum(), (~is_sparse).cumsum()) - 1

    def matvec(self, x: Array) -> Array:
        on_thin = x[self.is_sparse]
        product = self.thin @ on_thin
        product += self.dense @ x[~self.is_sparse]
        if len(self.shifts):
            product -= self.carriers.dot(self.shifts @ on_thin)
        return product

    def rmatvec(self, w: Any) -> Array:
        thin = self.thin.T @ w
        thin = thin.toarray() if sparse.issparse(thin) else thin
        return self._interleaved(self.dense.T @ w, thin - self.shifts.T @ (self.carriers.T @ w))

    def gram(self, w: Array) -> Array:
        require_dense(self.shape[1], self.shape[1], copies=3)
        product = np.empty((self.shape[1], self.shape[1]))
        product[:, ~self.is_sparse] = self.rmatvec(self.dense * w[:, None])
        product[~self.is_sparse] = product[:, ~self.is_sparse].T
        weighted = self.carriers * w[:, None]
        cross = self.thin.T @ weighted - self.shifts.T @ (self.carriers.T @ weighted) / 2
        cross = cross @ self.shifts
        inner = (self.thin.T @ _scaled_rows(self.thin, w)).toarray()
        product[np.ix_(self.is_sparse, self.is_sparse)] = inner - cross - cross.T
        return product

    def squared(self) -> Features:
        thin, (a, b) = self.thin.copy(), np.indices((len(self.shifts),) * 2).reshape(2, -1)
        shifts = self.shifts.T.repeat(np.diff(thin.indptr), axis=0)
        thin.data *= thin.data - 2 * (self.carriers[thin.indices] * shifts).sum(axis=1)
        pairs = self.carriers[:, a] * self.carriers[:, b], -self.shifts[a] * self.shifts[b]
        return PartSparseFeatures(self.dense**2, thin, self.is_sparse, *pairs)

    def row_norms(self, basis: Array) -> Array:
        on_thin = basis[self.is_sparse]
        full = np.c_[self.dense, self.carriers]
        on_dense: Any = basis[~self.is_sparse]
        on_full = np.r_[
            on_dense.toarray() if sparse.issparse(basis) else on_dense, -self.shifts @ on_thin
        ]
        paired = full @ (on_full @ on_full.T) + 2 * (self.thin @ (on_thin @ on_full.T))
        norms = np.einsum("ij,ij->i", paired, full)
        if sparse.issparse(basis):
            product = self.thin @ on_thin
            return norms + (product * product).sum(axis=1)
        # The rest is a sum over the pairs of nonzeros in each row, taken by their distance apart.
        inner, cells = on_thin @ on_thin.T, self.thin.tocsr().tocoo()
        first = np.arange(cells.nnz)
        for gap in range(self.shape[1]):
            first = first[first + gap < cells.nnz]
            first = first[cells.row[first] == cells.row[first + gap]]
            if not len(first):
                break
            pairs = cells.data[first] * cells.data[first + gap] * (2 if gap else 1)
            pairs *= inner[cells.col[first], cells.col[first + gap]]
            norms += np.bincount(cells.row[first], pairs, len(norms))
        return norms

    def column(self, j: Integer) -> Array:
        place = self._places[j]
        if not self.is_sparse[j]:
            return self.dense[:, place]
        values = 0.0 - self.carriers @ self.shifts[:, place]
        stored = slice(*self.thin.indptr[place : place + 2])
        values[self.thin.indices[stored]] += self.thin.data[stored]
        return values

    def extremes(self) -> Array:
        if np.ptp(self.carriers, axis=0).any() or not self.thin.shape[1]:
            return super().extremes()
        thin = np.c_[
            self.thin.min(axis=0).toarray().ravel(), self.thin.max(axis=0).toarray().ravel()
        ]
        dense = np.c_[self.dense.min(axis=0), self.dense.max(axis=0)]
        return self._interleaved(dense, thin - (self.carriers[0] @ self.shifts)[:, None]).T

    def take_rows(self, index: Selection) -> Features:
        dense, thin, carriers = self.dense[index], self.thin[index], self.carriers[index]
        return PartSparseFeatures(dense, thin, self.is_sparse, carriers, self.shifts)

    def take_columns(self, index: Selection) -> Features:
        is_sparse, places = self.is_sparse[index], self._places[index]
        dense, thin = self.dense[:, places[~is_sparse]], places[is_sparse]
        if not len(thin):
            return DenseFeatures(dense)
        shifts = self.shifts[:, thin]
        return PartSparseFeatures(dense, self.thin[:, thin], is_sparse, self.carriers, shifts)

    def centred(self, centre: Array) -> Features:
        dense = self.dense - centre[~self.is_sparse]
        carriers = np.c_[self.carriers, np.ones(self.shape[0])]
        shifts = np.vstack([self.shifts, centre[self.is_sparse]])
        return PartSparseFeatures(dense, self.thin, self.is_sparse, carriers, shifts)

    def scale_rows(self, v: Array) -> Features:
        dense, carriers = self.dense * v[:, None], self.carriers * v[:, None]
        thin = _scaled_rows(self.thin, v)
        return PartSparseFeatures(dense, thin, self.is_sparse, carriers, self.shifts)

    def to_dense(self) -> Array:
        require_dense(*self.shape)
        values = np.zeros(self.shape, order="F")
        values[:, ~self.is_sparse] = self.dense
        places = np.flatnonzero(self.is_sparse)
        for j in np.flatnonzero(self.shifts.any(axis=0)):
            values[:, places[j]] -= self.carriers @ self.shifts[:, j]
        values[self.thin.indices, places.repeat(np.diff(self.thin.indptr))] += self.thin.data
        return values

    def to_matrix(self) -> Any:
        if self.shifts.any() or self.thin.shape[1] <= self.dense.shape[1]:
            return self.to_dense()
        parts = sparse.hstack([sparse.csc_array(self.dense), self.thin], format="csc")
        return sparse.csr_array(parts[:, self._places + self.is_sparse * self.dense.shape[1]])

    def as_part_sparse(self) -> "PartSparseFeatures":
        return self

    def _interleaved(self, dense: Array, thin: Array) -> Array:
        joined = np.empty((self.shape[1], *dense.shape[1:]))
        joined[~self.is_sparse], joined[self.is_sparse] = dense, thin
        return joined


def _scaled_rows(thin: sparse.csc_array, v: Array) -> sparse.csc_array:
    return sparse.csc_array((thin.data * v[thin.indices], thin.indices, thin.indptr), thin.shape)
