"""The search harness: Ray Tune, Optuna and MLflow around the methods of `protoprop`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from search.api.compare import compare
    from search.api.runs import SearchRun, open_run
    from search.api.trainable import Trainable
    from search.api.tuning import tune
    from search.errors import SearchError
    from search.strategy.sampling.surrogate import SurrogateSampler

__all__ = [
    "SearchError",
    "SearchRun",
    "SurrogateSampler",
    "Trainable",
    "compare",
    "open_run",
    "tune",
]

# Resolved on first use: a node imports parts of this package before it is known to have the rest.
_HOMES = {
    "SearchError": "errors",
    "SearchRun": "api.runs",
    "SurrogateSampler": "strategy.sampling.surrogate",
    "Trainable": "api.trainable",
    "compare": "api.compare",
    "open_run": "api.runs",
    "tune": "api.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'search' has no attribute {name!r}")
    import_module("search.errors").refuse_windows()
    return getattr(import_module(f"search.{_HOMES[name]}"), name)
