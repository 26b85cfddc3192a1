"""Clocks and tables."""

import contextlib
import os
import warnings
from time import perf_counter, sleep

from threadpoolctl import threadpool_limits


def timed(call, budget=1.0):
    """The least seconds that `call` takes, and its result, repeating it for `budget` seconds.

    There are at least three calls, unless they would take more than six times the budget.
    """
    sleep(0.15)  # the last contestant's BLAS threads spin for a while
    spent = []
    while sum(spent) < budget or (len(spent) < 3 and spent[0] < 2 * budget):
        began = perf_counter()
        result = call()
        spent.append(perf_counter() - began)
    return min(spent), result


def timed_at_best_threads(call, budget=1.0):
    """The better of one BLAS thread and all of them."""
    runs = []
    for threads in (1, os.cpu_count()):
        with threadpool_limits(threads):
            runs.append(timed(call, budget))
    return min(runs, key=lambda run: run[0])


def or_none(method, *arguments):
    """A peer's answer, or None if it raises."""
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        return method(*arguments)
    return None


def seconds(value):
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def times(ratio):
    return f"{ratio:,.0f}x" if ratio >= 20 else f"{ratio:.1f}x"


def print_table(title, header, rows):
    """Print Markdown, a row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_frame(title, frame, digits=3):
    flat = frame.round(digits).reset_index(names=[f"{n}" for n in range(frame.index.nlevels)])
    header = [""] * frame.index.nlevels + list(frame.columns)
    print_table(title, header, flat.itertuples(index=False))
