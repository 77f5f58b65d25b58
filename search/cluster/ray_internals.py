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

from protoprop.support.files import escape_surrogates

# This keeps Ray to one machine, where every process takes 127.0.0.1 as its address.
LOOPBACK_ONLY = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
# Ray read these from the environment when it was imported, so they must be patched.
_CONSTANTS: dict[str, Any] = {
    # Otherwise the driver finds its own address by aiming a socket at a public DNS server.
    "ENABLE_RAY_CLUSTER": False,
    # Otherwise, under `uv run`, Ray uploads the whole directory and rebuilds the environment.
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


class _JobConfigWithPaths(JobConfig):
    """Sets the workers' import paths.

    Ray would put the driver's directory first on them, where it may shadow our code.
    """

    import_paths: Sequence[str] = ()

    def _serialize(self) -> Any:
        # Ray inserts each of them at the front.
        self._py_driver_sys_path = list(reversed(self.import_paths))
        return super()._serialize()


def init(address: str, import_paths: Sequence[str] = (), **options: Any) -> None:
    """Call `ray.init`, but keep workers' logs off the terminal and keep the SIGTERM handler.

    Args:
        address: The head's HOST:PORT, or "local" to start a new Ray.
        import_paths: The folders to put first on each worker's `sys.path`, in this order.
        **options: Further arguments of `ray.init`.
    """
    handler = signal.getsignal(signal.SIGTERM)
    job_config = _JobConfigWithPaths()
    job_config.import_paths = import_paths
    try:
        with connecting():
            ray.init(address, job_config=job_config, log_to_driver=False, **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def connecting() -> Iterator[None]:
    """Patch Ray for a `ray.init` within the block.

    Ray then reads its token afresh, contacts no outside host to find its own address, ignores
    `uv run`, and accepts a command line that is not UTF-8.
    """
    # An earlier connection of this process may have used another token.
    AuthenticationTokenLoader.instance().reset_cache()
    # Ray sends the command line to the head, and fails if a file's name in it is not UTF-8.
    command = escape_surrogates(utils.get_entrypoint_name())
    with (
        patch.multiple(ray_constants, **_CONSTANTS),
        patch.object(utils, "get_entrypoint_name", lambda: command),
    ):
        yield


@contextmanager
def minimal_head(folder: Path, memory: int) -> Iterator[dict[str, Any]]:
    """Make a `ray.init` within the block start no API server, autoscaler or log monitor.

    Args:
        folder: The folder for the private Ray's own files.
        memory: The bytes of main memory that its node declares.

    Yields:
        Further options for that `ray.init`.
    """
    no_ops: dict[str, Any] = dict.fromkeys(_UNWANTED_PROCESSES, lambda *_, **__: None)
    with patch.multiple(Node, **no_ops):
        yield {"_memory": memory, "_temp_dir": str(folder), "_system_config": dict(_SYSTEM_CONFIG)}


def redirect_notices(log: Callable[[str], None]) -> AbstractContextManager[Any]:
    """Keep Ray's notices of dead nodes and workers off the terminal.

    Ray prints those even when it is told to keep logs from the driver.

    Args:
        log: Is given the text of each notice.

    Returns:
        A context manager, within which the notices are redirected.
    """

    def relay(notice: dict[str, Any], ignore_prefix: bool) -> None:
        log("\n".join(notice["lines"]))

    return patch.object(worker, "print_to_stdstream", relay)


def is_private() -> bool:
    """Return whether this process started the Ray that it is connected to."""
    return worker._global_node is not None and worker._global_node.head


def cluster_age() -> float:
    """Return the seconds since the head started, which Ray tells only in the session's name."""
    _, day, clock, *_ = ray.get_runtime_context().get_session_name().split("_")
    started = datetime.strptime(f"{day} {clock}", "%Y-%m-%d %H-%M-%S")
    return (datetime.now() - started).total_seconds()


def local_head() -> str | None:
    """Return the head's address that `auto` stands for, or None if no Ray runs on this machine."""
    with suppress(ConnectionError):
        return services.canonicalize_bootstrap_address("auto")
    return None


def is_on_a_node() -> bool:
    """Return whether a Ray node is running on this machine."""
    return bool(services.find_node_ids())


def actor_of(tune_trial: Any) -> Any:
    """Return the Ray actor that runs a Tune trial.

    Args:
        tune_trial: Tune's record of the trial.

    Returns:
        The actor's handle, or None if the trial has no actor now.
    """
    return tune_trial.temporary_state.ray_actor
