"""What a sample is calibrated to: a mapping of means and shares, or a data frame."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from cvxcausal.data.columns import Factor, as_names, get_column, level_text, read_factor, suggestion
from cvxcausal.data.columns.text import check_not_labelled_quantity, spelling
from cvxcausal.data.columns.values import crossed
from cvxcausal.data.published import Summary, crossed_shares, summary_terms
from cvxcausal.data.source import Source
from cvxcausal.data.target_sample import TargetSample
from cvxcausal.data.terms import Expansion, Terms, build_terms, materialise
from cvxcausal.data.variables import CovariateReader, Recipe
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array
from cvxcausal.linalg.features import Features
from cvxcausal.linalg.moments import Moments, weighted_moments

# Shares are taken to be printed to a number of decimals in this range; float32 keeps the last.
_DECIMALS = range(2, 7)


@dataclass(frozen=True, eq=False)
class KnownPopulation:
    """A population's means of the terms.

    A target frame is kept as `source`, with its terms in `rows`. `hints` has what to add to an
    error that blames one of its terms, and `notes` what every result should say about the targets.
    The means come from `size` people; `sampled` has their error, unless that is infinite.
    In a replicate, `shift` is how far the shares of its rows have moved.
    """

    means: Array
    rows: Features | None = None
    source: Source | None = None
    hints: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    size: float = np.inf
    sampled: TargetSample | None = None
    shift: Array | float = 0.0

    @property
    def shares(self) -> Array:
        """Each row's share of a target frame."""
        assert self.source is not None
        return self.source.sampling / self.source.sampling.sum() + self.shift

    @property
    def counted(self) -> str:
        """End a sentence about what a standard error counts."""
        if self.sampled is None:
            return " and the targets as known."
        text = f", and the sampling error of a target of {self.size:,.0f} people."
        if self.rows is not None:
            return text
        return (
            f"{text} Their unprinted variances and covariances are taken from the weighted sample."
        )

    def redrawn(self) -> "KnownPopulation":
        """Give the population of the replicate under way."""
        if self.sampled is None:
            return self
        shift = self.sampled.shift()
        means = self.means + self.sampled.rows.rmatvec(shift)
        return replace(self, means=means, shift=self.shift + shift)


def mapped_targets(
    source: Source, targets: Mapping[Any, Any] | pd.Series, expansion: Expansion
) -> tuple[Terms, Features, KnownPopulation]:
    """Read ``{"age": 41.2, "sex=F": 0.51}``, ``{"sex": {"F": 0.51}}``, summaries and crossings."""
    reader = CovariateReader(
        source, np.arange(len(source)), as_names(expansion.categorical), None, None
    )
    recipes, means = [], []
    share_of: list[Hashable] = []
    margins: dict[Hashable, _Margin] = {}
    entries = list(_entries(source, targets))
    reader.read_ahead([column for column, level, _ in entries if level is None])
    for column, level, value in entries:
        if level is None:
            _check_number(str(column), 0 if isinstance(value, Summary) else value)
            summary = value if isinstance(value, Summary) else Summary(mean=value)
            found = summary_terms(summary, _mean(reader, column))
        else:
            if column not in margins:
                margins[column] = _Margin(reader, column)
            found = [(margins[column].add(level, value), value)]
        for recipe, mean in found:
            recipes.append(recipe)
            means.append(float(mean))
            share_of.append(None if level is None else column)
    absent: dict[str, str] = {}
    notes = []
    totals: dict[Hashable, float] = {}
    for column, margin in margins.items():
        totals[column] = total = _check_shares(margin.factor, margin.shares, source.sampling)
        if abs(total - 1) > 1e-9:
            notes.append(f"The shares of {column!r} sum to {total:.10g}, and were rescaled to 1.")
        absent |= margin.hints
    terms, (matrix,) = materialise(recipes, [0, len(source)])
    rescaled = np.array(means) / [totals.get(column, 1) for column in share_of]
    population = KnownPopulation(rescaled, hints=absent, notes=tuple(notes))
    return replace(terms, cautions=tuple(reader.cautions)), matrix, population


def frame_targets(
    source: Source, population: Source, expansion: Expansion
) -> tuple[Terms, Features, KnownPopulation]:
    """Build the terms of both frames at once, so that they share levels, knots and cuts."""
    if expansion.covariates is None:
        expansion = replace(expansion, covariates=list(population.data.columns))
    covariates = expansion.covariates
    if isinstance(covariates, str) and covariates not in source.data.columns:
        names = [name for name in population.data.columns if name in source.data.columns]
    else:
        names = list(dict.fromkeys(as_names(covariates)))
    categorical = as_names(expansion.categorical)
    for name in categorical:
        get_column(source.data, name, "categorical")
    parts: dict[str, dict[Hashable, Any]] = {"data": {}, "targets": {}}
    for name in names:
        ours = source.column(name, "a covariate in data")
        theirs = population.column(name, "a covariate in targets")
        dtype = _common_dtype(ours, theirs, name in categorical)
        for part, column in zip(parts.values(), (ours, theirs), strict=True):
            converted = column if dtype is None else column.astype(object).astype(dtype)
            part[name] = converted.reset_index(drop=True)
    joined = pd.concat({label: pd.DataFrame(part) for label, part in parts.items()})
    terms, (matrix, rows) = build_terms(
        Source.read(joined, None),
        np.arange(len(joined)),
        [0, len(source), len(joined)],
        replace(expansion, categorical=[name for name in names if name in categorical]),
        population=np.concatenate([np.zeros(len(source)), population.sampling]),
    )
    target = weighted_moments(rows, population.sampling)
    notes = _absent_from_target(terms, matrix, target)
    return terms, matrix, KnownPopulation(target.mean, rows, population, notes=notes)


def _common_dtype(ours: pd.Series, theirs: pd.Series, declared: bool) -> Any:
    """Give a dtype that two columns must take before they are joined, or None if they need none.

    Joining would lose categories that differ, and overflow dates whose units differ.
    """
    if ours.dtype == theirs.dtype:
        return None
    factors = [each for each in (ours, theirs) if each.dtype == "category"]
    if not factors:
        return object if {ours.dtype.kind, theirs.dtype.kind} & {"M", "m"} else None
    for column in () if declared else factors:
        check_not_labelled_quantity(column.name, column.cat.categories.tolist())
    ordered = [read_factor(each, allow_missing=True).levels for each in (*factors, ours, theirs)]
    return pd.CategoricalDtype(list(dict.fromkeys(level for each in ordered for level in each)))


def _absent_from_target(terms: Terms, matrix: Features, target: Moments) -> tuple[str, ...]:
    """Name the levels that the sample has and a target frame lacks."""
    means, candidates = target.mean, target.constant & terms.two_valued
    if candidates.any():
        candidates &= ~weighted_moments(matrix, np.ones(matrix.shape[0])).constant
    absent: dict[str, tuple[str, ...]] = {}
    # An indicator that is 0 throughout names its level best, so those come first.
    for j in sorted(
        np.flatnonzero(candidates), key=lambda j: (len(terms.sources[j]), means[j] != 0)
    ):
        name, sources = terms.names[j], terms.sources[j]
        is_level = means[j] == 0 and "=" in name
        named = {each for earlier in absent.values() for each in earlier}
        if (is_level and len(sources) == 1) or named.isdisjoint(sources):
            absent[name if is_level else f"{name} other than {means[j]:g}"] = sources
    if not absent:
        return ()
    more = f" and {len(absent) - 10:,} more" if len(absent) > 10 else ""
    return (
        f"The target frame has no row with {', '.join(list(absent)[:10])}{more}, so matching it "
        "takes the weight away from such rows of the sample.",
    )


def _entries(
    source: Source, targets: Mapping[Any, Any] | pd.Series
) -> Iterator[tuple[Hashable, Any, Any]]:
    """Give each target's column, its level (None for a mean) and its value."""
    columns = source.data.columns
    by_text = {str(name): name for name in columns}
    for key, value in targets.items():
        if isinstance(key, tuple) and len(key) > 1 and key not in columns:
            yield from ((key, *pair) for pair in crossed_shares(key, value).items())
            continue
        if isinstance(value, Summary) and value.shares is not None:
            if value.mean is not None or value.cuts:
                yield key, None, value
            value = value.shares
        if isinstance(value, Mapping | pd.Series):
            yield from ((key, level_text(level), share) for level, share in value.items())
            continue
        text = str(key)
        splits = [i for i, letter in enumerate(text) if letter == "=" and text[:i] in by_text]
        if key in columns:
            yield key, None, value
        elif splits:
            yield by_text[text[: splits[-1]]], text[splits[-1] + 1 :], value
        else:
            raise InputError(
                f"The target {key!r} is neither a column nor 'column=level'. "
                f"{suggestion(text.partition('=')[0], columns)}"
            )


def _mean(reader: CovariateReader, column: Hashable) -> Recipe:
    variable = reader.variable(column)
    if not variable.numeric:
        raise InputError(
            f"Column {column!r} is a factor, so it has no mean. Give a share for each level, as "
            f"in {{{variable.recipes[0].name!r}: 0.5}}."
        )
    return variable.recipes[0]


def _check_number(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and np.isfinite(float(value))):
        raise InputError(f"The target for {name!r} must be a finite number, not {value!r}.")


def _factor(reader: CovariateReader, column: Hashable) -> Factor:
    factor = reader.column(column, categorical=True)
    assert isinstance(factor, Factor)
    return factor


def _spellings(level: Any) -> tuple[str, ...]:
    return level_text(level), str(level), f"{level}.0"


class _Margin:
    """The shares given for the levels of a column, or of a tuple of columns crossed."""

    def __init__(self, reader: CovariateReader, column: Any) -> None:
        is_crossed = isinstance(column, tuple) and column not in reader.source.data.columns
        self._columns = column if is_crossed else (column,)
        factors = [_factor(reader, each) for each in self._columns]
        self.factor = factors[0]
        if factors[1:]:
            codes, cells = crossed(factors)
            self.factor = Factor(column, codes, tuple(map(_cell_text, cells)))
        levels = enumerate(self.factor.levels)
        self._codes = {text: code for code, each in levels for text in _spellings(each)}
        self._sources = tuple(map(str, self._columns))
        self._recipes = reader.expand(self.factor, self._sources).recipes
        self.shares: dict[str, float] = {}
        self.hints: dict[str, str] = {}

    def add(self, level: Any, share: Any) -> Recipe:
        """Note a level's share, and give its indicator, which is 0 if the sample lacks it."""
        parts = level if self._columns[1:] else (level,)
        name = "*".join(f"{c}={level_text(p)}" for c, p in zip(self._columns, parts, strict=True))
        _check_number(name, share)
        text, factor = _cell_text(parts), self.factor
        self.shares[text] = float(share)
        if text in self._codes:
            return replace(self._recipes[self._codes[text]], name=name)
        near = suggestion(text, factor.levels)
        # A level may be absent from the sample, but not by a slip in its spelling.
        if spelling(text) in map(spelling, factor.levels):
            raise InputError(f"The targets have {name}, which the data spell differently. {near}")
        self.hints[name] = f"{factor.name!r} has no level {text!r}. {near}"
        return Recipe(name, self._sources, np.zeros(len(factor.codes), dtype=bool).view)


def _cell_text(levels: tuple[Any, ...]) -> str:
    return " & ".join(map(level_text, levels))


def _check_shares(factor: Factor, shares: dict[str, float], sampling: Array) -> float:
    """Refuse shares that no population has. Return what to divide them by to undo rounding."""
    listed = ", ".join(f"{factor.name}={level}: {share:g}" for level, share in shares.items())
    if not all(0 <= share <= 1 for share in shares.values()):
        raise InputError(
            f"Shares must lie between 0 and 1, but the targets have {listed}. Divide counts by the "
            "population's size."
        )
    total, rounding = sum(shares.values()), _rounding_of_sum(list(shares.values()))
    is_named = [not shares.keys().isdisjoint(_spellings(level)) for level in factor.levels]
    if total > 1 + rounding or (all(is_named) and total < 1 - rounding):
        raise InputError(
            f"The shares of {factor.name!r} sum to {total:.10g}, not 1 ({listed}). Rescale them, "
            "or leave one level out to take the remainder."
        )
    if all(is_named):
        return total
    # A remainder as small as rounding is meant only if the levels left out are about that rare.
    left_out = ~np.array(is_named)[factor.codes]
    if 1 - total <= max(min(rounding, sampling[left_out].sum() / sampling.sum() / 2), 1e-7):
        omitted = [level for level, named in zip(factor.levels, is_named, strict=True) if not named]
        raise InputError(
            f"The shares of {factor.name!r} use up the total ({listed}), but leave out "
            f"{', '.join(map(repr, omitted[:10]))}, which {left_out.sum():,} rows of the sample "
            "have. Give a share for each level, spelt as in the data; a share of 0 drops its rows."
        )
    return 1.0


def _rounding_of_sum(shares: list[float]) -> float:
    """Give how far from 1 the sum of shares may be, if they were rounded as they appear to be."""
    exact = (d for d in _DECIMALS if np.abs(np.round(shares, d) - shares).max() < 1e-7)
    unit = 10.0 ** -next(exact, _DECIMALS[-1])
    # Each share is off by at most half a unit, and many such errors mostly cancel.
    return unit * min(len(shares) / 2, len(shares) ** 0.5) + 1e-7
