"""A tour on NHEFS: does quitting smoking change body weight? Run ``python -m cvxcausal``."""

import numpy as np
import pandas as pd

import cvxcausal as cc

NUMBERS = ["sex", "race", "age", "smokeintensity", "smokeyrs", "wt71"]
FACTORS = ["education", "exercise", "active"]
ROUTES = {
    "newton": ("newton", "primal"),
    "clarabel primal": ("clarabel", "primal"),
    "clarabel dual": ("clarabel", "dual"),
}


def solve_three_ways(problem: cc.Problem) -> dict[str, cc.Solution]:
    """Solve by Newton and by Clarabel on each form, and print the answers side by side."""
    solutions = {label: cc.solve(problem, *route) for label, route in ROUTES.items()}
    weights = pd.DataFrame({label: found.weights for label, found in solutions.items()})
    multipliers = pd.DataFrame({label: found.multipliers for label, found in solutions.items()})
    shown = "Weights" if len(weights) <= 8 else f"Weights (the 5 largest of {len(weights):,})"
    largest = weights if len(weights) <= 8 else weights.nlargest(5, "newton")
    for title, table in ((shown, largest), ("Multipliers", multipliers)):
        print(f"\n{title}\n{table.to_string(float_format='{:.6f}'.format)}")
    for label, found in solutions.items():
        print(f"\n{label}: {found.stats.iterations} iterations, objective {found.objective:.9f}")
        print(found.certificate)
    return solutions


def main() -> None:
    """Stack propensity models, entropy-balance, and estimate the effect on the treated."""
    data = cc.datasets.nhefs().astype(dict.fromkeys(FACTORS, "category"))
    covariates, treated = data[NUMBERS + FACTORS], data["qsmk"] == 1
    print(f"NHEFS: {len(data):,} smokers, of whom {treated.sum()} quit between 1971 and 1982.")

    print("\n=== 1. Stack cross-validated propensity models by log loss on the simplex ===")
    stack = cc.StackedPropensity(cv=5, progress=False).fit(covariates, data["qsmk"])
    solve_three_ways(cc.LogLossStacking(stack.cv_predictions_, data["qsmk"]))

    print("\n=== 2. Entropy-balance those who kept smoking to the quitters' means ===")
    terms = pd.get_dummies(covariates, prefix_sep="=", drop_first=True, dtype=float)
    solutions = solve_three_ways(cc.EntropyBalancing(terms[~treated], terms[treated].mean()))

    print("\n=== 3. The effect of quitting on the quitters' weight gain (ATT), in kg ===\n")
    gain = data["wt82_71"]
    print(f"{'unadjusted':<17}{gain[treated].mean() - gain[~treated].mean():.6f}")
    for label, found in solutions.items():
        print(f"{label:<17}{gain[treated].mean() - np.dot(found.weights, gain[~treated]):.6f}")
    print(f"\n{cc.balance(data, 'qsmk', NUMBERS + FACTORS, estimand='ATT').effect('wt82_71')}")


if __name__ == "__main__":
    main()
