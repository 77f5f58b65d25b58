"""The results that lead the terminal, the report and MLflow, and what the search has spent."""

from collections import Counter
from dataclasses import dataclass

from protoprop.support.wording import counted
from search.report.final_model import costs
from search.report.tables import metric_text, percent, points
from search.report.text import duration, metric_name
from search.state.cost import cost
from search.state.ranking import ScoredConfiguration
from search.state.records import Run, TestUse
from search.state.result import SearchResult
from search.state.significance import CONFIDENCE

METRICS_LEGEND = (
    "HM is the harmonic mean of the accuracies on seen and on unseen pairs, and AUC the area under "
    "their curve."
)
_PAPER, _PREDICT, _GAIN = "For a paper", "What predict does", "Gain from the search"
_WORLDS = {"open": "every attribute × object", "closed": "all pairs that the data lists"}


@dataclass(frozen=True)
class HeadlineResult:
    """One labelled result, with the sentences that say what it is."""

    label: str
    value: str
    notes: list[str]


@dataclass(frozen=True)
class Headline:
    """Who won, and the three results: for a paper, of `predict`, and the gain over the default."""

    title: str
    results: list[HeadlineResult]


def headline(result: SearchResult) -> Headline:
    """Return the results of the run's test or, if it has no current one, of its validation."""
    run, best, use = result.run, result.winner, result.test
    if best is None:
        is_broken = any(trial.state in ("failed", "diverged") for trial in run.trials)
        return Headline("No trial gave a score" if is_broken else "No trial has a score yet", [])
    title = (
        f"Trial {best.trial.number} {'has the best settings' if result.is_finished else 'leads'}"
    )
    paper = _tested_winner(run, use) if use else _untested_winner(result, best)
    return Headline(title, [paper, *_predictions(result), _gain(result, best)])


def _tested_winner(run: Run, use: TestUse) -> HeadlineResult:
    seeds = len(use.details["seeds"])
    spread = f"mean ± standard error over {seeds} seeds" if seeds > 1 else "one seed"
    notes = [
        f"Trial {use.winner} as a single model, {spread}, by the field's protocol "
        f"({use.details['world']} world, top {use.details['topk']}), which tunes a bias on "
        "the test images."
    ]
    if ends := use.details.get("interval"):
        notes.append(
            f"The ± is for seeds alone. Allowing for which pairs are tested, the {CONFIDENCE:.0%} "
            f"interval of its {metric_name(run.metric)} is {percent(ends[0])} to "
            f"{percent(ends[1])}."
        )
    figures = f"test HM {metric_text(use.test, 'hm')}, AUC {metric_text(use.test, 'auc')}"
    return HeadlineResult(_PAPER, figures, notes)


def _untested_winner(result: SearchResult, best: ScoredConfiguration) -> HeadlineResult:
    run, seeds = result.run, len(best.seeds)
    spread = f"mean ± standard error over {seeds} seeds" if seeds > 1 else "one seed"
    if ends := result.interval:
        spread += f"; {CONFIDENCE:.0%} interval {percent(ends[0])} to {percent(ends[1])}"
    note = (
        f"Trial {best.trial.number} has validation {metric_name(run.metric)} "
        f"{metric_text(best.val, run.metric)} ({spread})."
    )
    return HeadlineResult(
        _PAPER, "not tested yet", [note, "Validation chose it, so do not quote that."]
    )


def _predictions(result: SearchResult) -> list[HeadlineResult]:
    model, found = result.final_model, result.delivered
    about = [f"protoprop predict uses best/: {costs(model)}."] if model else []
    if found:
        seen, unseen = percent(found["seen_accuracy"]), percent(found["unseen_accuracy"])
        note = (
            f"{seen}% on seen pairs and {unseen}% on unseen ones, choosing among "
            f"{_WORLDS[found['world']]}."
        )
        value = f"{percent(found['accuracy'])}% of test images right"
        return [HeadlineResult(_PREDICT, value, [note, *about])]
    return [HeadlineResult(_PREDICT, "not tested yet", about)] if model else []


def _gain(result: SearchResult, best: ScoredConfiguration) -> HeadlineResult:
    if best.trial.number == 0:
        return HeadlineResult(
            _GAIN, "none", ["No trial beat the default configuration, which is trial 0."]
        )
    run, use, verdict = result.run, result.test, result.gain
    if verdict is None:
        return HeadlineResult(
            _GAIN, "unknown", ["The default configuration, trial 0, has no score."]
        )
    value = (
        f"{points(verdict.difference)} {'test' if use else 'validation'} {metric_name(run.metric)}"
    )
    return HeadlineResult(
        _GAIN, value, [f"Over the default configuration, trial 0. {verdict.sentence()}"]
    )


def states(run: Run) -> str:
    """Such as "12 trials: 5 complete, 7 pruned"."""
    tally = Counter(trial.state for trial in run.search_trials)
    parts = ", ".join(f"{number:,} {state}" for state, number in tally.most_common())
    return counted(tally.total(), "trial") + (f": {parts}" if parts else "")


def spending(run: Run) -> str:
    money, budget = cost(run), run.space.budget
    if budget is None:
        return f"{money.spent:.1f} trainings spent"
    if isinstance(budget, str):
        return f"{duration(3600 * run.hours)} of {budget} spent on {money.spent:.1f} trainings"
    left = max((money.budget or 0) - money.spent, 0)
    return f"{money.spent:.1f} of {budget:g} trainings spent, {left:.1f} left"


def compute_spent(run: Run) -> str:
    """Return the workers' time in features and training, without results that were carried over."""
    own = [trial for trial in run.trials if trial.origin is None]
    total = sum(trial.seconds + trial.feature_seconds for trial in own)
    finalists = sum(trial.seconds for trial in own if trial.is_finalist)
    share = f", {duration(finalists)} of it on fresh seeds and folds" if finalists else ""
    return f"{duration(total)} of compute{share}"
