"""Expand covariates into the terms to balance: levels, powers, products and quantiles."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from cvxcausal.data.columns import Factor, as_names, get_column, suggestion
from cvxcausal.data.columns.text import is_labelled_quantity
from cvxcausal.data.source import Source, choice, whole_number
from cvxcausal.data.variables import (
    CovariateReader,
    Recipe,
    Variable,
    is_two_valued,
    product,
    recipe_from,
    require_terms_fit,
)
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index, Mask
from cvxcausal.linalg.blocks import inner
from cvxcausal.linalg.features import MOST_FILLED, Features, FeatureWriter

# A power of a column this far from zero, in SDs, is almost a linear function of the lower powers.
_FAR_FROM_ZERO = 1e3
# Beyond this, squares overflow.
_LARGEST_VALUE = 1e150
# With fewer cells than this, it is not worth asking which columns are mostly zero.
_MANY_CELLS = 2**24


@dataclass(frozen=True)
class Expansion:
    """What the user asked to balance."""

    covariates: Any
    categorical: Any = ()
    moments: Any = 1
    interactions: bool = False
    quantiles: Any = None
    missing: str = "raise"


@dataclass(frozen=True, eq=False)
class Terms:
    """What the columns of a term matrix are.

    Attributes
    ----------
    names : tuple of str
    sources : tuple of tuple of str
        The covariates that each term comes from.
    steps : ndarray
        The distance between a term's two values, or NaN if it has more.
    plain : mapping or None
        Whether each covariate was declared a factor, if a learner can be given the covariates
        themselves in place of the terms.
    cautions : tuple of str
        What every result should say about the covariates, such as suspected missing codes.
    missing_flags : mapping
        For each term computed from filled medians, the terms that are 1 where it was filled.
    """

    names: tuple[str, ...]
    sources: tuple[tuple[str, ...], ...]
    steps: Array
    plain: Mapping[Hashable, bool] | None = None
    cautions: tuple[str, ...] = ()
    missing_flags: Mapping[int, tuple[int, ...]] = field(default_factory=dict)

    @cached_property
    def two_valued(self) -> Mask:
        return ~np.isnan(self.steps)


def build_terms(
    source: Source,
    rows: Index,
    edges: Sequence[int],
    expansion: Expansion,
    treatment: Hashable | None = None,
    population: Array | None = None,
) -> tuple[Terms, list[Features]]:
    """Build the terms of `rows`, as one matrix for each run between `edges`.

    Quantiles are those under the weights `population`.
    """
    categorical = as_names(expansion.categorical)
    for name in categorical:
        get_column(source.data, name, "categorical")
    fill = choice(expansion.missing, "missing", ("raise", "indicator")) == "indicator"
    reader = CovariateReader(source, rows, categorical, fill, treatment)
    covariates = expansion.covariates
    is_formula = isinstance(covariates, str) and covariates not in source.data.columns
    if is_formula:
        from cvxcausal.data.formula import formula_variables

        variables, written = formula_variables(covariates, reader)
    else:
        listed = as_names(covariates)
        reader.read_ahead(listed)
        variables, written = [reader.variable(name) for name in dict.fromkeys(listed)], []
    variables += reader.missing_indicators.values()

    first = [recipe for variable in variables + written for recipe in variable.recipes]
    extra = _higher_terms(variables, expansion, len(first), population)
    if is_formula:
        spelt = {recipe.name for recipe in first}
        extra = [recipe for recipe in extra if recipe.name not in spelt]
    # A learner would refuse a labelled quantity, since it cannot see that it was declared.
    labelled = any(
        isinstance(column, Factor) and is_labelled_quantity(column.levels)
        for column in reader.columns.values()
    )
    is_plain = not (is_formula or extra or reader.filled or labelled)
    terms, matrices = materialise(first + extra, edges)
    return replace(
        terms,
        plain=dict(reader.columns.keys()) if is_plain else None,
        cautions=tuple(reader.cautions),
        missing_flags=_missing_flags(terms, reader),
    ), matrices


def _missing_flags(terms: Terms, reader: CovariateReader) -> dict[int, tuple[int, ...]]:
    flags = {name: flag.recipes[0].name for name, flag in reader.missing_indicators.items()}
    positions = {name: terms.names.index(flag) for name, flag in flags.items()}
    found = {}
    for position, (name, sources) in enumerate(zip(terms.names, terms.sources, strict=True)):
        # A term that has the flag itself as a factor is about the rows that are missing.
        filled = [
            each for each in sources if each in flags and f"*{flags[each]}*" not in f"*{name}*"
        ]
        if filled:
            found[position] = tuple(positions[each] for each in filled)
    return found


@np.errstate(over="ignore", invalid="ignore")
def materialise(recipes: Sequence[Recipe], edges: Sequence[int]) -> tuple[Terms, list[Features]]:
    """Compute the recipes a column at a time, into matrices that a solver need not copy."""
    names = tuple(recipe.name for recipe in recipes)
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InputError(f"Two terms would be called {repeated[0]!r}. Rename one of their columns.")
    n_rows = edges[-1]
    require_terms_fit(len(recipes), _stored_cells(recipes, n_rows))
    runs = list(itertools.pairwise(edges))
    n_numbers = sum(recipe.step is not None and math.isnan(recipe.step) for recipe in recipes)
    writers = [FeatureWriter(stop - start, len(recipes), n_numbers) for start, stop in runs]
    steps = np.ones(len(recipes))
    for j, recipe in enumerate(recipes):
        rows = recipe.support
        if rows is None or recipe.at is None:
            values = recipe.values()
            for (start, stop), writer in zip(runs, writers, strict=True):
                writer.write(values[start:stop])
        else:
            values = recipe.at(rows)
            rows, values = rows[values != 0], values[values != 0]
            cuts = itertools.pairwise(rows.searchsorted(edges))
            for (first, last), start, writer in zip(cuts, edges[:-1], writers, strict=True):
                writer.write_sparse(rows[first:last] - start, values[first:last])
        if recipe.step is not None:
            steps[j] = recipe.step
        elif values.dtype != bool:
            steps[j] = _step(recipe.name, values if len(values) == n_rows else np.r_[values, 0])
    terms = Terms(names, tuple(recipe.sources for recipe in recipes), steps)
    return terms, [writer.features() for writer in writers]


def _stored_cells(recipes: Sequence[Recipe], n_rows: int) -> float:
    """Estimate from a few rows how many numbers the terms will take to store."""
    if n_rows * len(recipes) < _MANY_CELLS:
        return n_rows * len(recipes)
    some = np.arange(0, n_rows, max(n_rows // 512, 1))
    filled = np.array(
        [np.count_nonzero(each.at(some)) / len(some) if each.at else 1 for each in recipes]
    )
    # A sparse cell is stored with its row number.
    return n_rows * np.where(filled <= MOST_FILLED, 2 * filled, 1).sum()


def _step(name: str, values: Array) -> float:
    """Give the distance between a term's two values, or NaN if it has more."""
    if not inner(values, values) < _LARGEST_VALUE**2:
        raise InputError(
            f"The term {name!r} is infinite, or too large to square, on some rows. Rescale its "
            "columns or change the expression."
        )
    return (np.ptp(values) or 1) if is_two_valued(values) else np.nan


def powers(recipe: Recipe, degree: int) -> list[Recipe]:
    """Give a term's powers from 2 to `degree`."""
    base = _near_zero(recipe, recipe.values(), degree)
    return [_power(base, power) for power in range(2, degree + 1)]


def _higher_terms(
    variables: list[Variable],
    expansion: Expansion,
    n_first: int,
    population: Array | None,
) -> list[Recipe]:
    is_asked = expansion.interactions is not False or expansion.quantiles is not None
    if not is_asked and type(expansion.moments) is int and expansion.moments == 1:
        return []
    numbers = {v.recipes[0].name: v for v in variables if v.numeric}
    degrees = {
        name: whole_number(degree, "moments", 1)
        for name, degree in _by_covariate(expansion.moments, numbers, "moments").items()
    }
    asked = {} if expansion.quantiles is None else expansion.quantiles
    shares = {
        name: _shares(given) for name, given in _by_covariate(asked, numbers, "quantiles").items()
    }
    if not isinstance(expansion.interactions, bool | np.bool_):
        raise InputError("interactions must be True or False. Use a formula to choose some.")
    sizes = [len(variable.recipes) for variable in variables]
    n_pairs = (sum(sizes) ** 2 - sum(size**2 for size in sizes)) // 2 * int(expansion.interactions)
    n_powers = sum(degrees.values()) - len(degrees)
    require_terms_fit(n_first + n_pairs + n_powers + sum(map(len, shares.values())))

    recipes: list[Recipe] = []
    multiplied = {variable: variable.recipes for variable in variables}
    for name, variable in numbers.items():
        degree = degrees.get(name, 1)
        if degree == 1 and name not in shares and not expansion.interactions:
            continue
        recipe = variable.recipes[0]
        values = recipe.values()
        if expansion.interactions:
            multiplied[variable] = [_near_zero(recipe, values, 2)]
        if is_two_valued(values):
            continue
        recipes += powers(recipe, degree)
        if name in shares:
            cuts = np.quantile(values, shares[name], weights=population, method="inverted_cdf")
            recipes += [
                Recipe(f"{name}<={cut:.15g}", recipe.sources, partial(np.less_equal, values, cut))
                for cut in np.unique(cuts)
            ]
    if expansion.interactions:
        for left, right in itertools.combinations(multiplied.values(), 2):
            recipes += map(product, itertools.product(left, right))
    return recipes


def _by_covariate(option: Any, numbers: Iterable[str], role: str) -> dict[str, Any]:
    names = list(numbers)
    if not isinstance(option, Mapping):
        if role == "moments":
            whole_number(option, role, 1)
        return dict.fromkeys(names, option)
    for name in option:
        if str(name) not in names:
            raise InputError(
                f"{role} names {name!r}, which is not a numeric covariate. "
                f"{suggestion(name, names)}"
            )
    return {str(name): value for name, value in option.items()}


def _shares(given: Any) -> list[float]:
    shares = as_names(given)
    if not all(isinstance(share, float | np.floating) and 0 < share < 1 for share in shares):
        raise InputError(f"quantiles must lie between 0 and 1, such as [0.25, 0.5], not {given!r}.")
    return np.array(shares, dtype=np.float64).tolist()


def _near_zero(recipe: Recipe, values: Array, degree: int) -> Recipe:
    """Subtract a round number from a column such as a timestamp, before it is multiplied.

    Under exact balance that changes no weight, and the term's name shows it.
    """
    mean, sd = values.mean(), values.std()
    if sd == 0 or abs(mean) <= sd * _FAR_FROM_ZERO ** (1 / max(degree - 1, 1)):
        return recipe
    centre = round(float(mean), -int(np.floor(np.log10(sd))))
    name = f"({recipe.name}{-centre:+.15g})"
    return recipe_from(name, recipe.sources, lambda at: values[at] - centre)


def _power(recipe: Recipe, power: int) -> Recipe:
    return Recipe(f"{recipe.name}^{power}", recipe.sources, lambda: recipe.values() ** power)
