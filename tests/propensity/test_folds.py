import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, ShuffleSplit

from cvxcausal import InputError
from cvxcausal.propensity import make_folds

TREATMENT = np.repeat([0, 1], [70, 30])


def held_out(folds):
    return [test.tolist() for _, test in folds]


def test_folds_are_shuffled_stratified_and_seeded():
    folds = make_folds(10, TREATMENT)
    assert [(len(test), TREATMENT[test].sum()) for _, test in folds] == [(10, 3)] * 10
    assert held_out(folds)[0][:7] != list(range(7))
    assert held_out(folds) == held_out(make_folds(10, TREATMENT))
    assert held_out(folds) != held_out(make_folds(10, TREATMENT, random_state=1))


@pytest.mark.parametrize("by_person", [True, False])
def test_repeated_ids_with_six_percent_treated(by_person):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(400), rng.integers(1, 6, 400)))
    treatment = (rng.random(400) < 0.06)[ids] if by_person else rng.random(len(ids)) < 0.06
    folds = make_folds(10, treatment, groups=[f"person {i}" for i in ids])
    for train, test in folds:
        assert not set(ids[train]) & set(ids[test])
        assert treatment[test].mean() == pytest.approx(treatment.mean(), abs=0.015)
        assert len(test) == pytest.approx(len(ids) / 10, rel=0.05)
    assert held_out(folds) != held_out(make_folds(10, treatment, ids, random_state=1))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 8), st.integers(2, 4), st.booleans())
def test_folds_partition_the_rows(seed, n_folds, n_levels, grouped):
    rng = np.random.default_rng(seed)
    treatment = rng.permutation(np.arange(60) % n_levels)
    ids = rng.permutation(np.arange(60) % rng.integers(8, 61)) if grouped else np.arange(60)
    folds = make_folds(n_folds, treatment, ids if grouped else None, seed)
    assert len(folds) == n_folds
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(60))
    for train, test in folds:
        assert len(test) > 0
        assert len(train) + len(test) == 60
        assert not set(ids[train]) & set(ids[test])


@pytest.mark.parametrize("ids", [None, np.arange(100) // 3])
def test_rows_of_weight_zero_do_not_move_the_others(ids):
    weight = (np.arange(100) % 7 > 1) * 2.0
    kept = np.flatnonzero(weight)
    alone = make_folds(4, TREATMENT[kept], None if ids is None else ids[kept])
    folds = make_folds(4, TREATMENT, ids, sample_weight=weight)
    assert [train.tolist() for train, _ in folds] == [kept[train].tolist() for train, _ in alone]
    assert sum(len(test) for _, test in folds) == 100


def test_splitters_and_lists_are_used_as_given():
    ids = np.arange(100) % 20
    expected = list(GroupKFold(4).split(TREATMENT, groups=ids))
    assert held_out(make_folds(GroupKFold(4), TREATMENT, ids)) == held_out(expected)
    assert held_out(make_folds(expected, TREATMENT)) == held_out(expected)


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (1, None, "from 2 to"),
        (10, np.arange(100) % 4, "from 4 groups"),
        (5, np.arange(99), "99 values for 100 rows"),
        (5, [None, *range(99)], "'groups' has 1 missing"),
        (5, np.minimum(np.arange(100), 70), "no row of treatment class 1"),
        ("ten", None, "cannot split"),
        (None, None, "cannot split"),
        (KFold(5), np.arange(100) % 20, "same group"),
        ([(np.arange(100), np.arange(100))], None, "same row"),
        (ShuffleSplit(3, random_state=0), None, "every row once"),
        (RepeatedKFold(random_state=0), None, "100 more than once"),
    ],
)
def test_unusable_folds_are_refused(cv, groups, message):
    with pytest.raises(InputError, match=message):
        make_folds(cv, TREATMENT, groups)
