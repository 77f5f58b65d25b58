"""Runs the tasks of `search.cluster.workers` on a cluster, on its GPUs if it has any."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from protoprop.data import fingerprint
from protoprop.data.fingerprints import images_digest
from protoprop.data.images.batches import limit_resident_rows
from protoprop.training.named_files import fetch_files
from search.cluster import requirements, sizing
from search.cluster.connection import connect
from search.cluster.hosts import await_hosts
from search.cluster.nodes import get_result, wait_for, worker_pools
from search.cluster.remote_context import share_with_nodes
from search.cluster.worker_context import WorkerContext
from search.cluster.workers import Result, TaskContext, TaskNeeds, Workers
from search.errors import SearchError
from search.privacy import redact
from search.state.records import Run
from search.state.store import DamagedFileError, open_store


class RemoteWorkers(Workers, ExitStack):
    """Runs tasks on a cluster, which it joins at the first task and leaves when it is closed.

    Args:
        run: The run that the tasks belong to. A task gets the resources of one of its trials.
        address: The value of `--address`, as `connect` takes it.
        notify: Shows a message to the user.
    """

    def __init__(self, run: Run, address: str | None, notify: Callable[[str], None]) -> None:
        super().__init__()
        self._run = run
        self._address = address
        self._notify = notify

    def map(
        self, needs: TaskNeeds, tasks: Sequence[Callable[[TaskContext], Result]]
    ) -> Iterator[Result]:
        """Run the tasks on the cluster, shared out in turn among as many processes as fit.

        Nothing starts until the first result is asked for.

        Args:
            needs: The data and files that the tasks need.
            tasks: The functions to call, which must be picklable.

        Yields:
            Each task's result, in the order of the tasks.

        Raises:
            InputError: The cluster cannot be joined, or no node is large enough.
            SearchError: A worker died, or could not read a file or import a module.
        """
        if not ray.is_initialized():
            self.enter_context(connect(self._address, self._run.folder / "logs"))
        request, processes = self._plan_resources(len(tasks))
        context = self._shared_context(needs)
        self._notify(f"Running {needs.title} on the cluster, once a node has {request} free.")
        run_tasks: Any = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus)(_run_tasks)
        streams = [
            run_tasks.remote(tasks[first::processes], context, request)
            for first in range(processes)
        ]
        for stream in itertools.islice(itertools.cycle(streams), len(tasks)):
            try:
                wait_for(stream)
                yield get_result(next(stream))
            except (RayError, OSError, ImportError, DamagedFileError) as error:
                cause = redact(str(error).strip().rpartition("\n")[2])
                raise SearchError(
                    f"{needs.title} failed on a worker: {cause}. Nothing is lost. Fix that node, "
                    "or use this machine with --address local."
                ) from None

    def _plan_resources(self, task_count: int) -> tuple[sizing.ResourceRequest, int]:
        """Wait for a node, and return what each process gets and how many to start."""
        space = self._run.space
        resources = space.resources
        minimum, hosts = await_hosts(resources, worker_pools(), self._notify)
        memory = requirements.estimate_main_memory(space, on_gpu=bool(minimum.gpus))
        shapes = [node.shape for node in hosts]
        request = sizing.trial_request(resources, shapes, minimum.gpus, memory)
        limit = task_count
        if resources.concurrency != "auto":
            limit = min(task_count, resources.concurrency)
        return request, min(limit, sum(map(request.slots, shapes)))

    def _shared_context(self, needs: TaskNeeds) -> WorkerContext:
        dataset, space = needs.dataset, self._run.space
        files = fetch_files(needs.settings if needs.trains else (), dataset.vocabulary)
        context = WorkerContext(
            **vars(files),
            store=open_store(self._run),
            data=space.data,
            source=dataset,
            fingerprint=fingerprint(dataset),
            test_digest=images_digest(dataset.test) if needs.tests else None,
        )
        imports = requirements.required_imports(needs.settings)
        return share_with_nodes(context, space, imports.uninstalled, self._notify)


def _run_tasks(
    tasks: Sequence[Callable[[TaskContext], Result]],
    context: WorkerContext,
    request: sizing.ResourceRequest,
) -> Iterator[Result]:
    """Run tasks one after another in a worker process, and yield their results."""
    torch.set_num_threads(request.cpus)
    limit_resident_rows(request.gpus)
    context.dataset()  # This also puts the modules that a user's method imports on the path.
    for task in tasks:
        yield task(context)
