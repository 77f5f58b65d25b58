"""The trainable that Ray Tune runs on each worker."""

import gc
import time
from typing import Any

import torch
from ray import tune

from protoprop.data.images.batches import limit_resident_rows
from search.cluster import WorkerContext
from search.cluster.sizing import GpuAllocation
from search.engine.jobs import JOB_KEY, REPORT_KEY, WorkerConfig
from search.engine.trial_runner import TrialRunner


class TrialTrainable(tune.Trainable):
    """Runs a `TrialRunner` on the job in its config, as one of Ray Tune's trainables.

    Tune reuses it from trial to trial, so that imports, data and weights are loaded only once in
    each process. It has no checkpoints of Tune's, as the runner stores its own.
    """

    def setup(  # type: ignore[override]
        self,
        config: dict[str, Any],
        context: WorkerContext,
        worker_config: WorkerConfig,
        gpu: GpuAllocation,
    ) -> None:
        """Limit a new worker process to its threads and GPU memory, and take its first job.

        Args:
            config: The Tune trial's config, which has the job under `JOB_KEY`.
            context: The data, the files and the checkpoint store.
            worker_config: What all jobs of the launch share.
            gpu: How much of a GPU this process may use.
        """
        self._context = context
        self._worker_config = worker_config
        torch.set_num_threads(worker_config.threads)
        limit_resident_rows(gpu.share, gpu.spare_bytes)
        self._begin_job(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Free the previous job's trainer, and take the next job in the same process.

        Args:
            new_config: The next Tune trial's config, which has the job under `JOB_KEY`.

        Returns:
            True, which tells Tune that the process can be reused.
        """
        self._runner.close()
        self._begin_job(new_config)
        return True

    def _begin_job(self, config: dict[str, Any]) -> None:
        self._runner: TrialRunner = TrialRunner(config[JOB_KEY], self._context, self._worker_config)
        self._job_ended_at: float | None = None
        if torch.cuda.is_initialized():
            gc.collect()
            # This raises if the last trial broke the CUDA context, and Tune replaces the process.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def step(self) -> dict[str, Any]:
        """Train up to the next validation, and report it.

        The driver may keep a worker after its job has ended, to have it ready for the next one.
        Each step then only sleeps, for longer as time goes on, until Tune stops the trial.

        Returns:
            The validation's figures by name, and the `StepReport` under `REPORT_KEY`. After the
            job's end, there is None in place of the report.
        """
        if self._job_ended_at is not None:
            idle_seconds = time.monotonic() - self._job_ended_at
            time.sleep(min(0.01 + idle_seconds / 20, 1))
            return {REPORT_KEY: None}
        report = self._runner.step()
        if report.state not in ("caching", "running"):
            self._job_ended_at = time.monotonic()
        figures = report.evaluation.by_name() if report.evaluation else {}
        return {**figures, REPORT_KEY: report}
