"""Runs a comparison's searches, each in a process of its own, a few at a time."""

import subprocess
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from protoprop.support.errors import InputError
from search import cluster
from search.api.driver_process import search_in_subprocess
from search.api.request import SearchRequest
from search.errors import SearchError
from search.state import journal
from search.terminal.console import say
from search.workflows.comparison_grid import ComparisonCell

# Each driver holds torch, Ray and MLflow, about a gigabyte, on the node that runs the command.
_AT_ONCE_ON_A_CLUSTER = 3


def at_once(asked: int | None, address: str | None, timed: bool = False) -> int:
    """How many searches run side by side. timed: whether their budget is in hours."""
    on_cluster = cluster.uses_cluster(address)
    if asked is None:
        return _AT_ONCE_ON_A_CLUSTER if on_cluster and not timed else 1
    if asked < 1:
        raise InputError(f"--parallel {asked}: it must be at least 1.")
    if asked > 1 and not on_cluster:
        raise InputError(
            "--parallel: one search already uses all of this machine. To share it between "
            "several, run `ray start --head` and pass --address auto."
        )
    if asked > 1 and timed:
        raise InputError(
            "--parallel: searches that wait for each other's workers get unequal shares of a "
            "budget in hours. Give --budget in trainings, or leave --parallel out."
        )
    return asked


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / "comparison.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except Timeout:
        raise InputError(
            f"{folder}: another process is working on this comparison. Wait for it or stop it."
        ) from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{folder}: {error.strerror}. Pass another --out.") from None
    try:
        yield
    finally:
        lock.release()


def attempt(work: Callable[..., object], *arguments: Any) -> str | None:
    """Why it failed, if it did."""
    try:
        work(*arguments)
    except (InputError, SearchError) as error:
        return str(error)
    return None


def run_searches(
    requests: dict[ComparisonCell, SearchRequest], parallel: int, progress: bool
) -> Generator[tuple[ComparisonCell, str | None], None, None]:
    """Each search as it ends, with why it failed. Closing it stops the rest."""
    drivers: list[subprocess.Popen[bytes]] = []
    stopping = threading.Event()

    def started(driver: "subprocess.Popen[bytes]") -> None:
        drivers.append(driver)
        if stopping.is_set():
            driver.terminate()

    def search(cell: ComparisonCell) -> str | None:
        label = f"[{' '.join(filter(None, (cell.model, cell.split)))}] "
        # The search of a comparison that was just killed takes a moment to stop.
        if progress and journal.is_active(cell.folder):
            say(f"{label}Waiting for the process that is working on {cell.folder}.")
        while journal.is_active(cell.folder) and not stopping.wait(0.5):
            pass
        request = replace(requests[cell], out=cell.folder)
        problem = attempt(search_in_subprocess, request, progress, label, started)
        if progress and problem and not stopping.is_set():
            say(f"{label}Error: {problem}")
        return problem

    with ThreadPoolExecutor(parallel) as pool:
        try:
            futures = {pool.submit(search, cell): cell for cell in requests}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)
            for driver in drivers:
                driver.terminate()
