"""The top of the page: who won, by how much, at what cost, and what to be wary of."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from protoprop.config import BUILTIN_ROOT
from search.records import Run, TestUse
from search.report.axes import Axis
from search.report.compute import compute
from search.report.tables import MISSING, metric_text, percent
from search.report.text import capitalised, count, duration, metric_name, value_text
from search.selection import Contender, baseline, score, winner
from search.verdict import Verdict, compare, current_test


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    note: str


@dataclass(frozen=True)
class Answer:
    headline: str
    finding: str
    figures: list[Figure]


@dataclass(frozen=True)
class Notice:
    title: str
    text: str


def answer(run: Run) -> Answer:
    best = winner(run)
    if best is None:
        broken = any(trial.state in ("failed", "diverged") for trial in run.trials)
        reason = "The causes are below." if broken else "None has reached a validation yet."
        return Answer("There is no winner", f"No trial gave a usable score. {reason}", [])
    use = current_test(run)
    measure = f"{'test' if use else 'validation'} {metric_name(run.metric)}"
    metrics = use.test if use else best.val
    verdict = stored_verdict(use) if use else _validation_verdict(run, best)
    finding = comparison(verdict, best.trial.number, measure)
    if use is None:
        finding += " Validation chose it, and so flatters it; it has not been tested."
    seeds = len(best.seeds)
    spread = f"mean ± standard error, {seeds} seeds" if seeds > 1 else "one seed: error unknown"
    result = Figure(capitalised(measure), metric_text(metrics, run.metric), spread)
    verb = "wins" if all(trial.finished for trial in run.trials) else "leads"
    return Answer(
        f"Trial {best.trial.number} {verb} with a {measure} of {percent(metrics[run.metric])}",
        finding,
        [result, _gain(verdict, best), *_cost(run)],
    )


def stored_verdict(use: TestUse) -> Verdict | None:
    return Verdict(**use.details["verdict"]) if use.details["verdict"] else None


def comparison(verdict: Verdict | None, winning_trial: int, measure: str) -> str:
    if verdict:
        return verdict.sentence(measure)
    if winning_trial == 0:
        return "The winner is the priors: no other trial did better on validation."
    return "The priors, trial 0, have no score to compare it with."


def states(run: Run) -> str:
    """Such as "12 trials: 5 complete, 7 pruned"."""
    tally = Counter(trial.state for trial in run.search_trials)
    parts = ", ".join(f"{number:,} {state}" for state, number in tally.most_common())
    return count(tally.total(), "trial") + (f": {parts}" if parts else "")


def demo_notice(run: Run) -> Notice | None:
    if run.space.data.root != BUILTIN_ROOT:
        return None
    return Notice(
        "This is a demo on built-in data.",
        "The images are simple shapes drawn by protoprop itself. No figure here is a result on a "
        "benchmark, or comparable with the paper's.",
    )


def cautions(run: Run) -> list[Notice]:
    """What a reader must know before quoting the score."""
    return [*_unfinished(run), *_test_history(run)]


def advice(run: Run) -> list[Notice]:
    return [*_edges(run), *(Notice("Data warning:", text) for text in run.data_warnings)]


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
    error = "" if verdict.error is None else f" ± {100 * verdict.error:.1f}"
    notes = {True: "exceeds the noise", False: "within the noise", None: "noise unknown"}
    value = f"{100 * verdict.difference:+.1f}{error}".replace("-", "−")
    return Figure(label, value, notes[verdict.exceeds_noise])


def _cost(run: Run) -> list[Figure]:
    cost = compute(run)
    parts = f"{duration(cost.search)} search, {duration(cost.finalists)} finalists"
    note = parts if cost.finalists else "summed over workers"
    spent = Figure("Compute spent", duration(cost.search + cost.finalists), note)
    if not cost.saved:
        return [spent, Figure("Saved by early stopping", MISSING, "no trial was stopped")]
    share = cost.saved / (cost.saved + cost.search)
    estimate = f"an estimate: {share:.0%} of the search"
    return [spent, Figure("Saved by early stopping", f"≈ {duration(cost.saved)}", estimate)]


def _unfinished(run: Run) -> Iterator[Notice]:
    if waiting := sum(not trial.finished for trial in run.trials):
        yield Notice(
            "The search is unfinished.",
            f"It has {count(waiting, 'training')} still to end, so the winner may change.",
        )


def _test_history(run: Run) -> Iterator[Notice]:
    if not run.tests:
        return
    last = run.tests[-1]
    if current_test(run) is None:
        yield Notice(
            "The test is out of date.",
            f"It was of trial {last.winner}, after {count(last.trials, 'trial')}. The search has "
            "gone on since, and its present winner has not been tested.",
        )
    if len(run.tests) == 1:
        return
    if any(a.trials != b.trials or a.winner != b.winner for a, b in pairwise(run.tests)):
        yield Notice(
            "This run was tested, extended and tested again.",
            f"The test set was used {len(run.tests)} times. Test scores were known when the search "
            "went on, so the later ones are not from untouched data. Report every use.",
        )
    else:
        yield Notice(
            f"The test set was used {len(run.tests)} times.", "Each use was of the same winner."
        )


def _edges(run: Run) -> Iterator[Notice]:
    best = winner(run)
    if best is None or len(run.search_trials) < 2:
        return
    found = [
        f"{parameter.name} = {value_text(best.params[parameter.name])} ({end} end)"
        for parameter in run.space.searched
        if parameter.name in best.params
        and (end := Axis(parameter).edge(best.params[parameter.name]))
    ]
    if found:
        yield Notice(
            "The winner sits on the edge of a range.",
            f"{', '.join(found)}. A better value may lie beyond: widen the range in a new search, "
            "warm-started from this one.",
        )
