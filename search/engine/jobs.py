"""What the driver asks of a worker, and what the worker answers."""

from dataclasses import dataclass, field
from typing import Literal

from protoprop.settings.plugins import Plugin
from search.space import Params
from search.state.records import Evaluation, Score, StoredFile

Status = Literal["caching", "running", "paused", "complete", "diverged", "failed", "unstored"]

# The keys under which a `Job` travels in a Tune trial's config, and an `StepReport` in its results.
JOB, OUTCOME = "_job", "_outcome"

OUT_OF_MEMORY = (
    "out of memory. Lower batch_size or data.image_size, or run fewer trials at once "
    "(resources.concurrency, resources.gpus_per_trial)."
)


@dataclass(frozen=True)
class WorkerConfig:
    """What all jobs of a launch share. unlisted: the settings that their `params` leave out."""

    metric: str
    rungs: tuple[float, ...]
    threads: int
    checkpoint_seconds: float
    plugins: tuple[Plugin, ...]
    unlisted: Params


@dataclass(frozen=True)
class Job:
    """A trial to start, or to go on with.

    checkpoint: where to resume; None starts from the beginning.
    recorded: how many evaluations the journal has. Training passes those without validating.
    best: the best score among them.
    save_threshold: weights that score below this cannot be among the leaders', and are not stored.
    until: the rung at which to pause, with a checkpoint. fold, sample: as in `Trial`.
    """

    trial: int
    params: Params = field(repr=False)  # Tune shows them by name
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
    """One step of a job: a validation, or the fault that came first.

    state: `unstored` means that the fault is the disk's or the store's, and not the trial's.
    `caching` has no evaluation, and nor has the `running` after it: in between, the worker computes
    a frozen backbone's features.
    model, scores: the weights and the validation scores, if this evaluation is the trial's best
    and clears the job's bar.
    message: for the user. advice: the same, but said once a launch. trace: for the trial's log.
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
