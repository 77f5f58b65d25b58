"""Running a comparison's searches, each in a process of its own, a few at a time."""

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
_DEFAULT_PARALLEL_ON_CLUSTER = 3


def choose_parallelism(
    requested: int | None, address: str | None, has_time_budget: bool = False
) -> int:
    """Decide how many searches run at once.

    Args:
        requested: The value of `--parallel`, or None if it was not given.
        address: The value of `--address`.
        has_time_budget: Whether the searches' budget is a wall time.

    Returns:
        The requested number. The default is 3 on a cluster, and 1 on one machine or with a budget
        in wall time.

    Raises:
        InputError: The number is below 1, or is above 1 where the default is 1.
    """
    on_cluster = cluster.uses_cluster(address)
    if requested is None:
        return _DEFAULT_PARALLEL_ON_CLUSTER if on_cluster and not has_time_budget else 1
    if requested < 1:
        raise InputError(f"--parallel {requested}: it must be at least 1.")
    if requested > 1 and not on_cluster:
        raise InputError(
            "--parallel: one search already uses all of this machine. To share it between "
            "several, run `ray start --head` and pass --address auto."
        )
    if requested > 1 and has_time_budget:
        raise InputError(
            "--parallel: searches that wait for each other's workers get unequal shares of a "
            "budget in hours. Give --budget in trainings, or leave --parallel out."
        )
    return requested


@contextmanager
def lock_comparison(folder: Path) -> Iterator[None]:
    """Hold the lock of a comparison's folder inside the block.

    Args:
        folder: The folder, which is created if it does not exist.

    Raises:
        InputError: Another process holds the lock, or the folder cannot be created.
    """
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


def error_message_of(work: Callable[..., object], *arguments: Any) -> str | None:
    """Call a function, and catch the errors that should not stop the rest of a comparison.

    Args:
        work: The function, whose result is discarded.
        *arguments: Its arguments.

    Returns:
        The message of the `InputError` or `SearchError` that it raised, or None if it succeeded.
    """
    try:
        work(*arguments)
    except (InputError, SearchError) as error:
        return str(error)
    return None


def run_searches(
    requests: dict[ComparisonCell, SearchRequest], parallel: int, progress: bool
) -> Generator[tuple[ComparisonCell, str | None], None, None]:
    """Run several searches, each in a subprocess. Closing the generator stops those that remain.

    Args:
        requests: The search for each cell, which is run in the cell's folder.
        parallel: How many run at once.
        progress: Whether to print their output, with the model and split before each line.

    Yields:
        Each cell as its search ends, with the message of its error, or None if it succeeded.
    """
    drivers: list[subprocess.Popen[bytes]] = []
    stopping = threading.Event()

    def register_driver(driver: "subprocess.Popen[bytes]") -> None:
        drivers.append(driver)
        if stopping.is_set():
            driver.terminate()

    def search_cell(cell: ComparisonCell) -> str | None:
        prefix = f"[{' '.join(filter(None, (cell.model, cell.split)))}] "
        # The search of a comparison that was just killed takes a moment to stop.
        if progress and journal.is_active(cell.folder):
            say(f"{prefix}Waiting for the process that is working on {cell.folder}.")
        while journal.is_active(cell.folder) and not stopping.wait(0.5):
            pass
        request = replace(requests[cell], out=cell.folder)
        problem = error_message_of(search_in_subprocess, request, progress, prefix, register_driver)
        if progress and problem and not stopping.is_set():
            say(f"{prefix}Error: {problem}")
        return problem

    with ThreadPoolExecutor(parallel) as pool:
        try:
            cells_by_future = {pool.submit(search_cell, cell): cell for cell in requests}
            for future in as_completed(cells_by_future):
                yield cells_by_future[future], future.result()
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)
            for driver in drivers:
                driver.terminate()
