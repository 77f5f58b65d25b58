"""From trials' stored weights to usable models, and to `best/`."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from protoprop.data import Dataset
from protoprop.evaluation.held_out import from_bytes
from protoprop.model.assembly import (
    Candidate,
    Trained,
    assemble,
    eligible_models,
    published_backbones,
)
from protoprop.model.card import Member, Recipe, read_card
from protoprop.model.file import Backbones
from protoprop.model.known_images import KnownImages
from protoprop.model.stored import CONFIG_FILE, IMAGES_FILE, WEIGHTS_FILE, StoredModel
from protoprop.support.errors import InputError
from search.cluster.workers import THIS_PROCESS, Work, Workers, Workplace
from search.errors import SearchError
from search.state.delivery import Source, made_from, sources
from search.state.records import Run, Trial
from search.state.store import DamagedFileError, open_store


def export_winner(run: Run, dataset: Dataset, workers: Workers = THIS_PROCESS) -> None:
    """Assemble `best/` on `workers`, unless it is up to date or there is no winner."""
    if not (found := sources(run)):
        return
    folder, first = run.folder / "best", found[0].models[0]
    if _is_exported(run, first):
        if not read_card(folder / CONFIG_FILE).result.get("lists_images"):  # before format 4
            StoredModel.read(folder).knowing(dataset).save(folder)
        return
    trained_model(run, first)  # any other file may be lost
    candidates = [_candidate(run, source) for source in found]
    result = {"dataset": run.dataset_name, "fingerprint": run.fingerprint, "trial": first.number}
    result |= {"epoch": candidates[0].models[0].member.epoch, "made_from": made_from(run)}
    result["files"] = run.digests
    most = None if run.space.ensemble == "auto" else run.space.ensemble
    models = eligible_models(candidates)
    backbones = published_backbones(models, folder / WEIGHTS_FILE)
    work = Work(
        "the assembly of best/", dataset, [model.member.recipe.settings for model in models]
    )
    (model,) = workers.map(work, [partial(_assemble, candidates, result, most, backbones)])
    model.knowing(dataset).save(folder)


def _assemble(
    candidates: Sequence[Candidate],
    result: dict[str, Any],
    most: int | None,
    backbones: Backbones,
    workplace: Workplace,
) -> StoredModel:
    return assemble(candidates, workplace.dataset(), result, most, backbones).stored


def _candidate(run: Run, source: Source) -> Candidate:
    models, folds = [], {}
    for trial in source.models:
        with suppress(SearchError):
            models.append(trained_model(run, trial))
    for trial in source.folds:
        assert trial.model and trial.fold is not None
        with suppress(DamagedFileError):
            folds[trial.fold] = from_bytes(open_store(run).get(trial.model))
    return Candidate(models, folds)


def trained_model(run: Run, trial: Trial) -> Trained:
    """Return the trial at its best validation, with the weights that the store has for it."""
    best = trial.best(run.metric)
    try:
        if trial.model is None or best is None:
            raise DamagedFileError("they were not kept")
        weights = open_store(run).get(trial.model)
    except DamagedFileError as error:
        raise SearchError(
            f"the weights of trial {trial.number} cannot be had: {error}. "
            "Run the command that trained it again, and it trains them anew."
        ) from None
    settings = run.space.settings(trial.params).alone()
    recipe = Recipe(
        settings, run.space.data, trial.seed, trial.threads, run.rungs, run.space.metric.name
    )
    return Trained(Member(recipe, best.epoch, trial=trial.number), weights)


def _is_exported(run: Run, first: Trial) -> bool:
    folder = run.folder / "best"
    with suppress(OSError, InputError):
        card = read_card(folder / CONFIG_FILE)
        expected = run.space.data, run.space.settings(first.params).plugin
        if first.model and (card.recipe.data, card.recipe.settings.plugin) == expected:
            digest = hashlib.sha256((folder / WEIGHTS_FILE).read_bytes()).hexdigest()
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
