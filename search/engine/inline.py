"""The executor that trains one trial at a time in this process, for tests and for debugging.

`PROTOPROP_EXECUTOR=inline` selects it. It gives the results that Ray gives at concurrency 1, but a
trial that crashes the process or hangs takes the launch with it.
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
    """Train the coordinator's jobs one after another, until it has no job or no time left.

    Args:
        coordinator: Hands out the jobs, and journals their reports.
        dataset: The run's data.
        address: Not used. It is there so that both executors are called alike.
        tick: Is called after each step of a trial.

    Raises:
        SearchError: Files cannot be stored, or too many trials in a row have failed.
    """
    run = coordinator.run
    cpus = run.space.resources.cpus_per_trial
    worker_config = coordinator.worker_config(torch.get_num_threads() if cpus == "auto" else cpus)
    context = local_context(
        run.space, dataset, run.fingerprint, coordinator.store, coordinator.unfinished_settings()
    )
    torch.set_num_threads(worker_config.threads)
    coordinator.record_hardware("this process", concurrency=1)
    while not coordinator.is_out_of_time():
        job = coordinator.next_job()
        if job is None:
            return
        coordinator.record_start(job.trial)
        with closing(TrialRunner(job, context, worker_config)) as runner:
            while coordinator.record(job.trial, runner.step()):
                tick()
                if coordinator.is_out_of_time():
                    return
        tick()
