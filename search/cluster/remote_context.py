"""A trial's context on a cluster, where no node need share a folder with the driver."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from protoprop.backbones.sources import text_files
from protoprop.data import Dataset, Split, fingerprint
from protoprop.data.fingerprints import images_digest
from protoprop.methods.plugins.modules import files_in
from protoprop.support.errors import InputError
from search.cluster import staging
from search.cluster.nodes import pinned_to, result
from search.cluster.staging import Shards
from search.cluster.worker_context import WorkerContext
from search.space import Space
from search.space.loading import absolute
from search.state.records import StoredFile
from search.state.store import Store, Transport, within

# So that a node's staging does not hold up the others' checkpoints.
_THREADS = 8


class _Server:
    def run(self, work: Callable[[], Any]) -> Any:
        return work()


class FileServer:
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

    def put(self, name: str, data: bytes) -> StoredFile:
        """Write a file to the driver's store."""
        return self._ask(partial(self._store.put, name, data))

    def get(self, stored: StoredFile) -> bytes:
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


@dataclass(frozen=True, kw_only=True)
class RemoteWorkerContext(WorkerContext):
    """copies: the SHA-256 of each file of each of the driver's paths.

    modules: the paths of those that a user's method imports, and that are not installed.
    """

    file_server: FileServer
    copies: dict[Path, dict[Path, str]]
    modules: list[Path]
    shards: Shards

    def _open(self) -> Dataset:
        sys.path.extend(str(self._here(module).parent) for module in self.modules)
        dataset = self.source
        if fingerprint(dataset) != self.fingerprint:
            dataset = staging.staged(dataset, self.fingerprint, self.shards)
        if self.test_digest and images_digest(dataset.test) != self.test_digest:
            shards = partial(self.file_server.shards, [dataset.test])
            test = staging.staged_test(dataset.test, self.test_digest, shards)
            dataset = replace(dataset, test=test)
        return dataset

    def _here(self, path: Path) -> Path:
        key = path, *self.copies[path].values()
        if key not in _found:
            _found[key] = staging.staged_path(path, self.copies[path], self.file_server.read)
        return _found[key]


_found: dict[tuple[object, ...], Path] = {}


def share_with_nodes(
    context: WorkerContext, space: Space, modules: list[Path], notify: Callable[[str], None]
) -> WorkerContext:
    """Makes the driver's `context` available to every node."""
    file_server, storage = FileServer(context.store), space.resources.data_storage
    files = {path: text_files(path) for path in context.paths} | {m: files_in(m) for m in modules}
    shards: Shards = partial(file_server.shards, [context.source.train, context.source.val])
    if storage:
        shards = _upload(storage, context.source, context.fingerprint, notify)
    return RemoteWorkerContext(
        **vars(context if space.checkpoints.storage else replace(context, store=file_server)),
        file_server=file_server,
        copies={path: {f: str(staging.file_digest(f)) for f in files[path]} for path in files},
        modules=modules,
        shards=shards,
    )


def _upload(storage: str, dataset: Dataset, name: str, notify: Callable[[str], None]) -> Shards:
    place = within(storage if "://" in storage else absolute(storage), f"{staging.FORMAT}-{name}")
    notify(f"Putting the images to train and validate on in {place}, unless they are there.")
    try:
        store = Store(place)
        return partial(map, store.get, tuple(staging.upload(dataset, store)))
    except (OSError, InputError) as error:
        raise InputError(
            f"resources.data_storage: cannot write to {storage}: {error.__context__ or error}. "
            "Check the bucket and this node's credentials, or remove the key to copy from the head."
        ) from None
