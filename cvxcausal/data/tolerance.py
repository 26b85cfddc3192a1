"""The `tolerance` and `ridge` arguments as one number for each term."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.data.columns import suggestion
from cvxcausal.data.terms import Terms
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array
from cvxcausal.problems.inputs import as_ridge, as_tolerance


def term_tolerances(tolerance: Any, terms: Terms) -> Array:
    """Read a number, or a sequence or mapping with entries for terms or covariates.

    A term's own entry comes first, then the least of its covariates' entries. Unlisted means 0.
    """
    return _by_term(tolerance, terms, "tolerance", as_tolerance, min)


def term_ridges(ridge: Any, terms: Terms) -> Array:
    """Read a ridge likewise. A product takes the greatest of its covariates' entries.

    So a ridge on a site softens its products with the other covariates, which stay exact.
    """

    def read(values: Any, size: int, labels: pd.Index | None) -> Array:
        found = as_ridge(values, size, labels)
        return np.zeros(size) if found is None else found

    return _by_term(ridge, terms, "ridge", read, max)


def _by_term(
    option: Any, terms: Terms, role: str, read: Callable[..., Array], pick: Callable[..., float]
) -> Array:
    if option is None or (isinstance(option, float | int) and 0 <= option < np.inf):
        return read(option, len(terms.names), None)
    covariates = list(dict.fromkeys(name for each in terms.sources for name in each))
    is_sequence = isinstance(option, list | tuple | np.ndarray) and np.ndim(option) == 1
    if is_sequence and len(terms.names) != len(option) == len(covariates):
        option = dict(zip(covariates, option, strict=True))
    if isinstance(option, Mapping | pd.Series):
        keys = [str(key) for key, _ in option.items()]
        values = read([value for _, value in option.items()] or 0.0, len(keys), None)
        given = dict(zip(keys, values, strict=True))
        known = dict.fromkeys([*terms.names, *covariates])
        for key in given:
            if key not in known:
                raise InputError(
                    f"{role} names {key!r}, which is neither a covariate nor a term. "
                    f"{suggestion(key, known)}"
                )
        return np.array(
            [
                given.get(name, pick((given.get(source, 0.0) for source in sources), default=0.0))
                for name, sources in zip(terms.names, terms.sources, strict=True)
            ]
        )
    return read(option, len(terms.names), pd.Index(terms.names))
