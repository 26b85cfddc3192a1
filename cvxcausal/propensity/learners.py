"""Seeds, sample weights and threads for any scikit-learn learner."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from joblib import effective_n_jobs, parallel_config
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import ThreadpoolController

# Below this many rows, a learner's own threads spend longer waiting than working.
_THREADED_ROWS = 50_000


def seeded_copy(estimator: Any, seed: int) -> Any:
    """An unfitted copy whose result depends neither on the run nor on the number of workers."""
    estimator = clone(estimator, safe=False)
    parameters = estimator.get_params() if hasattr(estimator, "get_params") else {}
    for key, value in parameters.items():
        if key.rpartition("__")[2] == "random_state" and value is None:
            estimator.set_params(**{key: seed})
    return estimator


def weight_keywords(estimator: Any) -> list[str]:
    """The arguments of ``fit`` that take sample weights; empty if the learner takes none."""
    if isinstance(estimator, Pipeline):
        if not weight_keywords(estimator[-1]):
            return []
        steps = [(name, step) for name, step in estimator.steps if hasattr(step, "fit")]
        return [f"{name}__{key}" for name, step in steps for key in weight_keywords(step)]
    if has_fit_parameter(estimator, "sample_weight"):
        return ["sample_weight"]
    if hasattr(estimator, "refit") and hasattr(estimator, "estimator"):
        return weight_keywords(estimator.estimator)  # a search passes them on
    # Ensembles such as VotingClassifier take them through **fit_params, and check their members.
    return ["sample_weight"] if hasattr(estimator, "named_estimators") else []


@contextmanager
def learner_context(n_rows: int, validated: bool = False) -> Iterator[None]:
    """The settings under which learners fit and predict, in whichever worker."""
    with (
        thread_limit(n_rows),
        # Under Dask a forest would otherwise spread itself, and add its trees in any order.
        parallel_config("threading", n_jobs=1) if effective_n_jobs(None) > 1 else nullcontext(),
        # The weight keywords name pipeline steps, which metadata routing would refuse.
        config_context(enable_metadata_routing=False, skip_parameter_validation=validated),
    ):
        yield


_thread_pools = cache(ThreadpoolController)


def thread_limit(n_rows: int) -> AbstractContextManager[Any]:
    """Hold BLAS and OpenMP to one thread on small data."""
    return _thread_pools().limit(limits=1) if n_rows < _THREADED_ROWS else nullcontext()
