"""A trial's context on a cluster, where no node need share a folder with the driver."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from protoprop.backbones.sources import model_and_tokenizer_files
from protoprop.data import Dataset, Split, fingerprint
from protoprop.data.fingerprints import images_digest
from protoprop.methods.plugins.modules import files_in
from protoprop.support.errors import InputError
from search.cluster import staging
from search.cluster.nodes import get_result, pinned_to
from search.cluster.staging import ShardSource
from search.cluster.worker_context import WorkerContext
from search.space import Space
from search.space.loading import absolute_path
from search.state.records import StoredFile
from search.state.store import Store, Transport, join_location

# The server has several threads, so that one node's staging does not hold up others' checkpoints.
_SERVER_THREADS = 8


class _Server:
    """The actor behind a `FileServer`, which calls whatever function it is sent."""

    def run(self, function: Callable[[], Any]) -> Any:
        return function()


class FileServer:
    """Gives any node access to the driver's files, and stands in for the driver's store there.

    Constructing it starts a Ray actor on the driver's node, and it can then be sent to any worker.
    The actor imports no torch, so it starts quickly and takes little of the head's memory.

    Args:
        store: The driver's checkpoint store.
    """

    def __init__(self, store: Transport) -> None:
        # The actor keeps no state, and each call may be repeated, so its death costs only time.
        options = pinned_to(ray.get_runtime_context().get_node_id()) | {
            "max_concurrency": _SERVER_THREADS,
            "max_restarts": -1,
            "max_task_retries": 3,
        }
        self._actor: Any = ray.remote(_Server).options(**options).remote()
        self._store = store

    def put(self, name: str, data: bytes) -> StoredFile:
        """Write a file to the driver's store.

        Args:
            name: Its name in the store.
            data: Its content.

        Returns:
            Its name, size and checksum.
        """
        return self._call_on_driver(partial(self._store.put, name, data))

    def get(self, stored: StoredFile) -> bytes:
        """Read a file from the driver's store.

        Args:
            stored: What `put` returned for it.

        Returns:
            Its content.

        Raises:
            DamagedFileError: The file is missing, or does not match its checksum.
        """
        return self._call_on_driver(partial(self._store.get, stored))

    def read(self, file: Path) -> bytes:
        """Read any file of the driver's machine.

        Args:
            file: Its path there.

        Returns:
            Its content.
        """
        return self._call_on_driver(file.read_bytes)

    def shards(self, splits: Sequence[Split]) -> Iterator[bytes]:
        """Fetch images from the driver's machine, one shard at a time.

        Args:
            splits: The splits whose images to fetch, with the driver's paths.

        Yields:
            Each shard, as the content of a zip file.
        """
        for shard in self._call_on_driver(partial(staging.plan_shards, splits)):
            yield self._call_on_driver(partial(staging.pack_shard, shard))

    def _call_on_driver(self, function: Callable[[], Any]) -> Any:
        return get_result(self._actor.run.remote(function))


@dataclass(frozen=True, kw_only=True)
class RemoteWorkerContext(WorkerContext):
    """A `WorkerContext` that copies to a node whatever images and files it lacks, on first use.

    A node that has the same content at the driver's path uses that.

    Args:
        file_server: Reads files on the driver's machine.
        checksums: For each file or folder of the driver that trials need, the SHA-256 of each of
            its files.
        modules: The driver's paths of the modules that a user's method imports, and that are not
            installed.
        shards: Fetches the training and validation images.
    """

    file_server: FileServer
    checksums: dict[Path, dict[Path, str]]
    modules: list[Path]
    shards: ShardSource

    def _open(self) -> Dataset:
        """Make the user's modules importable, and stage the images that this node lacks."""
        sys.path.extend(str(self._local_path(module).parent) for module in self.modules)
        dataset = self.source
        if fingerprint(dataset) != self.fingerprint:
            dataset = staging.stage_dataset(dataset, self.fingerprint, self.shards)
        if self.test_digest and images_digest(dataset.test) != self.test_digest:
            test_shards = partial(self.file_server.shards, [dataset.test])
            test = staging.stage_test_split(dataset.test, self.test_digest, test_shards)
            dataset = replace(dataset, test=test)
        return dataset

    def _local_path(self, path: Path) -> Path:
        """Return this node's path for a file or folder of the driver, and copy it if need be."""
        checksums = self.checksums[path]
        key = path, *checksums.values()
        if key not in _local_paths:
            _local_paths[key] = staging.stage_path(path, checksums, self.file_server.read)
        return _local_paths[key]


# This lets a process verify each of the driver's paths only once.
_local_paths: dict[tuple[object, ...], Path] = {}


def share_with_nodes(
    context: WorkerContext, space: Space, modules: list[Path], notify: Callable[[str], None]
) -> WorkerContext:
    """Make the driver's data, files and checkpoint store available to every node of a cluster.

    It starts a `FileServer`, through which checkpoints go unless the space has a
    `checkpoints.storage`. If the space has a `resources.data_storage`, it uploads the images there.

    Args:
        context: The driver's own context.
        space: The search space.
        modules: The paths of the modules that a user's method imports, and that are not installed.
        notify: Is told of an upload.

    Returns:
        A context that works on any node.

    Raises:
        InputError: `resources.data_storage` cannot be written to.
    """
    file_server = FileServer(context.store)
    files_by_path = {path: model_and_tokenizer_files(path) for path in context.paths}
    files_by_path |= {module: files_in(module) for module in modules}
    shards: ShardSource = partial(file_server.shards, [context.source.train, context.source.val])
    data_storage = space.resources.data_storage
    if data_storage:
        shards = _upload_images(data_storage, context.source, context.fingerprint, notify)
    if not space.checkpoints.storage:
        context = replace(context, store=file_server)
    checksums = {}
    for path, files in files_by_path.items():
        checksums[path] = {file: str(staging.checksum_if_readable(file)) for file in files}
    return RemoteWorkerContext(
        **vars(context),
        file_server=file_server,
        checksums=checksums,
        modules=modules,
        shards=shards,
    )


def _upload_images(
    storage: str, dataset: Dataset, data_fingerprint: str, notify: Callable[[str], None]
) -> ShardSource:
    """Upload the training and validation images, and return a function that fetches them again."""
    root = storage if "://" in storage else absolute_path(storage)
    location = join_location(root, f"{staging.FORMAT}-{data_fingerprint}")
    notify(f"Putting the images to train and validate on in {location}, unless they are there.")
    try:
        store = Store(location)
        return partial(map, store.get, tuple(staging.upload(dataset, store)))
    except (OSError, InputError) as error:
        raise InputError(
            f"resources.data_storage: cannot write to {storage}: {error.__context__ or error}. "
            "Check the bucket and this node's credentials, or remove the key to copy from the head."
        ) from None
