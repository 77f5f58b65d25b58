"""A Ray of our own, which listens on loopback, calls nobody and ends with the driver."""

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from protoprop.support.cache import cache_dir
from search.cluster import ray_internals, reaper
from search.cluster.machine import usable_cpus, usable_memory
from search.cluster.target import CODE, WORKER_VARIABLES
from search.errors import SearchError, is_disk_full
from search.privacy import redact, temporary_variables

# Checkpoints and images go through files here, so the store carries only small results.
_OBJECT_STORE_BYTES = 100 * 2**20
# A socket's path has 103 bytes on macOS and 107 on Linux, and Ray adds up to 68 to the folder's.
_LONGEST_FOLDER = 35
_KEPT_LOGS = ("raylet.out", "gcs_server.out", "*.err")


@contextmanager
def session_folder(logs: Path) -> Iterator[Path]:
    """Ray's own folder. Afterwards it is gone with Ray's processes, and `logs` has its messages."""
    parent = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
    if len(os.fsencode(parent / "ray-12345678")) > _LONGEST_FOLDER:
        parent = Path("/tmp")
    with _explained(f"Set RAY_TMPDIR to a folder that you can write to, in place of {parent}."):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="ray-", dir=parent))
    with reaper.watching(folder):
        try:
            yield folder
        finally:
            _keep_logs(folder / "session_latest" / "logs", logs / "ray")


def start(folder: Path, logs: Path) -> None:
    variables = {
        **WORKER_VARIABLES,
        **reaper.marks(folder),
        **ray_internals.LOOPBACK_ONLY,
        # Keeps other users of this machine out, and leaves no token in the home folder.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PROTOPROP_CACHE": str(cache_dir()),
    }
    with (
        _explained(
            f"Its messages are in {logs}. Check the RAY_* variables, the limits on open files and "
            "processes (ulimit -a), and the free memory. Then run the same command."
        ),
        temporary_variables(variables),
        ray_internals.bare_head(folder, usable_memory()) as options,
    ):
        ray_internals.init(
            "local",
            [str(Path(path).absolute()) for path in (str(CODE), *sys.path)],
            num_cpus=usable_cpus(),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            **options,
        )


@contextmanager
def _explained(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises many kinds, plain Exception among them
        if is_disk_full(error):
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise SearchError(redact(f"Ray could not start: {cause}. {remedy}")) from None


def _keep_logs(source: Path, target: Path) -> None:
    """The latest launch's, which say why a worker died. A full disk must not hide its own error."""
    with suppress(OSError):
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        for file in (file for pattern in _KEPT_LOGS for file in source.glob(pattern)):
            if text := file.read_text(errors="replace"):
                (target / file.name).write_text(redact(text))
