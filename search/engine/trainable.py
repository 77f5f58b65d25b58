"""The trainable that Ray Tune runs on each worker."""

import gc
import time
from typing import Any

import torch
from ray import tune

from protoprop.data.images.batches import limit_resident_rows
from search.cluster import Site
from search.cluster.sizing import GpuPart
from search.engine.attempt import Attempt
from search.engine.jobs import JOB, OUTCOME, Terms


class TrialTrainable(tune.Trainable):
    """Trains the job in its config. Each result has a validation's figures, and its `Outcome`.

    It is reused from trial to trial, so that imports, data and weights are loaded once a process.
    """

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], site: Site, terms: Terms, gpu: GpuPart
    ) -> None:
        self._site, self._terms = site, terms
        torch.set_num_threads(terms.threads)
        limit_resident_rows(gpu.share, gpu.spare_bytes)
        self._begin(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._attempt.close()
        self._begin(new_config)
        return True

    def _begin(self, config: dict[str, Any]) -> None:
        self._attempt: Attempt = Attempt(config[JOB], self._site, self._terms)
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
