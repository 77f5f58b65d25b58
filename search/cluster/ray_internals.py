"""Every use of Ray's private parts. Read it against Ray's source before allowing a new version."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.job_config import JobConfig

from protoprop.support.files import encodable

# One machine only: every process takes 127.0.0.1 as its address.
LOOPBACK_ONLY = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
# Ray read these from the environment when it was imported.
_CONSTANTS: dict[str, Any] = {
    # Else the driver finds its own address by aiming a socket at a public DNS server.
    "ENABLE_RAY_CLUSTER": False,
    # Else, under `uv run`, Ray uploads the whole directory and rebuilds the environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
}
# The first asks three cloud metadata services where it runs, even with the dashboard off.
_UNWANTED_PROCESSES = ("start_api_server", "start_monitor", "start_log_monitor")
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    # A machine that is busy or suspended is not a lost node, and there is no other to turn to.
    "health_check_failure_threshold": 10**6,
    "worker_register_timeout_seconds": 300,
}


class _Job(JobConfig):
    """Ray puts the driver's directory first on workers' paths, where it may shadow our code."""

    import_paths: Sequence[str] = ()

    def _serialize(self) -> Any:
        self._py_driver_sys_path = list(reversed(self.import_paths))  # each is inserted in front
        return super()._serialize()


def init(address: str, import_paths: Sequence[str] = (), **options: Any) -> None:
    """`ray.init`, leaving the terminal and the SIGTERM handler to the caller."""
    handler, job = signal.getsignal(signal.SIGTERM), _Job()
    job.import_paths = import_paths
    try:
        with connecting():
            ray.init(address, job_config=job, log_to_driver=False, **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def connecting() -> Iterator[None]:
    # An earlier connection of this process may have used another token.
    AuthenticationTokenLoader.instance().reset_cache()
    # Ray sends on the command line, and fails if it names a file that is not UTF-8.
    command = encodable(utils.get_entrypoint_name())
    with (
        patch.multiple(ray_constants, **_CONSTANTS),
        patch.object(utils, "get_entrypoint_name", lambda: command),
    ):
        yield


@contextmanager
def bare_head(folder: Path, memory: int) -> Iterator[dict[str, Any]]:
    """To hold around the `ray.init` of a private Ray. Yields further options for it."""
    skipped: dict[str, Any] = dict.fromkeys(_UNWANTED_PROCESSES, lambda *_, **__: None)
    with patch.multiple(Node, **skipped):
        yield {"_memory": memory, "_temp_dir": str(folder), "_system_config": dict(_SYSTEM_CONFIG)}


def news_to(log: Callable[[str], None]) -> AbstractContextManager[Any]:
    """Ray prints news of dead nodes and workers even when told to keep logs from the driver."""

    def relay(news: dict[str, Any], ignore_prefix: bool) -> None:
        log("\n".join(news["lines"]))

    return patch.object(worker, "print_to_stdstream", relay)


def is_private() -> bool:
    """Whether this process started the Ray that it is connected to."""
    return worker._global_node is not None and worker._global_node.head


def cluster_age() -> float:
    """Return the seconds since the head started, which Ray tells only in the session's name."""
    _, day, clock, *_ = ray.get_runtime_context().get_session_name().split("_")
    started = datetime.strptime(f"{day} {clock}", "%Y-%m-%d %H-%M-%S")
    return (datetime.now() - started).total_seconds()


def local_head() -> str | None:
    """The address that `auto` means, if a Ray runs here."""
    with suppress(ConnectionError):
        return services.canonicalize_bootstrap_address("auto")
    return None


def is_on_a_node() -> bool:
    return bool(services.find_node_ids())


def actor_of(tune_trial: Any) -> Any:
    return tune_trial.temporary_state.ray_actor
