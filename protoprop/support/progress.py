"""Work over many files: in threads, with progress on stderr."""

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
_MOST_THREADS = 8
_CHUNK = 16


def with_progress(items: Sequence[Item], title: str) -> Iterator[Item]:
    """A bar on a terminal; elsewhere a line now and then, so that short jobs stay silent."""
    if items and sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        console = Console(stderr=True)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            yield from bar.track(items, description=title)
        return
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            print(f"{title}: {done:,} of {len(items):,}", file=sys.stderr, flush=True)
            last = time.monotonic()
        yield item


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[Result]:
    """`map` in threads (Pillow and hashlib release the GIL), with few results held at a time."""
    for _, result in zip(with_progress(items, title), _in_threads(work, items), strict=True):
        yield result


def _in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = min(cores, _MOST_THREADS)
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), _CHUNK):
            chunk: Iterable[Result] = map(work, items[start : start + _CHUNK])
            pending.append(pool.submit(list, chunk))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
