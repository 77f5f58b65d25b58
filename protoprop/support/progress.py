"""Loops over many files, which show their progress on stderr and may use threads."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_BETWEEN_LINES = 10
_MAX_THREADS = 8
_CHUNK_SIZE = 16


def with_progress(items: Sequence[Item], title: str) -> Iterator[Item]:
    """Iterate over items, and show the progress on stderr.

    A terminal gets a progress bar. Elsewhere a line is printed every ten seconds, so that short
    jobs stay silent.

    Args:
        items: The items.
        title: The label of the bar or line.

    Yields:
        Each item, in order.
    """
    if items and sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            yield from bar.track(items, description=title)
        return
    last_printed = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_printed >= _SECONDS_BETWEEN_LINES:
            print(f"{title}: {done:,} of {len(items):,}", file=sys.stderr, flush=True)
            last_printed = time.monotonic()
        yield item


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[Result]:
    """Apply a function to each item in up to eight threads, and show the progress on stderr.

    The threads run only a little ahead of the consumer, so few results are in memory at a time.

    Args:
        work: The function. Threads help only if it releases the GIL, as Pillow and hashlib do.
        items: Its arguments.
        title: The label of the progress display.

    Yields:
        The results, in the order of the items.
    """
    for _, result in zip(with_progress(items, title), _map_in_threads(work, items), strict=True):
        yield result


def _map_in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else (os.cpu_count() or 1)
    threads = min(cores, _MAX_THREADS)
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), _CHUNK_SIZE):
            # `map` is lazy, so the work is done in the thread that calls `list`.
            chunk: Iterable[Result] = map(work, items[start : start + _CHUNK_SIZE])
            pending.append(pool.submit(list, chunk))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
