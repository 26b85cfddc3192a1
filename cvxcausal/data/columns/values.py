"""Turn a Series of any dtype into float64 numbers or integer-coded levels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from cvxcausal.data.columns.lookup import suggestion
from cvxcausal.data.columns.text import (
    check_not_labelled_quantity,
    check_reads_as_factor,
    check_spellings,
)
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index, Mask, every, is_zero_or_one
from cvxcausal.problems.inputs import NUMBER_KINDS, is_numpy_number, label_of

_DATE_KINDS = {"date", "datetime", "datetime64"}
_DURATION_KINDS = {"timedelta", "timedelta64"}
_NO_AND_YES = [("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y")]
DROP_OR_FILL = "Drop those rows or fill them in."
_DROP_OR_REPLACE = "Drop those rows or replace the values."


@dataclass(frozen=True, eq=False)
class Numeric:
    """A column of float64 `values`, NaN where missing. They may be a view: never write to them.

    `step`, if it is known, is the distance between its two values, or NaN if it has more.
    """

    name: Hashable
    values: Array
    step: float | None = None


@dataclass(frozen=True, eq=False)
class Factor:
    """A column of `codes` into the `levels` that occur, -1 where missing.

    The levels are sorted, unless the ``category`` dtype gave their order.
    """

    name: Hashable
    codes: Index
    levels: tuple[Any, ...]


Column = Numeric | Factor


def read_column(
    series: pd.Series,
    categorical: bool = False,
    allow_missing: bool = False,
    remedy: str = DROP_OR_FILL,
) -> Column:
    """Read a covariate as numbers or as a factor.

    Booleans are 0 and 1, and dates and durations are seconds. Text is a factor, unless it looks
    like numbers, dates or ids.

    Parameters
    ----------
    series : Series
        Its name labels the errors.
    categorical : bool
        Make a factor whatever the values look like.
    allow_missing : bool
        Let missing values through. Infinite values are always refused.
    remedy : str
        What the error about missing values advises.
    """
    if categorical or isinstance(series.dtype, pd.CategoricalDtype):
        factor = read_factor(series, allow_missing, remedy)
        if not categorical:
            check_not_labelled_quantity(series.name, factor.levels)
        return factor
    values = _as_floats(series)
    if values is not None:
        _check_finite(series, values, allow_missing, remedy)
        return Numeric(series.name, values)
    factor = read_factor(series, allow_missing, remedy)
    counts = np.bincount(factor.codes + 1, minlength=len(factor.levels) + 1)[1:]
    check_reads_as_factor(series.name, factor.levels, counts)
    return factor


def read_numbers(series: pd.Series, role: str) -> Array:
    """Read a column that has to hold finite numbers, such as an outcome."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    values = _as_floats(series)
    if values is None:
        unreadable = series[pd.to_numeric(series, errors="coerce").isna() & series.notna()]
        example = (unreadable if len(unreadable) else series.dropna()).iloc[0]
        other = ", or compare it with a level to get 0/1" if role == "outcome" else ""
        raise InputError(
            f"Column {series.name!r} (given as {role}) must hold numbers, but it has text such as "
            f"{example!r}. Convert it with pd.to_numeric{other}."
        )
    _check_finite(series, values, False, DROP_OR_FILL)
    return values


def read_outcome(series: pd.Series, levels: bool, event: Any = None) -> Column:
    """Read an outcome as numbers, with yes and no as 1 and 0.

    Parameters
    ----------
    series : Series
    levels : bool
        Read any other text as a factor, instead of refusing it.
    event : optional
        The value that counts as 1, where the outcome has two values.
    """
    if event is not None:
        return _event_indicator(read_factor(series), event)
    plain = series.astype(object) if isinstance(series.dtype, pd.CategoricalDtype) else series
    if _as_floats(plain) is None:
        factor = read_factor(series)
        if (yes := affirmative(factor)) is not None:
            return Numeric(series.name, (factor.codes == yes).astype(np.float64))
        if levels:
            return read_column(series)
        if len(factor.levels) == 2:
            first, second = factor.levels
            raise InputError(
                f"The outcome {series.name!r} has the labels {first!r} and {second!r}. Say which "
                f"one counts as 1, as in event={second!r}."
            )
    return Numeric(series.name, read_numbers(series, "the outcome"))


def _event_indicator(factor: Factor, event: Any) -> Numeric:
    if len(factor.levels) > 2:
        shown = ", ".join(map(repr, factor.levels[:5])) + (", ..." if factor.levels[5:] else "")
        raise InputError(
            f"event= needs an outcome with two values, but {factor.name!r} has "
            f"{len(factor.levels):,} ({shown}). Make a 0/1 column, with NaN for unknown outcomes."
        )
    is_event = [
        np.ndim(event) == 0 and (level == event or level_text(level) == level_text(event))
        for level in factor.levels
    ]
    if not any(is_event):
        raise InputError(
            f"event={event!r} is not a value of the outcome {factor.name!r}. "
            f"{suggestion(event, factor.levels)}"
        )
    return Numeric(factor.name, np.array(is_event, dtype=np.float64)[factor.codes])


def read_weights(series: pd.Series, role: str) -> Array:
    """Read finite, nonnegative weights that are not all zero."""
    values = read_numbers(series, role)
    if values.min() < 0:
        raise InputError(
            f"Column {series.name!r} (given as {role}) has {_found(series, values < 0, 'negative')}"
            " Weights must be zero or more."
        )
    if not values.any():
        raise InputError(f"Column {series.name!r} (given as {role}) is zero on every row.")
    return values


def read_factor(
    series: pd.Series, allow_missing: bool = False, remedy: str = DROP_OR_FILL, ids: bool = False
) -> Factor:
    """Read any column as a factor. Blank text is missing, and `ids` may differ by case alone."""
    is_number = is_numpy_number(series.dtype)
    values = series.values if is_number else series
    if is_number and is_zero_or_one(values) and 0 < np.count_nonzero(values) < len(values):
        kind = values.dtype.type  # Most treatments are like this, and need no search.
        return Factor(series.name, values.astype(np.intp), (kind(0).item(), kind(1).item()))
    try:
        codes, uniques = pd.factorize(values)
    except (TypeError, NotImplementedError) as error:
        raise InputError(
            f"Column {series.name!r} holds lists or other containers. Give one value in each cell."
        ) from error
    found = uniques.tolist()
    order = list(range(len(found)))
    if uniques.dtype.kind not in "biu":
        if any(isinstance(level, float) and np.isinf(level) for level in found):
            raise InputError(f"Column {series.name!r} has infinite values. {_DROP_OR_REPLACE}")
        order = [i for i in order if not _is_blank(found[i])]
    if isinstance(series.dtype, pd.CategoricalDtype):
        order.sort(key=uniques.codes.__getitem__)
    else:
        try:
            order.sort(key=found.__getitem__)
        except TypeError:
            order.sort(key=lambda i: str(found[i]))
    # The extra last entry sends the code for missing, -1, to itself.
    rank = np.full(len(found) + 1, -1, dtype=np.intp)
    rank[order] = np.arange(len(order))
    codes = rank[codes]
    if not allow_missing and codes.min(initial=0) < 0:
        raise InputError(
            f"Column {series.name!r} has {_found(series, codes < 0, 'missing')} {remedy}"
        )
    levels = tuple(found[i] for i in order)
    if uniques.dtype.kind not in "biuf":
        check_spellings(series.name, levels, ignore_case=not ids)
    return Factor(series.name, codes, levels)


def crossed(factors: Sequence[Factor]) -> tuple[Index, list[tuple[Any, ...]]]:
    """Number the combinations of levels that occur, in order, and list them."""
    codes, cells = factors[0].codes, [(level,) for level in factors[0].levels]
    for factor in factors[1:]:
        count = len(factor.levels)
        codes, present = pd.factorize(codes * count + factor.codes, sort=True)
        cells = [(*cells[key // count], factor.levels[key % count]) for key in present.tolist()]
    return codes, cells


def affirmative(factor: Factor) -> int | None:
    """Give the position of the level that means yes, if the two levels are such a pair."""
    texts = tuple(level_text(level).strip().casefold() for level in factor.levels)
    return 1 if texts in _NO_AND_YES else 0 if texts[::-1] in _NO_AND_YES else None


def level_text(level: Any) -> str:
    """Write a level, so that 1 and 1.0 read alike whichever dtype the column arrived in."""
    if isinstance(level, float | np.floating) and float(level).is_integer():
        return str(int(level))
    return str(level)


def _as_floats(series: pd.Series) -> Array | None:
    """Convert a column whose values are quantities; None for any other."""
    if series.dtype == np.float64:
        return series.to_numpy()
    if isinstance(series.dtype, pd.PeriodDtype):
        starts = series.array.asfreq("us", how="start").asi8
        return _seconds(starts.view("datetime64[us]"))
    kind = series.dtype.kind
    if kind == "c":
        raise InputError(f"Column {series.name!r} holds complex numbers. Give real ones.")
    inferred = infer_dtype(series, skipna=True) if kind == "O" else None
    if kind in "biuf" or inferred in NUMBER_KINDS or series.isna().all():
        return series.to_numpy(dtype=np.float64, na_value=np.nan)
    is_date = kind == "M" or inferred in _DATE_KINDS
    if not (is_date or kind == "m" or inferred in _DURATION_KINDS):
        return None
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        series = series.dt.tz_convert(None)
    if isinstance(series.dtype, np.dtype) and kind != "O":
        return _seconds(series.to_numpy())
    # pandas converts a whole column of objects to nanoseconds, which end in the year 2262.
    codes, distinct = pd.factorize(series.to_numpy(dtype=object))
    scalar, dtype = (
        (pd.Timestamp, "datetime64[us]") if is_date else (pd.Timedelta, "timedelta64[us]")
    )
    times = [scalar(each).to_numpy() for each in distinct]
    return _seconds(np.array([*times, "NaT"], dtype=dtype))[codes]


def _seconds(times: Any) -> Array:
    """Count seconds, from 1970 for dates, in the array's own unit so that nothing overflows."""
    if times.dtype.kind == "M":
        times = times - np.datetime64(0, "s")
    return times / np.timedelta64(1, "s")


def _check_finite(series: pd.Series, values: Array, allow_missing: bool, remedy: str) -> None:
    if every(finite := np.isfinite(values)):
        return
    if (infinite := np.isinf(values)).any():
        found = _found(series, infinite, "infinite")
        raise InputError(f"Column {series.name!r} has {found} {_DROP_OR_REPLACE}")
    if not allow_missing:
        raise InputError(
            f"Column {series.name!r} has {_found(series, ~finite, 'missing')} {remedy}"
        )


def _is_blank(level: Any) -> bool:
    # Arrow floats keep NaN apart from null, so it can arrive as a level.
    return not level.strip() if isinstance(level, str) else level != level


def _found(series: pd.Series, where: Mask, kind: str) -> str:
    count, label = int(where.sum()), label_of(series.index, where.argmax())
    if count == 1:
        return f"1 {kind} value, in row {label!r}."
    return f"{count:,} {kind} values, the first in row {label!r}."
