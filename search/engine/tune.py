"""The executor that trains the coordinator's jobs on Ray Tune.

Tune places trials on nodes and reuses their processes, but is trusted with no state, as its own
restore forgets trials and rungs. So each launch builds a fresh `Tuner`, whose parts only pass
events on to the coordinator:

- `_Searcher` turns `Coordinator.next_job` into Tune's next trial.
- `_ReportForwarder` gives each result to `Coordinator.record`, and stops a paused or ended trial.
- `_Events` reports the start of a trial and the death of a worker, and runs the periodic checks.

A Tune trial is one job, so a trial of ours becomes a new Tune trial at each promotion and resume.
Tune sees each trial's parameters and metrics by name.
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
from search.engine.jobs import JOB_KEY, OUT_OF_MEMORY, REPORT_KEY
from search.errors import interruptible
from search.privacy import redact

_TICK_SECONDS = 1.0
# Tune ends a worker that has no trial, and a new one takes seconds to import torch. So a worker
# that must wait for a rung or a round of the final selection keeps its Tune trial up to this long.
_MAX_IDLE_SECONDS = 120
_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner even at verbose=0.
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


class _TunerState:
    """What the parts of one Tuner share. None of it is needed to resume the search.

    Attributes:
        trial_numbers: For the id of each Tune trial that has a job, the number of our trial.
        last_heard: For each Tune trial that is training, when it started or last reported.
        idle_since: For the id of each Tune trial that is kept only for its worker, when its job
            ended. These times and those of `last_heard` are by `time.monotonic`.
        concurrency: How many Tune trials there may be at once.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        placement: Placement,
        on_tick: Callable[[], None],
        check_signals: Callable[[], None],
    ) -> None:
        self.coordinator = coordinator
        self._placement = placement
        self._on_tick = on_tick
        self._check_signals = check_signals
        self.trial_numbers: dict[str, int] = {}
        self.last_heard: dict[TuneTrial, float] = {}
        self.idle_since: dict[str, float] = {}
        self.concurrency = placement.concurrency()
        self._last_tick_at = 0.0
        self._has_host = True

    def release(self, trial: TuneTrial) -> int | None:
        """Forget a Tune trial's job, and return the number of its trial if it still had one."""
        self.last_heard.pop(trial, None)
        return self.trial_numbers.pop(trial.trial_id, None)

    def keep_idle_worker(self, trial: TuneTrial) -> bool:
        """Decide whether a Tune trial whose job has ended keeps its worker for another step.

        Returns:
            True if no job is ready but the trials under way may yet lead to one, and the worker has
            not been idle for too long.
        """
        now = time.monotonic()
        since = self.idle_since.pop(trial.trial_id, now)
        may_wait = now - since < _MAX_IDLE_SECONDS
        if self.trial_numbers and may_wait and not self.coordinator.has_work():
            self.idle_since[trial.trial_id] = since
        return trial.trial_id in self.idle_since

    def tick(self) -> None:
        """Check for signals and, once a second, for changed nodes, hung trials and the deadline."""
        self._check_signals()
        now = time.monotonic()
        if now - self._last_tick_at < _TICK_SECONDS:
            return
        self._follow_nodes()
        self._fail_hung_trials(now)
        self._on_tick()
        if self.coordinator.is_out_of_time():
            raise _OutOfTimeError
        # The time is taken after the work, so that a slow tick cannot starve the trials.
        self._last_tick_at = time.monotonic()

    def _fail_hung_trials(self, now: float) -> None:
        for trial, last_heard in list(self.last_heard.items()):
            number = self.trial_numbers[trial.trial_id]
            silent_seconds = now - last_heard
            if silent_seconds > self.coordinator.timeout_seconds(number):
                self.release(trial)
                actor = actor_of(trial)
                if actor:
                    ray.kill(actor)
                self.coordinator.fail(
                    number,
                    f"it timed out after {silent_seconds / 60:.1f} minutes without a validation. "
                    "If it was only slow, raise faults.timeout_minutes.",
                )

    def _follow_nodes(self) -> None:
        """Fit the concurrency to the live nodes, or end the Tuner if the first GPU has joined."""
        coordinator, placement = self.coordinator, self._placement
        if placement.is_outdated():
            for number in self.trial_numbers.values():
                coordinator.requeue(number)
            raise _GpusJoinedError
        self.concurrency = placement.concurrency()
        coordinator.run.launches[-1].concurrency = self.concurrency
        had_host = self._has_host
        self._has_host = placement.has_host()
        if had_host and not self._has_host:
            coordinator.notify(
                f"No node is left with {placement.request}. Waiting for one to join."
            )


# Tune pickles the adapters below, so they hold a key into this table rather than the journal.
_tuner_states: dict[str, _TunerState] = {}


@contextmanager
def _tuner_state(key: str) -> Iterator[_TunerState]:
    """Yield a Tuner's state, and turn any error in the block into one that Tune lets through."""
    try:
        yield _tuner_states[key]
    except Exception as error:
        raise _Abort(error) from error


class _Searcher(tune.search.Searcher):
    """Gives Tune the coordinator's jobs as its trials."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self._key = key

    def suggest(self, trial_id: str) -> Any:
        """Return the next job's config, None to be asked again later, or `FINISHED`."""
        with _tuner_state(self._key) as state:
            if len(state.trial_numbers) + len(state.idle_since) >= state.concurrency:
                return None
            job = state.coordinator.next_job()
            if job:
                state.trial_numbers[trial_id] = job.trial
                return {**job.params, "seed": job.seed, JOB_KEY: job}
            # The result of a trial that is under way may still lead to more jobs.
            return None if state.trial_numbers else self.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, as `_ReportForwarder` or `_Events` has dealt with the trial's end."""

    def save(self, checkpoint_path: str) -> None:
        """Save nothing, as the journal has all of the search's state."""


class _ReportForwarder(FIFOScheduler):
    """Carries out in Tune what ASHA, in `search.strategy`, has decided.

    A pause is a STOP, since the checkpoint is in our store. A promotion comes as a new suggestion.
    """

    def __init__(self, key: str) -> None:
        super().__init__()
        self._key = key

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: Any) -> str:
        """Journal a step's report, and return whether Tune continues or stops the trial."""
        with _tuner_state(self._key) as state:
            number = state.trial_numbers.get(trial.trial_id)
            if number is not None and state.coordinator.record(number, result[REPORT_KEY]):
                state.last_heard[trial] = time.monotonic()
                return self.CONTINUE
            state.release(trial)
            return self.CONTINUE if state.keep_idle_worker(trial) else self.STOP

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Choose none, as Tune starts all pending trials anyway.

        The inherited method would scan every past trial at each event.
        """


class _Events(tune.Callback):
    """Tells the coordinator of started trials and dead workers, and runs the periodic checks."""

    def __init__(self, key: str) -> None:
        self._key = key

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        with _tuner_state(self._key) as state:
            state.tick()

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        with _tuner_state(self._key) as state:
            state.last_heard[trial] = time.monotonic()
            state.coordinator.record_start(state.trial_numbers[trial.trial_id])

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        """Report a dead worker. A training's own errors do not come here, but as results."""
        with _tuner_state(self._key) as state:
            state.idle_since.pop(trial.trial_id, None)
            number = state.release(trial)
            if number is None:
                return
            cause = redact(str(trial.get_error() or "The worker died."))
            if "OutOfMemoryError" in cause:  # Ray's memory monitor killed it.
                state.coordinator.fail(number, OUT_OF_MEMORY, cause)
            else:
                state.coordinator.record_lost_worker(number, cause)


class _ResultLog(JsonLoggerCallback):
    """Keeps Tune's own `params.json` and `result.json` of each trial in a folder of ours."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def log_trial_result(self, iteration: int, trial: TuneTrial, result: dict[str, Any]) -> None:
        if "epoch" in result:  # Other steps only wait, or fill a cache.
            figures = {name: value for name, value in result.items() if name != REPORT_KEY}
            super().log_trial_result(iteration, trial, figures)

    def log_trial_end(self, trial: TuneTrial, failed: bool = False) -> None:
        super().log_trial_end(trial, failed)
        source = Path(str(trial.local_path))
        with suppress(OSError):  # The journal has the same figures.
            shutil.copytree(
                source, self._folder / source.name, ignore=shutil.ignore_patterns("*.pkl")
            )


def _trial_name(trial: TuneTrial) -> str:
    """Name a Tune trial after ours, which is a new Tune trial at each promotion and resume."""
    return f"trial-{trial.config[JOB_KEY].trial}-{trial.trial_id}"


def execute(
    coordinator: Coordinator, dataset: Dataset, address: str | None, tick: Callable[[], None]
) -> None:
    """Train the coordinator's jobs on Ray, until it has no job or no time left.

    It starts a private Ray or joins a cluster, checks the nodes, and leaves again at its end. If a
    cluster without GPUs gets one, it starts over and the trials resume there. Call it on the main
    thread.

    Args:
        coordinator: Hands out the jobs, and journals their reports.
        dataset: The run's data.
        address: The value of `--address`, as `search.cluster.connect` takes it.
        tick: Is called about once a second while trials run.

    Raises:
        InputError: The cluster cannot be joined, or its nodes cannot run the trials.
        SearchError: Ray cannot start, files cannot be stored, or too many trials in a row have
            failed.
        Interrupted: A signal has asked the process to end.
    """
    run, store, notify = coordinator.run, coordinator.store, coordinator.notify
    os.environ.update(_ENVIRONMENT)  # No variable may be added inside `connect`.
    while True:
        try:
            with connect(address, run.folder / "logs"):
                unfinished = coordinator.unfinished_settings()
                placement = prepare(run.space, dataset, run.fingerprint, store, notify, unfinished)
                coordinator.record_hardware(placement.hardware, placement.concurrency())
                _run_tuner(coordinator, placement, tick)
                return
        except _OutOfTimeError:
            return
        except _GpusJoinedError:  # Leaving the cluster has ended the trials' processes.
            notify("A node with a GPU has joined. Trials go on there, from their checkpoints.")


def _run_tuner(coordinator: Coordinator, placement: Placement, tick: Callable[[], None]) -> None:
    """Build a fresh Tuner, whose own files go to a temporary folder, and run it to its end."""
    from search.engine.trainable import TrialTrainable

    key = uuid.uuid4().hex
    worker_config = coordinator.worker_config(placement.threads)
    trainable = tune.with_parameters(
        TrialTrainable, context=placement.context, worker_config=worker_config, gpu=placement.gpu
    )
    try:
        with (
            interruptible(at_once=False) as check_signals,
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        ):
            _tuner_states[key] = _TunerState(coordinator, placement, tick, check_signals)
            tune.Tuner(
                tune.with_resources(trainable, tune.PlacementGroupFactory([placement.resources])),
                tune_config=tune.TuneConfig(
                    search_alg=_Searcher(key),
                    scheduler=_ReportForwarder(key),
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
        _tuner_states.pop(key, None)
