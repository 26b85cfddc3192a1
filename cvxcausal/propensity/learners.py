"""Seeds and sample weights for any scikit-learn learner."""

from typing import Any

from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter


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
