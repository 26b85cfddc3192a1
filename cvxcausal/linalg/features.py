"""Build feature operators: from a matrix, a column at a time, or by joining others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from cvxcausal.linalg.arrays import Array, Index
from cvxcausal.linalg.operators import (
    DenseFeatures,
    Features,
    PartSparseFeatures,
    Selection,
    require_dense,
)

__all__ = [
    "DenseFeatures",
    "FeatureWriter",
    "Features",
    "PartSparseFeatures",
    "Selection",
    "as_features",
    "join_columns",
    "join_rows",
    "require_dense",
]

#: With fewer columns or cells than these, dense arithmetic is as fast as sparse.
LEAST_COLUMNS, LEAST_CELLS = 48, 2**19
#: The largest share of nonzeros in a sparse column. Centring such a column cancels no digits.
MOST_FILLED = 0.1


class FeatureWriter:
    """Collects features a column at a time, and keeps them sparse if that saves much."""

    def __init__(self, n_rows: int, n_columns: int, likely_dense: int = 0) -> None:
        self._n_rows, self._n_columns = n_rows, n_columns
        self._wide = n_columns >= LEAST_COLUMNS and n_rows * n_columns >= LEAST_CELLS
        # A wide matrix starts small and grows, since few of its columns may turn out dense.
        self._dense = self._allocated(max(16, likely_dense) if self._wide else n_columns)
        self._is_sparse: list[bool] = []
        self._rows: list[Index] = []
        self._values: list[Array] = []

    def write(self, values: Array) -> None:
        """Add a column."""
        if self._wide and np.count_nonzero(values) <= MOST_FILLED * self._n_rows:
            rows = np.flatnonzero(values)
            self.write_sparse(rows, values[rows])
        else:
            self._next_dense_column()[:] = values

    def write_sparse(self, rows: Index, values: Array | float) -> None:
        """Add a column that is zero except at the distinct positions `rows`."""
        if self._wide and len(rows) <= MOST_FILLED * self._n_rows:
            self._rows.append(rows)
            self._values.append(np.full(len(rows), values, float))
            self._is_sparse.append(True)
        else:
            self._next_dense_column()[rows] = values

    def features(self) -> Features:
        """The columns written so far."""
        dense = self._dense[:, : len(self._is_sparse) - len(self._rows)]
        if not self._rows:
            return DenseFeatures(dense)
        starts = np.cumsum([0, *map(len, self._rows)])
        parts = np.concatenate(self._values), np.concatenate(self._rows), starts
        thin = sparse.csc_array(parts, shape=(self._n_rows, len(self._rows)))
        thin.sort_indices()
        both = PartSparseFeatures(dense, thin, np.array(self._is_sparse))
        return both if thin.shape[1] > dense.shape[1] else DenseFeatures(both.to_dense())

    def _allocated(self, n_columns: int) -> Array:
        require_dense(self._n_rows, n_columns)
        return np.zeros((self._n_rows, n_columns), order="F")

    def _next_dense_column(self) -> Array:
        place = len(self._is_sparse) - len(self._rows)
        if place == self._dense.shape[1]:
            full = self._dense
            self._dense = self._allocated(min(4 * place, self._n_columns - len(self._rows)))
            self._dense[:, :place] = full
        self._is_sparse.append(False)
        return self._dense[:, place]


def as_features(values: Any) -> Features:
    """Wrap a matrix: an array (not copied if it is float64), SciPy sparse, or `Features`."""
    if isinstance(values, Features):
        return values
    if not sparse.issparse(values):
        return DenseFeatures(np.asarray(values, float))
    writer, columns = FeatureWriter(*values.shape), sparse.csc_array(values, dtype=float, copy=True)
    columns.sum_duplicates()
    for start, stop in zip(columns.indptr[:-1], columns.indptr[1:], strict=True):
        writer.write_sparse(columns.indices[start:stop], columns.data[start:stop])
    return writer.features()


def join_columns(blocks: Sequence[Features]) -> Features:
    """Put matrices with the same rows side by side."""
    if len(blocks) == 1:
        return blocks[0]
    parts = [block.as_part_sparse() for block in blocks]
    require_dense(blocks[0].shape[0], sum(part.dense.shape[1] for part in parts))
    dense = np.hstack([part.dense for part in parts])
    if all(block.is_dense for block in blocks):
        return DenseFeatures(dense)
    return PartSparseFeatures(
        dense,
        sparse.hstack([part.thin for part in parts], format="csc"),
        np.concatenate([part.is_sparse for part in parts]),
        np.hstack([part.carriers for part in parts]),
        block_diag(*(part.shifts for part in parts)),
    )


def join_rows(blocks: Sequence[Features]) -> Features:
    """Stack matrices with the same columns. A column that is sparse in any block stays sparse."""
    if len(blocks) == 1:
        return blocks[0]
    n_rows = sum(block.shape[0] for block in blocks)
    if all(block.is_dense for block in blocks):
        require_dense(n_rows, blocks[0].shape[1])
        return DenseFeatures(np.concatenate([block.to_dense() for block in blocks]))
    parts = [block.as_part_sparse() for block in blocks]
    is_sparse = np.any([part.is_sparse for part in parts], axis=0)
    require_dense(n_rows, np.count_nonzero(~is_sparse))
    if not is_sparse.any():
        return DenseFeatures(np.vstack([part.dense for part in parts]))
    dense, thin, shifts = [], [], []
    for part in parts:
        moved = is_sparse[~part.is_sparse]
        dense.append(part.dense[:, ~moved])
        order = np.argsort(np.argsort(part.is_sparse[is_sparse], kind="stable"))
        cells = sparse.hstack([sparse.csc_array(part.dense[:, moved]), part.thin], format="csc")
        thin.append(cells[:, order])
        shifts.append(np.pad(part.shifts, ((0, 0), (moved.sum(), 0)))[:, order])
    carriers = block_diag(*(part.carriers for part in parts))
    stacked = sparse.vstack(thin, format="csc")
    return PartSparseFeatures(np.vstack(dense), stacked, is_sparse, carriers, np.vstack(shifts))
