"""A trial's site on a cluster, where no node need share a folder with the driver."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from protoprop.backbones.sources import text_files
from protoprop.data import Dataset, fingerprint
from protoprop.support.errors import InputError
from protoprop.support.files import cache_dir
from search.cluster import staging
from search.cluster.code import files_in
from search.cluster.nodes import pinned_to, result
from search.cluster.sites import Site
from search.space import Space
from search.space.loading import absolute
from search.state.records import Stored
from search.state.store import Store, within

Shards = Callable[[], Iterable[bytes]]

# So that a node's staging does not hold up the others' checkpoints.
_THREADS = 8


class _Server:
    def __init__(self, site: Site) -> None:
        self._site = site

    def run(self, work: Callable[[Site], Any]) -> Any:
        return work(self._site)


class Depot:
    """An actor beside the driver, through which other nodes reach its store, data and files."""

    def __init__(self, site: Site) -> None:
        # It keeps no state, and each call may be repeated, so its death costs only time.
        options = pinned_to(ray.get_runtime_context().get_node_id()) | {
            "max_concurrency": _THREADS,
            "max_restarts": -1,
            "max_task_retries": 3,
            "runtime_env": {"env_vars": {"PROTOPROP_CACHE": str(cache_dir())}},
        }
        self._actor: Any = ray.remote(_Server).options(**options).remote(site)

    def ask(self, work: Callable[[Site], Any]) -> Any:
        return result(self._actor.run.remote(work))

    def put(self, name: str, data: bytes) -> Stored:
        return self.ask(lambda site: site.store.put(name, data))

    def get(self, stored: Stored) -> bytes:
        return self.ask(lambda site: site.store.get(stored))

    def read(self, file: Path) -> bytes:
        return self.ask(lambda _: file.read_bytes())

    def shards(self) -> Iterator[bytes]:
        plan = self.ask(lambda site: staging.plan_shards(site.dataset()))
        return map(self._pack, plan)

    def _pack(self, shard: staging.Shard) -> bytes:
        return self.ask(lambda _: staging.pack(shard))


@dataclass(frozen=True, kw_only=True)
class RemoteSite(Site):
    """copies: the SHA-256 of each file of each of the driver's paths.

    modules: the paths of those that a user's method imports, and that are not installed.
    """

    depot: Depot
    copies: dict[Path, dict[Path, str]]
    modules: list[Path]
    shards: Shards

    def _open(self) -> Dataset:
        sys.path.extend(str(self._here(module).parent) for module in self.modules)
        dataset = self.depot.ask(Site.dataset)
        if fingerprint(dataset) == self.fingerprint:
            return dataset
        return staging.staged(dataset, self.fingerprint, self.shards)

    def _here(self, path: Path) -> Path:
        key = path, *self.copies[path].values()
        if key not in _found:
            _found[key] = staging.staged_path(path, self.copies[path], self.depot.read)
        return _found[key]


_found: dict[tuple[object, ...], Path] = {}


def reach_out(
    site: Site, space: Space, dataset: Dataset, modules: list[Path], notify: Callable[[str], None]
) -> Site:
    """Makes the driver's `site` available to every node."""
    depot, storage = Depot(site), space.resources.data_storage
    files = {path: text_files(path) for path in site.paths} | {m: files_in(m) for m in modules}
    return RemoteSite(
        **vars(site if space.checkpoints.storage else replace(site, store=depot)),
        depot=depot,
        copies={path: {f: str(staging.file_digest(f)) for f in files[path]} for path in files},
        modules=modules,
        shards=_upload(storage, dataset, site.fingerprint, notify) if storage else depot.shards,
    )


def _upload(storage: str, dataset: Dataset, name: str, notify: Callable[[str], None]) -> Shards:
    place = within(storage if "://" in storage else absolute(storage), f"{staging.FORMAT}-{name}")
    notify(f"Putting the training and validation images in {place}, unless they are there.")
    try:
        store = Store(place)
        return partial(map, store.get, tuple(staging.upload(dataset, store)))
    except (OSError, InputError) as error:
        raise InputError(
            f"resources.data_storage: cannot write to {storage}: {error.__context__ or error}. "
            "Check the bucket and this node's credentials, or remove the key to copy from the head."
        ) from None
