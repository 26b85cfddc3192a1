"""The user's boxes, balls and norms, in closed form, against their own program by Clarabel."""

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cvxcausal as cc
from benchmarks import inputs
from cvxcausal.problems import attainable
from cvxcausal.problems.balancing import penalties
from cvxcausal.problems.balancing.closed_forms import cost, reading

# The reference's accuracy is judged by the comparisons themselves.
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")

SIZES = np.array([1.0, 0.5, 2.0, 1.5, 0.7, 3.0])
BOXES = {
    "none": lambda u: {},
    "abs": lambda u: {"box": cp.abs(u) <= 0.15},
    "abs of each size": lambda u: {"box": cp.abs(u) <= 0.1 * SIZES},
    "largest": lambda u: {"box": 2 * cp.max(cp.abs(u / SIZES)) <= 0.25},
    "norm": lambda u: {"box": cp.norm(u[1:], "inf") <= 0.12},
    "two sides": lambda u: {"above": u <= 0.05, "below": u >= -0.15},
    "one side": lambda u: {"below": cp.min(u) >= -0.1},
    "off zero": lambda u: {"below": u[0] >= 0.01, "above": -0.01 - 3 * u[[2, 4]] >= 0},
    "equal": lambda u: {"pinned": 0.02 == 2 * u[:2], "box": cp.abs(u[3]) - 0.1 <= 0},  # noqa: SIM300
}
BALLS = {
    "none": lambda u: {},
    "euclidean": lambda u: {"ball": cp.norm(u) <= 0.2},
    "weighted": lambda u: {"ball": cp.norm(cp.multiply(SIZES, u)[1:]) / 2 <= 0.1},
    "squares": lambda u: {"ball": cp.sum_squares(u) <= 0.04},
    "summed squares": lambda u: {"ball": cp.sum(cp.square(u[::2])) <= 0.013},
    "squared norm": lambda u: {"ball": cp.norm(u) ** 2 <= 0.04},
    "absolute": lambda u: {"ball": cp.norm1(u) <= 0.35},
    "half-space": lambda u: {"ball": cp.sum(cp.multiply(SIZES, u)) >= -0.1},
}
PENALTIES = {
    "none": lambda u: 0.0,
    "squares": lambda u: 2 * cp.sum_squares(u) + 1,
    "absolute": lambda u: 0.2 * cp.norm1(u),
    "net": lambda u: cp.sum(cp.abs(u[:4])) / 10 + cp.sum_squares(u[2:]) - 0.05 * u[0],
}
NORMS = {"mild": lambda u: 0.2 * cp.norm(u), "exact": lambda u: 30 * cp.norm(u[:3])}


def drawn(seed, n_rows=150, n_terms=6):
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((n_rows, n_terms)) + 0.6 * rng.standard_normal((n_rows, 1))
    features *= rng.choice([0.01, 1, 300], n_terms)
    shift = rng.uniform(-0.3, 0.3, n_terms) * features.std(axis=0)
    return features, features.mean(axis=0) + shift


def posed(arrays, rules=BOXES["none"], penalty=None, **options):
    return cc.EntropyBalancing(
        *arrays,
        constraints=lambda v: rules(v.imbalance),
        penalty=penalty and (lambda v: penalty(v.imbalance)),
        **{"tolerance": np.inf} | options,
    )


def solved_without_cvxpy(problem):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(penalties, "solve_auxiliary", None)
        return cc.solve(problem, "newton")


def assert_matches_plain_cvxpy(problem, rules, penalty=PENALTIES["none"], prices=True):
    solution = solved_without_cvxpy(problem)
    weights = cp.Variable(problem.n_rows)
    u = ((problem.features - problem.target) / problem.scale).T @ weights
    named, held = rules(u), np.flatnonzero(np.isfinite(problem.tolerance))
    limits = [cp.abs(u[j]) <= (problem.tolerance / problem.scale)[j] for j in held]
    objective = cp.sum(cp.rel_entr(weights, problem.base_weights)) + penalty(u)
    program = cp.Problem(cp.Minimize(objective), [cp.sum(weights) == 1, *limits, *named.values()])
    program.solve("CLARABEL")
    assert solution.certificate.objective == pytest.approx(program.value, abs=2e-6)
    assert np.abs(solution.weights - weights.value).sum() < 2e-3
    for name, rule in named.items() if prices else ():
        assert np.shape(solution.duals[name]) == rule.shape
        assert solution.duals[name] == pytest.approx(np.squeeze(rule.dual_value), 5e-3, 2e-3)


def one_of(table):
    return st.sampled_from(list(table))


many = settings(max_examples=120, deadline=None, derandomize=True, database=None)
seeds, tolerances = st.integers(0, 10**6), st.sampled_from(["none", "some", "one exact"])


def settings_for(arrays, tolerance):
    """The scale differs from the SDs, as it does in a study."""
    sd = arrays[0].std(axis=0)
    limits = {"none": np.inf, "some": 0.173 * sd, "one exact": np.r_[[np.inf] * 5, 0]}
    return {"tolerance": limits[tolerance], "scale": sd * SIZES[::-1] ** 0.5}


@many
@given(seeds, one_of(BOXES), one_of(BALLS), one_of(PENALTIES), tolerances)
def test_boxes_a_ball_and_penalties_together(seed, box, ball, penalty, tolerance):
    def rules(u):
        return BOXES[box](u) | BALLS[ball](u)

    arrays = drawn(seed)
    problem = posed(arrays, rules, PENALTIES[penalty], **settings_for(arrays, tolerance))
    assert_matches_plain_cvxpy(problem, rules, PENALTIES[penalty])


@settings(many, max_examples=40)
@given(seeds, one_of(BOXES), one_of(NORMS), tolerances)
def test_a_norm_in_the_penalty(seed, box, norm, tolerance):
    arrays = drawn(seed)
    problem = posed(arrays, BOXES[box], NORMS[norm], **settings_for(arrays, tolerance))
    assert_matches_plain_cvxpy(problem, BOXES[box], NORMS[norm])


@pytest.mark.parametrize("size", [(60, 150), (1500, 300)])
@pytest.mark.parametrize("norm", [1, 2, "inf"])
def test_many_terms_agree_with_the_conic_certificate(size, norm, monkeypatch):
    features, treat = inputs.study(2 * size[0], size[1])
    arrays = features[treat == 0], features[treat == 1].mean(axis=0)
    gaps = (arrays[0].mean(axis=0) - arrays[1]) / arrays[0].std(axis=0)
    radius = 0.85 * np.linalg.norm(gaps, float(norm))
    problem = posed(arrays, lambda u: [cp.norm(u, norm) <= radius])
    solution = solved_without_cvxpy(problem)
    assert solution.duals["constraint_0"] > 0
    monkeypatch.setattr(penalties.RecognisedPenalty, "cost", None)
    assert problem.certify(solution.weights, solution.multipliers).ok


@pytest.mark.parametrize(
    "rules",
    [
        lambda u: [cp.norm(u) <= 0.2, cp.norm1(u) <= 0.4],
        lambda u: [cp.norm(u, 3) <= 0.1],
        lambda u: [cp.norm(u - 0.05) <= 0.1],
        lambda u: [cp.abs(u[[0, 0, 1]]) <= np.array([0.2, 0.01, 0.1])],
        lambda u: [cp.abs(cp.multiply(SIZES > 1, u)) <= 0.05],
        lambda u: [cp.norm(u) <= 0.1 * SIZES],
        lambda u: [cp.norm(u[:2]) <= 0],
        lambda u: [u[0] <= u[1], cp.norm(u) <= 0.2],
        lambda u: [cp.max(cp.abs(cp.reshape(u, (2, 3), order="C")), axis=0) <= 0.1 * SIZES[:3]],
    ],
)
def test_other_terms_are_left_to_the_conic_solver(rules):
    problem = posed(drawn(1), rules)
    assert problem.oracle().kink.cost is None
    ours, conic = cc.solve(problem, "newton"), cc.solve(problem, "clarabel")
    assert ours.weights == pytest.approx(conic.weights, abs=1e-6)


def test_a_box_and_a_ball_may_bind_at_one_point():
    def rules(u):
        return {"box": u >= -0.1, "ball": cp.sum_squares(u[::2]) <= 0.01}

    arrays, penalty = drawn(1), PENALTIES["absolute"]
    problem = posed(arrays, rules, penalty, **settings_for(arrays, "none"))
    assert_matches_plain_cvxpy(problem, rules, penalty, prices=False)


def test_a_ridge_joins_the_closed_form():
    problem = posed(drawn(2), BALLS["euclidean"], tolerance=0, ridge=3.0)
    conic = cc.solve(problem, "clarabel")
    assert solved_without_cvxpy(problem).weights == pytest.approx(conic.weights, abs=1e-6)


def test_a_parameter_is_read_at_each_solve():
    radius = cp.Parameter(nonneg=True)
    problem = posed(drawn(3), lambda u: [cp.norm(u) <= radius])
    for radius.value in 0.2, 0.05:
        imbalance = solved_without_cvxpy(problem).certificate.imbalance
        assert np.linalg.norm(imbalance) == pytest.approx(radius.value)


@pytest.mark.parametrize(
    "rules",
    [
        lambda u: [u >= 0.1, u <= 0],
        lambda u: [u >= 0.1, cp.norm(u) <= 0.1],
        lambda u: [u[0] >= 9],
        lambda u: [cp.abs(u) <= -1],
    ],
)
def test_impossible_terms_are_proved_so(rules):
    with pytest.raises(cc.InfeasibleError):
        cc.solve(posed(drawn(4), rules))


@pytest.mark.parametrize("norm", [1, 2, "inf"])
def test_a_ball_is_proved_out_of_reach_of_many_terms_only_if_it_is(norm, monkeypatch):
    features, target = arrays = drawn(7, 30, 60)
    gaps, weights = (features - target) / features.std(axis=0), cp.Variable(30, nonneg=True)
    distance = cp.Minimize(cp.norm(gaps.T @ weights, norm))
    least = cp.Problem(distance, [cp.sum(weights) == 1]).solve("CLARABEL")
    posed(arrays, lambda u: [cp.norm(u, norm) <= 1.001 * least]).check_feasible()

    monkeypatch.setattr(attainable, "solve_auxiliary", None)
    with pytest.raises(cc.InfeasibleError, match="your constraints") as caught:
        posed(arrays, lambda u: [cp.norm(u, norm) <= 0.8 * least]).check_feasible()
    direction = caught.value.direction * features.std(axis=0)
    dual_norm = np.linalg.norm(direction, {1: np.inf, 2: 2, "inf": 1}[norm])
    assert (gaps @ direction).min() > 0.8 * least * dual_norm


def test_only_collinear_terms_that_bind_leave_the_multipliers_open():
    features, target = drawn(5)
    arrays = np.c_[features, features], np.r_[target, target]
    assert cc.solve(posed(arrays, BALLS["euclidean"])).multipliers_unique
    assert not cc.solve(posed(arrays, BOXES["abs"])).multipliers_unique


@pytest.mark.parametrize(
    "rules",
    [
        lambda u: [u[0] == 0, u[2] == 0, cp.sum(u) >= 0],
        lambda u: [cp.norm(u[:1]) <= 0.1, u[1] >= -0.1],
    ],
)
def test_a_binding_sum_or_ball_can_share_a_collinear_terms_multiplier(rules):
    x = np.random.default_rng(0).normal(size=(200, 2))
    features = np.c_[x[:, 0], x]
    target = features.mean(axis=0) + 0.5 * features.std(axis=0)
    assert not cc.solve(posed((features, target), rules)).multipliers_unique


@pytest.mark.parametrize(
    "mistake",
    [
        lambda found: found._replace(factors=1.01 * found.factors),
        lambda found: found._replace(terms=np.roll(found.terms, 1)[::2], factors=SIZES[:3]),
        lambda found: found._replace(kind=reading.LINEAR),
    ],
)
@pytest.mark.parametrize("rules", [BOXES["largest"], BALLS["euclidean"], BALLS["absolute"]])
def test_a_misread_atom_is_noticed(mistake, rules, monkeypatch):
    problem, applied = posed(drawn(6), rules), reading._applied
    right = cc.solve(problem)
    monkeypatch.setattr(reading, "_applied", lambda *parts: mistake(applied(*parts)))
    with np.errstate(invalid="ignore"):
        assert problem.oracle().kink.cost is None
    assert cc.solve(problem).weights == pytest.approx(right.weights, abs=1e-6)


@pytest.mark.parametrize("factor", [0.9, 1.1])
@pytest.mark.parametrize("rules", [BOXES["abs"], BOXES["one side"], BALLS["euclidean"]])
def test_a_misread_limit_cannot_certify(factor, rules, monkeypatch):
    add = cost.ImbalanceCost._add_limit

    def misread(self, name, found, limit, is_equality):
        add(self, name, found, factor * limit, is_equality)

    monkeypatch.setattr(cost.ImbalanceCost, "_add_limit", misread)
    with pytest.raises(cc.SolveError):
        cc.solve(posed(drawn(6), rules), "newton")
