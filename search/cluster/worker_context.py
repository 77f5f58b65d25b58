"""What a trial needs from the node that it runs on."""

from collections.abc import Sequence
from dataclasses import dataclass

from protoprop.data import Dataset, fingerprint
from protoprop.settings import DataConfig, Settings
from protoprop.support.errors import InputError
from protoprop.training.named_files import NamedFiles, fetch_files
from search.cluster.requirements import variants_naming_files
from search.space import Space
from search.state.store import Transport


@dataclass(frozen=True, kw_only=True)
class WorkerContext(NamedFiles):
    """The driver's machine, with the files that the space's settings name.

    Args:
        store: Where checkpoints go.
        data: The space's `data` section.
        source: The labels, and the driver's paths of the images.
        fingerprint: That of `source`, by which a node checks its images.
        test_digest: That of the test images, for the one task that opens them.
    """

    store: Transport
    data: DataConfig
    source: Dataset
    fingerprint: str
    test_digest: str | None = None

    def dataset(self) -> Dataset:
        """Return the data, with images that this node can open."""
        key = self.data.root, self.fingerprint, self.test_digest
        if key not in _opened:
            _opened[key] = self._open()
        return _opened[key]

    def _open(self) -> Dataset:
        if fingerprint(self.source) != self.fingerprint:
            raise InputError(
                f"{self.data.root}: the data has changed since the search began. "
                "Restore it, or start a new search."
            )
        return self.source


_opened: dict[tuple[str, str, str | None], Dataset] = {}


def local_context(
    space: Space, dataset: Dataset, fingerprint: str, store: Transport, queued: Sequence[Settings]
) -> WorkerContext:
    """Fetches the files that the space and the `queued` configurations name. It needs no Ray."""
    files = fetch_files([*variants_naming_files(space), *queued], dataset.vocabulary)
    return WorkerContext(
        **vars(files), store=store, data=space.data, source=dataset, fingerprint=fingerprint
    )
