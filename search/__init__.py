"""Hyperparameter search for the methods of `protoprop`, on Ray Tune, Optuna and MLflow.

`tune` starts or resumes a search, `open_run` opens the folder of an earlier one, and `compare`
compares methods. `Trainable` and `SurrogateSampler` are for a Ray Tune or Optuna setup of your own.
docs/python.md is the manual, and `search.engine` explains how a search runs and resumes.

Example:
    Search a space on a table of labelled images, and predict with the final model::

        import search

        run = search.tune("spaces/custom.yaml", data="labels.csv", out="runs/mine", budget=20)
        run.model().predict(["photo.jpg"])
"""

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

# Each name is imported from its module on first use, because a node imports parts of this package
# before it is known to have the libraries that the rest needs.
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
