"""Feature operators, moments and whitening against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from cvxcausal.linalg.features import FeatureWriter, as_features, join_columns, join_rows
from cvxcausal.linalg.independence import are_independent
from cvxcausal.linalg.moments import pool, weighted_moments
from cvxcausal.linalg.whitening import whiten

N = 9000
RNG = np.random.default_rng(0)
LEVELS, OTHERS = np.eye(40)[RNG.integers(40, size=N)], np.eye(20)[RNG.integers(20, size=N)]
X = np.c_[RNG.normal(5, 1, N), LEVELS, RNG.normal(size=N), OTHERS * RNG.normal(size=(N, 1))]
W, CENTRE = RNG.uniform(0, 2, N), RNG.normal(size=62)

CHANGES = {
    "none": lambda f: (f, X),
    "centred": lambda f: (f.centred(CENTRE), X - CENTRE),
    "product": lambda f: (
        f.centred(CENTRE).scale_rows(W).centred(CENTRE),
        (X - CENTRE) * W[:, None] - CENTRE,
    ),
    "subset": lambda f: (
        f.centred(CENTRE).take_rows(W > 1).take_columns(np.array([50, 0, 3])),
        (X - CENTRE)[W > 1][:, [50, 0, 3]],
    ),
    "beside": lambda f: (
        join_columns([f, as_features(W[:, None]), f.centred(CENTRE)]),
        np.c_[X, W, X - CENTRE],
    ),
    "below": lambda f: (
        join_rows([f, as_features(X[:9]), f.centred(CENTRE)]),
        np.r_[X, X[:9], X - CENTRE],
    ),
}


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_every_operation_matches_the_array(change, container):
    features, x = change(as_features(container(X)))
    assert features.is_dense == (container is np.array)
    rng = np.random.default_rng(1)
    left, right = rng.normal(size=(len(x), 2)), rng.normal(size=(x.shape[1], 2))
    w = left[:, 0]
    for found, expected in [
        (features.to_dense(), x),
        (features.to_matrix() @ right, x @ right),
        (features.matvec(right), x @ right),
        (features.matvec(right[:, 0]), x @ right[:, 0]),
        (features.rmatvec(left), x.T @ left),
        (features.rmatvec(w), w @ x),
        (features.gram(w), (x.T * w) @ x),
        (features.square_sums(w), w @ x**2),
        (features.row_norms(right), ((x @ right) ** 2).sum(axis=1)),
    ]:
        assert_allclose(found, expected, atol=1e-8)


def test_a_writer_takes_dense_and_sparse_columns_in_any_order():
    x = np.c_[X, RNG.normal(size=(N, 20))]
    writer = FeatureWriter(*x.shape)
    for j, column in enumerate(x.T):
        rows = np.flatnonzero(column)[::-1]
        writer.write(column) if j % 2 else writer.write_sparse(rows, column[rows])
    assert np.array_equal(writer.features().to_matrix().toarray(), x)


def test_moments_keep_their_digits_and_pool():
    x = np.c_[X[:, 0], X[:, 0] + 1e9, np.full(N, 0.1)]
    halves = [weighted_moments(as_features(x[rows]), W[rows]) for rows in (W < 1, W >= 1)]
    for moments in (weighted_moments(as_features(x), W), pool(halves)):
        assert_allclose(moments.mean, np.average(x, axis=0, weights=W), rtol=1e-12)
        assert_allclose(moments.variance[:2], np.cov(X[:, 0], aweights=W, ddof=0), rtol=1e-7)
        assert moments.variance[2] == 0


def awkward(name, n):
    """Columns, weights, and the rank that they truly have."""
    rng = np.random.default_rng(2)
    x, w, start = rng.normal(size=(n, 3)), rng.uniform(0, 2, n), rng.uniform(1.5e9, 1.8e9, n)
    shares, outlier = rng.dirichlet(np.ones(4), n), np.arange(n) == 7
    return {
        "plain": (x, w, 3),
        "redundant": (np.c_[x, x @ [1, 2, 3] + 1e6, np.full(n, 0.1)], w, 3),
        "timestamps": (x * 1e3 + 1.7e9, w, 3),
        "start and end": (np.c_[start, start + rng.exponential(3, n), start / 7, x], w, 5),
        "outlier": (x + 1e12 * outlier[:, None] * [1, 1, 0], np.where(outlier, 1e-16, w), 3),
        "float32": (shares.astype(np.float32), w, 3),
        "eight decimals": (shares.round(8), w, 3),
    }[name]


@pytest.mark.parametrize("n", [300, 40_000])
@pytest.mark.parametrize(
    "name",
    ["plain", "redundant", "timestamps", "start and end", "outlier", "float32", "eight decimals"],
)
def test_whitened_columns_are_orthonormal_and_of_the_true_rank(name, n):
    x, w, rank = awkward(name, n)
    white = whiten(as_features(x), w)
    assert white.rank == whiten(as_features(x), w, rough=True).rank == rank
    design, c = white.block(slice(None)), np.arange(rank + 1.0)
    assert_allclose(white.gram(w / w.sum()), np.eye(rank + 1), atol=2e-7)
    assert_allclose(white.matvec(c), design @ c, atol=1e-6)
    assert_allclose(white.rmatvec(design * (w / w.sum())[:, None]), np.eye(rank + 1), atol=2e-7)
    assert_allclose(white.row_norms(), (design**2).sum(axis=1), rtol=1e-6)


def test_sparse_columns_whiten_like_dense_ones():
    chosen = np.arange(62) != 41
    dense, thin = (whiten(as_features(x), W, chosen) for x in (X, sparse.csc_array(X)))
    assert dense.rank == thin.rank == 60
    assert not thin.basis[41].any()
    assert_allclose(thin.row_norms(), dense.row_norms())
    assert whiten(as_features(X), W, np.zeros(62, bool)).rank == 0


@pytest.mark.parametrize("collinear", [False, True])
def test_many_sparse_columns_are_called_independent_only_if_they_are(collinear):
    cells = sparse.random_array((5000, 600), density=0.02, rng=np.random.default_rng(0)).tolil()
    if collinear:
        cells[:, [0]] = cells[:, [1]] - 3 * cells[:, [2]]
    features, weights = as_features(cells.tocsc()), np.linspace(1, 2, 5000)
    moments = weighted_moments(features, weights)
    assert are_independent(features, weights, np.arange(600), moments) != collinear
