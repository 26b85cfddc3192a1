"""Find what an argument refers to: a column by its name, or one value for each row."""

from collections.abc import Hashable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd
from pandas.api.types import is_hashable, is_list_like, is_scalar

from cvxcausal.errors import InputError
from cvxcausal.problems.inputs import align_rows


def as_pandas(given: Any) -> Any:
    """Convert a polars or Arrow frame to a DataFrame, and a series to an array.

    Such a series has no labels, so it is matched by position. Anything else is returned as it is.
    """
    if given is None or isinstance(given, (str, list, np.ndarray, pd.DataFrame, pd.Series)):
        return given
    other = nw.from_native(given, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(other, nw.DataFrame):
        return pd.DataFrame({name: _values(other[name]) for name in other.columns}, copy=False)
    return _values(other) if isinstance(other, nw.Series) else given


def _values(series: Any) -> Any:
    if not series.implementation.is_polars():
        return series.to_pandas().array
    # polars's own conversion needs pyarrow, and lists categories in the order that it met them.
    if series.dtype == nw.Enum:
        return pd.Categorical(series.to_numpy(), series.cat.get_categories().to_list())
    return (
        pd.Categorical(series.to_numpy()) if series.dtype == nw.Categorical else series.to_numpy()
    )


def check_frame(data: Any, role: str = "data") -> pd.DataFrame:
    """Return `data` as a pandas frame, if it is a data frame with rows."""
    data = as_pandas(data)
    if not isinstance(data, pd.DataFrame):
        kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}"
        raise InputError(
            f"{role} must be a pandas DataFrame, or a polars or Arrow table in memory, not "
            f"{kind.removeprefix('builtins.')}. Convert or collect it first."
        )
    if len(data) == 0:
        raise InputError(f"{role} has no rows. Check the filter or the file that produced it.")
    return data


def as_names(names: Any) -> list[Hashable]:
    """List the names in an argument that takes none, one or several."""
    if names is None:
        return []
    if isinstance(names, pd.DataFrame | Mapping):
        raise InputError(
            f"Expected a list of column names, not a {type(names).__name__}, whose values would go "
            "unused. Put the columns in the data, and give their names."
        )
    return list(names) if is_list_like(names) else [names]


def suggestion(name: Any, known: Iterable[Any]) -> str:
    """Write a sentence with the known name closest to `name`, or else the first few."""
    names = list(known)
    by_text = {str(candidate).strip().casefold(): candidate for candidate in names}
    close = get_close_matches(str(name).strip().casefold(), by_text, n=1)
    if close:
        return f"Did you mean {by_text[close[0]]!r}?"
    listed = ", ".join(repr(candidate) for candidate in names[:12])
    return f"Choose from {listed}{', ...' if len(names) > 12 else ''}."


def get_column(data: pd.DataFrame, name: Any, role: str = "column") -> pd.Series:
    """Return the one column of `data` that is called `name`."""
    is_plain = isinstance(name, (str, tuple)) or is_scalar(name)
    if not is_hashable(name) or not (is_plain or name in data.columns):
        raise InputError(f"{role} must be a column name, not {type(name).__name__}.")
    if name not in data.columns:
        raise InputError(
            f"There is no column {name!r} (given as {role}). {suggestion(name, data.columns)}"
        )
    column = data[name]
    if isinstance(column, pd.DataFrame):
        raise InputError(
            f"{column.shape[1]} columns share the name {name!r} (given as {role}). "
            "Rename or drop the duplicates."
        )
    return column


def per_row(data: pd.DataFrame, given: Any, role: str) -> pd.Series:
    """Return one value for each row of `data`, in its order.

    `given` is a column name, a Series (matched by label) or an array (matched by position).
    Values that are given are copied, so that later edits to them change no result.
    """
    given = as_pandas(given)
    if isinstance(given, pd.Series):
        matched = align_rows(given, data.index, role).copy()
        return matched if given.name is not None else matched.rename(role)
    if not isinstance(given, list | np.ndarray | pd.Index | pd.api.extensions.ExtensionArray):
        return get_column(data, given, role)
    if np.shape(given) != (len(data),):
        raise InputError(
            f"{role} has shape {np.shape(given)}, but the data have {len(data)} rows. "
            "Give a column name, or one value for each row."
        )
    return pd.Series(given, index=data.index, name=role, copy=True)
