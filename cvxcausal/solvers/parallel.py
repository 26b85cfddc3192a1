"""Run jobs on any joblib backend, with a progress bar."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from joblib import Parallel, delayed
from tqdm import tqdm

#: Seconds before a bar appears, so that quick calls print nothing.
PROGRESS_DELAY = 2

_lock, _saved_filters, _callers = threading.Lock(), ExitStack(), 0


@contextmanager
def kept_warning_filters() -> Iterator[None]:
    """Leave the warning filters as they were found, even when threads overlap.

    scikit-learn and pandas use ``catch_warnings``, and two threads inside it restore each other's
    temporary filters for good. So the first caller here saves the filters, and the last to leave
    restores them.
    """
    global _callers
    with _lock:
        if not _callers:
            _saved_filters.enter_context(warnings.catch_warnings())
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                _saved_filters.close()


def progress_bar(items: Iterable[Any] | None, total: int, shown: bool, label: str | None) -> tqdm:
    """A bar that appears only if the work takes a while, and then leaves no trace."""
    return tqdm(items, label, total, leave=False, disable=not shown, delay=PROGRESS_DELAY)


class _ParallelWithBar(Parallel):
    """Every backend calls `print_progress` as jobs finish, but not all can return a generator."""

    bar: tqdm

    def print_progress(self) -> None:
        self.bar.update(self.n_completed_tasks - self.bar.n)


@kept_warning_filters()
def run_in_parallel(
    function: Callable[..., Any],
    jobs: Iterable[tuple[Any, ...]],
    n_jobs: int | None = None,
    progress: bool = True,
    label: str | None = None,
) -> list[Any]:
    """Return ``[function(*job) for job in jobs]``, computed on joblib's active backend.

    The ``multiprocessing`` backend needs a `function` that the standard pickle can send.
    """
    calls = [delayed(function)(*job) for job in jobs]
    parallel = _ParallelWithBar(n_jobs)
    with progress_bar(None, len(calls), progress, label) as parallel.bar:
        return parallel(calls)
