"""Keeps MLflow in step with a run's journal. docs/mlflow.md describes what users find there.

Importing this package does not import MLflow: that takes seconds, so the tracker's thread does it.
"""

from search.tracking.store import tracking_uri
from search.tracking.tracker import Tracker, sync

__all__ = ["Tracker", "sync", "tracking_uri"]
