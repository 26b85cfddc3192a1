import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import cvxcausal as cc

X = pd.DataFrame({"age": [20.0, 30, 40, 50], "male": [0, 1, 0, 1]}, index=list("wxyz"))
M = pd.Series({"age": 33.0, "male": 0.4})
P, A = np.array([[0.2, 0.4], [0.7, 0.5], [0.4, 0.6]]), [0, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": X.assign(age=[20, np.nan, 40, 50])}, "NaN.*'age', row 'x'"),
        ({"features": X.assign(age=pd.array([20, None, 40, 50]))}, "NaN.*'age', row 'x'"),
        ({"features": np.ma.masked_equal(X.to_numpy(), 30)}, "NaN"),
        (
            {"features": X.assign(age=[20, np.inf, 40, 50]), "base_weights": [1, 0, 1, 1]},
            "inf.*'age'",
        ),
        ({"features": X.assign(age=["20", "30", "40", "n/a"])}, "'age'.*real numbers"),
        ({"features": X.assign(age=pd.date_range("2020", periods=4))}, "'age'.*dates"),
        ({"features": X + 1j}, "real numbers"),
        ({"features": X * 1e200}, "too large"),
        ({"features": X.set_axis(["age", "age"], axis=1)}, "duplicate"),
        ({"features": X.iloc[:0]}, "empty"),
        ({"features": np.zeros((2, 2, 2))}, "shape"),
        ({"features": [[1, 2], [3]]}, "unequal"),
        ({"target": [33.0]}, "length 2"),
        ({"target": None}, "length 2"),
        ({"target": [33.0, np.nan]}, "NaN.*'male'"),
        ({"target": M.rename({"age": "Age"})}, r"missing \['age'\], unknown \['Age'\]"),
        ({"base_weights": [1, -1, 1, 1]}, "negative"),
        ({"base_weights": [0, 0, 0, 0]}, "all zero"),
        ({"base_weights": pd.Series([1, 2, 3, 4])}, "do not match"),
        ({"tolerance": -0.1}, "negative"),
        ({"tolerance": np.nan}, "NaN"),
        ({"tolerance": [0.1, 0.1, 0.1]}, "length 2"),
        ({"bounds": (2, 5)}, "mean is 1"),
        ({"bounds": 5}, "two numbers"),
    ],
)
def test_bad_balancing_input_names_its_cause(arguments, message):
    with pytest.raises(cc.InputError, match=message):
        cc.EntropyBalancing(**{"features": X, "target": M} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predictions": P * 100}, r"20\.0.*\[0, 1\]"),
        ({"predictions": P - 0.3}, r"\[0, 1\]"),
        ({"predictions": P * np.nan}, "NaN"),
        ({"predictions": P[:0]}, "empty"),
        ({"treatment": [1, 2, 1]}, "1 for treated"),
        ({"treatment": [1, np.nan, 1]}, "NaN"),
        ({"treatment": [1, 0]}, "length 3"),
        ({"sample_weights": [1, 1, -1]}, "negative"),
        ({"tolerance": 0.1}, "features="),
        ({"features": np.ones((2, 1))}, "2 rows"),
    ],
)
def test_bad_stacking_input_names_its_cause(arguments, message):
    with pytest.raises(cc.InputError, match=message):
        cc.LogLossStacking(**{"predictions": P, "treatment": A} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"solver": "clarable"}, "Did you mean 'clarabel'"),
        ({"solver": "mosek"}, "not installed"),
        ({"solver": "OSQP"}, "exponential cone.*clarabel"),
        ({"form": "both"}, "'primal' or 'dual'"),
        ({"accuracy": 0}, "accuracy"),
        ({"solver": "newton", "tol": 1}, "no option"),
        ({"solver": "newton", "max_iter": "many"}, "max_iter"),
        ({"solver": "clarabel", "tol": 1}, "refused the options"),
    ],
)
def test_bad_settings_name_the_remedy(arguments, message):
    with pytest.raises(cc.InputError, match=message):
        cc.solve(cc.EntropyBalancing(X, M), **arguments)


@pytest.mark.parametrize(
    "features",
    [
        X.convert_dtypes(),
        X.convert_dtypes(dtype_backend="pyarrow"),
        X.astype(object),
        X.astype({"age": "int8", "male": bool}),
        X.astype("float32"),
        np.asfortranarray(X),
        np.repeat(X.to_numpy(), 2, axis=1)[:, ::2],
        X.to_numpy().tolist(),
    ],
)
def test_every_container_gives_the_same_weights(features):
    expected = cc.solve(cc.EntropyBalancing(X, M)).weights
    np.testing.assert_allclose(cc.solve(cc.EntropyBalancing(features, M)).weights, expected)


def test_labels_are_matched_whatever_their_order():
    base = pd.Series([1.0, 2, 3, 4], X.index)
    expected = cc.solve(cc.EntropyBalancing(X, M, base)).weights
    problem = cc.EntropyBalancing(X, M[::-1], base[::-1])
    pd.testing.assert_series_equal(cc.solve(problem).weights, expected)
    assert problem.certify(expected[::-1]).ok


@pytest.mark.parametrize("solver", ["newton", "clarabel"])
def test_inputs_are_left_as_they_were(solver):
    arrays = X.to_numpy(copy=True), M.to_numpy(copy=True), np.array([1.0, 2, 3, 4]), P.copy()
    before = [array.copy() for array in arrays]
    cc.solve(cc.EntropyBalancing(*arrays[:3]), solver)
    cc.solve(cc.LogitStacking(arrays[3], A, clip=0.3), solver)
    for array, original in zip(arrays, before, strict=True):
        np.testing.assert_array_equal(array, original)
        assert array.flags.writeable


@pytest.mark.parametrize("route", [("newton",), ("clarabel",), ("clarabel", "dual")])
def test_nothing_to_balance_leaves_the_base_weights(route):
    for problem in (
        cc.EntropyBalancing(X, M, [1, 2, 3, 4], tolerance=np.inf),
        cc.EntropyBalancing(np.full(4, 0.1), [0.3 - 0.2], [1, 2, 3, 4]),
    ):
        solution = cc.solve(problem, *route)
        distance = np.abs(solution.weights - [0.1, 0.2, 0.3, 0.4]).sum()
        assert distance <= solution.certificate.limits["stationarity"]


def test_importing_loads_no_heavy_extras():
    script = "import sys, cvxcausal; cvxcausal.balance; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not {"sklearn", "matplotlib", "formulaic"} & set(loaded.stdout.split())
