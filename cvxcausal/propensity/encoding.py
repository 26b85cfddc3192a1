"""Turn a frame of mixed types into numbers, the same way at fit and at predict."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from cvxcausal.data.columns import Column, Factor, level_text, read_column, suggestion
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.features import require_dense

_MISSING_REMEDY = "Drop those rows, fill them in, or use only candidates that take missing values."


@dataclass(frozen=True, eq=False)
class FrameEncoding:
    """Each column's levels, or None for numbers. It knows nothing of the treatment.

    A factor gives one indicator for each level, or a single one if it has two levels.
    """

    levels: dict[Hashable, tuple[Any, ...] | None]
    declared: dict[Hashable, list[Any]]
    allow_missing: bool

    @classmethod
    def learn(cls, frame: pd.DataFrame, allow_missing: bool) -> tuple[Self, Array]:
        """Find the levels in `frame`, and encode it."""
        # Checking a million levels' spellings takes seconds, so a hopeless size is refused first.
        categories = frame.select_dtypes("category")
        _require_room(len(frame), sum(n for n in categories.nunique() if n > 2))
        columns = [
            read_column(series, False, allow_missing, _MISSING_REMEDY)
            for _, series in frame.items()
        ]
        levels = {
            column.name: column.levels if isinstance(column, Factor) else None for column in columns
        }
        declared = {
            name: dtype.categories.tolist()
            for name, dtype in frame.dtypes.items()
            if isinstance(dtype, pd.CategoricalDtype)
        }
        encoding = cls(levels, declared, allow_missing)
        return encoding, encoding._stack(columns, len(frame))

    @property
    def terms(self) -> list[tuple[Hashable, str]]:
        """The source column and the label of each encoded column."""
        return [
            (name, label)
            for name, levels in self.levels.items()
            for label in (
                [str(name)]
                if levels is None
                else [f"{name}={level_text(level)}" for level in _indicated(levels)]
            )
        ]

    def encode(self, frame: pd.DataFrame) -> Array:
        """Encode new rows, whose columns are those of the fit."""
        columns = [
            read_column(series, self.levels[name] is not None, self.allow_missing, _MISSING_REMEDY)
            for name, series in frame.items()
        ]
        return self._stack(columns, len(frame))

    def _stack(self, columns: list[Column], n_rows: int) -> Array:
        width = sum(1 if each is None else len(_indicated(each)) for each in self.levels.values())
        _require_room(n_rows, width)
        return np.column_stack(
            [
                self._indicators(item) if isinstance(item, Factor) else item.values
                for item in columns
            ]
        )

    def _indicators(self, factor: Factor) -> Array:
        levels = self.levels[factor.name]
        if levels is None:
            raise InputError(
                f"Column {factor.name!r} held numbers at fit, but now has levels such as "
                f"{factor.levels[0]!r}. Convert it with pd.to_numeric."
            )
        known = {*levels, *self.declared.get(factor.name, ())}
        for level in factor.levels:
            if level not in known:
                raise InputError(
                    f"Column {factor.name!r} has the level {level!r}, which the fit never saw. "
                    f"{suggestion(level, levels)} To allow it, list it among the categories of "
                    "the column's dtype before fitting."
                )
        position = {level: j for j, level in enumerate(_indicated(levels))}
        table = np.zeros((len(factor.levels) + 1, len(position)))
        for row, level in enumerate(factor.levels):
            if level in position:
                table[row, position[level]] = 1
        table[-1] = np.nan  # the row that the code for missing, -1, selects
        return table[factor.codes]


def _require_room(n_rows: int, width: int) -> None:
    require_dense(n_rows, width, copies=3)  # with a fold's rows, and a learner's own copy


def _indicated(levels: tuple[Any, ...]) -> tuple[Any, ...]:
    return levels[1:] if len(levels) == 2 else levels
