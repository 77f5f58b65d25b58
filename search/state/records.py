"""What a search remembers. The journal stores these; everything else is derived from them."""

import json
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from protoprop.evaluation.variance import PairTotal
from search.space import Params, Space
from search.state.invocation import Invocation

State = Literal["pending", "running", "paused", "complete", "pruned", "diverged", "failed"]
Score = tuple[float, float]


class Role(StrEnum):
    """Why a trial is trained."""

    SEARCH = "search"  # the default configuration, which is trial 0, or a sampler's proposal
    PORTFOLIO = "portfolio"  # a configuration that the space lists, which is never stopped early
    REQUESTED = "requested"  # a configuration that the user asked for with --try, trained whole
    SWEEP = "sweep"  # the winner with one setting changed, in a sweep's own journal
    PROBE = "probe"  # a configuration on a sample of the images, to see whether it is worth all
    SELECTION = "selection"  # a leader on a fresh seed, to choose the winner
    EVALUATION = "evaluation"  # a fresh seed that measures a configuration, and chooses none
    FOLD = "fold"  # the winner on a pair fold, to calibrate the final model


@dataclass(frozen=True)
class StoredFile:
    """A file in the run's checkpoint store."""

    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Evaluation:
    """One validation, and the training that led up to it.

    epoch: the planned point, such as a rung, rather than the whole step that it was rounded to.
    val: the validation metrics: hm, auc, hm_exact, auc_exact, hm_seen, hm_unseen, bias and so on.
    losses: means since the previous evaluation: loss, and loss_<name> for each of its terms.
    seconds: spent on training and validation since the previous evaluation.
    time: when it was recorded, in Unix seconds.
    noise: the variance of the run's metric between pairs, and its degrees of freedom.
    system: the load of the worker's machine, under MLflow's names for system metrics.
    """

    epoch: float
    val: dict[str, float]
    losses: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    time: float = 0.0
    noise: list[float] | None = None
    system: dict[str, float] = field(default_factory=dict, compare=False)

    def score(self, metric: str) -> Score:
        """What is maximised everywhere: the metric, with ties broken by exact AUC."""
        return self.val[metric], self.val["auc_exact"]

    def by_name(self) -> dict[str, float]:
        """Return every figure under the name that tables and Ray Tune show: `val_hm`, `loss`."""
        metrics = {f"val_{name}": value for name, value in self.val.items()}
        return {"epoch": self.epoch, "seconds": self.seconds} | self.losses | metrics

    def beats(self, other: "Evaluation | None", metric: str) -> bool:
        """Of equals the earlier stays the best, as in `Trial.best`."""
        return other is None or self.score(metric) > other.score(metric)


@dataclass
class Trial:
    """One configuration trained with one seed.

    params: every active parameter, fixed ones too. Settings not named keep their defaults.
    source: for a finalist, the search trial whose configuration it trains on a fresh seed.
    origin: for a result carried over by --warm-start, the run that it came from.
    checkpoint: what a running trial resumes from. model: the weights of its best evaluation.
    scores: its scores on its validation images then, from which the final model is chosen.
    workers_lost: how often its worker died. node, device, threads: where it last ran.
    until: the rung at which it pauses; None if it runs to its end.
    starts: how often it was started or promoted. repeated: epochs trained again for a promotion.
    sample: for a probe, how many training images it has. entry: its place in the portfolio.
    rate: what one of its epochs costs, relative to the default configuration's.
    features: what it is charged for a backbone's features, in full trainings, as their first user.
    feature_seconds, feature_images: what it spent on computing them, and for how many images.
    fold: the pair fold that it trains and validates on, in place of the data's own split.
    notes: what its sampler left in Optuna's storage, under `trial` and `study`.
    """

    number: int
    params: Params
    seed: int = 0
    source: int | None = None
    origin: str | None = None
    state: State = "pending"
    evaluations: list[Evaluation] = field(default_factory=list)
    error: str | None = None
    started: float | None = None
    ended: float | None = None
    checkpoint: StoredFile | None = None
    model: StoredFile | None = None
    workers_lost: int = 0
    node: str | None = None
    device: str | None = None
    threads: int | None = None
    until: float | None = None
    starts: int = 0
    repeated: float = 0.0
    role: Role = Role.SEARCH
    fold: int | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    scores: StoredFile | None = None
    sample: int | None = None
    entry: int | None = None
    rate: float = 1.0
    features: float = 0.0
    feature_seconds: float = 0.0
    feature_images: int = 0

    @property
    def competes(self) -> bool:
        """Whether it is a search trial: the first training of a configuration that can win."""
        return self.role in (Role.SEARCH, Role.PORTFOLIO, Role.REQUESTED)

    @property
    def is_finalist(self) -> bool:
        """Whether it trains the configuration of its `source` again."""
        return self.role in (Role.SELECTION, Role.EVALUATION, Role.FOLD)

    @property
    def files(self) -> list[StoredFile]:
        """Those that it holds in the store."""
        return [file for file in (self.checkpoint, self.model, self.scores) if file]

    @property
    def active(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def finished(self) -> bool:
        return self.state not in ("pending", "running", "paused")

    @property
    def epochs(self) -> float:
        return self.evaluations[-1].epoch if self.evaluations else 0.0

    @property
    def seconds(self) -> float:
        return sum(evaluation.seconds for evaluation in self.evaluations)

    @property
    def variation(self) -> str:
        """What sets a finalist apart from its search trial."""
        return f"seed {self.seed}" if self.fold is None else f"fold {self.fold}"

    def restarted(self) -> "Trial":
        """Pending again, with no evaluations and no files."""
        lost: dict[str, Any] = dict.fromkeys(
            (
                "error",
                "started",
                "ended",
                "checkpoint",
                "model",
                "scores",
                "node",
                "device",
                "threads",
            )
        )
        return replace(self, state="pending", evaluations=[], workers_lost=0, **lost)

    def best(self, metric: str) -> Evaluation | None:
        """The evaluation that this trial is judged by; of equals, the earliest."""
        return max(self.evaluations, key=lambda e: e.score(metric), default=None)


@dataclass(frozen=True)
class Commit:
    """dirty: whether tracked files had changed since."""

    commit: str
    dirty: bool


@dataclass
class Launch:
    """One start of the command on this run.

    seen: its last sign of life, in Unix seconds. versions: package -> version.
    """

    started: float
    seen: float
    command: str
    versions: dict[str, str]
    hardware: str
    concurrency: int = 1
    git: Commit | None = None
    directory: str | None = None  # the working directory
    invocation: Invocation | None = None  # `command` as data, unless an old one cannot be read


class SeedTest(TypedDict):
    """The test metrics of one training, which has this trial number and seed."""

    trial: int
    seed: int
    test: dict[str, float]


class ConfigurationTest(TypedDict):
    """The test metrics of one configuration: their means with standard errors, and each seed's."""

    test: dict[str, float]
    seeds: list[SeedTest]


class DeliveredScores(TypedDict):
    """What a model does on the test images as `predict` answers; docs/delivered.md has each key."""

    accuracy: float
    seen_accuracy: float
    unseen_accuracy: float
    attribute_accuracy: float
    object_accuracy: float
    ece: float
    hm: float
    hm_interval: tuple[float, float] | None
    hm_at_best_bias: float
    auc: float
    members: int
    world: str
    images: int
    unseen_images: int
    protocol: dict[str, float]
    reliability: list[dict[str, float]]
    coverage: list[dict[str, float]]
    # These are there only with several attribute columns.
    groups: NotRequired[dict[str, dict[str, float]]]
    new_combination_images: NotRequired[int]
    new_combination_accuracy: NotRequired[float]


class TestDetails(TypedDict):
    """What a test records besides the winner's mean metrics. Earlier formats lack the last keys.

    Attributes:
        metric: The metric that the search maximised.
        world: The pairs that the single models chose among.
        topk: Among how many of the best answers the truth had to be.
        seeds: The winner's trainings.
        baseline: The default configuration's, unless that is the winner.
        verdict: The t-test of the winner against it, as the fields of `Verdict`.
        images: A digest of the test images.
        interval: For the winner's metric, over pairs and seeds.
        by_pair: For `hm` and `auc`, each pair's part in the winner's mean.
        delivered: The figures of `best/`.
        made_from: The digest of the trainings that `best/` was made from.
        left_out: How many test images were not scored, by reason.
    """

    metric: str
    world: str
    topk: int
    seeds: list[SeedTest]
    baseline: ConfigurationTest | None
    verdict: dict[str, Any] | None
    images: NotRequired[str]
    interval: NotRequired[tuple[float, float] | None]
    by_pair: NotRequired[dict[str, list[PairTotal]]]
    delivered: NotRequired[DeliveredScores]
    made_from: NotRequired[str]
    left_out: NotRequired[dict[str, int]]


class MemberRecord(TypedDict):
    """One member of the final model, with its share of the vote as `weight`."""

    trial: int | None
    backbone: str
    image_size: int
    method: str
    weight: float


class CandidateRecord(TypedDict):
    """A trial that could have been a member, with its latency alone and its validation AUC."""

    trial: int
    latency_ms: float
    auc: float


@dataclass(frozen=True)
class TestUse:
    """One use of the test set.

    trials: how many search trials had finished by then. winner: the search trial that was tested.
    test: flat numbers, as in summary.json. details: the rest, as `final_test` lays it out.
    """

    __test__ = False

    time: float
    trials: int
    winner: int
    test: dict[str, float]
    details: TestDetails


@dataclass(frozen=True)
class TrialTest:
    """One use of the test set on a single trial, by `test --trial`.

    Args:
        time: When it was made, in Unix seconds.
        trial: The trial's number.
        test: Its metrics by the field's protocol.
        delivered: Its figures as `predict --trial` answers.
    """

    time: float
    trial: int
    test: dict[str, float]
    delivered: DeliveredScores


@dataclass(frozen=True)
class Decision:
    """The choice of the winner.

    terms: the run's at that time. seeds, priors_seeds: how many held-out seeds measure each.
    unopposed: it is the only configuration, so its search seed measures it too.
    folds: how many pair folds the winner is trained on.
    fold_race: in format 3, which chose on folds, the last rival's gain over the priors there.
    requests: how many of the run's `requested` configurations it has taken into account.
    by_request: whether one of them has overturned an earlier decision.
    """

    terms: str
    winner: int
    seeds: int
    priors_seeds: int
    unopposed: bool = False
    folds: int = 0
    fold_race: dict[str, Any] | None = None
    requests: int = 0
    by_request: bool = False


@dataclass(frozen=True)
class FinalModel:
    """What `best/` is made of, and what it costs to use.

    Args:
        made_from: The digest of the trainings that it was chosen from.
        size_mb: The size of its weights' file, in millions of bytes.
        latency_ms: Its time for one image, on one thread of the driver's CPU.
        members: Each one's `trial`, `backbone`, `image_size`, `method` and `weight`.
        val: Its validation metrics.
        candidates: For each trial that it was chosen from, its `trial`, its `latency_ms` alone,
            and its validation `auc` in the same world.
    """

    made_from: str
    size_mb: float
    latency_ms: float
    members: list[MemberRecord]
    val: dict[str, float]
    candidates: list[CandidateRecord]


@dataclass
class Run:
    """A search as its journal has it.

    id: unique, and kept by copies of the folder. rungs: the epochs at which trials may be stopped.
    trials: search trials and finalists; `trials[n].number == n`.
    kind: only a search has a winner. Formats 1 and 2 kept a whole ablation in one journal.
    earlier_test_uses: of the same test set, by the runs that this one was warm-started from.
    chance: the validation HM of blind guesses; 0 if it was not recorded.
    allowance: the full trainings that a budget in wall time buys, as last estimated.
    rows: the split, for `reopen_dataset`; None in formats 1 and 2. left_out: images, by reason.
    digests: of the weights and word vectors that its settings name.
    backbone_sizes: each backbone's number of parameters. images: for training and for validation.
    earlier_digests: for `made_from`, the earlier name of trainings that gave the same model.
    requested: the configurations that --try has asked for. trial_tests: those of `test --trial`.
    experiment: the MLflow experiment that it shares with other runs, if not the one of its name.
    """

    folder: Path
    id: str
    space: Space
    dataset_name: str
    fingerprint: str
    rungs: tuple[float, ...] = ()
    data_warnings: tuple[str, ...] = ()
    trials: list[Trial] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    tests: list[TestUse] = field(default_factory=list)
    kind: Literal["search", "sweep", "ablation"] = "search"
    earlier_test_uses: int = 0
    chance: float = 0.0
    allowance: float | None = None
    decision: Decision | None = None
    rows: bytes | None = field(default=None, repr=False)
    left_out: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    backbone_sizes: dict[str, int] = field(default_factory=dict)
    images: tuple[int, ...] = (1, 0)
    final_model: FinalModel | None = None
    earlier_digests: dict[str, str] = field(default_factory=dict)
    requested: list[Params] = field(default_factory=list)
    trial_tests: list[TrialTest] = field(default_factory=list)
    experiment: str | None = None

    @property
    def metric(self) -> str:
        return self.space.metric.key

    @property
    def terms(self) -> str:
        """The limits that a user may raise to extend the search."""
        limits = {"budget", "run_cap", "max_hours", "finalists"}
        return json.dumps(self.space.model_dump(include=limits), sort_keys=True)

    @property
    def search_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.competes]

    @property
    def finalist_trials(self) -> list[Trial]:
        """The trainings on fresh seeds and on folds."""
        return [trial for trial in self.trials if trial.is_finalist]

    @property
    def test_uses(self) -> int:
        """How often the test set has been used, by any command."""
        return self.earlier_test_uses + len(self.tests) + len(self.trial_tests)

    def resume_command(self) -> str:
        """Return the last launch's command, as it must be typed now to resume this folder."""
        launch = self.launches[-1]
        if launch.invocation is None:
            return launch.command
        began, data = Path(launch.directory or Path.cwd()), Path(self.space.data.root)
        folder = self.folder.resolve()
        if launch.invocation.name == "ablate" and self.kind == "search":
            folder = folder.parent  # this run is one row of the ablation
        return launch.invocation.resuming(folder, began, data)

    @property
    def trials_in_space(self) -> list[Trial]:
        """The search trials, without those of `--try` that lie beyond the space."""
        return [
            trial
            for trial in self.search_trials
            if trial.role != Role.REQUESTED or self.space.nearest(trial.params) == trial.params
        ]

    def trial_of(self, params: Params) -> Trial | None:
        """Return the search trial that has this configuration, if there is one."""
        return next((trial for trial in self.search_trials if trial.params == params), None)

    def repeats(self, source: int, role: Role) -> list[Trial]:
        """Return that search trial's further trainings in one role."""
        return [trial for trial in self.trials if trial.source == source and trial.role == role]

    @property
    def hours(self) -> float:
        """Wall time over all launches."""
        return sum(launch.seen - launch.started for launch in self.launches) / 3600

    @property
    def out_of_hours(self) -> bool:
        return self.space.max_hours is not None and self.hours >= self.space.max_hours
