"""Cleans up after a private Ray, however its driver ends.

When a driver is killed, Ray's agents go on trying to report it, and its folder stays. So a small
process waits for the driver's end of a pipe to close. It runs this file, and imports none of ours.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MARK = "PROTOPROP_RAY_FOLDER"


def marks(folder: Path) -> dict[str, str]:
    """The environment that tells the processes of this Ray from all others."""
    # Without SPT_NOENV, a process that sets its title overwrites its visible environment.
    return {_MARK: str(folder), "SPT_NOENV": "1"}


@contextmanager
def watching(folder: Path) -> Iterator[None]:
    """Afterwards, no process with the folder's `marks` is left, and neither is the folder."""
    command = [sys.executable, "-P", __file__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _marked(folder: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_MARK) == folder:
            yield process


def _clean_up(folder: str) -> None:
    # Again until none is found, as one of them may be starting another.
    while processes := list(_marked(folder)):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    _clean_up(sys.argv[1])
