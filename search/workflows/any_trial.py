"""`--trial N`: one trial of a search as a model of its own, and its test."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from protoprop.data import Dataset
from protoprop.data.splits.folds import image_sample
from protoprop.evaluation.answers import GradedAnswers
from protoprop.model.assembly import Candidate, Trained, assemble, published_backbones
from protoprop.model.card import Member
from protoprop.model.predictor import Predictor
from protoprop.model.serialisation import Backbones
from protoprop.model.stored import WEIGHTS_FILE, StoredModel
from protoprop.support.cache import cache_lock
from protoprop.support.errors import InputError
from protoprop.support.hashing import checksum
from search.cluster.workers import TaskContext, TaskNeeds, Workers
from search.errors import SearchError
from search.results.export import as_member, trained_model
from search.results.final_test import run_dataset, testable
from search.results.measurement import delivered, protocol_metrics
from search.state.journal import Journal
from search.state.records import DeliveredScores, Role, Run, Trial, TrialTest
from search.workflows.checks import require_same_files
from search.workflows.refit import train_blind

FOLDER = "trials"


def exported_trial(run: Run, number: int) -> Path | None:
    """Return the folder of that trial's model, if it is there and up to date."""
    folder = run.folder / FOLDER / str(number)
    made_from = _made_from(run, _usable_trial(run, number))
    with suppress(OSError, InputError):
        if StoredModel.read(folder).card.result.get("made_from") == made_from:
            return folder
    return None


def export_trial(
    run: Run, number: int, data: str | None, workers: Workers, notify: Callable[[str], None]
) -> Path:
    """Write a trial at its best validation as a model, calibrated on validation.

    Args:
        run: The search, which may still be running.
        number: The trial. If its weights were not kept, it is trained again with its own seed.
        data: Where the data set is now, if it has moved.
        workers: Where the model is trained and built.
        notify: Is told if a training is needed.

    Returns:
        The model's folder, `trials/N` in the run's.
    """
    trial = _usable_trial(run, number)
    folder = run.folder / FOLDER / str(number)
    with cache_lock(folder):
        if exported_trial(run, number):
            return folder
        dataset, member = run_dataset(run, data), as_member(run, trial)
        settings = [member.recipe.settings]
        try:
            model = trained_model(run, trial)
        except SearchError:
            notify(
                f"The weights of trial {number} were not kept, so it is trained again to epoch "
                f"{member.epoch:g}."
            )
            require_same_files(run.digests, settings, dataset.vocabulary)
            work = TaskNeeds(f"trial {number}", dataset, settings, trains=True)
            (model,) = workers.map(work, [partial(_train_again, member, trial.sample)])
        result = {
            "dataset": run.dataset_name,
            "fingerprint": run.fingerprint,
            "files": run.digests,
            "made_from": _made_from(run, trial),
            "trial": number,
            "epoch": member.epoch,
        }
        backbones = published_backbones([model], run.folder / "best" / WEIGHTS_FILE)
        task = partial(_build, model, result, backbones, trial.sample)
        (stored,) = workers.map(
            TaskNeeds(f"the model of trial {number}", dataset, settings), [task]
        )
        stored.with_image_list(dataset).save(folder)
    return folder


def test_trial(
    journal: Journal, number: int, data: str | None, workers: Workers, notify: Callable[[str], None]
) -> TrialTest:
    """Score one trial on the test images, and record that use of them.

    Args:
        journal: The run's. The caller holds the run's lock.
        number, data, workers, notify: As for `export_trial`.

    Returns:
        The record that was added to the journal.
    """
    run = journal.run
    model = StoredModel.read(export_trial(run, number, data, workers, notify))
    dataset = testable(run_dataset(run, data), data or run.space.data.root)
    work = TaskNeeds("the test", dataset, [model.card.recipe.settings], tests=True)
    ((by_protocol, as_predicted),) = workers.map(work, [partial(_score, model)])
    use = TrialTest(time.time(), number, by_protocol, as_predicted)
    run.trial_tests.append(use)
    journal.save_run()
    return use


def _usable_trial(run: Run, number: int) -> Trial:
    place = f"--trial {number}"
    if not 0 <= number < len(run.trials):
        raise InputError(f"{place}: {run.folder} has trials 0 to {len(run.trials) - 1}.")
    trial = run.trials[number]
    if trial.role == Role.FOLD:
        raise InputError(
            f"{place}: it learned from a part of the pairs, only to calibrate the final model. "
            f"Trial {trial.source} has the same settings."
        )
    if not trial.evaluations:
        cause = f" It {trial.state}: {trial.error}" if trial.error else ""
        raise InputError(f"{place}: it has not reached a validation, so it has no model.{cause}")
    return trial


def _made_from(run: Run, trial: Trial) -> str:
    """Return a digest that changes when the trial is trained further and improves."""
    best = trial.best(run.metric)
    return checksum([run.id, trial.number, trial.params, trial.seed, best and best.time])


def _data(workplace: TaskContext, sample: int | None) -> Dataset:
    return image_sample(workplace.dataset(), sample) if sample else workplace.dataset()


def _train_again(member: Member, sample: int | None, workplace: TaskContext) -> Trained:
    threads = torch.get_num_threads()
    torch.set_num_threads(member.recipe.threads or threads)  # another number rounds otherwise
    try:
        return Trained(member, train_blind(member, _data(workplace, sample), workplace).weights())
    finally:
        torch.set_num_threads(threads)


def _build(
    model: Trained,
    result: dict[str, Any],
    backbones: Backbones,
    sample: int | None,
    workplace: TaskContext,
) -> StoredModel:
    return assemble([Candidate([model])], _data(workplace, sample), result, 1, backbones).stored


def _score(stored: StoredModel, workplace: TaskContext) -> tuple[dict[str, float], DeliveredScores]:
    dataset, model = workplace.dataset(), Predictor(stored.card, stored.weights)
    by_protocol, _ = protocol_metrics(model, dataset)
    marked = GradedAnswers(dataset.vocabulary, dataset.test.labels, model.top_answers(dataset.test))
    return by_protocol, delivered(model, dataset, marked, by_protocol)
