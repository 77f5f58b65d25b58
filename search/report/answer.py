"""The top of the page: what the model does or, untested, who won; and at what cost."""

from collections import Counter
from typing import NamedTuple

from protoprop.support.wording import counted
from search.report import delivered
from search.report.tables import MISSING, metric_text, percent, points
from search.report.text import capitalised, duration, metric_name
from search.state.cost import cost, seconds_left
from search.state.ranking import Contender, baseline, outstanding, score, winner
from search.state.records import Run, TestUse
from search.state.verdict import CONFIDENCE, Verdict, compare, current_test, interval


class Figure(NamedTuple):
    label: str
    value: str
    note: str


class Answer(NamedTuple):
    headline: str
    finding: str
    figures: list[Figure]


def answer(run: Run) -> Answer:
    best = winner(run)
    if best is None:
        broken = any(trial.state in ("failed", "diverged") for trial in run.trials)
        reason = "The causes are below." if broken else "None has reached a validation yet."
        return Answer("There is no winner", f"No trial gave a usable score. {reason}", [])
    use = current_test(run)
    if use and (found := use.details.get("delivered")):
        return _delivered(run, found)
    measure = f"{'test' if use else 'validation'} {metric_name(run.metric)}"
    metrics = use.test if use else best.val
    verdict = stored_verdict(use) if use else _validation_verdict(run, best)
    finding = comparison(verdict, best.trial.number, measure)
    if use is None and best.fair:
        finding += (
            " Its seeds had no part in choosing it, but the validation images did; it has not "
            "been tested."
        )
    elif use is None:
        finding += " Validation chose it, and so flatters it; it has not been tested."
    seeds = len(best.seeds)
    spread = f"mean ± standard error, {seeds} seeds" if seeds > 1 else "one seed: error unknown"
    if use is None and (ends := interval(run, best)):
        spread += f"; {CONFIDENCE:.0%} interval {percent(ends[0])} to {percent(ends[1])}"
    result = Figure(capitalised(measure), metric_text(metrics, run.metric), spread)
    verb = "leads" if outstanding(run) else "wins"
    return Answer(
        f"Trial {best.trial.number} {verb} with a {measure} of {percent(metrics[run.metric])}",
        finding,
        [
            result,
            _gain(verdict, best),
            _budget(run),
            _compute(run),
        ],
    )


def _delivered(run: Run, found: delivered.Delivered) -> Answer:
    accuracy, seen, unseen = (percent(found[f"{k}accuracy"]) for k in ("", "seen_", "unseen_"))
    return Answer(
        f"The model gets {accuracy}% of the test images right",
        f"That is {seen}% on seen pairs and {unseen}% on unseen ones. {delivered.what(found)}",
        [
            Figure(
                "Mean HM of the groups" if "groups" in found else "Delivered HM",
                percent(found["hm"]),
                delivered.hm_note(found),
            ),
            Figure("Calibration error", percent(found["ece"]), "probability against accuracy"),
            _budget(run),
            _compute(run),
        ],
    )


def test_finding(use: TestUse) -> str:
    """By the field's protocol: on the single models, and then on the delivered one."""
    measure = f"test {metric_name(use.details['metric'])}"
    text = comparison(stored_verdict(use), use.winner, measure)
    if ends := use.details.get("interval"):
        span = f"{percent(ends[0])} to {percent(ends[1])}"
        text += f" Over pairs and seeds, its {measure} has a {CONFIDENCE:.0%} interval of {span}."
    if found := use.details.get("delivered"):
        text += f" {delivered.by_protocol(found)}"
    return text


def stored_verdict(use: TestUse) -> Verdict | None:
    return Verdict(**use.details["verdict"]) if use.details["verdict"] else None


def comparison(verdict: Verdict | None, winning_trial: int, measure: str) -> str:
    if verdict:
        return verdict.sentence(measure)
    if winning_trial == 0:
        return "The winner is the priors: no other settings were found to beat them."
    return "The priors, trial 0, have no score to compare it with."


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


def _validation_verdict(run: Run, best: Contender) -> Verdict | None:
    priors = baseline(run)
    if priors is None or best.trial.number == 0:
        return None
    ours, theirs = ([score(seed, run.metric)[0] for seed in c.seeds] for c in (best, priors))
    return compare(ours, theirs)


def _gain(verdict: Verdict | None, best: Contender) -> Figure:
    label = "Gain over the priors"
    if verdict is None:
        return Figure(label, MISSING, "no score" if best.trial.number else "the priors won")
    notes = {True: "exceeds the noise", False: "within the noise", None: "noise unknown"}
    return Figure(label, points(verdict.difference, verdict.error), notes[verdict.exceeds_noise])


def _compute(run: Run) -> Figure:
    """Workers' time in features and training. Results carried over from another run are free."""
    own = [trial for trial in run.trials if trial.origin is None]
    total = sum(trial.seconds + trial.feature_seconds for trial in own)
    search = total - sum(trial.seconds for trial in own if trial.is_finalist)
    parts = f"{duration(search)} search, {duration(total - search)} finalists"
    return Figure("Compute spent", duration(total), parts if total > search else "over all workers")


def _budget(run: Run) -> Figure:
    money, budget = cost(run), run.space.budget
    if budget is None:
        return Figure("Trainings spent", f"{money.spent:.1f}", "with no budget")
    if (seconds := seconds_left(run)) is not None:
        note = f"{money.spent:.1f} full trainings; {duration(max(seconds, 0))} left"
        return Figure("Budget spent", f"{duration(3600 * run.hours)} of {budget}", note)
    left = max((money.budget or 0) - money.spent, 0)
    note = f"full trainings; {left:.1f} left"
    return Figure("Budget spent", f"{money.spent:.1f} of {budget:g}", note)
