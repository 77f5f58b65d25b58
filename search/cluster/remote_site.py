"""A trial's site on a cluster, where no node need share a folder with the driver."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from protoprop.backbones.sources import text_files
from protoprop.data import Dataset, fingerprint
from protoprop.data.identity import images_digest
from protoprop.methods.plugins.modules import files_in
from protoprop.support.errors import InputError
from search.cluster import staging
from search.cluster.depot import Depot
from search.cluster.sites import Site
from search.cluster.staging import Shards
from search.space import Space
from search.space.loading import absolute
from search.state.store import Store, within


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
        dataset = self.source
        if fingerprint(dataset) != self.fingerprint:
            dataset = staging.staged(dataset, self.fingerprint, self.shards)
        if self.test_digest and images_digest(dataset.test) != self.test_digest:
            shards = partial(self.depot.shards, [dataset.test])
            test = staging.staged_test(dataset.test, self.test_digest, shards)
            dataset = replace(dataset, test=test)
        return dataset

    def _here(self, path: Path) -> Path:
        key = path, *self.copies[path].values()
        if key not in _found:
            _found[key] = staging.staged_path(path, self.copies[path], self.depot.read)
        return _found[key]


_found: dict[tuple[object, ...], Path] = {}


def reach_out(site: Site, space: Space, modules: list[Path], notify: Callable[[str], None]) -> Site:
    """Makes the driver's `site` available to every node."""
    depot, storage = Depot(site.store), space.resources.data_storage
    files = {path: text_files(path) for path in site.paths} | {m: files_in(m) for m in modules}
    shards: Shards = partial(depot.shards, [site.source.train, site.source.val])
    if storage:
        shards = _upload(storage, site.source, site.fingerprint, notify)
    return RemoteSite(
        **vars(site if space.checkpoints.storage else replace(site, store=depot)),
        depot=depot,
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
