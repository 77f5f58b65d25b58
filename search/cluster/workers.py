"""Where the work around a search runs: assembling `best/`, the test, `refit` and the audit.

Such work is a list of tasks. A task is a function of its `TaskContext` that reads no file of the
run and returns a value, so it gives the same in this process as on a cluster's worker.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from protoprop.data.dataset import Dataset
from protoprop.settings import Settings
from search.cluster.target import uses_cluster
from search.state.records import Run

Result = TypeVar("Result")


class TaskContext(Protocol):
    """The data and files, as the machine that runs a task has them."""

    def dataset(self) -> Dataset:
        """Return the data set, with images that can be opened here."""

    def localise(self, settings: Settings) -> Settings:
        """Return `settings` with this machine's paths for the files that they name."""


@dataclass(frozen=True)
class TaskNeeds:
    """What a list of tasks needs on the machine that runs them.

    Args:
        title: What the tasks are, for messages: "the test".
        dataset: Their data.
        settings: The configurations whose code they run.
        trains: Whether they need those configurations' pretrained weights and word vectors too.
        tests: Whether they open the images of the data's test split, which are else not sent.
    """

    title: str
    dataset: Dataset
    settings: Sequence[Settings]
    trains: bool = False
    tests: bool = False


class Workers:
    """Runs tasks in this process, one after another."""

    def map(
        self, work: TaskNeeds, tasks: Sequence[Callable[[TaskContext], Result]]
    ) -> Iterator[Result]:
        """Yield each task's result, in order. A task's error is raised here."""
        here = _ThisMachine(work.dataset)
        return (task(here) for task in tasks)


@dataclass(frozen=True)
class _ThisMachine:
    data: Dataset

    def dataset(self) -> Dataset:
        return self.data

    def localise(self, settings: Settings) -> Settings:
        return settings


THIS_PROCESS = Workers()


@contextmanager
def open_workers(run: Run, address: str | None, notify: Callable[[str], None]) -> Iterator[Workers]:
    """Yield the workers of the cluster that `address` names, or else this process.

    The cluster is joined only when there is a task for it.
    """
    if not uses_cluster(address):
        yield THIS_PROCESS
        return
    from search.cluster.remote_workers import RemoteWorkers

    with RemoteWorkers(run, address, notify) as workers:
        yield workers
