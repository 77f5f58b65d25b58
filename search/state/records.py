"""The records that the journal stores. Everything else about a run is derived from them.

The fields of these classes are the keys of the stored JSON, so renaming one changes the journal's
format. A new field needs a default, which the records of earlier runs then get.

A metric is a fraction from 0 to 1, and a point in time is in Unix seconds.
"""

import json
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from protoprop.evaluation.variance import PairTotal
from search.space import Params, Space
from search.state.invocation import Invocation

# The docstring of `Trial` explains each state.
State = Literal["pending", "running", "paused", "complete", "pruned", "diverged", "failed"]
# A score is the run's metric, followed by the exact AUC, which breaks ties.
Score = tuple[float, float]


class Role(StrEnum):
    """The reason why a trial is trained.

    Attributes:
        SEARCH: The default configuration, which is trial 0, or a sampler's proposal.
        PORTFOLIO: A configuration that the space lists. It is never stopped early.
        REQUESTED: A configuration that the user asked for with `--try`. It is trained to the end.
        SWEEP: The winner with one setting changed, in a sweep's own journal.
        PROBE: A configuration on a sample of the images, to see whether it is worth all of them.
        SELECTION: A candidate of the final selection on a fresh seed, to choose the winner.
        EVALUATION: An evaluation seed, which measures a configuration and takes part in no choice.
        FOLD: The winner on a pair fold, to calibrate the final model.
    """

    SEARCH = "search"
    PORTFOLIO = "portfolio"
    REQUESTED = "requested"
    SWEEP = "sweep"
    PROBE = "probe"
    SELECTION = "selection"
    EVALUATION = "evaluation"
    FOLD = "fold"


@dataclass(frozen=True)
class StoredFile:
    """A pointer to a file in the run's checkpoint store.

    Args:
        name: The file's name in the store.
        size: Its size in bytes.
        sha256: The checksum of its content, by which damage is found.
    """

    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Evaluation:
    """One validation of a trial, and the training that led up to it.

    Args:
        epoch: The planned point, such as a rung, rather than the whole step that it was rounded to.
        val: The validation metrics: `hm`, `auc`, `hm_exact`, `auc_exact`, `hm_seen`, `hm_unseen`,
            `bias` and so on.
        losses: The means since the previous evaluation: `loss`, and `loss_<name>` for each term.
        seconds: The time spent on training and validation since the previous evaluation.
        time: When it was recorded.
        noise: The variance of the run's metric between pairs, and its degrees of freedom. None if
            there are too few pairs to tell, and in journal formats 1 and 2.
        system: The load of the worker's machine, under MLflow's names for system metrics.
    """

    epoch: float
    val: dict[str, float]
    losses: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    time: float = 0.0
    noise: list[float] | None = None
    system: dict[str, float] = field(default_factory=dict, compare=False)

    def score(self, metric: str) -> Score:
        """Return the score that a search maximises.

        Args:
            metric: A key of `val`, such as "hm".

        Returns:
            That metric, and the exact AUC to break ties.
        """
        return self.val[metric], self.val["auc_exact"]

    def by_name(self) -> dict[str, float]:
        """Return every figure under the name that tables and Ray Tune show, such as `val_hm`."""
        metrics = {f"val_{name}": value for name, value in self.val.items()}
        return {"epoch": self.epoch, "seconds": self.seconds} | self.losses | metrics

    def beats(self, other: "Evaluation | None", metric: str) -> bool:
        """Return whether this evaluation replaces an earlier one as a trial's best.

        Args:
            other: The best evaluation so far, or None if there is none.
            metric: The key of `val` to compare by.

        Returns:
            True if this score is strictly higher. A tie keeps the earlier one, as in `Trial.best`.
        """
        return other is None or self.score(metric) > other.score(metric)


@dataclass
class Trial:
    """One configuration trained with one seed.

    A trial is `pending` until a worker takes it, and then `running`. At the rung `until` it is
    `paused`, from where it is promoted, which makes it `pending` again, or ends as `pruned`. A
    deadline also leaves the trials under way `pruned`. Otherwise it ends as `complete`, as
    `diverged` if its training gave values that are not finite, or as `failed` after an error. A
    trial of a killed search stays `running` in the journal, and the next launch queues it again.

    Args:
        number: Its index in `Run.trials`. A new trial gets it when it is added to the run.
        params: Every active parameter, fixed ones too. Settings not named keep their defaults.
        seed: The random seed of its training.
        source: For a finalist, the number of the search trial whose configuration it trains again.
        origin: For a result carried over by `--warm-start`, the id of the run that it came from.
        state: Where it is in the lifecycle above.
        evaluations: Its validations so far, in order.
        error: Why it diverged or failed.
        started: When a worker first began it.
        ended: When it ended.
        checkpoint: The training state from which it resumes.
        model: The weights at its best evaluation, if they were kept.
        workers_lost: How often its worker died.
        node: The host name of the machine on which it last ran.
        device: The name of the device on which it last ran.
        threads: The number of CPU threads with which it last ran.
        until: The epoch of the rung at which it pauses, or None if it runs to its end.
        starts: How many starts and promotions it is charged for.
        repeated: The epochs that it trained again, since it was promoted without a checkpoint.
        role: Why it is trained.
        fold: The pair fold that it trains and validates on, in place of the data's own split.
        notes: What its sampler left in Optuna's storage, under the keys `trial` and `study`.
        scores: Its scores for its validation images at its best evaluation, from which the final
            model is chosen.
        sample: For a probe, the number of its training images.
        entry: Its index in the space's portfolio, if it comes from there.
        rate: The cost of one of its epochs, relative to one of the default configuration.
        features: What it is charged as the first user of a backbone's features, in full trainings.
        feature_seconds: The time that it spent on computing such features.
        feature_images: The number of images for which it computed them.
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
    def is_search_trial(self) -> bool:
        """Whether it is a search trial: the first training of a configuration that can win."""
        return self.role in (Role.SEARCH, Role.PORTFOLIO, Role.REQUESTED)

    @property
    def is_finalist(self) -> bool:
        """Whether it trains the configuration of its `source` again, on a fresh seed or a fold."""
        return self.role in (Role.SELECTION, Role.EVALUATION, Role.FOLD)

    @property
    def files(self) -> list[StoredFile]:
        """The files that it has in the checkpoint store."""
        return [file for file in (self.checkpoint, self.model, self.scores) if file]

    @property
    def active(self) -> bool:
        """Whether it is running or waiting for a worker. A paused trial is not active."""
        return self.state in ("pending", "running")

    @property
    def finished(self) -> bool:
        """Whether it has ended: it is complete, was pruned, diverged or failed."""
        return self.state not in ("pending", "running", "paused")

    @property
    def epochs(self) -> float:
        """The epoch of its last evaluation, or 0 if it has none."""
        return self.evaluations[-1].epoch if self.evaluations else 0.0

    @property
    def seconds(self) -> float:
        """The time that its training and validation have taken, without computing features."""
        return sum(evaluation.seconds for evaluation in self.evaluations)

    @property
    def seed_or_fold(self) -> str:
        """The text that sets a finalist apart from its search trial: "seed 2" or "fold 0"."""
        return f"seed {self.seed}" if self.fold is None else f"fold {self.fold}"

    def restarted(self) -> "Trial":
        """Return a copy that is pending again, with no evaluations and no files."""
        return replace(
            self,
            state="pending",
            evaluations=[],
            workers_lost=0,
            error=None,
            started=None,
            ended=None,
            checkpoint=None,
            model=None,
            scores=None,
            node=None,
            device=None,
            threads=None,
        )

    def best(self, metric: str) -> Evaluation | None:
        """Return the evaluation with the highest score, by which this trial is judged.

        Args:
            metric: The validation metric to compare by, such as "hm".

        Returns:
            The best evaluation, and the earliest if several tie. None if it has none.
        """
        return max(self.evaluations, key=lambda evaluation: evaluation.score(metric), default=None)


@dataclass(frozen=True)
class Commit:
    """The state of the git repository in which a launch ran.

    Args:
        commit: The hash of the commit that was checked out.
        dirty: Whether tracked files had changed since that commit.
    """

    commit: str
    dirty: bool


@dataclass
class Launch:
    """One start of the command on a run. Each resume adds another.

    Args:
        started: When the command began.
        seen: Its last sign of life. Its wall time is counted up to then.
        command: The command as text, with any credentials masked.
        versions: The versions of Python and of the main packages, by name.
        hardware: A description of what it trained on.
        concurrency: How many trials it trained at a time.
        git: The commit that it ran in, or None outside a repository.
        directory: Its working directory, if that was recorded.
        invocation: `command` as data, or None if an earlier format's text cannot be parsed.
    """

    started: float
    seen: float
    command: str
    versions: dict[str, str]
    hardware: str
    concurrency: int = 1
    git: Commit | None = None
    directory: str | None = None
    invocation: Invocation | None = None


class SeedTest(TypedDict):
    """The test metrics of one training.

    Attributes:
        trial: The trial's number.
        seed: Its random seed.
        test: Its metrics, by name.
    """

    trial: int
    seed: int
    test: dict[str, float]


class ConfigurationTest(TypedDict):
    """The test metrics of one configuration.

    Attributes:
        test: Each metric's mean over the seeds, with its standard error as `<name>_se`.
        seeds: The metrics of each seed.
    """

    test: dict[str, float]
    seeds: list[SeedTest]


class FinalModelScores(TypedDict):
    """The test metrics of a model as `predict` answers. docs/delivered.md describes each key."""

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
        seeds: The metrics of each of the winner's trainings.
        baseline: The metrics of the default configuration, or None if that is the winner.
        verdict: The t-test of the winner against the baseline, as the fields of `TTestResult`.
        images: A digest of the test images.
        interval: The confidence interval of the winner's metric, over pairs and seeds.
        by_pair: For `hm` and `auc`, each pair's part in the winner's mean.
        delivered: The metrics of the final model, `best/`.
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
    delivered: NotRequired[FinalModelScores]
    made_from: NotRequired[str]
    left_out: NotRequired[dict[str, int]]


class MemberRecord(TypedDict):
    """One member of the final model.

    Attributes:
        trial: The number of the trial that trained it, if any.
        backbone: The name of its backbone.
        image_size: The size of its input, in pixels.
        method: The name of its method.
        weight: Its share of the ensemble's vote.
    """

    trial: int | None
    backbone: str
    image_size: int
    method: str
    weight: float


class CandidateRecord(TypedDict):
    """A trial that could have been a member of the final model.

    Attributes:
        trial: Its number.
        latency_ms: Its time for one image, if it is used alone.
        auc: Its validation AUC, in the final model's world.
    """

    trial: int
    latency_ms: float
    auc: float


@dataclass(frozen=True)
class TestUse:
    """One use of the test set on a search's winner and its final model.

    Args:
        time: When it was made.
        trials: How many search trials had finished by then.
        winner: The number of the search trial whose configuration was tested.
        test: The winner's mean metrics with their standard errors, as flat numbers.
        details: The rest of the results.
    """

    __test__ = False  # Otherwise pytest would collect the class, because of its name.

    time: float
    trials: int
    winner: int
    test: dict[str, float]
    details: TestDetails


@dataclass(frozen=True)
class TrialTest:
    """One use of the test set on a single trial, by `test --trial`.

    Args:
        time: When it was made.
        trial: The trial's number.
        test: Its metrics by the field's protocol.
        delivered: Its metrics as `predict --trial` answers.
    """

    time: float
    trial: int
    test: dict[str, float]
    delivered: FinalModelScores


@dataclass(frozen=True)
class Decision:
    """The choice of the winner, and the trainings that are to measure it.

    While a run has a decision, the sampler proposes no trials. Raising a limit withdraws it.

    Args:
        terms: The value of `Run.terms` when the choice was made.
        winner: The number of the winning search trial.
        seeds: How many evaluation seeds the winner is to have.
        priors_seeds: How many evaluation seeds the default configuration is to have.
        unopposed: Whether the winner is the only configuration, so its first seed measures it too.
        folds: How many pair folds the winner is to be trained on.
        fold_race: In journal format 3, which chose by cross-validation on pair folds, the last
            candidate's gain over the default configuration there.
        requests: How many of the configurations in `Run.requested` it has taken into account.
        by_request: Whether one of those has overturned an earlier decision.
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
    """The record of the final model, `best/`: what it is made of, and what it costs to use.

    Args:
        made_from: The digest of the trainings that it was chosen from.
        size_mb: The size of its weights' file, in millions of bytes.
        latency_ms: Its time for one image, on one thread of the driver's CPU.
        members: The members of the ensemble.
        val: Its validation metrics.
        candidates: The trials that the members were chosen from.
    """

    made_from: str
    size_mb: float
    latency_ms: float
    members: list[MemberRecord]
    val: dict[str, float]
    candidates: list[CandidateRecord]


@dataclass
class Run:
    """A search as its journal records it.

    Changing this object writes nothing. `search.state.journal.Journal` stores the changes.

    Args:
        folder: The run's folder. It is not stored, so the folder can be moved.
        id: A unique id, which copies of the folder keep.
        space: The search space, with its budget and its other keys.
        dataset_name: The name of the data set.
        fingerprint: The digest that identifies the data set and its split.
        rungs: The epochs at which trials may be paused or stopped, in rising order.
        data_warnings: The warnings from checking the data.
        trials: The trials of every role, so that `trials[n].number == n`.
        launches: Each start of the command on this run, the earliest first.
        tests: Each test of the winner, the earliest first.
        kind: What the run is. Only a search has a winner. "ablation" is from formats 1 and 2,
            which kept a whole ablation in one journal.
        earlier_test_uses: How often the runs that this one was warm-started from used the same
            test set.
        chance: The validation HM of random guesses, or 0 if it was not recorded.
        allowance: For a budget in wall time, the full trainings that it buys, as last estimated.
        decision: The choice of the winner, or None while the search goes on.
        rows: The stored split, from which the data is reopened. None in formats 1 and 2.
        left_out: How many images the split left out, by reason.
        digests: The digests of the weights and word vectors that its settings name.
        backbone_sizes: Each backbone's number of parameters, by name.
        images: The numbers of training images and of validation images.
        final_model: The record of `best/` when it was last exported, which may be out of date.
        earlier_digests: Maps a digest of trainings to the earlier digest that gave the same final
            model; see `search.state.model_sources.made_from`.
        requested: The configurations that `--try` has asked for.
        trial_tests: Each use of `test --trial`.
        experiment: The MLflow experiment that it shares with other runs, or None for the one that
            is named after it.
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
        """The metric that the search maximises, as a key of `Evaluation.val` such as "hm"."""
        return self.space.metric.key

    @property
    def terms(self) -> str:
        """The limits that a user may raise to extend the search, as JSON text."""
        limits = {"budget", "run_cap", "max_hours", "finalists"}
        return json.dumps(self.space.model_dump(include=limits), sort_keys=True)

    @property
    def search_trials(self) -> list[Trial]:
        """The first training of each configuration that can win, so no finalists or probes."""
        return [trial for trial in self.trials if trial.is_search_trial]

    @property
    def finalist_trials(self) -> list[Trial]:
        """The trainings on fresh seeds and on pair folds."""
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
        launch_directory = Path(launch.directory or Path.cwd())
        data_root = Path(self.space.data.root)
        folder = self.folder.resolve()
        if launch.invocation.name == "ablate" and self.kind == "search":
            folder = folder.parent  # This run is one row of the ablation.
        return launch.invocation.resume_command(folder, launch_directory, data_root)

    @property
    def trials_in_space(self) -> list[Trial]:
        """The search trials, without those of `--try` that lie outside the space."""
        return [
            trial
            for trial in self.search_trials
            if trial.role != Role.REQUESTED or self.space.nearest(trial.params) == trial.params
        ]

    def trial_of(self, params: Params) -> Trial | None:
        """Find the search trial of a configuration.

        Args:
            params: The whole configuration, as in `Trial.params`.

        Returns:
            The search trial, or None if the configuration has not been tried.
        """
        return next((trial for trial in self.search_trials if trial.params == params), None)

    def repeats(self, source: int, role: Role) -> list[Trial]:
        """Return the finalists that train a search trial's configuration again in one role.

        Args:
            source: The search trial's number.
            role: `Role.SELECTION`, `Role.EVALUATION` or `Role.FOLD`.

        Returns:
            Those trials in any state, in the order in which they were added.
        """
        return [trial for trial in self.trials if trial.source == source and trial.role == role]

    @property
    def hours(self) -> float:
        """The wall time of all launches together, in hours."""
        return sum(launch.seen - launch.started for launch in self.launches) / 3600

    @property
    def stop_reason(self) -> str | None:
        """Why no further search trial may start, even with budget left; None if one may."""
        if self.space.max_hours is not None and self.hours >= self.space.max_hours:
            return "max_hours is spent"
        return None
