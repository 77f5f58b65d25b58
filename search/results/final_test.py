"""Run the final test, which scores a finished search on its test images and records that use."""

import shlex
import time
from dataclasses import asdict, replace
from pathlib import Path

from protoprop.data import Dataset, fingerprint, reopen_dataset, with_clean_test
from protoprop.data.fingerprints import images_digest
from protoprop.data.images.scan import require_usable
from protoprop.evaluation.variance import mean_totals, pair_variance
from protoprop.model.assembly import fetch_frozen_backbones
from protoprop.model.stored import WEIGHTS_FILE, StoredModel
from protoprop.settings import BUILTIN_ROOT
from protoprop.support.errors import InputError
from search.cluster.workers import THIS_PROCESS, TaskNeeds, Workers
from search.results.export import export_final_model, load_trained_model
from search.results.measurement import FinalTestTask, Measurements
from search.space.loading import absolute_path
from search.state.evidence import FILE, PREDICTIONS_FILE, restore_test_files
from search.state.journal import Journal
from search.state.model_sources import made_from
from search.state.ranking import (
    ScoredConfiguration,
    default_configuration,
    unfinished_count,
    winner,
)
from search.state.records import ConfigurationTest, Run, TestDetails, TestUse
from search.state.significance import mean_interval, t_test


def run_test(journal: Journal, data: str | None = None, workers: Workers = THIS_PROCESS) -> TestUse:
    """Score a finished search on its test images, and record that use of the test set.

    It scores the final model in `best/`, and each seed of the winning and the default
    configuration. It writes `test/` in the run's folder, and first `best/` if that is out of date.

    Args:
        journal: The run's journal. The caller holds the run's lock.
        data: Where the data set is now, if it has moved.
        workers: Where the models are run.

    Returns:
        The record that was added to the journal.

    Raises:
        InputError: The search has no winner yet, or its data is missing, changed or untestable.
        SearchError: The weights of a seed are lost.
    """
    run = journal.run
    best = decided_winner(run)
    searched_data = open_run_dataset(run, data)
    dataset = testable_dataset(searched_data, data or run.space.data.root)
    export_final_model(
        journal, dataset, workers
    )  # A crash may have prevented the search's own export.
    measurements = _measure(run, best, dataset, workers)

    metric = run.metric.removesuffix("_exact")
    winner_scores = measurements.winner.values_of(run.metric)
    winner_by_pair = measurements.winner.by_pair[metric]
    verdict = None
    baseline: ConfigurationTest | None = None
    if measurements.default:
        default = measurements.default
        gain_by_pair = mean_totals([winner_by_pair], [default.by_pair[metric]])
        default_scores = default.values_of(run.metric)
        verdict = asdict(
            t_test(winner_scores, default_scores, pair_noise=pair_variance(gain_by_pair))
        )
        baseline = {"test": default.means, "seeds": default.seeds}
    settings = run.space.settings(best.params)
    details: TestDetails = {
        "metric": run.metric,
        "world": settings.world,
        "topk": settings.topk,
        "seeds": measurements.winner.seeds,
        "baseline": baseline,
        "verdict": verdict,
        "interval": mean_interval(winner_scores, pair_variance(winner_by_pair)),
        "by_pair": measurements.winner.by_pair,
        "delivered": measurements.final_model,
        "made_from": made_from(run),
        "images": images_digest(searched_data.test),
        "left_out": dict(dataset.left_out),
    }
    test_use = TestUse(
        time=measurements.evidence.time,
        trials=len(run.search_trials),
        winner=best.trial.number,
        test=measurements.winner.means,
        details=details,
    )
    # One transaction holds both, so a crash leaves no results without a record, nor the reverse.
    files = {FILE: measurements.evidence.to_json(), PREDICTIONS_FILE: measurements.predictions}
    journal.add_test(test_use, files)
    restore_test_files(run.folder)
    return test_use


def _measure(
    run: Run, best: ScoredConfiguration, dataset: Dataset, workers: Workers
) -> Measurements:
    """Load the models that the test scores, and run the test's task on the workers."""
    # Trial 0 is the default configuration, so if it has won there is no baseline.
    default = default_configuration(run) if best.trial.number != 0 else None
    winner_models = [load_trained_model(run, trial) for trial in best.seeds]
    default_models = [load_trained_model(run, trial) for trial in default.seeds] if default else []
    single_models = [*winner_models, *default_models]
    folder = run.folder / "best"
    task = FinalTestTask(
        final_model=StoredModel.read(folder),
        winner=winner_models,
        default=default_models,
        backbones=fetch_frozen_backbones(single_models, folder / WEIGHTS_FILE),
        test=dataset.test,
        time=time.time(),
    )
    settings = [model.member.recipe.settings for model in single_models]
    (measurements,) = workers.map(TaskNeeds("the test", dataset, settings, tests=True), [task])
    return measurements


def decided_winner(run: Run) -> ScoredConfiguration:
    """Return the winning configuration of a search, provided that it can no longer change.

    Args:
        run: The search.

    Returns:
        The winner, with its seeds.

    Raises:
        InputError: Some trials have not ended, or none has a score.
    """
    unfinished = unfinished_count(run)
    if unfinished:
        raise InputError(
            f"{run.folder}: {unfinished} of its trials have not ended, so the winner may change. "
            "Run the same search command again to finish them."
        )
    best = winner(run)
    if best is None:
        raise InputError(
            f"{run.folder}: no trial has a score, so there is no winner. "
            f"`protoprop status {shlex.quote(str(run.folder))}` says why; fix that and search "
            "again."
        )
    return best


def testable_dataset(searched_data: Dataset, root: str) -> Dataset:
    """Prepare a run's data for a test, and check that it can be tested on.

    Args:
        searched_data: The data, split as the run had it.
        root: Where the data is, for messages.

    Returns:
        The data without the test images that are near-duplicates of training or validation images,
        or share a `group` with them.

    Raises:
        InputError: The test split lacks seen or unseen pairs, or a test image cannot be read.
    """
    dataset = with_clean_test(searched_data)
    columns = list(dataset.vocabulary.labels_by_column(dataset.test.labels))
    if not any(column_labels.has_seen_and_unseen for column_labels in columns):
        missing_kind = "a seen" if columns[0].unseen.any() else "an unseen"
        raise InputError(
            f"{root}: the test split has no image of {missing_kind} "
            "pair, so HM is undefined. Split the data again with `protoprop data split`, and "
            "search again."
        )
    remedy = (
        "Restore or replace the files; without their rows it would be other data than was searched"
    )
    require_usable(dataset.test.root, dataset.test.files, remedy, "test images")
    return dataset


def open_run_dataset(run: Run, data: str | None = None) -> Dataset:
    """Open the data set that a run was searched on, with the split that the run had.

    Args:
        run: The search.
        data: Where the data set is now, if it has moved.

    Returns:
        The data set.

    Raises:
        InputError: The data is not there, or its fingerprint is not the run's.
    """
    root = run.space.data.root if data is None else data
    if root != BUILTIN_ROOT:
        root = absolute_path(root)
        if not Path(root).exists():
            raise InputError(
                f"{root}: the run's data is not there. Say where it is with --data. Given to the "
                "search's own command, that is remembered, also for --trial."
            )
    dataset = reopen_dataset(replace(run.space.data, root=root), run.fingerprint, run.rows)
    actual = fingerprint(dataset)
    if actual != run.fingerprint:
        raise InputError(
            f"{root}: not the data that {run.folder} was searched on: its fingerprint is {actual}, "
            f"not {run.fingerprint}. Labels, the split, or training or validation images differ. "
            "Name the original with --data, or start a new search."
        )
    return dataset
