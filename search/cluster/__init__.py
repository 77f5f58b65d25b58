"""Where trials run: on a private Ray on this machine, or on a cluster.

A launch enters `connect`, calls `prepare` once, and hands the placement's `context` to each trial.
A private Ray is one that the driver starts for itself, and that ends with it. docs/clusters.md is
the manual.

Importing this package loads neither Ray nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from search.cluster.target import default_runs_folder, uses_cluster

if TYPE_CHECKING:
    from search.cluster.connection import connect
    from search.cluster.placement import Placement, prepare
    from search.cluster.worker_context import WorkerContext

__all__ = [
    "Placement",
    "WorkerContext",
    "connect",
    "default_runs_folder",
    "prepare",
    "uses_cluster",
]

# Each of these names is imported from its module on first use.
_LAZY = {
    "connect": "connection",
    "Placement": "placement",
    "prepare": "placement",
    "WorkerContext": "worker_context",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
