"""Ray Tune, driven by the coordinator.

Tune places trials on nodes and reuses their processes, and is trusted with no state: its own
restore forgets trials and rungs. So each launch builds a fresh Tuner, whose searcher, scheduler
and callback only pass events on. Tune sees each trial's parameters and metrics by name.
"""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.logger import JsonLoggerCallback
from ray.tune.schedulers import FIFOScheduler

from protoprop.data import Dataset
from search.cluster import Placement, connect, prepare
from search.cluster.ray_internals import actor_of
from search.engine.coordinator import Coordinator
from search.engine.jobs import JOB, OUT_OF_MEMORY, OUTCOME
from search.errors import interruptible
from search.privacy import redact

_TICK_SECONDS = 1.0
# Tune ends a worker that has no trial, and a new one takes seconds to import torch. So one that
# must wait for a rung or a round of the race keeps its ended trial for up to this long.
_WAIT_SECONDS = 120
_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even at verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
    # The searcher limits what is under way. Tune's own limit would make an autoscaler add nodes
    # one at a time.
    "TUNE_MAX_PENDING_TRIALS_PG": str(10**6),
}


class _Abort(BaseException):
    """Carries an error out of Tune, which would wrap it, or wait for every worker's step first."""


class _GpusJoinedError(Exception):
    """Ends a Tuner whose trials ask for no GPU, as Tune cannot change what they ask for."""


class _OutOfTimeError(Exception):
    """Ends a Tuner at once, without waiting for its workers' steps."""


class _Launch:
    """The trials that Tune holds, by its ids for them. waiting: ended ones, and since when."""

    def __init__(
        self,
        coordinator: Coordinator,
        placement: Placement,
        tick: Callable[[], None],
        check_signals: Callable[[], None],
    ) -> None:
        self._check_signals = check_signals
        self.coordinator, self._placement, self._tick = coordinator, placement, tick
        self.numbers: dict[str, int] = {}
        self.heard: dict[TuneTrial, float] = {}
        self.waiting: dict[str, float] = {}
        self.concurrency = placement.concurrency()
        self._ticked, self._hosted = 0.0, True

    def release(self, trial: TuneTrial) -> int | None:
        self.heard.pop(trial, None)
        return self.numbers.pop(trial.trial_id, None)

    def keeps_waiting(self, trial: TuneTrial) -> bool:
        now = time.monotonic()
        since = self.waiting.pop(trial.trial_id, now)
        if self.numbers and now - since < _WAIT_SECONDS and not self.coordinator.has_work():
            self.waiting[trial.trial_id] = since
        return trial.trial_id in self.waiting

    def tick(self) -> None:
        self._check_signals()
        if (now := time.monotonic()) - self._ticked < _TICK_SECONDS:
            return
        self._follow_nodes()
        for trial, heard in list(self.heard.items()):
            number = self.numbers[trial.trial_id]
            if now - heard > self.coordinator.allowed_silence(number):
                self.release(trial)
                if actor := actor_of(trial):
                    ray.kill(actor)
                self.coordinator.fail(
                    number,
                    f"it timed out after {(now - heard) / 60:.1f} minutes without a validation. "
                    "If it was only slow, raise faults.timeout_minutes.",
                )
        self._tick()
        if self.coordinator.is_out_of_time():
            raise _OutOfTimeError
        # After the work, so that a slow tick cannot starve the trials.
        self._ticked = time.monotonic()

    def _follow_nodes(self) -> None:
        coordinator, placement = self.coordinator, self._placement
        if placement.is_outdated():
            for number in self.numbers.values():
                coordinator.requeue(number)
            raise _GpusJoinedError
        self.concurrency = coordinator.run.launches[-1].concurrency = placement.concurrency()
        before, self._hosted = self._hosted, placement.has_host()
        if before and not self._hosted:
            coordinator.notify(
                f"No node is left with {placement.request}. Waiting for one to join."
            )


# Tune pickles the adapters below, so they hold a key into this table rather than the journal.
_launches: dict[str, _Launch] = {}


@contextmanager
def _using(key: str) -> Iterator[_Launch]:
    try:
        yield _launches[key]
    except Exception as error:
        raise _Abort(error) from error


class _Searcher(tune.search.Searcher):
    def __init__(self, key: str) -> None:
        super().__init__()
        self._key = key

    def suggest(self, trial_id: str) -> Any:
        with _using(self._key) as launch:
            if len(launch.numbers) + len(launch.waiting) >= launch.concurrency:
                return None
            if job := launch.coordinator.next_job():
                launch.numbers[trial_id] = job.trial
                return {**job.params, "seed": job.seed, JOB: job}
            return None if launch.numbers else self.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler or the callback has dealt with it."""

    def save(self, checkpoint_path: str) -> None:
        """The journal has it all."""


class _Asha(FIFOScheduler):
    """Tune's face of `strategy.scheduler`.

    A pause is a STOP, since the checkpoint is in our store; a promotion comes as a new suggestion.
    """

    def __init__(self, key: str) -> None:
        super().__init__()
        self._key = key

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        with _using(self._key) as launch:
            number = launch.numbers.get(trial.trial_id)
            if number is not None and launch.coordinator.record(number, result[OUTCOME]):
                launch.heard[trial] = time.monotonic()
                return self.CONTINUE
            launch.release(trial)
            return self.CONTINUE if launch.keeps_waiting(trial) else self.STOP

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Tune starts all pending trials anyway; the default scans every past one at each event."""


class _Events(tune.Callback):
    def __init__(self, key: str) -> None:
        self._key = key

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        with _using(self._key) as launch:
            launch.tick()

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        with _using(self._key) as launch:
            launch.heard[trial] = time.monotonic()
            launch.coordinator.started(launch.numbers[trial.trial_id])

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        with _using(self._key) as launch:
            launch.waiting.pop(trial.trial_id, None)
            if (number := launch.release(trial)) is None:
                return
            cause = redact(str(trial.get_error() or "The worker died."))
            if "OutOfMemoryError" in cause:  # Ray's memory monitor killed it
                launch.coordinator.fail(number, OUT_OF_MEMORY, cause)
            else:
                launch.coordinator.lost(number, cause)


class _ResultLog(JsonLoggerCallback):
    """Tune's own `params.json` and `result.json` of each trial, kept in a folder of ours."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def log_trial_result(self, iteration: int, trial: TuneTrial, result: dict[str, Any]) -> None:
        if "epoch" in result:  # other steps only wait, or fill a cache
            figures = {name: value for name, value in result.items() if name != OUTCOME}
            super().log_trial_result(iteration, trial, figures)

    def log_trial_end(self, trial: TuneTrial, failed: bool = False) -> None:
        super().log_trial_end(trial, failed)
        written = Path(str(trial.local_path))
        with suppress(OSError):  # the journal has the same figures
            shutil.copytree(
                written, self._folder / written.name, ignore=shutil.ignore_patterns("*.pkl")
            )


def _trial_name(trial: TuneTrial) -> str:
    """Name a Tune trial after ours, which is a new Tune trial at each promotion and resume."""
    return f"trial-{trial.config[JOB].trial}-{trial.trial_id}"


def execute(
    coordinator: Coordinator, dataset: Dataset, address: str | None, tick: Callable[[], None]
) -> None:
    """Runs until the coordinator has no job or no time left. tick: called each second."""
    run, store, notify = coordinator.run, coordinator.store, coordinator.notify
    os.environ.update(_ENVIRONMENT)  # inside `connect`, none may be added
    while True:
        try:
            with connect(address, run.folder / "logs"):
                queued = coordinator.queued()
                placement = prepare(run.space, dataset, run.fingerprint, store, notify, queued)
                coordinator.placed(placement.hardware, placement.concurrency())
                return _fit(coordinator, placement, tick)
        except _OutOfTimeError:
            return None
        except _GpusJoinedError:  # leaving the cluster has ended the trials' processes
            notify("A node with a GPU has joined. Trials go on there, from their checkpoints.")


def _fit(coordinator: Coordinator, placement: Placement, tick: Callable[[], None]) -> None:
    from search.engine.trainable import TrialTrainable

    key, worker_config = uuid.uuid4().hex, coordinator.worker_config(placement.threads)
    trainable = tune.with_parameters(
        TrialTrainable, context=placement.context, worker_config=worker_config, gpu=placement.gpu
    )
    try:
        with (
            interruptible(at_once=False) as check_signals,
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        ):
            _launches[key] = _Launch(coordinator, placement, tick, check_signals)
            tune.Tuner(
                tune.with_resources(trainable, tune.PlacementGroupFactory([placement.resources])),
                tune_config=tune.TuneConfig(
                    search_alg=_Searcher(key),
                    scheduler=_Asha(key),
                    num_samples=-1,
                    reuse_actors=True,
                    trial_name_creator=_trial_name,
                    trial_dirname_creator=_trial_name,
                ),
                run_config=tune.RunConfig(
                    name=key,
                    storage_path=scratch,
                    callbacks=[_Events(key), _ResultLog(coordinator.run.folder / "logs" / "tune")],
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    verbose=0,
                ),
            ).fit()
    except _Abort as abort:
        raise abort.args[0] from None
    finally:
        _launches.pop(key, None)
