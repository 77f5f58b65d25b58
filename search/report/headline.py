"""The results that lead the terminal, the report and MLflow, and what the search has spent."""

from collections import Counter
from dataclasses import dataclass

from protoprop.support.wording import counted
from search.report.final_model import describe_costs
from search.report.tables import metric_text, percent, signed_points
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
_PAPER_LABEL = "For a paper"
_PREDICT_LABEL = "What predict does"
_GAIN_LABEL = "Gain from the search"
_WORLDS = {"open": "every attribute × object", "closed": "all pairs that the data lists"}


@dataclass(frozen=True)
class HeadlineResult:
    """One of a search's main results, as text.

    Args:
        label: What it is, such as "For a paper".
        value: The result, such as "test HM 50.2 ± 1.3, AUC 34.7 ± 0.8".
        notes: Sentences that say how it was measured.
    """

    label: str
    value: str
    notes: list[str]


@dataclass(frozen=True)
class Headline:
    """The top of a report, which says which trial won and how well it does.

    Args:
        title: A phrase such as "Trial 7 has the best settings".
        results: The result for a paper, that of `predict` if there is a final model, and the gain
            over the default configuration. It is empty while no trial has a score.
    """

    title: str
    results: list[HeadlineResult]


def headline(result: SearchResult) -> Headline:
    """Summarise a search in its main results.

    Args:
        result: The search's result.

    Returns:
        The results of its test or, if it has no up-to-date test, those of its validation.
    """
    best = result.winner
    test = result.test
    if best is None:
        has_failures = any(trial.state in ("failed", "diverged") for trial in result.run.trials)
        return Headline("No trial gave a score" if has_failures else "No trial has a score yet", [])
    status = "has the best settings" if result.is_finished else "leads"
    for_paper = _tested_winner(result.run, test) if test else _untested_winner(result, best)
    results = [for_paper, *_final_model_results(result), _gain_over_default(result, best)]
    return Headline(f"Trial {best.trial.number} {status}", results)


def _describe_spread(seeds: int) -> str:
    return f"mean ± standard error over {seeds} seeds" if seeds > 1 else "one seed"


def _tested_winner(run: Run, test: TestUse) -> HeadlineResult:
    spread = _describe_spread(len(test.details["seeds"]))
    notes = [
        f"Trial {test.winner} as a single model, {spread}, by the field's protocol "
        f"({test.details['world']} world, top {test.details['topk']}), which tunes a bias on "
        "the test images."
    ]
    interval = test.details.get("interval")
    if interval:
        low, high = interval
        notes.append(
            f"The ± is for seeds alone. Allowing for which pairs are tested, the {CONFIDENCE:.0%} "
            f"interval of its {metric_name(run.metric)} is {percent(low)} to {percent(high)}."
        )
    figures = f"test HM {metric_text(test.test, 'hm')}, AUC {metric_text(test.test, 'auc')}"
    return HeadlineResult(_PAPER_LABEL, figures, notes)


def _untested_winner(result: SearchResult, best: ScoredConfiguration) -> HeadlineResult:
    run = result.run
    spread = _describe_spread(len(best.seeds))
    if result.interval:
        low, high = result.interval
        spread += f"; {CONFIDENCE:.0%} interval {percent(low)} to {percent(high)}"
    note = (
        f"Trial {best.trial.number} has validation {metric_name(run.metric)} "
        f"{metric_text(best.val, run.metric)} ({spread})."
    )
    return HeadlineResult(
        _PAPER_LABEL, "not tested yet", [note, "Validation chose it, so do not quote that."]
    )


def _final_model_results(result: SearchResult) -> list[HeadlineResult]:
    """Return the result of `predict` in a list, which is empty if there is no final model."""
    model = result.final_model
    scores = result.final_model_scores
    model_notes = [f"protoprop predict uses best/: {describe_costs(model)}."] if model else []
    if scores:
        seen = percent(scores["seen_accuracy"])
        unseen = percent(scores["unseen_accuracy"])
        note = (
            f"{seen}% on seen pairs and {unseen}% on unseen ones, choosing among "
            f"{_WORLDS[scores['world']]}."
        )
        value = f"{percent(scores['accuracy'])}% of test images right"
        return [HeadlineResult(_PREDICT_LABEL, value, [note, *model_notes])]
    return [HeadlineResult(_PREDICT_LABEL, "not tested yet", model_notes)] if model else []


def _gain_over_default(result: SearchResult, best: ScoredConfiguration) -> HeadlineResult:
    if best.trial.number == 0:
        return HeadlineResult(
            _GAIN_LABEL, "none", ["No trial beat the default configuration, which is trial 0."]
        )
    gain = result.gain
    if gain is None:
        return HeadlineResult(
            _GAIN_LABEL, "unknown", ["The default configuration, trial 0, has no score."]
        )
    split = "test" if result.test else "validation"
    value = f"{signed_points(gain.difference)} {split} {metric_name(result.run.metric)}"
    return HeadlineResult(
        _GAIN_LABEL, value, [f"Over the default configuration, trial 0. {gain.sentence()}"]
    )


def describe_trial_states(run: Run) -> str:
    """Count a run's search trials by their state.

    Args:
        run: The search.

    Returns:
        A phrase such as "12 trials: 7 pruned, 5 complete", with the commonest state first.
    """
    counts = Counter(trial.state for trial in run.search_trials)
    total = counted(counts.total(), "trial")
    parts = ", ".join(f"{count:,} {state}" for state, count in counts.most_common())
    return f"{total}: {parts}" if parts else total


def describe_spending(run: Run) -> str:
    """Say how much of its budget a search has spent.

    Args:
        run: The search.

    Returns:
        A phrase such as "4.2 of 12 trainings spent, 7.8 left". The unit is a full training of the
        default configuration, and a budget in wall time is given as a time too.
    """
    run_cost = cost(run)
    budget = run.space.budget
    if budget is None:
        return f"{run_cost.spent:.1f} trainings spent"
    if isinstance(budget, str):
        return f"{duration(3600 * run.hours)} of {budget} spent on {run_cost.spent:.1f} trainings"
    remaining = max((run_cost.budget or 0) - run_cost.spent, 0)
    return f"{run_cost.spent:.1f} of {budget:g} trainings spent, {remaining:.1f} left"


def describe_compute(run: Run) -> str:
    """Say how long the workers have spent on features, training and validation.

    Args:
        run: The search. Results that a warm start carried over do not count.

    Returns:
        A phrase such as "12 min of compute, 3.0 min of it on fresh seeds and folds".
    """
    trials = [trial for trial in run.trials if trial.origin is None]
    total_seconds = sum(trial.seconds + trial.feature_seconds for trial in trials)
    finalist_seconds = sum(trial.seconds for trial in trials if trial.is_finalist)
    text = f"{duration(total_seconds)} of compute"
    if finalist_seconds:
        text += f", {duration(finalist_seconds)} of it on fresh seeds and folds"
    return text
