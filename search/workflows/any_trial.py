"""`--trial N` exports any one trial of a search as a model of its own, and tests it."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from protoprop.evaluation.answers import GradedAnswers
from protoprop.model.assembly import Candidate, TrainedModel, assemble, fetch_frozen_backbones
from protoprop.model.card import Member
from protoprop.model.predictor import Predictor
from protoprop.model.serialisation import Backbones
from protoprop.model.stored import WEIGHTS_FILE, StoredModel
from protoprop.support.cache import cache_lock
from protoprop.support.errors import InputError
from protoprop.support.hashing import checksum
from search.cluster.workers import TaskContext, TaskNeeds, Workers
from search.errors import SearchError
from search.results.export import as_member, load_trained_model, trial_dataset
from search.results.final_test import open_run_dataset, testable_dataset
from search.results.measurement import prediction_metrics, protocol_metrics
from search.state.journal import Journal
from search.state.records import FinalModelScores, Role, Run, Trial, TrialTest
from search.workflows.checks import require_same_files
from search.workflows.refit import train_without_validation

FOLDER = "trials"


def exported_trial(run: Run, number: int) -> Path | None:
    """Return the folder of a trial's model, if it has been exported and is up to date.

    Args:
        run: The search.
        number: The trial's number.

    Returns:
        `trials/N` in the run's folder, or None if that is missing or damaged, or the trial has
        improved since.

    Raises:
        InputError: There is no such trial, it is a pair fold, or it has not been validated.
    """
    folder = run.folder / FOLDER / str(number)
    digest = _trial_digest(run, _usable_trial(run, number))
    with suppress(OSError, InputError):
        if StoredModel.read(folder).card.result.get("made_from") == digest:
            return folder
    return None


def export_trial(
    run: Run, number: int, data: str | None, workers: Workers, notify: Callable[[str], None]
) -> Path:
    """Write a trial at its best validation as a calibrated model, unless that is done already.

    Args:
        run: The search, which may still be running.
        number: The trial's number. If its weights were not kept, it is trained again with its own
            seed.
        data: Where the data set is now, if it has moved.
        workers: Where the model is trained and built.
        notify: A function that shows a message if a training is needed.

    Returns:
        The model's folder, which is `trials/N` in the run's.

    Raises:
        InputError: There is no such trial, it is a pair fold, it has not been validated, or the
            run's data or pretrained weights have changed.
    """
    trial = _usable_trial(run, number)
    folder = run.folder / FOLDER / str(number)
    with cache_lock(folder):
        if exported_trial(run, number):
            return folder
        dataset = open_run_dataset(run, data)
        member = as_member(run, trial)
        settings = [member.recipe.settings]
        try:
            model = load_trained_model(run, trial)
        except SearchError:
            notify(
                f"The weights of trial {number} were not kept, so it is trained again to epoch "
                f"{member.epoch:g}."
            )
            require_same_files(run.digests, settings, dataset.vocabulary)
            needs = TaskNeeds(f"trial {number}", dataset, settings, trains=True)
            (model,) = workers.map(needs, [partial(_train_task, member, trial.sample)])
        result = {
            "dataset": run.dataset_name,
            "fingerprint": run.fingerprint,
            "files": run.digests,
            "made_from": _trial_digest(run, trial),
            "trial": number,
            "epoch": member.epoch,
        }
        backbones = fetch_frozen_backbones([model], run.folder / "best" / WEIGHTS_FILE)
        needs = TaskNeeds(f"the model of trial {number}", dataset, settings)
        task = partial(_build_task, model, result, backbones, trial.sample)
        (stored,) = workers.map(needs, [task])
        stored.with_image_list(dataset).save(folder)
    return folder


def test_trial(
    journal: Journal, number: int, data: str | None, workers: Workers, notify: Callable[[str], None]
) -> TrialTest:
    """Export one trial, score it on the test images, and record that use of the test set.

    Args:
        journal: The run's journal. The caller holds the run's lock.
        number: The trial's number.
        data: Where the data set is now, if it has moved.
        workers: Where the model is run.
        notify: A function that shows a message if the trial must be trained again.

    Returns:
        The record that was added to the journal.

    Raises:
        InputError: The trial cannot be exported, or the test split cannot be tested on.
    """
    run = journal.run
    model = StoredModel.read(export_trial(run, number, data, workers, notify))
    dataset = testable_dataset(open_run_dataset(run, data), data or run.space.data.root)
    needs = TaskNeeds("the test", dataset, [model.card.recipe.settings], tests=True)
    ((by_protocol, as_predicted),) = workers.map(needs, [partial(_test_task, model)])
    test_use = TrialTest(time.time(), number, by_protocol, as_predicted)
    run.trial_tests.append(test_use)
    journal.save_run()
    return test_use


def _usable_trial(run: Run, number: int) -> Trial:
    """Return the trial with this number, or raise `InputError` if it cannot serve as a model."""
    flag = f"--trial {number}"
    if not 0 <= number < len(run.trials):
        raise InputError(f"{flag}: {run.folder} has trials 0 to {len(run.trials) - 1}.")
    trial = run.trials[number]
    if trial.role == Role.FOLD:
        raise InputError(
            f"{flag}: it learned from a part of the pairs, only to calibrate the final model. "
            f"Trial {trial.source} has the same settings."
        )
    if not trial.evaluations:
        cause = f" It {trial.state}: {trial.error}" if trial.error else ""
        raise InputError(f"{flag}: it has not reached a validation, so it has no model.{cause}")
    return trial


def _trial_digest(run: Run, trial: Trial) -> str:
    """Return a digest that changes when the trial is trained further and improves."""
    best = trial.best(run.metric)
    best_time = best.time if best else None
    return checksum([run.id, trial.number, trial.params, trial.seed, best_time])


def _train_task(member: Member, sample: int | None, context: TaskContext) -> TrainedModel:
    previous_threads = torch.get_num_threads()
    # Another number of threads would round differently, and so give other weights.
    torch.set_num_threads(member.recipe.threads or previous_threads)
    try:
        trainer = train_without_validation(member, trial_dataset(context, sample), context)
        return TrainedModel(member, trainer.weights())
    finally:
        torch.set_num_threads(previous_threads)


def _build_task(
    model: TrainedModel,
    result: dict[str, Any],
    backbones: Backbones,
    sample: int | None,
    context: TaskContext,
) -> StoredModel:
    dataset = trial_dataset(context, sample)
    predictor = assemble([Candidate([model])], dataset, result, max_members=1, backbones=backbones)
    return predictor.stored


def _test_task(
    stored: StoredModel, context: TaskContext
) -> tuple[dict[str, float], FinalModelScores]:
    """Return the test metrics by the standard protocol, and those of `predict`'s answers."""
    dataset = context.dataset()
    model = Predictor(stored.card, stored.weights)
    by_protocol, _ = protocol_metrics(model, dataset)
    graded = GradedAnswers(dataset.vocabulary, dataset.test.labels, model.top_answers(dataset.test))
    return by_protocol, prediction_metrics(model, dataset, graded, by_protocol)
