"""Trains one trial at a time in this process, for tests and for stepping through a method.

It gives the results that Ray gives at concurrency 1, but survives no crash and ends no hang.
"""

from collections.abc import Callable
from contextlib import closing

import torch

from protoprop.data import Dataset
from search.cluster.worker_context import local_context
from search.engine.coordinator import Coordinator
from search.engine.trial_runner import TrialRunner


def execute(
    coordinator: Coordinator, dataset: Dataset, address: str | None, tick: Callable[[], None]
) -> None:
    run = coordinator.run
    cpus = run.space.resources.cpus_per_trial
    worker_config = coordinator.worker_config(torch.get_num_threads() if cpus == "auto" else cpus)
    context = local_context(
        run.space, dataset, run.fingerprint, coordinator.store, coordinator.queued()
    )
    torch.set_num_threads(worker_config.threads)
    coordinator.placed("this process", 1)
    while not coordinator.is_out_of_time() and (job := coordinator.next_job()):
        coordinator.started(job.trial)
        with closing(TrialRunner(job, context, worker_config)) as attempt:
            while coordinator.record(job.trial, attempt.step()):
                tick()
                if coordinator.is_out_of_time():
                    return
        tick()
