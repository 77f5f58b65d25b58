"""Where the work around a search runs: assembling `best/`, the test, `refit` and the audit.

Such work is a list of tasks. A task is a function of its `TaskContext` that reads no file of the
run and returns a value, so it gives the same result in this process as on a cluster's worker.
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
        """Make the files that a configuration names usable on this machine.

        Args:
            settings: The configuration, as the driver has it.

        Returns:
            The same configuration, with this machine's paths for its weights and word vectors.
        """


@dataclass(frozen=True)
class TaskNeeds:
    """What a list of tasks needs on the machine that runs them.

    Args:
        title: What the tasks are, for messages, such as "the test".
        dataset: Their data.
        settings: The configurations whose code they run.
        trains: Whether they need those configurations' pretrained weights and word vectors too.
        tests: Whether they open the images of the test split, which are otherwise not sent.
    """

    title: str
    dataset: Dataset
    settings: Sequence[Settings]
    trains: bool = False
    tests: bool = False


class Workers:
    """Runs tasks in this process, one after another. `RemoteWorkers` runs them on a cluster."""

    def map(
        self, needs: TaskNeeds, tasks: Sequence[Callable[[TaskContext], Result]]
    ) -> Iterator[Result]:
        """Run each task when its result is asked for.

        Args:
            needs: The data and files that the tasks need.
            tasks: The functions to call. For a cluster, they must be picklable.

        Returns:
            An iterator over the results, in the order of the tasks. It raises a task's error.
        """
        context = _LocalTaskContext(needs.dataset)
        return (task(context) for task in tasks)


@dataclass(frozen=True)
class _LocalTaskContext:
    data: Dataset

    def dataset(self) -> Dataset:
        return self.data

    def localise(self, settings: Settings) -> Settings:
        return settings


THIS_PROCESS = Workers()


@contextmanager
def open_workers(run: Run, address: str | None, notify: Callable[[str], None]) -> Iterator[Workers]:
    """Choose where a run's tasks are to run: on a cluster if one is named, or in this process.

    The cluster is joined only when there is a task for it, and is left when the block ends.

    Args:
        run: The run that the tasks belong to.
        address: The value of `--address`. With None, RAY_ADDRESS or a Ray job may name a cluster.
        notify: Shows a message to the user.

    Yields:
        The workers, whose `map` runs tasks.
    """
    if not uses_cluster(address):
        yield THIS_PROCESS
        return
    from search.cluster.remote_workers import RemoteWorkers

    with RemoteWorkers(run, address, notify) as workers:
        yield workers
