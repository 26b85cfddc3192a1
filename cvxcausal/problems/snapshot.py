"""The user's functions, held to the values that their variables have now."""

import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle
import cvxpy as cp

from cvxcausal.errors import InputError


class Snapshot:
    """A copy of a function and of what it refers to. Unlike a lambda, it pickles.

    Python looks a lambda's variables up when it is called, so problems built in a loop over a
    radius would otherwise all get the last one. cvxpy Variables stay the user's own, since two
    functions can share one. So do Parameters, which are meant to change, unless `parameters` asks
    for copies.
    """

    def __init__(self, function: Callable[[Any], Any], parameters: bool = False) -> None:
        shared: dict[int, cp.Expression] = {}
        kept = cp.Variable if parameters else (cp.Variable, cp.Parameter)

        class Writer(cloudpickle.Pickler):
            def persistent_id(self, item: Any) -> int | None:
                if not isinstance(item, kept):
                    return None
                shared[id(item)] = item
                return id(item)

        class Reader(pickle.Unpickler):
            def persistent_load(self, key: int) -> cp.Expression:
                return shared[key]

        if isinstance(function, FunctionType):  # one that can be imported would go by name alone
            parts = function.__name__, function.__defaults__, function.__closure__
            twin = FunctionType(function.__code__, function.__globals__, *parts)
            twin.__kwdefaults__, function = function.__kwdefaults__, twin
        stream = io.BytesIO()
        try:
            Writer(stream).dump(function)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"Your constraints or penalty refer to something that cannot be copied ({error}). "
                "Let them refer only to the numbers and arrays that they need."
            ) from error
        self._function = Reader(io.BytesIO(stream.getvalue())).load()

    def __call__(self, variables: Any) -> Any:
        return self._function(variables)

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self._function)

    def __setstate__(self, state: bytes) -> None:
        self._function = pickle.loads(state)


def snapshot(term: Any, parameters: bool = False) -> Any:
    """A `Snapshot` of a function; anything else is left for its reader to judge."""
    is_live = callable(term) and not isinstance(term, Snapshot)
    return Snapshot(term, parameters) if is_live else term
