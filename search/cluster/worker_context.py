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
    """A trial's access to the data, the checkpoint store and the files that its settings name.

    The driver builds it and sends it to each worker. This class is for workers on the driver's own
    machine, and `RemoteWorkerContext` for those of a cluster. The fields of `NamedFiles` hold the
    driver's paths of pretrained weights and word vectors.

    Args:
        store: Where checkpoints and weights go.
        data: The space's `data` section.
        source: The driver's data set: the labels, and the driver's paths of the images.
        fingerprint: The checksum of `source`, by which a node checks its images.
        test_digest: The checksum of the test images, for a task that opens them. Otherwise it is
            None, and they are not sent to any node.
    """

    store: Transport
    data: DataConfig
    source: Dataset
    fingerprint: str
    test_digest: str | None = None

    def dataset(self) -> Dataset:
        """Return the data set, whose images are checked at the first call in each process.

        Returns:
            The data set, with paths that this node can open.

        Raises:
            InputError: The data has changed since the search began.
        """
        key = self.data.root, self.fingerprint, self.test_digest
        if key not in _opened_datasets:
            _opened_datasets[key] = self._open()
        return _opened_datasets[key]

    def _open(self) -> Dataset:
        if fingerprint(self.source) != self.fingerprint:
            raise InputError(
                f"{self.data.root}: the data has changed since the search began. "
                "Restore it, or start a new search."
            )
        return self.source


_opened_datasets: dict[tuple[str, str, str | None], Dataset] = {}


def local_context(
    space: Space, dataset: Dataset, fingerprint: str, store: Transport, queued: Sequence[Settings]
) -> WorkerContext:
    """Build the context for trials on the driver's machine. It needs no Ray.

    The files that the settings name, such as pretrained weights, are downloaded if need be.

    Args:
        space: The search space.
        dataset: The run's data.
        fingerprint: The checksum of the data that the run began with.
        store: The run's checkpoint store.
        queued: Further configurations whose files are needed, which may lie outside the space.

    Returns:
        The context, with the driver's own paths.
    """
    files = fetch_files([*variants_naming_files(space), *queued], dataset.vocabulary)
    return WorkerContext(
        **vars(files), store=store, data=space.data, source=dataset, fingerprint=fingerprint
    )
