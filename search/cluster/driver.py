"""What starting a private Ray and joining a cluster have in common."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.job_config import JobConfig

from search.offline import QUIET
from search.redaction import redact

CODE = Path(__file__).resolve().parents[2]
HIDE_GPUS = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"
# Without HIDE_GPUS, a trial that was given no GPU sees them all.
WORKER_VARIABLES = QUIET | {HIDE_GPUS: "1"}


class _Job(JobConfig):
    """Ray puts the driver's directory first on workers' paths, where it may shadow our code."""

    def __init__(self, import_paths: Sequence[Path]) -> None:
        super().__init__()
        self._import_paths = [str(path) for path in import_paths]

    def _serialize(self) -> Any:
        self._py_driver_sys_path = self._import_paths
        return super()._serialize()


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def init(address: str, import_paths: Sequence[Path] = (), **options: Any) -> None:
    """`ray.init`, leaving the terminal and the SIGTERM handler to the caller."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        # Under `uv run`, Ray would upload the whole directory and rebuild the environment.
        ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        ray.init(address, job_config=_Job(import_paths), log_to_driver=False, **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Sends the driver's Ray log to a file instead of the terminal."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_Redacting("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logger = logging.getLogger("ray")
    before, logger.handlers = logger.handlers, [handler]
    # `ray.init` gives each of the logger's handlers its own format.
    handler.setFormatter = lambda fmt: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        logger.handlers = before
        handler.close()


def is_private() -> bool:
    """Whether this process started the Ray that it is connected to."""
    return ray._private.worker._global_node.head
