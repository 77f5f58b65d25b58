"""Which Ray the user asked for, and what its workers are told. Ray is not imported."""

import json
import os
from pathlib import Path
from typing import Any

from search.privacy import QUIET

CODE = Path(__file__).resolve().parents[2]
HIDE_GPUS = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"
# Without HIDE_GPUS, a trial that was given no GPU sees them all.
WORKER_VARIABLES = QUIET | {HIDE_GPUS: "1"}
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def cluster_address(address: str | None) -> str | None:
    """The cluster to join; None for a private Ray, which `local` asks for outright."""
    chosen = (
        address or os.environ.get("RAY_ADDRESS") or ("auto" if _JOB_CONFIG in os.environ else None)
    )
    return None if chosen == "local" else chosen


def uses_cluster(address: str | None) -> bool:
    """Whether a cluster is named: by `address`, by RAY_ADDRESS, or by this being a Ray job."""
    return cluster_address(address) is not None


def job_environment() -> dict[str, Any]:
    """The runtime environment that this Ray job was submitted with, if it is one."""
    return json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env") or {}


def default_runs_folder() -> Path:
    """Run folders go here, and mlflow.db beside it. Ray deletes a job's working directory."""
    return Path.home() / "protoprop-search/runs" if _JOB_CONFIG in os.environ else Path("runs")
