"""Who is compared with whom, and in which population. All logic about estimands is here."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cvxcausal.data.columns import (
    level_text,
    suggestion,
)
from cvxcausal.errors import InputError
from cvxcausal.linalg.arrays import Array, Index


@dataclass(frozen=True, eq=False)
class Design:
    """The groups of a study. Arms and cohorts are numbered by position in their tuples.

    `kind` is "binary", "categorical", "continuous", "survey" or "longitudinal"; the last three have
    one arm. `focal` is the arm that the others are weighted to, or None. `dose` is a continuous
    treatment, in source order. A cell is one arm in one cohort.
    """

    kind: str
    estimand: str
    treatment: Hashable | None = None
    levels: tuple[Any, ...] = ("all",)
    reference: int = 0
    focal: int | None = None
    dose: Array | None = None
    by: tuple[Hashable, ...] = ()
    cohorts: tuple[Any, ...] = (None,)
    is_censored: bool = False

    @property
    def has_arms(self) -> bool:
        return len(self.levels) > 1

    @property
    def has_treatment(self) -> bool:
        return self.kind != "survey"

    @property
    def arms(self) -> range:
        return range(len(self.levels))

    @property
    def target_arms(self) -> Sequence[int]:
        """The arms whose rows make up the target population. They are always adjacent."""
        return self.arms if self.focal is None else [self.focal]

    @cached_property
    def reweighted_arms(self) -> list[int]:
        """The arms whose weights change. A focal arm keeps its own, unless rows are censored."""
        return [arm for arm in self.arms if arm != self.focal or self.is_censored]

    @cached_property
    def reweighted_cells(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(len(self.cohorts)), self.reweighted_arms))

    @property
    def compared_arms(self) -> list[int]:
        """The arms that effects set against the reference."""
        return [arm for arm in self.arms if arm != self.reference]

    @property
    def balance_pairs(self) -> list[tuple[int, int]]:
        """The pairs of arms whose difference, first less second, measures imbalance."""
        if len(self.levels) == 2:
            return [(1 - self.reference, self.reference)]
        if self.focal is not None:
            return [(self.focal, arm) for arm in self.arms if arm != self.focal]
        return [(later, earlier) for earlier, later in itertools.combinations(self.arms, 2)]

    @property
    def tolerance_share(self) -> float:
        """How much of a tolerance each arm may use up on its distance from the target."""
        # Two arms that are each within half of the tolerance are within it of each other.
        return 0.5 if self.has_arms and (self.focal is None or self.is_censored) else 1.0

    @property
    def target_follows_scores(self) -> bool:
        """Whether the propensity scores define the target population, as they do for the ATO."""
        return self.estimand == "ATO"

    def density(self, probabilities: Array) -> Array:
        """Give the target population's density relative to everyone's, from each arm's chance."""
        if self.focal is not None:
            return probabilities[:, self.focal]
        if self.target_follows_scores:
            with np.errstate(divide="ignore", over="ignore"):
                return 1 / (1 / probabilities).sum(axis=1)
        return np.ones(len(probabilities))

    def density_elasticity(self, probabilities: Array) -> Array:
        """Give the derivative of the log density in the log of each arm's probability.

        Where it is the same for every row, it has one line.
        """
        if self.target_follows_scores:
            return self.density(probabilities)[:, None] / np.where(probabilities, probabilities, 1)
        return np.array([[float(arm == self.focal) for arm in self.arms]])

    def inverse_weights(self, probabilities: Array, arms: Index) -> Array:
        """Give the target's density over each row's probability of the arm that it is in."""
        own = probabilities[np.arange(len(arms)), arms]
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            if self.target_follows_scores:
                return 1 / np.nan_to_num(own[:, None] / probabilities, nan=1, posinf=np.inf).sum(
                    axis=1
                )
            return np.where(arms == self.focal, 1, self.density(probabilities) / own)

    @property
    def population_name(self) -> str | None:
        """The focal arm's name, where the estimand's own does not say which arm that is."""
        return self.arm_name(self.focal) if self.focal is not None and self.arms[2:] else None

    @property
    def scale_name(self) -> str:
        """Whose SD standardises the terms."""
        if self.focal is not None:
            return self.arm_name(self.focal)
        return "arms pooled" if self.has_arms else "all rows"

    @property
    def purpose(self) -> str:
        """What the weights are for, as the end of a title."""
        if not self.has_treatment:
            return ""
        whose = self.estimand if self.has_arms else "slope"
        focal = f" (focal {self.population_name})" if self.population_name else ""
        within = f", within {len(self.cohorts):,} cohorts" if self.by else ""
        return f" for the {whose}{focal} of {self.treatment}{within}"

    def arm_name(self, arm: int) -> str:
        return f"{self.treatment}={level_text(self.levels[arm])}" if self.has_arms else "all rows"

    def cohort_name(self, cohort: int) -> str:
        values = self.cohorts[cohort] if len(self.by) > 1 else (self.cohorts[cohort],)
        pairs = zip(self.by, values, strict=True)
        return ", ".join(f"{name}={level_text(value)}" for name, value in pairs)

    def cell_name(self, cohort: int, arm: int) -> str:
        group = f"the arm {self.arm_name(arm)}" if self.has_arms else "the sample"
        return f"{group} in the cohort {self.cohort_name(cohort)}" if self.by else group

    def cell_key(self, cohort: int, arm: int) -> Any:
        return (self.cohorts[cohort], self.levels[arm]) if self.by else self.levels[arm]

    def with_reference(self, reference: Any) -> "Design":
        if reference is None:
            return self
        arm = find_level(reference, self.levels, "reference")
        if self.kind == "binary" and arm != self.reference:
            raise InputError(
                "A binary effect is always treated against control, and reference="
                f"{reference!r} is the treated level. Use treated= to swap them."
            )
        return replace(self, reference=arm)


def find_level(given: Any, levels: Sequence[Any], role: str) -> int:
    """Find a level by its value, or else by how it is written."""
    texts = [level_text(level) for level in levels]
    if np.ndim(given) == 0 or isinstance(given, tuple):
        if given in levels:
            return list(levels).index(given)
        if level_text(given) in texts:
            return texts.index(level_text(given))
    raise InputError(f"{role}={given!r} is not among the levels. {suggestion(given, levels)}")
