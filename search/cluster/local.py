"""The private Ray, which listens on loopback only, contacts no host and ends with the driver."""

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
from search.cluster.target import CODE_ROOT, WORKER_VARIABLES
from search.errors import SearchError, is_disk_full
from search.privacy import redact, temporary_variables

# Checkpoints and images go through files here, so Ray's object store carries only small results.
_OBJECT_STORE_BYTES = 100 * 2**20
# A socket's path has 103 bytes on macOS and 107 on Linux, and Ray adds up to 68 to the folder's.
_MAX_FOLDER_PATH_BYTES = 35
_LOG_PATTERNS = ("raylet.out", "gcs_server.out", "*.err")


@contextmanager
def session_folder(logs: Path) -> Iterator[Path]:
    """Make a temporary folder for a private Ray, and clean up after that Ray when the block ends.

    The folder and any of Ray's processes that remain are removed even if the driver is killed.

    Args:
        logs: The run's folder of logs. Ray's main logs are copied to `ray/` in it at the end.

    Yields:
        The folder, to be given to `start`.

    Raises:
        SearchError: The folder cannot be made.
    """
    parent = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
    if len(os.fsencode(parent / "ray-12345678")) > _MAX_FOLDER_PATH_BYTES:
        parent = Path("/tmp")
    remedy = f"Set RAY_TMPDIR to a folder that you can write to, in place of {parent}."
    with _translate_start_errors(remedy):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="ray-", dir=parent))
    with reaper.cleaning_up(folder):
        try:
            yield folder
        finally:
            _copy_logs(folder / "session_latest" / "logs", logs / "ray")


def start(folder: Path, logs: Path) -> None:
    """Start a private Ray with the CPUs and memory that this process may use, and connect to it.

    Args:
        folder: The folder for Ray's own files, from `session_folder`.
        logs: The folder that an error message refers the user to.

    Raises:
        SearchError: Ray could not start.
    """
    variables = {
        **WORKER_VARIABLES,
        **reaper.marker_variables(folder),
        **ray_internals.LOOPBACK_ONLY,
        # This keeps other users of the machine out, and leaves no token in the home folder.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PROTOPROP_CACHE": str(cache_dir()),
    }
    with (
        _translate_start_errors(
            f"Its messages are in {logs}. Check the RAY_* variables, the limits on open files and "
            "processes (ulimit -a), and the free memory. Then run the same command."
        ),
        temporary_variables(variables),
        ray_internals.minimal_head(folder, usable_memory()) as options,
    ):
        ray_internals.init(
            "local",
            import_paths=[str(Path(path).absolute()) for path in (str(CODE_ROOT), *sys.path)],
            num_cpus=usable_cpus(),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            **options,
        )


@contextmanager
def _translate_start_errors(remedy: str) -> Iterator[None]:
    """Turn any error but a full disk into a `SearchError` that ends with `remedy`."""
    try:
        yield
    except Exception as error:  # Ray raises many kinds, plain Exception among them.
        if is_disk_full(error):
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise SearchError(redact(f"Ray could not start: {cause}. {remedy}")) from None


def _copy_logs(source: Path, target: Path) -> None:
    """Replace `target` with this launch's logs of Ray, which say why a worker died."""
    with suppress(OSError):  # On a full disk, this must not hide the error that ended the launch.
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        for pattern in _LOG_PATTERNS:
            for file in source.glob(pattern):
                text = file.read_text(errors="replace")
                if text:
                    (target / file.name).write_text(redact(text))
