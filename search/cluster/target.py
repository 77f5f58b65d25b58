"""Which Ray the user asked for, and what its workers are told. This module does not import Ray."""

import json
import os
from pathlib import Path
from typing import Any

from search.privacy import TELEMETRY_OFF

# This folder holds the packages `protoprop` and `search`.
CODE_ROOT = Path(__file__).resolve().parents[2]
# Unless this variable is 1, a trial that was given no GPU sees them all.
HIDE_GPUS = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"
WORKER_VARIABLES = TELEMETRY_OFF | {HIDE_GPUS: "1"}
# Ray sets this variable for a command that was started by `ray job submit`.
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def cluster_address(address: str | None) -> str | None:
    """Return the address of the cluster to join.

    Args:
        address: The value of `--address`. Without one, RAY_ADDRESS is used, and then "auto" if this
            is a Ray job.

    Returns:
        The address, or None for a private Ray: if no cluster is named, or the address is "local".
    """
    chosen = address or os.environ.get("RAY_ADDRESS")
    if not chosen:
        return "auto" if _JOB_CONFIG in os.environ else None
    return None if chosen == "local" else chosen


def uses_cluster(address: str | None) -> bool:
    """Return whether work goes to a cluster, without connecting to one.

    Args:
        address: The value of `--address`, or None if it was not given.

    Returns:
        True if a cluster is named by `address`, by RAY_ADDRESS, or by this being a Ray job.
    """
    return cluster_address(address) is not None


def job_environment() -> dict[str, Any]:
    """Return the runtime environment that this Ray job was submitted with, or {} outside a job."""
    return json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env") or {}


def default_runs_folder() -> Path:
    """Return the folder that run folders go in by default. `mlflow.db` goes beside it.

    Returns:
        `runs` in the working directory. In a Ray job it is `~/protoprop-search/runs`, as Ray
        deletes a job's working directory.
    """
    if _JOB_CONFIG in os.environ:
        return Path.home() / "protoprop-search/runs"
    return Path("runs")
