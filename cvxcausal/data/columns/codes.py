"""Notice codes for missing values that were left among a column's numbers, such as -99."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.linalg.arrays import Array, Index, Mask

# What codebooks use: 7 to 9 and -1 to -9; 97, 9998, 99.9 and 99900; -88, 777 and 6666.
_USUAL_CODE = re.compile(r"[789]|-[1-9]|-?(9+[5-9]|99+\.9+|999+0+|88+|77+|666+)")
_MOST_CODES = 6
_SAMPLED_ROWS = 256
# A spike has at least this many rows, and a quantity at least this many distinct values.
_SPIKE_ROWS, _QUANTITY_VALUES = 3, 10
# Any value is suspect this far out, in ranges of the other values: as a spike, and alone.
_FAR_SPIKE, _FAR_ALONE = 5, 1000
# A gap is no accident if this many rows should have fallen in it.
_ROWS_EXPECTED = 20


def missing_code_cautions(series: pd.Series, values: Array) -> list[str]:
    """Write a sentence if a column's extreme values look like codes for missing.

    `values` are the numbers that `series` was read as, with NaN where it is missing.
    """
    ends = np.fmin.reduce(values, keepdims=True), np.fmax.reduce(values, keepdims=True)
    if series.dtype.kind == "b" or not may_hold_codes(values[None], *ends, np.ones(1, bool))[0]:
        return []
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    n_low, n_high = _count_codes(distinct, counts)
    if n_low + n_high == 0:
        return []
    last = len(distinct) - n_high - 1

    def shown(position: int) -> str:
        return _as_text(series.iloc[int((values == distinct[position]).argmax())])

    codes = [*range(n_low), *range(last + 1, len(distinct))]
    n_rows = counts[codes].sum()
    return [
        f"Column {series.name!r} has {' or '.join(map(shown, codes))} on {n_rows:,} "
        f"row{'s' if n_rows > 1 else ''}, and otherwise runs from {shown(n_low)} to {shown(last)}. "
        "That was used as a number: if it is a code for missing, replace it with NaN."
    ]


def may_hold_codes(lines: Array, low: Array, high: Array, among: Mask) -> Mask:
    """Mark the lines `among` these that their extremes and a few entries do not clear.

    Only those need sorting, which is slow.
    """
    ends = zip(among.tolist(), low.tolist(), high.tolist(), strict=True)
    is_usual = [is_in and (_is_usual_code(a) or _is_usual_code(b)) for is_in, a, b in ends]
    is_suspect = np.array(is_usual, bool)
    # Any other code leaves all the rest of its line within this reach of the far end.
    reach = high / (_FAR_SPIKE + 1) - low / (_FAR_SPIKE + 1)
    some = lines[:, :: max(lines.shape[1] // _SAMPLED_ROWS, 1)]
    is_spread = ((some >= (low + reach)[:, None]) & (some <= (high - reach)[:, None])).any(axis=1)
    for j in (among & ~(is_suspect | is_spread)).nonzero()[0].tolist():
        inner = some[j][(some[j] > low[j]) & (some[j] < high[j])]
        if len(inner) and inner.max() < (top := low[j] + reach[j]):
            n_far = np.count_nonzero(lines[j] >= top)
            is_suspect[j] = n_far == np.count_nonzero(lines[j] == high[j])
        elif len(inner):
            is_suspect[j] = inner.min() > high[j] - reach[j]
    return is_suspect


def _count_codes(distinct: Array, counts: Index) -> tuple[int, int]:
    """Count the codes at the low and the high end of the sorted `distinct` values."""
    n_low = n_high = 0
    # A code at one end inflates the range that judges the other, so each is judged again.
    for _ in range(2):
        stop = len(distinct) - max(n_high, int(abs(distinct[-1]) >= 97 and n_low == 0))
        n_low = max(n_low, _codes_at_end(distinct[:stop][::-1], counts[:stop][::-1]))
        n_high = max(n_high, _codes_at_end(distinct[n_low:], counts[n_low:]))
    return n_low, n_high


def _codes_at_end(distinct: Array, counts: Index) -> int:
    """Count the last values that stand apart from the rest as codes do."""
    found = 0
    for n_codes in range(1, min(_MOST_CODES, len(distinct) - 2) + 1):
        codes, others = distinct[-n_codes:], distinct[:-n_codes]
        # Positive codes lie above the data and negative ones below, and 7 and 8 go only with 9.
        is_outward = (codes[0] > 0) == (codes[0] > others[-1])
        is_usual = is_outward and codes[-1] not in (7, 8) and all(map(_is_usual_code, codes))
        if codes[0] == 0 or not (is_usual or n_codes == 1):
            break
        if _stands_apart(codes, counts[-n_codes:].sum(), others, counts[:-n_codes], is_usual):
            found = n_codes
    return found


def _stands_apart(codes: Array, n_rows: int, others: Array, counts: Index, is_usual: bool) -> bool:
    gap, span = abs(codes[0] - others[-1]), abs(others[-1] - others[0])
    is_spike, is_quantity = n_rows >= _SPIKE_ROWS, len(others) >= _QUANTITY_VALUES
    if not is_usual:
        return is_quantity and gap / (_FAR_SPIKE if is_spike else _FAR_ALONE) > span
    if (is_spike and gap > span) or (gap > 2 * span and abs(codes[0]) > 9):
        return True
    if not is_spike or n_rows > counts.sum() * 20:
        return False
    # Negative codes beside counts or amounts need no gap.
    is_common = n_rows >= _QUANTITY_VALUES * len(codes)
    if is_quantity and is_common and codes[0] < 0 <= others[-1] and span >= 20 * abs(codes[-1]):
        return True
    # A tail thins out, so each empty step would hold at least as many rows as the last value.
    empty_steps = gap / np.abs(np.diff(others[-6:])).max() - 1
    return empty_steps * min(n_rows, counts[-1]) >= _ROWS_EXPECTED


def _is_usual_code(value: float) -> bool:
    is_candidate = value % 1 == 0 or abs(value) % 1 > 0.89  # Matching the text takes longer.
    return bool(is_candidate and _USUAL_CODE.fullmatch(_as_text(value)))


def _as_text(value: Any) -> str:
    if isinstance(value, float | np.floating):
        # Seven digits hide the error of a value that was once float32.
        return f"{value:.15g}" if float(value).is_integer() else f"{value:.7g}"
    return str(value)
