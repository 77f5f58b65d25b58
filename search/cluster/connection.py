"""Starts a private Ray, or joins the cluster that the user named."""

import gc
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from protoprop.support.errors import InputError
from search.cluster import local, ray_internals
from search.cluster.target import CODE_ROOT, WORKER_VARIABLES, cluster_address, job_environment
from search.privacy import redact

_PACKAGES = ("protoprop", "search")
_CONNECT_SECONDS = 5


@contextmanager
def connect(address: str | None, logs: Path) -> Iterator[None]:
    """Stay connected to Ray within the block: to a cluster, or to a private Ray that it starts.

    Enter it on the main thread, as a private Ray ends with the thread that started it.

    Add no environment variable inside the block. glibc then moves the environment, and one of
    gRPC's threads that is reading it segfaults (ray-project/ray#61281). Changing a value is safe.

    Args:
        address: The head's HOST:PORT, "auto" for the cluster that this machine is a node of, or
            "local" for a private Ray. None also gives a private Ray, unless RAY_ADDRESS is set or
            this is a Ray job.
        logs: The folder that Ray's messages are written to, in place of the terminal.

    Raises:
        InputError: The cluster cannot be joined.
        SearchError: A private Ray could not start.
    """
    os.environ.setdefault("PYTHONBREAKPOINT", "")  # `ray.init` sets it. Empty means unset.
    import_module("torch._dynamo")  # torchvision imports it, and it sets TORCHINDUCTOR_CACHE_DIR.
    with _logging_to(logs / "ray.log"), ExitStack() as stack:
        cluster = cluster_address(address)
        if cluster:
            stack.callback(_shutdown)
            _join(cluster)
        else:
            folder = stack.enter_context(local.session_folder(logs.absolute()))
            stack.callback(_shutdown)
            local.start(folder, logs)
        yield


def _shutdown() -> None:
    """Shut Ray down, with the garbage collector paused.

    Ray ends the process if another thread frees one of its references while it shuts down. Tune
    leaves such references in cycles, which a collection on MLflow's thread would free.
    """
    gc.collect()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown(wait_for_processes=True)
    finally:
        if was_enabled:
            gc.enable()


class _RedactingHandler(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Send Ray's messages to a file within the block, with their credentials masked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = _RedactingHandler(path, encoding="utf-8")
    logger = logging.getLogger("ray")
    previous_handlers = logger.handlers
    logger.handlers = [handler]
    try:
        with ray_internals.redirect_notices(logger.warning):
            yield
    finally:
        logger.handlers = previous_handlers
        handler.close()


def _join(address: str) -> None:
    head = _find_head(address)
    if not ray_internals.is_on_a_node():
        raise _address_error(
            address,
            "this machine is not a node of the cluster. Run the search on the head, use "
            f"`ray job submit`, or join first: ray start --address {head} --num-cpus 0",
        )
    try:
        ray_internals.init(head, runtime_env=_runtime_environment())
    except AuthenticationError:
        raise _address_error(
            address,
            "the cluster's token is missing here, or is another one. Copy ~/.ray/auth_token "
            "from the head, or set RAY_AUTH_TOKEN.",
        ) from None
    except (ConnectionError, RuntimeError) as error:
        cause = str(error.__cause__ or error).strip()
        raise _address_error(
            address,
            f"cannot join the cluster ({cause}). Run this command on one of its nodes, "
            "with the cluster's versions of Ray and Python, or use `ray job submit`.",
        ) from None


def _find_head(address: str) -> str:
    """Return the head's HOST:PORT if it answers. Ray would retry a dead address for minutes."""
    if "://" in address or "@" in address:
        raise _address_error(
            address,
            "a search must run on a node of the cluster. There, give auto or the head's "
            "HOST:6379. From elsewhere use `ray job submit`; for no cluster, --address local.",
        )
    head = ray_internals.local_head() if address == "auto" else address
    if not head:
        problem = "no Ray is running on this machine. Start one with `ray start`."
        raise _address_error(address, problem)
    try:
        parts = urlsplit(f"//{head}")
        if not (parts.hostname and parts.port):
            raise ValueError(head)
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        problem = "this is not HOST:PORT. Give one such as 10.0.0.1:6379, or auto."
        raise _address_error(address, problem) from None
    except OSError as error:
        raise _address_error(
            address,
            f"nothing answers at {head} ({error.strerror or error}). Check that the head is up "
            "(`ray status` there), and that no firewall is in the way.",
        ) from None
    return head


def _runtime_environment() -> dict[str, Any]:
    """Return the workers' variables and our code, as a runtime environment for Ray.

    Ray refuses a key that the enclosing Ray job has set too, so such keys are left out.
    """
    job = job_environment()
    job_variables = job.get("env_vars", {})
    variables = {
        name: value for name, value in WORKER_VARIABLES.items() if name not in job_variables
    }
    if "py_modules" in job:
        return {"env_vars": variables}
    return {"env_vars": variables, "py_modules": [str(CODE_ROOT / name) for name in _PACKAGES]}


def _address_error(address: str, problem: str) -> InputError:
    return InputError(redact(f"Ray address {address}: {problem}"))
