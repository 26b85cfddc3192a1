"""Users' arrays and pandas objects as float arrays, matched by label and never modified."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, every
from cvxcausal.linalg.features import Features, as_features

NUMBER_KINDS = {"boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float"}


def is_numpy_number(dtype: object) -> bool:
    """Whether a column holds booleans, integers or floats in NumPy's own types, not pandas'."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


class Table(NamedTuple):
    """A read-only matrix, with the labels that it came with."""

    values: Array
    rows: pd.Index | None
    columns: pd.Index | None


def read_only(values: Array) -> Array:
    """A view that cannot be written to; the owner's array stays writeable."""
    view = values.view()
    view.setflags(write=False)
    return view


def labelled(values: Array, labels: pd.Index | None, name: Any) -> Any:
    """`values`, read-only, as a Series if there are labels."""
    values = read_only(values)
    return values if labels is None else pd.Series(values, index=labels, name=name, copy=False)


def label_of(labels: pd.Index | None, position: Any) -> Any:
    """The label at a position as a plain Python value, or the position if there are no labels."""
    return int(position) if labels is None else labels[[position]].tolist()[0]


def term_name(labels: pd.Index | None, position: int) -> str:
    """What a message calls a term."""
    return f"column {position}" if labels is None else repr(label_of(labels, position))


def _floats(values: Any, name: str) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} has rows of unequal length. Pass a rectangle.") from error
    if array.dtype.kind in "biuf":
        return array.astype(float, copy=False)
    cells = array.ravel()
    present = ~pd.isna(cells)
    if pd.api.types.infer_dtype(cells[present]) not in NUMBER_KINDS:
        odd = next((cell for cell in cells[present] if not isinstance(cell, Real | np.bool_)), None)
        if odd is not None:
            raise InputError(
                f"{name} must hold real numbers, but has {str(odd)[:40]!r} ({type(odd).__name__}). "
                "Pass a dense numeric array: convert text and dates to numbers, and factors to "
                "indicator columns."
            )
    return np.where(present, cells, np.nan).astype(float).reshape(array.shape)


def as_matrix(values: Any, name: str) -> Table:
    """Read a matrix; a vector is one column. A float64 array is not copied."""
    rows = columns = None
    if isinstance(values, pd.Series):
        values = values.to_frame()
    if isinstance(values, pd.DataFrame):
        rows, columns = values.index, values.columns
        if columns.has_duplicates:
            twice = label_of(columns, columns.duplicated().argmax())
            raise InputError(f"{name} has duplicate columns named {twice!r}. Rename or drop one.")
        if all(map(is_numpy_number, values.dtypes)):
            values = values.to_numpy(float)
        else:
            parts = [_floats(part, f"Column {label!r} of {name}") for label, part in values.items()]
            values = np.array(parts).T
    matrix = _floats(values, name)
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    if matrix.ndim != 2:
        raise InputError(f"{name} has shape {matrix.shape}. Pass a 2-D array with a row per unit.")
    if matrix.size == 0:
        raise InputError(
            f"{name} is empty: its shape is {matrix.shape}. Pass at least one row and one column."
        )
    if not (matrix.flags.c_contiguous or matrix.flags.f_contiguous):
        matrix = np.ascontiguousarray(matrix)  # BLAS cannot take strided rows
    return Table(read_only(matrix), rows, columns)


def read_features(values: Any) -> tuple[Features, pd.Index | None, pd.Index | None]:
    """Read a matrix that may also be sparse or `Features`, with its row and column labels."""
    if sparse.issparse(values) and (values.ndim != 2 or values.dtype.kind == "c"):
        raise InputError("Sparse features must be a matrix of real numbers, with a row per unit.")
    if (sparse.issparse(values) or isinstance(values, Features)) and 0 not in values.shape:
        return as_features(values), None, None
    table = as_matrix(values, "features")
    return as_features(table.values), table.rows, table.columns


def align_rows(values: Any, labels: pd.Index, name: str) -> Any:
    """A Series or DataFrame in the order of `labels`; any other difference is an error."""
    if values.index.equals(labels):
        return values
    if labels.has_duplicates or values.index.has_duplicates:
        raise InputError(
            f"{name} cannot be matched by label: the labels repeat and are not in the same order. "
            "Give both the same index, or pass an array to match by position."
        )
    positions = values.index.to_flat_index().get_indexer(labels.to_flat_index())
    if (positions < 0).any() or len(values) != len(labels):
        missing = labels[positions < 0][:5].tolist()
        extra = values.index.delete(positions[positions >= 0])[:5].tolist()
        raise InputError(
            f"The labels of {name} do not match the data's: missing {missing}, unknown {extra}. "
            "Give both the same labels, or pass an array to match by position."
        )
    return values.iloc[positions]


def as_vector(
    values: Any, name: str, size: int, labels: pd.Index | None = None, *, finite: bool = True
) -> Array:
    """Read a copy of a vector; a Series or mapping is matched to `labels`, where there are any."""
    if not isinstance(values, np.ndarray):
        values = _in_order(values, name, size, labels)
    vector = _floats(values, name)
    if vector.size != size or size not in (*vector.shape, 1):
        raise InputError(f"{name} has shape {vector.shape}, but must have length {size}.")
    vector = vector.flatten()
    if finite:
        require_finite(vector, name, labels)
    return vector


def _in_order(values: Any, name: str, size: int, labels: pd.Index | None) -> Any:
    if isinstance(values, Mapping):
        values = pd.Series(values, dtype=object)
        labels = pd.RangeIndex(size) if labels is None else labels
    if isinstance(values, pd.DataFrame) and 1 in values.shape:
        values = values.iloc[:, 0] if values.shape == (size, 1) else values.iloc[0]
    if isinstance(values, pd.Series) and labels is not None:
        values = align_rows(values, labels, name)
    return values


def require(
    valid: NDArray[np.bool_],
    values: Array,
    name: str,
    remedy: str,
    rows: pd.Index | None = None,
    columns: pd.Index | None = None,
) -> None:
    """Raise an InputError that names the first entry that is not `valid`."""
    if every(valid):
        return
    place = np.unravel_index(valid.argmin(), valid.shape)
    where = f"at {'position' if rows is None else 'label'} {label_of(rows, place[0])!r}"
    if values.ndim == 2:
        where = f"in column {label_of(columns, place[1])!r}, row {label_of(rows, place[0])!r}"
    value = "NaN (a missing value)" if np.isnan(values[place]) else repr(float(values[place]))
    others = valid.size - np.count_nonzero(valid) - 1
    more = f", and {others:,} more such" if others else ""
    raise InputError(f"{name} has {value} {where}{more}. {remedy}")


def require_finite(
    values: Array, name: str, rows: pd.Index | None = None, columns: pd.Index | None = None
) -> None:
    """Refuse NaN and infinity."""
    remedy = "Values must be finite: fill them in, or drop those rows."
    require(np.isfinite(values), values, name, remedy, rows, columns)


def as_shares(values: Any, name: str, size: int, labels: pd.Index | None) -> Array:
    """Read nonnegative weights and scale them to sum to 1; None means equal weights."""
    if values is None:
        return read_only(np.full(size, 1 / size))
    shares = as_vector(values, name, size, labels)
    require(shares >= 0, shares, name, "Weights cannot be negative; 0 leaves a row out.", labels)
    if not shares.any():
        raise InputError(f"{name} are all zero. Give at least one row a positive weight.")
    shares /= shares.max()  # the sum of huge weights would overflow
    shares /= shares.sum()
    return read_only(shares)


def as_ridge(values: Any, size: int, labels: pd.Index | None) -> Array | None:
    """Read one ridge, or one per term; None if no term has any."""
    if values is None or (isinstance(values, Real) and values == 0):
        return None
    if isinstance(values, float | Real) or getattr(values, "ndim", None) == 0:
        values = np.full(size, values)
    ridge = as_vector(values, "ridge", size, labels, finite=False)
    remedy = "It must be finite and not negative: use 0 for none, tolerance=inf to free a term."
    require((ridge >= 0) & (ridge < np.inf), ridge, "ridge", remedy, labels)
    return read_only(ridge) if ridge.any() else None


def as_tolerance(values: Any, size: int, labels: pd.Index | None) -> Array:
    """Read one tolerance, or one per term."""
    if isinstance(values, float) and values >= 0:
        return read_only(np.full(size, values))
    if isinstance(values, Real) or getattr(values, "ndim", None) == 0:
        values = np.full(size, values)
    tolerance = as_vector(values, "tolerance", size, labels, finite=False)
    remedy = "It cannot be negative or missing: use 0 for exact balance, inf to free a term."
    require(tolerance >= 0, tolerance, "tolerance", remedy, labels)
    return read_only(tolerance)
