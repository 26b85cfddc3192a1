"""The array types that every layer passes around, and reductions of a vector.

NumPy's own ``max``, ``min`` and ``all`` take a microsecond to set up, which on a small problem adds
up to more than the arithmetic. These take a quarter of that, and also pass NaN on.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Index = NDArray[np.intp]
Mask = NDArray[np.bool_]

#: ``argmax`` copies an array that is read-only or strided, so it suits only short ones.
_SHORT = 4096


def largest(values: Array) -> float:
    """The greatest entry."""
    return values.item(values.argmax()) if values.size < _SHORT else values.max().item()


def smallest(values: Array) -> float:
    """The least entry."""
    return values.item(values.argmin()) if values.size < _SHORT else values.min().item()


def max_norm(values: Array) -> float:
    """The greatest absolute entry, or 0 if there are none."""
    return largest(np.abs(values)) if values.size else 0.0


def is_zero_or_one(values: Array) -> bool:
    """Whether every entry is 0 or 1."""
    return set(values[:8].tolist()) <= {0, 1} and every((values == 0) | (values == 1))


def every(mask: Mask) -> bool:
    """Whether all entries are true."""
    return np.count_nonzero(mask) == mask.size
