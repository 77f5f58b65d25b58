"""A training on a worker, one validation a step."""

import math
import socket
import time
import traceback
from collections.abc import Generator
from dataclasses import replace

import torch

from protoprop.backbones import CACHING
from protoprop.data import Dataset
from protoprop.data.splits.folds import image_sample, pair_fold
from protoprop.evaluation.held_out import to_bytes
from protoprop.evaluation.variance import pair_variance
from protoprop.settings import Settings
from protoprop.support.devices import default_device, device_name, training_device
from protoprop.support.errors import InputError
from protoprop.training.loop import DivergedError, Trainer
from search.cluster import WorkerContext
from search.cluster.machine import system_metrics
from search.engine.features import fill_cache, shares_features
from search.engine.jobs import OUT_OF_MEMORY, Job, Status, StepReport, WorkerConfig
from search.errors import is_disk_full
from search.privacy import redact
from search.state.records import Evaluation, StoredFile
from search.state.store import DamagedFileError, new_name

# For more images × pairs, ranking them at each new best would cost more than doing it once later.
_MOST_SCORES = 20_000_000
# The data sets and values of `CACHING` whose features this process has seen to.
_cached: set[tuple[object, ...]] = set()


class _StoreError(Exception):
    """The checkpoint store, or the place that data is staged from, cannot be used."""


class TrialRunner:
    """One worker's go at one trial. A fault is reported, not raised, so Tune never retries it."""

    def __init__(self, job: Job, context: WorkerContext, worker_config: WorkerConfig) -> None:
        self._job, self._context, self._worker_config = job, context, worker_config
        self._outcomes = self._train()
        self._best = job.best
        self._checkpointed = time.monotonic()
        self._notice: str | None = None

    def step(self) -> StepReport:
        try:
            outcome = next(self._outcomes)
        except DivergedError as error:
            outcome = StepReport("diverged", message=str(error))
        except Exception as error:
            unstored = isinstance(error, _StoreError) or is_disk_full(error)
            state: Status = "unstored" if unstored else "failed"
            outcome = StepReport(
                state, message=_explain(error), trace=redact(traceback.format_exc())
            )
        node, device = socket.gethostname(), device_name(default_device())
        return replace(outcome, node=node, device=device, threads=self._worker_config.threads)

    def close(self) -> None:
        """Free the trainer, with its backbone and its features.

        The generator and this object hold each other, so they would otherwise stay until Python's
        rare full collection, and a process would grow with every trial.
        """
        self._outcomes.close()

    def _train(self) -> Generator[StepReport, None, None]:
        context, worker_config = self._context, self._worker_config
        settings = Settings.extended(worker_config.plugins).from_dict(
            worker_config.unlisted | self._job.params
        )
        try:
            settings, dataset = context.localise(settings), context.dataset()
        except OSError as error:  # a node that joined late has had no preflight
            raise _StoreError(error) from error
        if self._job.sample:
            dataset = image_sample(dataset, self._job.sample)
        variant = dataset, *(getattr(settings, name) for name in CACHING)
        if shares_features(settings) and variant not in _cached:
            yield StepReport("caching")
            filled = fill_cache(settings, dataset, context.data, training_device().type)
            _cached.add(variant)
            yield StepReport(
                "running", feature_seconds=filled.seconds, feature_images=filled.images
            )
        fold = self._job.fold
        trainer = self._start(settings, dataset if fold is None else pair_fold(dataset, fold))
        system_metrics()  # the CPU's load is measured from here
        while True:
            yield self._advance(trainer)

    def _advance(self, trainer: Trainer) -> StepReport:
        result = trainer.advance()
        noise = pair_variance(result.metrics.by_pair(self._worker_config.metric))
        figures = result.epoch, result.metrics.as_dict(), result.losses, result.seconds
        evaluation = Evaluation(*figures, noise=list(noise) if noise else None, system=_load())
        model = scores = checkpoint = None
        if (score := evaluation.score(self._worker_config.metric)) > self._best:
            self._best = score
            on_fold, vocabulary = self._job.fold is not None, trainer.dataset.vocabulary
            if not on_fold and score >= self._job.save_threshold:
                model = self._put("safetensors", trainer.weights())
            pairs = len(vocabulary.attributes) * len(vocabulary.objects)
            if on_fold or (model and pairs * len(trainer.dataset.val) <= _MOST_SCORES):
                scores = self._put("scores", to_bytes(trainer.held_out()))
        due = time.monotonic() - self._checkpointed >= self._worker_config.checkpoint_seconds
        pause = result.epoch >= (self._job.until or math.inf)
        if (due or pause) and not trainer.done:
            checkpoint = self._put("checkpoint", trainer.checkpoint())
            self._checkpointed = time.monotonic()
        notice, self._notice = self._notice, None
        state: Status = "complete" if trainer.done else "paused" if pause else "running"
        advice = trainer.train_inputs.advice
        return StepReport(
            state, evaluation, checkpoint, model, notice, advice=advice, scores=scores
        )

    def _start(self, settings: Settings, dataset: Dataset) -> Trainer:
        job, context = self._job, self._context
        trainer = Trainer(settings, dataset, context.data, job.seed, self._worker_config.rungs)
        if job.checkpoint:
            try:
                trainer.restore(context.store.get(job.checkpoint))
            except DamagedFileError as error:
                self._notice = f"its checkpoint {error}, so it was trained again from the start"
            except OSError as error:
                raise _StoreError(error) from error
        trainer.skip(job.recorded)
        return trainer

    def _put(self, suffix: str, data: bytes) -> StoredFile:
        try:
            return self._context.store.put(new_name(self._job.trial, suffix), data)
        except OSError as error:
            raise _StoreError(error) from error


def _load() -> dict[str, float]:
    """Return the machine's system metrics, with this process's memory on its GPU."""
    if not torch.cuda.is_initialized():
        return system_metrics()
    on_gpu = round(torch.cuda.max_memory_reserved() / 1e6, 1)
    return system_metrics() | {"gpu_0_memory_usage_megabytes": on_gpu}


def _explain(error: Exception) -> str:
    text = redact(" ".join(str(error).split()))
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return OUT_OF_MEMORY
    if isinstance(error, InputError | _StoreError):
        return text
    return f"{type(error).__name__}: {text[:300]}"
