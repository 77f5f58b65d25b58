"""Cleans up after a private Ray, however its driver ends.

When a driver is killed, Ray's agents go on trying to report it, and its folder stays. So a small
process, the reaper, waits for the driver's end of a pipe to close. It runs this file as a script,
which must therefore import no other module of this project.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MARKER_VARIABLE = "PROTOPROP_RAY_FOLDER"


def marker_variables(folder: Path) -> dict[str, str]:
    """Return the environment variables by which the reaper recognises one Ray's processes.

    Args:
        folder: That Ray's session folder.

    Returns:
        The variables to set while that Ray starts, so that its processes inherit them.
    """
    # Without SPT_NOENV, a process that sets its title overwrites its visible environment.
    return {_MARKER_VARIABLE: str(folder), "SPT_NOENV": "1"}


@contextmanager
def cleaning_up(folder: Path) -> Iterator[None]:
    """Start a reaper, which cleans up when the block ends or this process dies.

    It kills every process that has the folder's `marker_variables`, and then deletes the folder.
    Leaving the block waits for that.

    Args:
        folder: The private Ray's session folder.
    """
    command = [sys.executable, "-P", __file__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _marked_processes(folder: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_MARKER_VARIABLE) == folder:
            yield process


def _clean_up(folder: str) -> None:
    # This repeats until none is found, as one of them may be starting another.
    while processes := list(_marked_processes(folder)):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()  # It returns when the driver's end of the pipe closes.
    _clean_up(sys.argv[1])
