"""From trials' stored weights to usable models, and to `best/`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from protoprop.data import Dataset
from protoprop.data.splits.folds import image_sample
from protoprop.evaluation.ensemble_selection import mean_auc
from protoprop.evaluation.held_out import Scores, from_bytes
from protoprop.model.assembly import (
    Candidate,
    Composition,
    Trained,
    build_predictor,
    compose,
    published_backbones,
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
_MOST_ATTEMPTS = 6


def export_winner(journal: Journal, dataset: Dataset, workers: Workers = THIS_PROCESS) -> None:
    """Assemble `best/` on `workers` and record it, unless it is up to date or there is no winner.

    Raises:
        InputError: No training keeps the space's limits. An earlier `best/` then stays.
    """
    run, folder = journal.run, journal.run.folder / "best"
    if not (found := final_model_sources(run)):
        return
    if _is_exported(run, found[0].models[0]):
        if not read_card(folder / CONFIG_FILE).result.get("lists_images"):  # before format 4
            StoredModel.read(folder).with_image_list(dataset).save(folder)
        if SearchResult(run).final_model is None:  # the same, or a kill came before the record
            stored = StoredModel.read(folder)
            model = Predictor(stored.card, stored.weights, "cpu")
            run.final_model = _record(run, model, measure_latency(model).total_ms)
            journal.save_run()
        return
    assembly = _Assembly(run, dataset, workers, found)
    model, record = assembly.within_limits()
    if earlier := _same_model(folder, model.card):  # so its test stays current
        run.earlier_digests = {trainings_digest(run): earlier}
        record = replace(record, made_from=earlier)
        model.card.result["made_from"] = earlier
    model.stored.with_image_list(dataset).save(folder)
    run.final_model = record
    journal.save_run()


def _same_model(folder: Path, card: Card) -> str | None:
    """Return what the model in the folder was made from, if it answers exactly as this one."""
    with suppress(OSError, InputError):
        stored = read_card(folder / CONFIG_FILE)
        ours, theirs = (
            (own.result.get("weights"), own.members, own.calibration) for own in (card, stored)
        )
        if ours == theirs:
            return stored.result.get("made_from")
    return None


class _Assembly:
    """Chooses the members on the driver, and builds the model on the workers."""

    def __init__(
        self, run: Run, dataset: Dataset, workers: Workers, found: list[ConfigurationTrials]
    ) -> None:
        self._run, self._dataset, self._workers = run, dataset, workers
        self._usage, self._sample = LimitChecker(run), found[0].models[0].sample
        trained_model(run, found[0].models[0])  # any other file may be lost
        every = (_candidate(run, source) for source in found)
        self._candidates = self._scored([each for each in every if each.models])

    def within_limits(self) -> tuple[Predictor, FinalModel]:
        """Return the best model that was measured to keep the limits, and its record."""
        limits, kept = self._run.space.limits, None
        built: list[list[Trained]] = []
        for _ in range(_MOST_ATTEMPTS if limits.latency_ms or limits.size_mb else 1):
            composition = self._compose()
            if composition.models in built:
                break
            built.append(composition.models)
            model = self._build(composition)
            latency, size = measure_latency(model), len(model.stored.weights) / 1e6
            self._usage.learn(composition.models, latency, size)
            if self._usage.excess(latency.total_ms, size) <= 1:
                kept = model, latency.total_ms
        if kept is None:
            raise InputError(
                f"no training of this search keeps the limits on the final model: the nearest "
                f"takes {size:.3g} MB, and {latency.total_ms:.3g} ms an image. Run the same "
                "command with a higher --max-size-mb or --max-latency-ms; no trial is lost."
            )
        return kept[0], replace(_record(self._run, *kept), candidates=self._described())

    def _compose(self) -> Composition:
        run, usage, candidates = self._run, self._usage, self._candidates
        result: dict[str, Any] = {"dataset": run.dataset_name, "fingerprint": run.fingerprint}
        result |= {"made_from": made_from(run), "files": run.digests}
        most = None if run.space.ensemble == "auto" else run.space.ensemble
        found = compose(candidates, self._dataset, result, most, usage.fits)
        if found is None:  # the estimates may be wrong, so the likeliest is measured
            nearest = min(
                (candidate.models[:1] for candidate in candidates),
                key=lambda own: usage.excess(usage.latency_ms(own), usage.size_mb(own)),
            )
            found = compose(candidates, self._dataset, result, 1, lambda own: own == nearest)
        assert found is not None
        first = found.models[0].member
        found.card.result.update(trial=first.trial, epoch=first.epoch, shares=found.shares)
        return found

    def _build(self, composition: Composition) -> Predictor:
        models = [replace(model, scores=None) for model in composition.models]
        task = partial(_finish, composition.card, models, self._backbones(models), self._sample)
        (model,) = self._workers.map(self._work(models), [task])
        return model

    def _scored(self, candidates: list[Candidate]) -> list[Candidate]:
        """Return the candidates with the validation scores that the store lacks."""
        lacking = [model for each in candidates for model in each.models if not model.scores]
        if not lacking:
            return candidates
        task = partial(_score, lacking, self._backbones(lacking), self._sample)
        (scores,) = self._workers.map(self._work(lacking), [task])
        found = {m: replace(m, scores=own) for m, own in zip(lacking, scores, strict=True)}
        return [replace(c, models=[found.get(m, m) for m in c.models]) for c in candidates]

    def _backbones(self, models: Sequence[Trained]) -> Backbones:
        return published_backbones(models, self._run.folder / "best" / WEIGHTS_FILE)

    def _work(self, models: Sequence[Trained]) -> TaskNeeds:
        settings = [model.member.recipe.settings for model in models]
        return TaskNeeds("the assembly of best/", self._dataset, settings)

    def _described(self) -> list[CandidateRecord]:
        world = selection_world(self._candidates[0].models[0])
        return [
            {
                "trial": first.member.trial or 0,
                "latency_ms": self._usage.latency_ms([first]),
                "auc": mean_auc(Candidate([first]).validation(world)),
            }
            for first in (candidate.models[0] for candidate in self._candidates)
        ]


def _data(workplace: TaskContext, sample: int | None) -> Dataset:
    return image_sample(workplace.dataset(), sample) if sample else workplace.dataset()


def _score(
    models: Sequence[Trained], backbones: Backbones, sample: int | None, workplace: TaskContext
) -> list[Scores | None]:
    return [with_scores(model, _data(workplace, sample), backbones).scores for model in models]


def _finish(
    card: Card,
    models: Sequence[Trained],
    backbones: Backbones,
    sample: int | None,
    workplace: TaskContext,
) -> Predictor:
    return build_predictor(card, models, _data(workplace, sample), backbones)


def _record(run: Run, model: Predictor, latency_ms: float) -> FinalModel:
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
    size_mb = len(model.stored.weights) / 1e6
    return FinalModel(made_from(run), size_mb, latency_ms, members, card.result.get("val", {}), [])


def _candidate(run: Run, source: ConfigurationTrials) -> Candidate:
    models = []
    for trial in source.models:
        with suppress(SearchError):
            models.append(replace(trained_model(run, trial), scores=_stored_scores(run, trial)))
    # A method that is solved gives the same weights on every seed.
    distinct = list({model.weights: model for model in reversed(models)}.values())[::-1]
    folds = {trial.fold or 0: own for trial in source.folds if (own := _stored_scores(run, trial))}
    return Candidate(distinct, folds)


def _stored_scores(run: Run, trial: Trial) -> Scores | None:
    try:
        return from_bytes(open_store(run).get(trial.scores)) if trial.scores else None
    except DamagedFileError:
        return None


def trained_model(run: Run, trial: Trial) -> Trained:
    """Return the trial at its best validation, with the weights that the store has for it."""
    try:
        if trial.model is None or not trial.evaluations:
            raise DamagedFileError("they were not kept")
        weights = open_store(run).get(trial.model)
    except DamagedFileError as error:
        raise SearchError(
            f"the weights of trial {trial.number} cannot be had: {error}. "
            "Run the command that trained it again, and it trains them anew."
        ) from None
    return Trained(as_member(run, trial), weights)


def as_member(run: Run, trial: Trial) -> Member:
    """Return all that is needed to train a trial again, up to its best validation."""
    best = trial.best(run.metric)
    assert best is not None
    settings = run.space.settings(trial.params).alone()
    recipe = Recipe(
        settings, run.space.data, trial.seed, trial.threads, run.rungs, run.space.metric.name
    )
    return Member(recipe, best.epoch, trial=trial.number)


def _is_exported(run: Run, first: Trial) -> bool:
    folder = run.folder / "best"
    with suppress(OSError, InputError):
        card = read_card(folder / CONFIG_FILE)
        is_same_code = card.recipe.settings.plugin in (None, *run.space.plugins)
        if first.model and card.recipe.data == run.space.data and is_same_code:
            digest = file_sha256(folder / WEIGHTS_FILE)
            if card.result.get("lists_images"):
                KnownImages.read(folder / IMAGES_FILE)
            if "made_from" in card.result:
                return (card.result["weights"], card.result["made_from"]) == (
                    digest,
                    made_from(run),
                )
            # Formats 1 and 2 hold one trial. Without these keys, its own file is beside the card.
            sha256 = first.model.sha256
            whole, own = (card.result.get(key, sha256) for key in ("weights", "trial_weights"))
            return (whole, own, run.space.ensemble) == (digest, sha256, 1)
    return False
