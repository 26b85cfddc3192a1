"""Passes over a tall matrix in blocks of rows that stay in cache, so that it is never copied."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from cvxcausal.problems.inputs import Array

BLOCK_CELLS = 2**17
#: Below this, starting threads costs more than they save.
THREADED_CELLS = 2**20

_borrowing_threads = threading.Lock()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def sum_blocks(work: Callable[[slice], Any], matrix: Array) -> Any:
    """Add up ``work(rows)`` over the blocks of `matrix`.

    BLAS gains little from threads on thin blocks, and on a busy machine it loses much. So the
    blocks are shared among as many threads as BLAS is allowed, and it is held to one meanwhile.
    """
    n_rows, n_columns = matrix.shape
    height = max(BLOCK_CELLS // max(n_columns, 1), 1024)
    if n_rows <= 2 * height:
        return work(slice(None))
    blocks = [slice(top, top + height) for top in range(0, n_rows, height)]
    # The sum is grouped the same way for any number of threads, so its rounding is the same too.
    parts = [blocks[first::8] for first in range(min(8, len(blocks)))]

    def total(part: list[slice]) -> Any:
        return sum(map(work, part))

    if matrix.size < THREADED_CELLS or not _borrowing_threads.acquire(blocking=False):
        return sum(map(total, parts))
    try:
        threads = min((library.num_threads for library in _blas().lib_controllers), default=1)
        with _blas().limit(limits=1), ThreadPoolExecutor(threads) as pool:
            # The context carries NumPy's error state.
            jobs = [pool.submit(contextvars.copy_context().run, total, part) for part in parts]
            return sum(job.result() for job in jobs)
    finally:
        _borrowing_threads.release()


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
