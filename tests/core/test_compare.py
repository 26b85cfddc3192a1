import matplotlib.pyplot as plt
import numpy as np
import pytest

import cvxcausal as cc
from benchmarks import inputs
from benchmarks.hard_cases import balancing_cases


def test_a_row_for_each_solver_and_form_with_reasons_for_the_skipped(small):
    table = cc.compare(cc.EntropyBalancing(*small), repeats=2).set_index(["solver", "form"])
    assert len(table.loc["newton"]) == 1
    ran = table.loc[["newton", "clarabel", "scs", "ecos"]]
    assert ran.certified.all()
    assert ran.distance.min() == 0
    assert ran.distance.max() < 2e-5
    assert (ran.total_time >= ran.compile_time + ran.solve_time).all()
    assert table.status["clarabel", "primal"] == "Solved"
    assert table.verdict["osqp", "dual"] == "skipped"
    assert "cone" in table.reason["osqp", "dual"]


def test_status_and_verdict_stand_side_by_side(lalonde):
    solvers = {"hasty": ("scs", {"eps_abs": 1e-2, "eps_rel": 1e-2}), "default": "scs"}
    table = cc.compare(cc.EntropyBalancing(*lalonde), solvers, "primal")
    assert list(table.status) == ["solved", "solved"]
    assert list(table.verdict) == ["refused", "certified"]
    assert table.distance[0] > 1e-4


def test_failures_are_rows(small):
    class Crashing(cc.Solver):
        def run(self, problem, form, accuracy):
            raise RuntimeError("out of luck")

    problems = {
        "near": cc.EntropyBalancing(*small),
        "far": cc.EntropyBalancing(small[0], 99 * small[1]),
    }
    table = cc.compare(problems, ["newton", Crashing(), "mosek", ("newton", {"max_iter": 1})])
    assert list(table.verdict[:4]) == ["certified", "failed", "skipped", "refused"]
    assert "out of luck" in table.reason[1]
    assert table.solver[3] == "newton(max_iter=1)"
    assert table.verdict[4] == "infeasible"
    assert table.status[4] == "unbounded"


def test_conditioning_can_be_switched_off():
    case = next(case for case in balancing_cases(0) if case.family == "near_collinear")
    problem = cc.EntropyBalancing(case.features, case.target)
    table = cc.compare(problem, "clarabel", "primal", conditioning=[True, False])
    assert list(table.conditioning) == [True, False]
    assert list(table.certified) == [True, False]


def test_the_time_limit_reaches_the_solvers(lalonde):
    table = cc.compare(
        cc.EntropyBalancing(*lalonde), ["newton", "clarabel"], "primal", time_limit=1e-9
    )
    assert list(table.status) == ["time limit", "MaxTime"]
    assert not table.certified.any()


def test_plots_draw_the_table():
    problems = [cc.EntropyBalancing(*inputs.balancing(n_rows, 3)) for n_rows in (50, 200)]
    table = cc.compare(problems, {"$a$": "newton", "b": "clarabel", "c": "osqp"})
    lines = cc.plots.scaling(table).get_lines()
    np.testing.assert_allclose(lines[0].get_ydata(), table.total_time[table.solver == "$a$"])
    assert [line.get_ydata()[-1] for line in cc.plots.performance_profile(table).get_lines()] == [
        1
    ] * 3
    legend = cc.plots.time_accuracy(table).get_legend().get_texts()
    assert [text.get_text() for text in legend] == ["$a$", "b, primal", "b, dual"]
    assert not legend[0].get_parse_math()
    solution = cc.solve(problems[0])
    assert (
        len(cc.plots.convergence(solution).get_lines()[0].get_ydata()) == solution.stats.iterations
    )
    with pytest.raises(cc.InputError, match="trace"):
        cc.plots.convergence(cc.solve(problems[0], "clarabel"))
    plt.close("all")
