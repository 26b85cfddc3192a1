"""Covariates as recipes for columns, so that a design is sized before any of it is built."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from cvxcausal.data.columns import (
    Column,
    Factor,
    Numeric,
    level_text,
    missing_code_cautions,
    read_column,
)
from cvxcausal.data.columns.plain import plain_numbers
from cvxcausal.data.columns.values import DROP_OR_FILL
from cvxcausal.data.source import Source
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index
from cvxcausal.linalg.memory import require_memory

MISSING_LEVEL = "(missing)"
# With fewer levels, comparing the codes with each level is faster than sorting them.
_MANY_LEVELS = 32
_MISSING_REMEDY = "Drop those rows, fill them in, or pass missing='indicator'."


@dataclass(frozen=True, eq=False)
class Recipe:
    """One term: its name, the columns that it comes from, and how to compute it.

    `values` computes every row. `at`, if given, computes only the rows at some positions, and
    `support` lists the only rows that can be nonzero. With those two a factor's indicators, and
    their products, are built in time proportional to the rows. `step` is as in `Terms`, if known.
    """

    name: str
    sources: tuple[str, ...]
    values: Callable[[], Any]
    at: Callable[[Any], Any] | None = None
    support: Index | None = None
    step: float | None = None


def recipe_from(
    name: str,
    sources: tuple[str, ...],
    at: Callable[[Any], Any],
    support: Index | None = None,
    step: float | None = None,
) -> Recipe:
    """Make a recipe from the function that computes a term at any rows."""
    return Recipe(name, sources, partial(at, slice(None)), at, support, step)


@dataclass(frozen=True, eq=False)
class Variable:
    """A number (one recipe, `numeric`), or a set of terms such as a factor's levels."""

    recipes: Sequence[Recipe]
    numeric: bool = False


class CovariateReader:
    """Reads each covariate once, fills in missing values on request, and orders the rows.

    `fill_missing` is None where the caller does not offer it.
    """

    def __init__(
        self,
        source: Source,
        rows: Index,
        categorical: Collection[Hashable],
        fill_missing: bool | None,
        treatment: Hashable | None,
    ) -> None:
        self.source, self.rows = source, rows
        self.categorical, self.fill_missing, self.treatment = categorical, fill_missing, treatment
        self.columns: dict[tuple[Hashable, bool], Column] = {}
        self._read_ahead: dict[Hashable, Numeric] = {}
        self._variables: dict[Column, Variable] = {}
        self.missing_indicators: dict[str, Variable] = {}
        self.filled = False
        self.cautions: list[str] = []

    def read_ahead(self, names: Sequence[Hashable]) -> None:
        """Read together the ordinary numbers among some covariates, which is quicker."""
        columns = [self.source.column(name, "a covariate") for name in names]
        apart = {self.treatment, *self.categorical}
        for column in plain_numbers([each for each in columns if each.name not in apart]):
            self._read_ahead[column.name] = column

    def column(self, name: Hashable, categorical: bool = False) -> Column:
        """Give a covariate without missing values, in source order."""
        if not categorical and (ready := self._read_ahead.get(name)) is not None:
            return self.columns.setdefault((name, False), ready)
        series = self.source.column(name, "a covariate")
        if self.treatment is not None and name == self.treatment:
            raise InputError(
                f"The treatment {name!r} is listed among the covariates. No weights can balance "
                "it, so leave it out."
            )
        categorical = categorical or name in self.categorical
        if (name, categorical) not in self.columns:
            remedy = DROP_OR_FILL if self.fill_missing is None else _MISSING_REMEDY
            column = read_column(series, categorical, bool(self.fill_missing), remedy)
            if isinstance(column, Numeric):
                self.cautions += missing_code_cautions(series, column.values)
            self.columns[name, categorical] = self._fill(column) if self.fill_missing else column
        return self.columns[name, categorical]

    def variable(self, name: Hashable, categorical: bool = False) -> Variable:
        """Give a covariate's terms."""
        column = self.column(name, categorical)
        if column not in self._variables:
            self._variables[column] = self.expand(column, (str(name),))
        return self._variables[column]

    def expand(self, column: Column, sources: tuple[str, ...]) -> Variable:
        """Give one term for numbers, or an indicator for each level of a factor."""
        name, rows = str(column.name), self.rows
        if isinstance(column, Numeric):
            values = column.values
            recipe = recipe_from(name, sources, lambda at: values.take(rows[at]), step=column.step)
            return Variable([recipe], True)
        require_terms_fit(len(column.levels))
        # NumPy sorts narrow integers by radix, in linear time.
        codes = column.codes.astype(np.min_scalar_type(len(column.levels)))[rows]
        supports: Sequence[Index | None] = [None] * len(column.levels)
        if len(column.levels) >= _MANY_LEVELS:
            ends = np.bincount(codes, minlength=len(column.levels)).cumsum()
            supports = np.split(np.argsort(codes, kind="stable"), ends[:-1])
        return Variable(
            [
                recipe_from(
                    f"{name}={level_text(level)}", sources, partial(_is, codes, code), support
                )
                for code, (level, support) in enumerate(zip(column.levels, supports, strict=True))
            ]
        )

    def _fill(self, column: Column) -> Column:
        absent = np.isnan(column.values) if isinstance(column, Numeric) else column.codes < 0
        if not absent.any():
            return column
        if absent.all():
            raise InputError(f"Column {column.name!r} is missing on every row. Leave it out.")
        self.filled = True
        if isinstance(column, Factor):
            codes = np.where(absent, len(column.levels), column.codes)
            return Factor(column.name, codes, (*column.levels, MISSING_LEVEL))
        name = str(column.name)
        flag = self.expand(Numeric(f"{name}={MISSING_LEVEL}", absent.astype(float)), (name,))
        self.missing_indicators[name] = flag
        return Numeric(column.name, np.where(absent, np.nanmedian(column.values), column.values))


def _is(codes: Index, code: int, at: Any) -> Any:
    return codes[at] == code


def product(recipes: Sequence[Recipe]) -> Recipe:
    """Multiply terms, each of which can be computed at any rows."""
    factors = [recipe.at for recipe in recipes if recipe.at is not None]
    assert len(factors) == len(recipes)
    supports = [recipe.support for recipe in recipes if recipe.support is not None]
    return recipe_from(
        "*".join(recipe.name for recipe in recipes),
        tuple(dict.fromkeys(source for recipe in recipes for source in recipe.sources)),
        lambda at: reduce(np.multiply, (factor(at) for factor in factors)),
        min(supports, key=len, default=None),
    )


def require_terms_fit(n_terms: int, n_cells: float = 0) -> None:
    """Refuse terms if memory cannot hold their cells and their covariance matrix.

    A fit keeps a working copy of the cells, and two of the covariances.
    """
    require_memory(
        8 * (2 * n_cells + 3 * n_terms**2),
        f"The covariates expand to {n_terms:,} terms, which",
        "Use fewer interactions or moments, or merge factor levels.",
    )


def is_two_valued(values: Array) -> bool:
    """Say whether a column has at most two distinct values."""
    for part in (values[:32], values):
        differs = part != part[0]
        if np.count_nonzero(differs & (part != part[differs.argmax()])):
            return False
    return True
