"""The one place where a search meets its test images."""

import shlex
import time
from dataclasses import asdict, replace
from pathlib import Path

from protoprop.data import Dataset, fingerprint, reopen_dataset, with_clean_test
from protoprop.data.fingerprints import images_digest
from protoprop.data.images.scan import require_usable
from protoprop.evaluation.variance import mean_totals, pair_variance
from protoprop.model.assembly import published_backbones
from protoprop.model.stored import WEIGHTS_FILE, StoredModel
from protoprop.settings import BUILTIN_ROOT
from protoprop.support.errors import InputError
from search.cluster.workers import THIS_PROCESS, TaskNeeds, Workers
from search.results.export import export_winner, trained_model
from search.results.measurement import FinalTestTask, Measurements
from search.space.loading import absolute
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
    """Test `best/`, and the winner's and priors' seeds, and record that use of the test set.

    Args:
        journal: The run's. The caller holds the run's lock.
        data: Where the data set is now, if it has moved.
        workers: Where the models are run.

    Returns:
        The record that was added to the journal.
    """
    run = journal.run
    best = decided_winner(run)
    whole = run_dataset(run, data)
    dataset = testable(whole, data or run.space.data.root)
    export_winner(journal, dataset, workers)  # a crash may have come before the search's own export
    found = _measure(run, best, dataset, workers)

    metric = run.metric.removesuffix("_exact")
    scores, by_pair = found.winner.of(run.metric), found.winner.by_pair[metric]
    verdict = None
    priors: ConfigurationTest | None = None
    if found.priors:
        lead = mean_totals([by_pair], [found.priors.by_pair[metric]])
        verdict = asdict(t_test(scores, found.priors.of(run.metric), pairs=pair_variance(lead)))
        priors = {"test": found.priors.means, "seeds": found.priors.seeds}
    settings = run.space.settings(best.params)
    details: TestDetails = {
        "metric": run.metric,
        "world": settings.world,
        "topk": settings.topk,
        "seeds": found.winner.seeds,
        "baseline": priors,
        "verdict": verdict,
        "interval": mean_interval(scores, pair_variance(by_pair)),
        "by_pair": found.winner.by_pair,
        "delivered": found.delivered,
        "made_from": made_from(run),
        "images": images_digest(whole.test),
        "left_out": dict(dataset.left_out),
    }
    trials = len(run.search_trials)
    use = TestUse(found.evidence.time, trials, best.trial.number, found.winner.means, details)
    # In one transaction, so that a crash leaves neither results without a record nor the reverse.
    journal.add_test(use, {FILE: found.evidence.to_json(), PREDICTIONS_FILE: found.predictions})
    restore_test_files(run.folder)
    return use


def _measure(
    run: Run, best: ScoredConfiguration, dataset: Dataset, workers: Workers
) -> Measurements:
    priors = default_configuration(run) if best.trial.number else None
    winners_models = [trained_model(run, trial) for trial in best.seeds]
    priors_models = [trained_model(run, trial) for trial in priors.seeds] if priors else []
    single_models, folder = [*winners_models, *priors_models], run.folder / "best"
    task = FinalTestTask(
        StoredModel.read(folder),
        winners_models,
        priors_models,
        published_backbones(single_models, folder / WEIGHTS_FILE),
        dataset.test,
        time.time(),
    )
    settings = [model.member.recipe.settings for model in single_models]
    (found,) = workers.map(TaskNeeds("the test", dataset, settings, tests=True), [task])
    return found


def decided_winner(run: Run) -> ScoredConfiguration:
    if unfinished := unfinished_count(run):
        raise InputError(
            f"{run.folder}: {unfinished} of its trials have not ended, so the winner may change. "
            "Run the same search command again to finish them."
        )
    if (best := winner(run)) is None:
        raise InputError(
            f"{run.folder}: no trial has a score, so there is no winner. "
            f"`protoprop status {shlex.quote(str(run.folder))}` says why; mend that and search "
            "again."
        )
    return best


def testable(whole: Dataset, root: str) -> Dataset:
    """Return the data without test images that repeat others, or refuse if it cannot be tested."""
    dataset = with_clean_test(whole)
    groups = list(dataset.vocabulary.cells(dataset.test.labels))
    if not any(cells.has_seen_and_unseen for cells in groups):
        kind = "a seen" if groups[0].unseen.any() else "an unseen"
        raise InputError(
            f"{root}: the test split has no image of {kind} "
            "pair, so HM is undefined. Split the data anew with `protoprop data split`, and "
            "search again."
        )
    remedy = (
        "Restore or replace the files; without their rows it would be other data than was searched"
    )
    require_usable(dataset.test.root, dataset.test.files, remedy, "test images")
    return dataset


def run_dataset(run: Run, data: str | None = None) -> Dataset:
    """Split as the run had it. data: where it is now, if it has moved."""
    root = run.space.data.root if data is None else data
    if root != BUILTIN_ROOT:
        root = absolute(root)
        if not Path(root).exists():
            raise InputError(
                f"{root}: the run's data is not there. Say where it is with --data. Given to the "
                "search's own command, that is remembered, also for --trial."
            )
    dataset = reopen_dataset(replace(run.space.data, root=root), run.fingerprint, run.rows)
    if (found := fingerprint(dataset)) != run.fingerprint:
        raise InputError(
            f"{root}: not the data that {run.folder} was searched on: its fingerprint is {found}, "
            f"not {run.fingerprint}. Labels, the split, or training or validation images differ. "
            "Name the original with --data, or start a new search."
        )
    return dataset
