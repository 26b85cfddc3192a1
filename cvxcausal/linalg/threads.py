"""How the cores are used: our own threads work on blocks of rows, and BLAS gets one thread.

BLAS gains little from threads on thin blocks and small systems. It loses much when the machine is
busy, or when NumPy's and SciPy's copies of it take turns, because idle workers spin.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import OpenBLASController, get_cached_controller

MOST_THREADS = 8

_lock = threading.Lock()
_callers = 0
_process_limits: dict[str, tuple[Any, int]] = {}
_borrowed = contextvars.ContextVar("borrowed", default=0)


@contextmanager
def one_blas_thread() -> Iterator[int]:
    """Hold BLAS and OpenMP to one thread, and yield how many BLAS was allowed just before.

    Calls may nest, and overlap across threads. ``threadpool_limits`` may not overlap, because a
    caller that finds the limit at one puts it back to one. Here each thread restores its own
    limits, and the last caller to leave restores those of the process.
    """
    global _callers
    own_limits: dict[str, tuple[Any, int]] = {}
    allowed = MOST_THREADS
    try:
        with _lock:
            _callers += 1
            for library in get_cached_controller().lib_controllers:
                threads = library.get_num_threads() or 1
                if library.user_api == "blas":
                    allowed = min(allowed, threads)
                if threads > 1:
                    saved = own_limits if _limit_is_per_thread(library) else _process_limits
                    saved.setdefault(library.filepath, (library, threads))
                    _set_limit(library, 1)
        yield allowed
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                own_limits.update(_process_limits)
                _process_limits.clear()
            for library, threads in own_limits.values():
                _set_limit(library, threads)


def _limit_is_per_thread(library: Any) -> bool:
    if library.internal_api == "openblas":
        return library.threading_layer == "openmp"
    return library.internal_api in ("openmp", "mkl") and library.prefix != "vcomp"


def _set_limit(library: Any, threads: int) -> None:
    library.set_num_threads(threads)
    # Otherwise threadpoolctl would ignore every other thread from now on.
    OpenBLASController.clear_controlling_thread()


@contextmanager
def borrowed_threads() -> Iterator[None]:
    """Hold BLAS to one thread, and lend those that it was allowed to `in_each_thread`."""
    if _borrowed.get():
        yield
        return
    with one_blas_thread() as allowed:
        token = _borrowed.set(allowed)
        try:
            yield
        finally:
            _borrowed.reset(token)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a pool's threads do not survive a fork."""
    return ThreadPoolExecutor(MOST_THREADS - 1)


def in_each_thread(work: Callable[[], None]) -> None:
    """Run `work` here and in every other thread that can be borrowed, and wait for them all."""
    with borrowed_threads():
        pool, others = _pool(os.getpid()), range(_borrowed.get() - 1)
        # The context carries NumPy's error state.
        jobs = [pool.submit(contextvars.copy_context().run, work) for _ in others]
        work()
        for job in jobs:
            job.result()
