"""The worker's side of a trial: it trains one job, from one validation to the next."""

import math
import socket
import time
import traceback
from collections.abc import Generator
from dataclasses import replace

import torch

from protoprop.backbones import FEATURE_CACHE_SETTINGS
from protoprop.data import Dataset
from protoprop.data.splits.folds import pair_fold, subsample_images
from protoprop.evaluation.held_out import scores_to_bytes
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
from search.state.records import Evaluation, Score, StoredFile
from search.state.store import DamagedFileError, new_file_name

# For more images × pairs, ranking them at each new best would cost more than doing it once later.
_MAX_STORED_SCORES = 20_000_000
# The data sets and values of `FEATURE_CACHE_SETTINGS` for which this process has filled the cache.
_filled_caches: set[tuple[object, ...]] = set()


class _StoreError(Exception):
    """The checkpoint store, or the location that data is staged from, cannot be used."""


class TrialRunner:
    """Trains one job on a worker, one validation at each call of `step`.

    Nothing is loaded until the first step. If the job resumes a trial, the runner restores its
    checkpoint and then trains, without validating, past the evaluations that the journal already
    has. So its first evaluation is the first that the journal lacks.

    The runner writes checkpoints and weights to the store under new names. It deletes nothing and
    never opens the journal, both of which are left to the coordinator.

    Args:
        job: The trial, and where to resume and to pause it.
        context: The data, the files and the checkpoint store, as this node reaches them.
        worker_config: What all jobs of the launch share.
    """

    def __init__(self, job: Job, context: WorkerContext, worker_config: WorkerConfig) -> None:
        self._job = job
        self._context = context
        self._worker_config = worker_config
        self._reports = self._train()
        self._best_score = job.best
        self._last_checkpoint_at = time.monotonic()
        self._notice: str | None = None  # It goes to the user with the next evaluation.

    def step(self) -> StepReport:
        """Train up to the next validation, and store any checkpoint or weights that are due.

        A fault is reported and not raised, so that it is not taken for a lost worker and retried.

        Returns:
            The step's report. Call again only if its state is `caching` or `running`.
        """
        try:
            report = next(self._reports)
        except DivergedError as error:
            report = StepReport("diverged", message=str(error))
        except Exception as error:
            is_storage_fault = isinstance(error, _StoreError) or is_disk_full(error)
            state: Status = "unstored" if is_storage_fault else "failed"
            report = StepReport(
                state, message=_error_message(error), trace=redact(traceback.format_exc())
            )
        return replace(
            report,
            node=socket.gethostname(),
            device=device_name(default_device()),
            threads=self._worker_config.threads,
        )

    def close(self) -> None:
        """Free the trainer, with its backbone and its features.

        The generator and this object hold each other, so they would otherwise stay until Python's
        rare full collection, and a process would grow with every trial.
        """
        self._reports.close()

    def _train(self) -> Generator[StepReport, None, None]:
        """Load the data, fill the feature cache if need be, and yield a report for each step."""
        job, context, worker_config = self._job, self._context, self._worker_config
        settings_class = Settings.with_plugins(worker_config.plugins)
        settings = settings_class.from_dict(worker_config.unlisted | job.params)
        try:
            settings = context.localise(settings)
            dataset = context.dataset()
        except OSError as error:  # A node that joined late has had no preflight check.
            raise _StoreError(error) from error
        if job.sample:
            dataset = subsample_images(dataset, job.sample)
        cache_key = dataset, *(getattr(settings, name) for name in FEATURE_CACHE_SETTINGS)
        if shares_features(settings) and cache_key not in _filled_caches:
            yield StepReport("caching")
            filled = fill_cache(settings, dataset, context.data, training_device().type)
            _filled_caches.add(cache_key)
            yield StepReport(
                "running", feature_seconds=filled.seconds, feature_images=filled.images
            )
        if job.fold is not None:
            dataset = pair_fold(dataset, job.fold)
        trainer = self._start_or_resume(settings, dataset)
        system_metrics()  # The CPU's load is measured from here.
        while True:
            yield self._advance(trainer)

    def _start_or_resume(self, settings: Settings, dataset: Dataset) -> Trainer:
        """Return a trainer that has got as far as the journal's last evaluation of the trial."""
        job, context = self._job, self._context
        trainer = Trainer(settings, dataset, context.data, job.seed, self._worker_config.rungs)
        if job.checkpoint:
            try:
                trainer.restore(context.store.get(job.checkpoint))
            except DamagedFileError as error:
                self._notice = f"its checkpoint {error}, so it was trained again from the start"
            except OSError as error:
                raise _StoreError(error) from error
        # The checkpoint may be behind the journal, as not every validation stores one.
        trainer.fast_forward(job.recorded)
        return trainer

    def _advance(self, trainer: Trainer) -> StepReport:
        """Train up to the next validation, store the files that are due, and report on both."""
        metric = self._worker_config.metric
        result = trainer.advance()
        variance = pair_variance(result.metrics.by_pair(metric))
        evaluation = Evaluation(
            epoch=result.epoch,
            val=result.metrics.as_dict(),
            losses=result.losses,
            seconds=result.seconds,
            noise=list(variance) if variance else None,
            system=_system_metrics_with_gpu(),
        )
        model = scores = checkpoint = None
        score = evaluation.score(metric)
        if score > self._best_score:
            self._best_score = score
            model, scores = self._store_new_best(trainer, score)

        checkpoint_age = time.monotonic() - self._last_checkpoint_at
        checkpoint_is_due = checkpoint_age >= self._worker_config.checkpoint_seconds
        reached_rung = result.epoch >= (self._job.until or math.inf)
        if (checkpoint_is_due or reached_rung) and not trainer.done:
            checkpoint = self._store_file("checkpoint", trainer.checkpoint())
            self._last_checkpoint_at = time.monotonic()

        state: Status = "running"
        if trainer.done:
            state = "complete"
        elif reached_rung:
            state = "paused"
        notice = self._notice
        self._notice = None
        return StepReport(
            state,
            evaluation,
            checkpoint=checkpoint,
            model=model,
            message=notice,
            advice=trainer.train_inputs.advice,
            scores=scores,
        )

    def _store_new_best(
        self, trainer: Trainer, score: Score
    ) -> tuple[StoredFile | None, StoredFile | None]:
        """Store and return the weights and the validation scores, each only if it is needed."""
        model = scores = None
        on_fold = self._job.fold is not None
        if not on_fold and score >= self._job.save_threshold:
            model = self._store_file("safetensors", trainer.weights())
        vocabulary = trainer.dataset.vocabulary
        pair_count = len(vocabulary.attributes) * len(vocabulary.objects)
        if on_fold or (model and pair_count * len(trainer.dataset.val) <= _MAX_STORED_SCORES):
            scores = self._store_file("scores", scores_to_bytes(trainer.validation_scores()))
        return model, scores

    def _store_file(self, suffix: str, data: bytes) -> StoredFile:
        try:
            return self._context.store.put(new_file_name(self._job.trial, suffix), data)
        except OSError as error:
            raise _StoreError(error) from error


def _system_metrics_with_gpu() -> dict[str, float]:
    """Return the machine's system metrics, with this process's peak memory on its GPU."""
    if not torch.cuda.is_initialized():
        return system_metrics()
    gpu_megabytes = round(torch.cuda.max_memory_reserved() / 1e6, 1)
    return system_metrics() | {"gpu_0_memory_usage_megabytes": gpu_megabytes}


def _error_message(error: Exception) -> str:
    """Return one line about an error for the user, without credentials."""
    text = redact(" ".join(str(error).split()))
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return OUT_OF_MEMORY
    if isinstance(error, InputError | _StoreError):
        return text
    return f"{type(error).__name__}: {text[:300]}"
