"""An actor beside the driver, through which other nodes reach its store, data and files."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray

from protoprop.data import Split
from search.cluster import staging
from search.cluster.nodes import pinned_to, result
from search.state.records import Stored
from search.state.store import Transport

# So that a node's staging does not hold up the others' checkpoints.
_THREADS = 8


class _Server:
    def run(self, work: Callable[[], Any]) -> Any:
        return work()


class Depot:
    """A handle on that actor. It stands in for the driver's store on any node.

    The actor imports no torch, so it starts quickly and takes little of the head's memory.
    """

    def __init__(self, store: Transport) -> None:
        # It keeps no state, and each call may be repeated, so its death costs only time.
        options = pinned_to(ray.get_runtime_context().get_node_id()) | {
            "max_concurrency": _THREADS,
            "max_restarts": -1,
            "max_task_retries": 3,
        }
        self._actor: Any = ray.remote(_Server).options(**options).remote()
        self._store = store

    def put(self, name: str, data: bytes) -> Stored:
        """Write a file to the driver's store."""
        return self._ask(partial(self._store.put, name, data))

    def get(self, stored: Stored) -> bytes:
        """Read a file from the driver's store."""
        return self._ask(partial(self._store.get, stored))

    def read(self, file: Path) -> bytes:
        """Read any file of the driver's machine."""
        return self._ask(file.read_bytes)

    def shards(self, splits: Sequence[Split]) -> Iterator[bytes]:
        """Fetch the images of these splits from the driver's machine, a shard at a time."""
        for shard in self._ask(partial(staging.plan_shards, splits)):
            yield self._ask(partial(staging.pack, shard))

    def _ask(self, work: Callable[[], Any]) -> Any:
        return result(self._actor.run.remote(work))
