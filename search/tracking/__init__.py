"""Keeps MLflow in step with a run's journal. docs/mlflow.md describes what users find there.

A search is a parent run in MLflow, and each trial is a child run. `entries` says what those should
hold, as a function of the journal. A `Mirror` compares that with what MLflow has and writes the
difference, and the `Tracker` drives it from a thread. No search depends on what is in MLflow, so
whatever an outage or a kill has left out is written by the next launch.

Importing this package does not import MLflow: that takes seconds, so the tracker's thread does it.
"""

from search.tracking.store import tracking_uri
from search.tracking.tracker import Tracker, sync

__all__ = ["Tracker", "sync", "tracking_uri"]
