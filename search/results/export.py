"""Assemble a search's final model, `best/`, from the weights that its trials have stored."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from protoprop.data import Dataset
from protoprop.data.splits.folds import subsample_images
from protoprop.evaluation.ensemble_selection import mean_auc
from protoprop.evaluation.held_out import ScoresByWorld, scores_from_bytes
from protoprop.model.assembly import (
    Candidate,
    EnsemblePlan,
    TrainedModel,
    build_predictor,
    fetch_frozen_backbones,
    plan_ensemble,
    selection_world,
    with_scores,
)
from protoprop.model.card import Card, Member, Recipe, read_card
from protoprop.model.known_images import KnownImages
from protoprop.model.latency import measure_latency
from protoprop.model.predictor import Predictor
from protoprop.model.serialisation import Backbones
from protoprop.model.stored import CONFIG_FILE, IMAGES_FILE, WEIGHTS_FILE, StoredModel
from protoprop.support.errors import InputError
from protoprop.support.hashing import file_sha256
from search.cluster.workers import THIS_PROCESS, TaskContext, TaskNeeds, Workers
from search.errors import SearchError
from search.results.limits import LimitChecker
from search.state.journal import Journal
from search.state.model_sources import (
    ConfigurationTrials,
    final_model_sources,
    made_from,
    trainings_digest,
)
from search.state.records import CandidateRecord, FinalModel, MemberRecord, Run, Trial
from search.state.result import SearchResult
from search.state.store import DamagedFileError, open_store

# Under limits, members are chosen again with what each model's measurement has shown.
_MAX_ATTEMPTS = 6


def export_final_model(journal: Journal, dataset: Dataset, workers: Workers = THIS_PROCESS) -> None:
    """Assemble the final model, write it to the run's `best/`, and record it in the journal.

    Nothing is trained. Nothing is assembled if there is no winner, or `best/` is up to date.

    Args:
        journal: The run's journal. The caller holds the run's lock.
        dataset: The run's data.
        workers: Where the models are run. The members are chosen, and timed, in this process.

    Raises:
        InputError: No training keeps the space's limits. An earlier `best/` then stays.
        SearchError: The winner's weights are lost.
    """
    run = journal.run
    folder = run.folder / "best"
    sources = final_model_sources(run)
    if not sources:
        return
    if _is_up_to_date(run, sources[0].models[0]):
        # A model from before format 4 lacks the list of its images, and its record too.
        if not read_card(folder / CONFIG_FILE).result.get("lists_images"):
            StoredModel.read(folder).with_image_list(dataset).save(folder)
        # The record is also missing if the process was killed just after it saved the model.
        if SearchResult(run).final_model is None:
            stored = StoredModel.read(folder)
            model = Predictor(stored.card, stored.weights, "cpu")
            run.final_model = _final_model_record(run, model, measure_latency(model).total_ms)
            journal.save_run()
        return
    model, record = _Assembler(run, dataset, workers, sources).build_within_limits()
    earlier_digest = _digest_if_same_model(folder, model.card)
    if earlier_digest:  # The model keeps its earlier digest, so that its test stays current.
        run.earlier_digests = {trainings_digest(run): earlier_digest}
        record = replace(record, made_from=earlier_digest)
        model.card.result["made_from"] = earlier_digest
    model.stored.with_image_list(dataset).save(folder)
    run.final_model = record
    journal.save_run()


def _digest_if_same_model(folder: Path, card: Card) -> str | None:
    """Return the `made_from` digest of the model in a folder, if it answers exactly as this one."""
    with suppress(OSError, InputError):
        stored = read_card(folder / CONFIG_FILE)
        if (
            card.result.get("weights") == stored.result.get("weights")
            and card.members == stored.members
            and card.calibration == stored.calibration
        ):
            return stored.result.get("made_from")
    return None


class _Assembler:
    """This chooses the final model's members on the driver, and builds it on the workers."""

    def __init__(
        self, run: Run, dataset: Dataset, workers: Workers, sources: list[ConfigurationTrials]
    ) -> None:
        self._run = run
        self._dataset = dataset
        self._workers = workers
        self._checker = LimitChecker(run)
        winning_trial = sources[0].models[0]
        self._sample = winning_trial.sample
        # This raises if the winner's weights are lost. Any other file may be.
        load_trained_model(run, winning_trial)
        candidates = [_load_candidate(run, source) for source in sources]
        self._candidates = self._with_all_scores(
            [candidate for candidate in candidates if candidate.models]
        )

    def build_within_limits(self) -> tuple[Predictor, FinalModel]:
        """Return the last-built model that was measured to keep the limits, and its record.

        Each measurement improves the estimates, so members are chosen until a choice repeats.
        """
        limits = self._run.space.limits
        attempts = _MAX_ATTEMPTS if limits.latency_ms or limits.size_mb else 1
        accepted = None
        tried: list[list[TrainedModel]] = []
        for _ in range(attempts):
            plan = self._choose_members()
            if plan.models in tried:
                break
            tried.append(plan.models)
            model = self._build(plan)
            latency = measure_latency(model)
            size_mb = len(model.stored.weights) / 1e6
            self._checker.learn(plan.models, latency, size_mb)
            if self._checker.excess(latency.total_ms, size_mb) <= 1:
                accepted = model, latency.total_ms
        if accepted is None:
            raise InputError(
                f"no training of this search keeps the limits on the final model: the nearest "
                f"takes {size_mb:.3g} MB, and {latency.total_ms:.3g} ms an image. Run the same "
                "command with a higher --max-size-mb or --max-latency-ms; no trial is lost."
            )
        model, latency_ms = accepted
        record = _final_model_record(self._run, model, latency_ms)
        return model, replace(record, candidates=self._candidate_records())

    def _choose_members(self) -> EnsemblePlan:
        run = self._run
        checker = self._checker
        candidates = self._candidates
        result: dict[str, Any] = {
            "dataset": run.dataset_name,
            "fingerprint": run.fingerprint,
            "made_from": made_from(run),
            "files": run.digests,
        }
        max_members = None if run.space.ensemble == "auto" else run.space.ensemble
        plan = plan_ensemble(candidates, self._dataset, result, max_members, checker.fits)
        if plan is None:
            # The estimates may be wrong, so the training that is nearest to fitting is measured.
            nearest = min(
                (candidate.models[:1] for candidate in candidates),
                key=lambda one: checker.excess(checker.latency_ms(one), checker.size_mb(one)),
            )
            plan = plan_ensemble(
                candidates,
                self._dataset,
                result,
                max_members=1,
                fits=lambda models: models == nearest,
            )
        assert plan is not None
        first = plan.models[0].member
        plan.card.result.update(trial=first.trial, epoch=first.epoch, shares=plan.shares)
        return plan

    def _build(self, plan: EnsemblePlan) -> Predictor:
        # The scores have served their purpose, and need not be sent to a worker.
        models = [replace(model, scores=None) for model in plan.models]
        task = partial(_build_task, plan.card, models, self._backbones(models), self._sample)
        (model,) = self._workers.map(self._task_needs(models), [task])
        return model

    def _with_all_scores(self, candidates: list[Candidate]) -> list[Candidate]:
        """Compute the validation scores that the store lacks, and add them to the candidates."""
        unscored = [
            model for candidate in candidates for model in candidate.models if not model.scores
        ]
        if not unscored:
            return candidates
        task = partial(_score_task, unscored, self._backbones(unscored), self._sample)
        (all_scores,) = self._workers.map(self._task_needs(unscored), [task])
        scored = {
            model: replace(model, scores=scores)
            for model, scores in zip(unscored, all_scores, strict=True)
        }
        return [
            replace(candidate, models=[scored.get(model, model) for model in candidate.models])
            for candidate in candidates
        ]

    def _backbones(self, models: Sequence[TrainedModel]) -> Backbones:
        return fetch_frozen_backbones(models, self._run.folder / "best" / WEIGHTS_FILE)

    def _task_needs(self, models: Sequence[TrainedModel]) -> TaskNeeds:
        settings = [model.member.recipe.settings for model in models]
        return TaskNeeds("the assembly of best/", self._dataset, settings)

    def _candidate_records(self) -> list[CandidateRecord]:
        """Return the latency and validation AUC that each candidate's best seed has by itself."""
        world = selection_world(self._candidates[0].models[0])
        best_seeds = [candidate.models[0] for candidate in self._candidates]
        return [
            {
                "trial": model.member.trial or 0,
                "latency_ms": self._checker.latency_ms([model]),
                "auc": mean_auc(Candidate([model]).validation(world)),
            }
            for model in best_seeds
        ]


def trial_dataset(context: TaskContext, sample: int | None) -> Dataset:
    """Return the data that a trial was trained on, on the machine that runs a task.

    Args:
        context: The task's context.
        sample: The trial's number of training images if it is a probe, or None for all of them.

    Returns:
        The data set, or the probe's sample of it.
    """
    dataset = context.dataset()
    return subsample_images(dataset, sample) if sample else dataset


def _score_task(
    models: Sequence[TrainedModel], backbones: Backbones, sample: int | None, context: TaskContext
) -> list[ScoresByWorld | None]:
    return [
        with_scores(model, trial_dataset(context, sample), backbones).scores for model in models
    ]


def _build_task(
    card: Card,
    models: Sequence[TrainedModel],
    backbones: Backbones,
    sample: int | None,
    context: TaskContext,
) -> Predictor:
    return build_predictor(card, models, trial_dataset(context, sample), backbones)


def _final_model_record(run: Run, model: Predictor, latency_ms: float) -> FinalModel:
    """Describe a model for the journal, with no list of candidates."""
    card = model.card
    shares = card.result.get("shares") or [1 / len(card.members)] * len(card.members)
    members: list[MemberRecord] = [
        {
            "trial": card.result.get("trial") if member.trial is None else member.trial,
            "backbone": member.recipe.settings.backbone,
            "image_size": member.recipe.image_size,
            "method": member.recipe.settings.model,
            "weight": share,
        }
        for member, share in zip(card.members, shares, strict=True)
    ]
    return FinalModel(
        made_from=made_from(run),
        size_mb=len(model.stored.weights) / 1e6,
        latency_ms=latency_ms,
        members=members,
        val=card.result.get("val", {}),
        candidates=[],
    )


def _load_candidate(run: Run, source: ConfigurationTrials) -> Candidate:
    """Read one configuration's weights and scores from the store, skipping those that are lost."""
    # A method with a closed-form solution gives the same weights on every seed.
    by_weights: dict[bytes, TrainedModel] = {}
    for trial in source.models:
        with suppress(SearchError):
            model = replace(load_trained_model(run, trial), scores=_stored_scores(run, trial))
            by_weights.setdefault(model.weights, model)
    folds = {}
    for trial in source.folds:
        scores = _stored_scores(run, trial)
        if scores:
            folds[trial.fold or 0] = scores
    return Candidate(list(by_weights.values()), folds)


def _stored_scores(run: Run, trial: Trial) -> ScoresByWorld | None:
    try:
        return scores_from_bytes(open_store(run).get(trial.scores)) if trial.scores else None
    except DamagedFileError:
        return None


def load_trained_model(run: Run, trial: Trial) -> TrainedModel:
    """Read the weights of a trial's best validation from the run's checkpoint store.

    Args:
        run: The search.
        trial: One of its trials.

    Returns:
        The weights with their description, and without validation scores.

    Raises:
        SearchError: The weights were not kept, or are damaged.
    """
    try:
        if trial.model is None or not trial.evaluations:
            raise DamagedFileError("they were not kept")
        weights = open_store(run).get(trial.model)
    except DamagedFileError as error:
        raise SearchError(
            f"the weights of trial {trial.number} are not available: {error}. "
            "Run the command that trained it again, which trains them again."
        ) from None
    return TrainedModel(as_member(run, trial), weights)


def as_member(run: Run, trial: Trial) -> Member:
    """Describe a trial as an ensemble's member, with all that is needed to train it again.

    Args:
        run: The search.
        trial: One of its trials, which has been validated at least once.

    Returns:
        The trial's recipe and number, and the epoch of its best validation.
    """
    best = trial.best(run.metric)
    assert best is not None
    recipe = Recipe(
        settings=run.space.settings(trial.params).without_other_plugins(),
        data=run.space.data,
        seed=trial.seed,
        threads=trial.threads,
        rungs=run.rungs,
        metric=run.space.metric.name,
    )
    return Member(recipe, best.epoch, trial=trial.number)


def _is_up_to_date(run: Run, winning_trial: Trial) -> bool:
    """Return whether `best/` is intact, and was made from the run's present trainings and data."""
    folder = run.folder / "best"
    with suppress(OSError, InputError):
        card = read_card(folder / CONFIG_FILE)
        is_same_code = card.recipe.settings.plugin in (None, *run.space.plugins)
        if not (winning_trial.model and card.recipe.data == run.space.data and is_same_code):
            return False
        file_digest = file_sha256(folder / WEIGHTS_FILE)
        if card.result.get("lists_images"):
            KnownImages.read(folder / IMAGES_FILE)  # This raises if the list is damaged.
        if "made_from" in card.result:
            is_intact = card.result["weights"] == file_digest
            return is_intact and card.result["made_from"] == made_from(run)
        # Formats 1 and 2 hold one trial. Without these keys, its own file is beside the card.
        trial_digest = winning_trial.model.sha256
        return (
            card.result.get("weights", trial_digest) == file_digest
            and card.result.get("trial_weights", trial_digest) == trial_digest
            and run.space.ensemble == 1
        )
    return False
