"""Trains one trial at a time in this process, for tests and for stepping through a method.

It gives the results that Ray gives at concurrency 1, but survives no crash and ends no hang.
"""

from collections.abc import Callable
from contextlib import closing

import torch

from protoprop.data import Dataset
from search.cluster.sites import local_site
from search.engine.attempt import Attempt
from search.engine.coordinator import Coordinator


def execute(
    coordinator: Coordinator, dataset: Dataset, address: str | None, tick: Callable[[], None]
) -> None:
    run = coordinator.run
    cpus = run.space.resources.cpus_per_trial
    terms = coordinator.terms(torch.get_num_threads() if cpus == "auto" else cpus)
    site = local_site(run.space, dataset, run.fingerprint, coordinator.store, coordinator.queued())
    torch.set_num_threads(terms.threads)
    coordinator.placed("this process", 1)
    while not coordinator.is_out_of_time() and (job := coordinator.next_job()):
        coordinator.started(job.trial)
        with closing(Attempt(job, site, terms)) as attempt:
            while coordinator.record(job.trial, attempt.step()):
                tick()
                if coordinator.is_out_of_time():
                    return
        tick()
