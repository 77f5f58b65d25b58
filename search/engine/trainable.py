"""The trainable that Ray Tune runs on each worker."""

import gc
import time
from typing import Any

import torch
from ray import tune

from protoprop.data.images.batches import limit_resident_rows
from search.cluster import WorkerContext
from search.cluster.sizing import GpuPart
from search.engine.jobs import JOB, OUTCOME, WorkerConfig
from search.engine.trial_runner import TrialRunner


class TrialTrainable(tune.Trainable):
    """Trains the job in its config. Each result has a validation's figures, and its `Outcome`.

    It is reused from trial to trial, so that imports, data and weights are loaded once a process.
    """

    def setup(  # type: ignore[override]
        self,
        config: dict[str, Any],
        context: WorkerContext,
        worker_config: WorkerConfig,
        gpu: GpuPart,
    ) -> None:
        self._context, self._worker_config = context, worker_config
        torch.set_num_threads(worker_config.threads)
        limit_resident_rows(gpu.share, gpu.spare_bytes)
        self._begin(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._attempt.close()
        self._begin(new_config)
        return True

    def _begin(self, config: dict[str, Any]) -> None:
        self._attempt: TrialRunner = TrialRunner(config[JOB], self._context, self._worker_config)
        self._ended: float | None = None
        if torch.cuda.is_initialized():
            gc.collect()
            # This raises if the last trial broke the CUDA context, and Tune replaces the process.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def step(self) -> dict[str, Any]:
        """After its job, each step only waits, for longer as time goes on, until Tune stops it."""
        if self._ended is not None:
            time.sleep(min(0.01 + (time.monotonic() - self._ended) / 20, 1))
            return {OUTCOME: None}
        outcome = self._attempt.step()
        if outcome.state not in ("caching", "running"):
            self._ended = time.monotonic()
        figures = outcome.evaluation.by_name() if outcome.evaluation else {}
        return {**figures, OUTCOME: outcome}
