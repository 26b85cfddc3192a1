"""Passes over a tall matrix in blocks of rows that stay in cache, so that it is never copied."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cvxcausal.linalg.arrays import Array, Index
from cvxcausal.linalg.threads import MOST_THREADS, in_each_thread

#: Up to this size Python's overhead matters more than the passes. Temporaries of this size are
#: also reused by the allocator, where larger ones are paged in afresh.
SMALL_CELLS = 2**16
#: From this size on, a pass is worth sharing among threads.
LARGE_CELLS = 2**18
_LONGEST_UNTHREADED = 10_000


def sum_blocks(work: Callable[[slice], Any], matrix: Array, cells: int = SMALL_CELLS) -> Any:
    """Sum ``work(rows)`` over blocks of `matrix`. Work that copies none can take more `cells`."""
    if matrix.size <= cells:
        return work(slice(None))
    count = 2 * -(-len(matrix) // (2 * max(cells // matrix.shape[1], 1024)))
    height = -(-len(matrix) // count)
    blocks = [slice(top, top + height) for top in range(0, len(matrix), height)]
    # The sum is grouped the same way for any number of threads, so its rounding is the same too.
    totals: list[Any] = [0] * MOST_THREADS
    parts = iter(range(MOST_THREADS))

    def take_parts() -> None:
        for part in parts:
            totals[part] = sum(map(work, blocks[part::MOST_THREADS]))

    if matrix.size > LARGE_CELLS:
        in_each_thread(take_parts)
    else:
        take_parts()
    return sum(totals)


def column_sums(weights: Any, block: Array) -> Array:
    """``weights @ block``. Only ``dot`` lets other threads run, but it copies a strided block."""
    return weights.dot(block) if block.flags.forc else weights @ block


def inner(a: Array, b: Array) -> float:
    """``a @ b``. BLAS would wake its threads for long vectors, which then spin against ours."""
    return float(a.dot(b) if len(a) <= _LONGEST_UNTHREADED else np.einsum("i,i", a, b))


def gram(block: Array, weights: Array) -> Array:
    """``block' diag(weights) block``, for nonnegative weights."""
    rooted = block * np.sqrt(weights)[:, None]
    return rooted.T.dot(rooted)  # NumPy sees the symmetry and does half the work


def gram_cells(n_columns: int) -> int:
    """The size of blocks whose Gram matrices are quick to add up, beside computing them."""
    return max(SMALL_CELLS, 2 * n_columns**2)


def hessian_cost(shape: tuple[int, ...], n_stored: int | None = None) -> float:
    """About how many passes `gram` and a solve are worth; 0 where Python's overhead dominates."""
    n_rows, n_columns = shape
    if n_rows * n_columns <= SMALL_CELLS:
        return 0.0
    n_stored = n_stored or n_rows * n_columns
    return 2 + n_stored / n_rows / 25 + n_columns**3 / (10 * (n_stored + 20 * n_rows))


def _even_sample(n_rows: int, size: int) -> Index:
    # Golden-ratio jitter within even strides cannot resonate with a sort order or a period.
    steps = np.arange(size, dtype=float)
    jitter = steps * steps * 0.6180339887498949
    jitter -= np.floor(jitter)
    return ((steps + jitter) * (n_rows / size)).astype(np.intp)


def sample_size(shape: tuple[int, ...]) -> int:
    """Enough rows to estimate a covariance matrix; 0 unless that is far fewer than all."""
    size = max(1500, 20 * shape[1], shape[0] // 32)
    return size if shape[0] >= 5 * size else 0


def sample_pays(shape: tuple[int, ...], n_stored: int) -> bool:
    """Whether a sample's Hessian costs less than one pass over all the rows."""
    return 0 < sample_size(shape) * hessian_cost(shape, n_stored) < shape[0]


def weighted_sample(
    shape: tuple[int, ...], weights: Array, *rankings: Array | None
) -> tuple[Index, Array] | None:
    """A sample of rows with weights of the same total, or None if there are few rows anyway.

    The rows at the top of each ranking are all in it, since an even sample can miss the few rows
    that hold much of the curvature.
    """
    if not (size := sample_size(shape)):
        return None
    rows, on_top = _even_sample(shape[0], size), np.zeros(shape[0], bool)
    place = -1 - size**2 // (3 * shape[0])  # This takes a third as many as the even sample.
    for ranking in rankings:
        if ranking is not None:
            on_top |= ranking > np.partition(ranking[rows], place)[place]
    top, rows = np.flatnonzero(on_top)[: 2 * size], rows[~on_top[rows]]
    own, standing_in = weights[top], weights[rows]
    standing_in *= (weights.sum() - own.sum()) / (standing_in.sum() or 1.0)
    return np.concatenate([top, rows]), np.concatenate([own, standing_in])
