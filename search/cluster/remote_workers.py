"""Runs the tasks of `workers` on a cluster, on its GPUs if it has any."""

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
from search.cluster.nodes import result, wait_for, worker_pools
from search.cluster.remote_context import share_with_nodes
from search.cluster.worker_context import WorkerContext
from search.cluster.workers import Result, TaskContext, TaskNeeds, Workers
from search.errors import SearchError
from search.privacy import redact
from search.state.records import Run
from search.state.store import DamagedFileError, open_store


class RemoteWorkers(Workers, ExitStack):
    """Joins the cluster at its first task, and leaves it when it is closed."""

    def __init__(self, run: Run, address: str | None, notify: Callable[[str], None]) -> None:
        super().__init__()
        self._run, self._address, self._notify = run, address, notify

    def map(
        self, work: TaskNeeds, tasks: Sequence[Callable[[TaskContext], Result]]
    ) -> Iterator[Result]:
        """Deal the tasks out to as many processes as fit, and yield their results in order."""
        if not ray.is_initialized():
            self.enter_context(connect(self._address, self._run.folder / "logs"))
        request, processes = self._size(len(tasks))
        context = self._context(work)
        self._notify(f"Running {work.title} on the cluster, once a node has {request} free.")
        remote: Any = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus)(_run_tasks)
        streams = [remote.remote(tasks[n::processes], context, request) for n in range(processes)]
        for stream in itertools.islice(itertools.cycle(streams), len(tasks)):
            try:
                wait_for(stream)
                yield result(next(stream))
            except (RayError, OSError, ImportError, DamagedFileError) as error:
                cause = redact(str(error).strip().rpartition("\n")[2])
                raise SearchError(
                    f"{work.title} failed on a worker: {cause}. Nothing is lost. Mend that node, "
                    "or use this machine with --address local."
                ) from None

    def _size(self, tasks: int) -> tuple[sizing.ResourceRequest, int]:
        """Return what a task gets, which is what a trial does, and how many run at once."""
        space, wanted = self._run.space, self._run.space.resources
        least, hosts = await_hosts(wanted, worker_pools(), self._notify)
        memory = requirements.main_memory(space, on_gpu=bool(least.gpus))
        shapes = [node.shape for node in hosts]
        request = sizing.request(wanted, shapes, least.gpus, memory)
        limit = tasks if wanted.concurrency == "auto" else min(tasks, wanted.concurrency)
        return request, min(limit, sum(map(request.slots, shapes)))

    def _context(self, work: TaskNeeds) -> WorkerContext:
        dataset, space = work.dataset, self._run.space
        context = WorkerContext(
            **vars(fetch_files(work.settings if work.trains else (), dataset.vocabulary)),
            store=open_store(self._run),
            data=space.data,
            source=dataset,
            fingerprint=fingerprint(dataset),
            test_digest=images_digest(dataset.test) if work.tests else None,
        )
        return share_with_nodes(
            context, space, requirements.code(work.settings).loose, self._notify
        )


def _run_tasks(
    tasks: Sequence[Callable[[TaskContext], Result]],
    context: WorkerContext,
    request: sizing.ResourceRequest,
) -> Iterator[Result]:
    torch.set_num_threads(request.cpus)
    limit_resident_rows(request.gpus)
    context.dataset()  # which also puts the modules that a user's method imports on the path
    for task in tasks:
        yield task(context)
