"""Keywords that several calls share. Each is declared here once, with its default and its text.

A call takes a group as ``**options: Unpack[Group]``, which editors and type checkers read. The
decorator `spelt_out` fills in the defaults, and writes the group into the signature and docstring.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Annotated, Any, NamedTuple, ParamSpec, TypedDict, TypeVar, get_args

from cvxcausal.data.columns import suggestion

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Keyword(NamedTuple):
    """A keyword's default, and its entry in a NumPy docstring."""

    default: Any
    kind: str
    text: str


class LevelKeywords(TypedDict, total=False):
    """How to read a treatment, and whom to weight together."""

    treated: Annotated[
        Any,
        Keyword(
            None,
            "level, optional",
            "The treated level of a binary treatment. Not needed for 0/1, booleans or yes/no.",
        ),
    ]
    focal: Annotated[
        Any,
        Keyword(None, "level, optional", "The ATT's target level. Needed with over two levels."),
    ]
    reference: Annotated[
        Any,
        Keyword(
            None,
            "level, optional",
            "With over two levels, the one that effects compare with. The default is the first.",
        ),
    ]
    treatment_type: Annotated[
        str | None,
        Keyword(
            None,
            '{"binary", "categorical", "continuous"}, optional',
            "Needed for a numeric treatment with more than two values.",
        ),
    ]
    by: Annotated[
        Any,
        Keyword(
            None,
            "column name or Series, or a list of them, optional",
            "Fit the weights within each cohort. Effects come pooled and for each cohort.",
        ),
    ]
    censored: Annotated[
        Any,
        Keyword(
            None,
            "column name, Series or array, optional",
            "1 where the outcome is unobserved. Those rows get weight 0 but stay in the target "
            "population, and the others are weighted to stand for them.",
        ),
    ]
    sampling_weights: Annotated[
        Any,
        Keyword(
            None,
            "column name, Series, array or Weighting, optional",
            "They define the population, and are part of the final weights. Given an earlier "
            "result, standard errors count both steps, and follow its survey design.",
        ),
    ]


class TermKeywords(TypedDict, total=False):
    """How covariates become terms."""

    categorical: Annotated[
        Any,
        Keyword(
            (),
            "list of column names",
            "Covariates to read as factors. Text and the ``category`` dtype are factors already.",
        ),
    ]
    moments: Annotated[
        Any,
        Keyword(
            1,
            "int, or mapping from covariate to int",
            "The highest power to use, for covariates with more than two values.",
        ),
    ]
    interactions: Annotated[
        bool, Keyword(False, "bool", "Also use the product of every two covariates.")
    ]
    quantiles: Annotated[
        Any,
        Keyword(
            None,
            "list of float, or mapping from covariate to list",
            "Also use the share of rows at or below these quantiles of the target population.",
        ),
    ]
    missing: Annotated[
        str,
        Keyword(
            "raise",
            '{"raise", "indicator"}',
            '``"indicator"`` fills a covariate with its median, and adds a term for where it was '
            "missing.",
        ),
    ]


class TargetKeywords(TypedDict, total=False):
    """How well an outside target is known."""

    target_weights: Annotated[
        Any,
        Keyword(
            None, "column name, Series or array, optional", "Weights for a target frame's rows."
        ),
    ]
    target_size: Annotated[
        float | None,
        Keyword(
            None,
            "float, optional",
            "How many people the target describes, so that errors count its own sampling error. By "
            "default a frame is a sample of its size, and a table is exact, as ``inf`` declares.",
        ),
    ]


class ProgramKeywords(TypedDict, total=False):
    """The convex program that each group solves."""

    base_weights: Annotated[
        Any,
        Keyword(
            None,
            "column name, Series, array or Weighting, optional",
            "Weights to stay close to. They do not move the target. With a result of "
            "`inverse_propensity`, its scores give them.",
        ),
    ]
    tolerance: Annotated[
        Any,
        Keyword(
            0.0,
            'float or "cv", or mapping from covariate or term to those',
            "The largest absolute SMD allowed; for a continuous treatment, the largest "
            "correlation. Terms that a mapping leaves out are exact, and ``inf`` frees one. "
            '``"cv"`` chooses it without the outcome, and always solves; see `CrossValidation`.',
        ),
    ]
    ridge: Annotated[
        Any,
        Keyword(
            0.0,
            'float or "cv", or mapping from covariate or term to those',
            "Let a term exceed its tolerance, at a cost of ``excess**2 / (2 * ridge)`` for an "
            "excess in SDs. A covariate's ridge applies to its products too.",
        ),
    ]
    bounds: Annotated[
        tuple[float, float] | None,
        Keyword(
            None,
            "(float, float), optional",
            "Limits on each row's share of its group's weight, as a multiple of its share "
            "beforehand.",
        ),
    ]
    divergence: Annotated[
        Any,
        Keyword(
            "entropy",
            '{"entropy", "tilting", "quadratic", "likelihood", "logit", "l1", "linf"} or '
            "Divergence",
            "How distance from the base weights is measured. Tilting makes the ATE doubly robust. "
            "In a survey, entropy is raking, and "
            "quadratic with ``bounds=(-inf, inf)`` is linear calibration (GREG).",
        ),
    ]
    constraints: Annotated[
        Callable[[Any], Any] | None,
        Keyword(
            None,
            "callable, optional",
            "Your own cvxpy constraints on ``v.weights`` and ``v.imbalance``, for each group. "
            "``v`` also has what it has in `Balancing`, the group's ``arm`` and rows of ``data``, "
            "and the target's rows and their shares as ``target_data`` and ``target_weights``.",
        ),
    ]
    penalty: Annotated[
        Callable[[Any], Any] | None,
        Keyword(None, "callable, optional", "Your own cvxpy expression, added to the objective."),
    ]
    objective: Annotated[
        Callable[[Any], Any] | None,
        Keyword(None, "callable, optional", "Your own cvxpy expression, in place of a divergence."),
    ]
    joint: Annotated[
        bool,
        Keyword(
            False,
            "bool",
            "Solve one program for all the arms. Your terms then see each as ``v.arms[level]``.",
        ),
    ]
    solver: Annotated[Any, Keyword("auto", "str or solver", "See `list_solvers`.")]
    accuracy: Annotated[float, Keyword(1e-6, "float", "What each certificate must meet.")]


class BalanceKeywords(LevelKeywords, TermKeywords, TargetKeywords, ProgramKeywords, total=False):
    """Those of `balance`."""

    kernel: Annotated[
        Any,
        Keyword(
            None,
            '{"energy", "gaussian"}, callable or Kernel, optional',
            "Bring each group's whole distribution near the target's, in place of a divergence. It "
            "adds to `tolerance`, so pass ``tolerance=np.inf`` for the kernel alone.",
        ),
    ]


class CalibrateKeywords(TermKeywords, TargetKeywords, ProgramKeywords):
    """Those of `calibrate`."""


class PropensityKeywords(LevelKeywords, TermKeywords):
    """Those of `inverse_propensity`."""


class SequenceKeywords(TermKeywords, ProgramKeywords):
    """Those of `longitudinal`."""


@cache
def defaults_of(group: Any) -> Mapping[str, Any]:
    """Give each keyword of a group with its default."""
    return {name: get_args(hint)[1].default for name, hint in group.__annotations__.items()}


def changed(options: Any, group: Any) -> list[str]:
    """Name the keywords of a group that were given something other than their default."""
    return [
        name
        for name, default in defaults_of(group).items()
        if not (isinstance(options[name], type(default)) and options[name] == default)
    ]


def spelt_out(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Give `call` every keyword of its ``**options`` group, and show them in ``help``."""
    signature = inspect.signature(call)
    *parameters, options = signature.parameters.values()
    (group,), entries = get_args(options.annotation), ""
    for name, hint in group.__annotations__.items():
        kind, keyword = get_args(hint)
        parameters.append(
            inspect.Parameter(name, options.KEYWORD_ONLY, default=keyword.default, annotation=kind)
        )
        lines = textwrap.wrap(keyword.text, 92)
        entries += "\n    ".join([f"\n{name} : {keyword.kind}", *lines])
    known, defaults = [each.name for each in parameters], defaults_of(group)

    @wraps(call)
    def with_defaults(*arguments: Any, **given: Any) -> Result:
        for name in given.keys() - known:
            hint = suggestion(name, known)
            if name == "method" and "divergence" in known:  # That is WeightIt's word.
                hint = "Choose the method with divergence= or kernel=."
            raise TypeError(f"{call.__name__} has no argument {name!r}. {hint}")
        return call(*arguments, **{**defaults, **given})

    vars(with_defaults)["__signature__"] = signature.replace(parameters=parameters)
    text = inspect.getdoc(call) or ""
    with_defaults.__doc__ = text.replace("\n\nReturns\n", f"{entries}\n\nReturns\n")
    return with_defaults
