"""Passes over a tall matrix in blocks of rows that stay in cache, so that it is never copied."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cvxcausal.problems.inputs import Array

BLOCK_CELLS = 2**17


def sum_blocks(work: Callable[[slice], Any], matrix: Array) -> Any:
    """Add up ``work(rows)`` over the blocks of `matrix`, always in the same order."""
    n_rows, n_columns = matrix.shape
    height = max(BLOCK_CELLS // max(n_columns, 1), 1024)
    if n_rows <= 2 * height:
        return work(slice(None))
    blocks = (slice(top, top + height) for top in range(0, n_rows, height))
    return reduce(np.add, map(work, blocks))


def gram(block: Array, weights: Array) -> Array:
    """``block' diag(weights) block``, for nonnegative weights."""
    rooted = block * np.sqrt(weights)[:, None]
    return rooted.T @ rooted  # NumPy sees the symmetry and does half the work


def sample_rows(n_rows: int, n_columns: int) -> NDArray[np.intp] | None:
    """Rows enough to estimate a covariance matrix, or None if that would save little."""
    size = max(2000, 25 * n_columns, n_rows // 32)
    if n_rows < 4 * size:
        return None
    # Golden-ratio jitter within even strides cannot resonate with a sort order or a period.
    steps = np.arange(size)
    return ((steps + steps**2 * 0.6180339887498949 % 1) * (n_rows / size)).astype(np.intp)


def hessian_cost(matrix: Array) -> float:
    """About how many matrix-vector passes `gram` is worth; 0 where Python's overhead dominates."""
    return 2 + matrix.shape[1] / 25 if matrix.size > 2 * BLOCK_CELLS else 0.0
