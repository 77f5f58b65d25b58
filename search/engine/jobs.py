"""What the driver asks of a worker, and what the worker answers."""

from dataclasses import dataclass, field
from typing import Literal

from protoprop.settings.plugins import Plugin
from search.space import Params
from search.state.records import Evaluation, Score, StoredFile

Status = Literal["caching", "running", "paused", "complete", "diverged", "failed", "unstored"]

# A `Job` travels under this key in a Tune trial's config.
JOB_KEY = "_job"
# A `StepReport` travels under this key in a Tune trial's results.
REPORT_KEY = "_outcome"

OUT_OF_MEMORY = (
    "out of memory. Lower batch_size or data.image_size, or run fewer trials at once "
    "(resources.concurrency, resources.gpus_per_trial)."
)


@dataclass(frozen=True)
class WorkerConfig:
    """What all jobs of a launch share.

    Args:
        metric: The key of the validation metric that the search maximises, such as "hm".
        rungs: The epochs at which trials may be paused. Every trial validates there.
        threads: The number of CPU threads for each trial.
        checkpoint_seconds: A validation stores a checkpoint if the last one is at least this old.
        plugins: The user's own methods that the space names.
        unlisted: The values of the settings that a job's `params` leave out.
    """

    metric: str
    rungs: tuple[float, ...]
    threads: int
    checkpoint_seconds: float
    plugins: tuple[Plugin, ...]
    unlisted: Params


@dataclass(frozen=True)
class Job:
    """An order to start a trial or to resume it, and to train it up to a rung or to its end.

    Args:
        trial: The trial's number.
        params: Its configuration.
        seed: Its random seed.
        checkpoint: The checkpoint to resume from. None starts from the beginning.
        recorded: How many evaluations the journal has of it. Training passes those points without
            validating, so that none is reported twice.
        best: The best score among those evaluations.
        save_threshold: Weights that score below this cannot be among the `checkpoints.keep` best,
            and are not stored.
        until: The rung, in epochs, at which to store a checkpoint and pause. None trains to the
            end.
        fold: The pair fold to train and validate on. None uses the data's own split.
        sample: For a probe, how many training images to use. None uses all.
    """

    trial: int
    params: Params = field(repr=False)  # Tune already shows each of them by name.
    seed: int
    checkpoint: StoredFile | None
    recorded: int
    best: Score
    save_threshold: Score
    until: float | None = None
    fold: int | None = None
    sample: int | None = None


@dataclass(frozen=True)
class StepReport:
    """A worker's report of one step of a job: a validation, or the fault that came before it.

    Args:
        state: `running` if more steps follow, `paused` at the job's rung, and `complete` after the
            last epoch. `diverged` and `failed` end the trial. `unstored` is a fault of the disk or
            the store, and not the trial's. `caching` announces that the worker now computes a
            frozen backbone's features, and a `running` report says when it has.
        evaluation: The validation. It is None after a fault, and in the two reports of caching.
        checkpoint: The checkpoint that this step stored, if it stored one.
        model: The stored weights, if this evaluation is the trial's best so far and reaches the
            job's `save_threshold`. A training on a pair fold stores none.
        message: A fault's cause, or another notice about this trial, for the user.
        trace: A fault's traceback, for the trial's log file.
        node: The worker's host name.
        device: The name of the device that it trains on.
        threads: Its number of CPU threads.
        advice: A message for the user that is shown only once, however many trials report it.
        scores: The stored scores on the validation images. They come with `model` unless they are
            too many, and with each new best on a pair fold.
        feature_seconds: The time that this step spent on filling the feature cache.
        feature_images: The number of images whose features it computed.
    """

    state: Status
    evaluation: Evaluation | None = None
    checkpoint: StoredFile | None = None
    model: StoredFile | None = None
    message: str | None = None
    trace: str | None = None
    node: str | None = None
    device: str | None = None
    threads: int | None = None
    advice: str | None = None
    scores: StoredFile | None = None
    feature_seconds: float = 0.0
    feature_images: int = 0
