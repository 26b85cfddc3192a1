"""Read many numeric columns at once, and keep those that need no closer look."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
import pandas as pd

from cvxcausal.data.columns.codes import may_hold_codes
from cvxcausal.data.columns.values import Numeric
from cvxcausal.linalg.arrays import Array, every
from cvxcausal.linalg.blocks import SMALL_CELLS
from cvxcausal.linalg.features import require_dense
from cvxcausal.problems.inputs import is_numpy_number

#: Sums of the squares of such values cannot overflow.
_ORDINARY = 1e140


def plain_numbers(columns: Sequence[pd.Series]) -> Iterator[Numeric]:
    """Give the columns whose numbers are finite and hide no codes. `read_column` reads the rest."""
    dtypes = [series.dtype for series in columns]
    is_number = map(is_numpy_number, dtypes)
    numeric, n_rows = list(compress(columns, is_number)), len(columns[0]) if columns else 1
    require_dense(n_rows, sum(dtype != np.float64 for dtype in dtypes))
    width = max(SMALL_CELLS // n_rows, 1)
    for first in range(0, len(numeric), width):
        batch = numeric[first : first + width]
        each = [np.asarray(series.values, np.float64) for series in batch]
        lines = np.array(each) if width > 1 else each[0][None]
        low, high = lines.min(axis=1), lines.max(axis=1)
        if not every(is_plain := np.maximum(-low, high) < _ORDINARY):
            lines, low, high = lines[is_plain], low[is_plain], high[is_plain]
        steps = _steps(lines, low, high)
        is_clear = ~may_hold_codes(lines, low, high, np.isnan(steps))
        for j, step in compress(zip(is_plain.nonzero()[0], steps, strict=True), is_clear):
            yield Numeric(batch[j].name, each[j], step)


def _steps(values: Array, low: Array, high: Array) -> Array:
    """Give the distance between each line's two values: 1 if it has one, and NaN if it has more."""

    def at_the_ends(part: Array) -> Array:
        return ((part == low[:, None]) | (part == high[:, None])).all(axis=1)

    # The first few values rule out most long lines.
    is_ruled_out = values.shape[1] > 1000 and not at_the_ends(values[:, :32]).any()
    two_valued = False if is_ruled_out else at_the_ends(values)
    return np.where(two_valued, high - low + (high == low), np.nan)
