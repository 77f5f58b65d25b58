"""The warnings and advice that are shown with a search's result."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from protoprop.settings import BUILTIN_ROOT
from protoprop.support.wording import counted, short_list
from search.report.axes import ChartAxis
from search.report.headline import describe_spending
from search.report.text import value_text
from search.state.cost import was_cut_short
from search.state.records import Run
from search.state.result import SearchResult
from search.state.warnings import search_warnings


class Notice(NamedTuple):
    """A warning for the reader of a result.

    Args:
        title: Its opening words, which the report sets in bold.
        text: The rest, which follows the title after a space.
    """

    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title} {self.text}"


def demo_notices(run: Run) -> Iterator[Notice]:
    """Warn that a run is on the built-in shapes, if it is.

    Args:
        run: The search.

    Yields:
        One notice for such a run, and none for a run on real data.
    """
    if run.space.data.root == BUILTIN_ROOT:
        yield Notice(
            "DEMO on built-in data.",
            "The images are simple shapes drawn by protoprop itself, so no figure here is a "
            "benchmark's or comparable with the paper's. --data PATH gives real data.",
        )


def cautions(result: SearchResult) -> list[Notice]:
    """List what a reader must know before quoting a search's score.

    Args:
        result: The search's result.

    Returns:
        Notices if the search is unfinished, if its time ran out before the winner was fully
        trained, if its test is out of date, or if the test set has had other uses.
    """
    return [*_unfinished(result), *_short_of_time(result), *_test_history(result)]


def advice(result: SearchResult) -> list[Notice]:
    """List the signs that a different search or better data would give a better model.

    Args:
        result: The search's result.

    Returns:
        The notices of `search_advice`, followed by the warnings about the data.
    """
    data_notices = (Notice("Data warning:", text) for text in result.run.data_warnings)
    return [*search_advice(result), *data_notices]


def search_advice(result: SearchResult) -> list[Notice]:
    """List the signs that a different search would give a better model.

    Args:
        result: The search's result.

    Returns:
        Notices if trials were stopped while all were still at chance, if the winner was still
        improving at its last epoch, or if it lies at the edge of a range.
    """
    warnings = [Notice("Warning:", text) for text in search_warnings(result.run)]
    return [*warnings, *_winner_at_edge(result)]


def _unfinished(result: SearchResult) -> Iterator[Notice]:
    if not result.is_finished:
        text = f"It has {describe_spending(result.run)}, so the winner may change."
        yield Notice("The search is unfinished.", text)


def _short_of_time(result: SearchResult) -> Iterator[Notice]:
    run = result.run
    best = result.winner
    if best is None or not result.is_finished:
        return
    remedy = "The same command with a higher --budget goes on from here."
    if best.trial.sample:
        train_images = run.images[0]
        share = f"{min(best.trial.sample, train_images):,} of the {train_images:,} training images"
        yield Notice("The budget was too short.", f"The model has learned from {share}. {remedy}")
    elif was_cut_short(best.trial, run.space):
        epochs = f"{best.trial.epochs:g} of {run.space.epochs(best.trial.params):g} epochs"
        yield Notice("The budget was too short.", f"The winner had time for {epochs}. {remedy}")


def _test_history(result: SearchResult) -> Iterator[Notice]:
    run = result.run
    if run.earlier_test_uses:
        yield Notice(
            "The test set was used outside this search's own test,",
            f"{counted(run.earlier_test_uses, 'time')}: by an ablation of its winner, by evaluate, "
            "or by a run that it was warm-started from. Report every use.",
        )
    if run.trial_tests:
        tested_trials = short_list(dict.fromkeys(str(use.trial) for use in run.trial_tests))
        yield Notice(
            "Single trials were tested",
            f"{counted(len(run.trial_tests), 'time')} (trial {tested_trials}). Choosing among "
            "trials by these scores spoils the test. Report every use.",
        )
    if not run.tests:
        return

    last = run.tests[-1]
    added_trials = len(run.search_trials) - last.trials
    if result.test is None:
        yield Notice(
            "The test is out of date.",
            f"It was of trial {last.winner}, after {counted(last.trials, 'trial')}. The search has "
            "gone on since, and its present winner has not been tested.",
        )
    elif added_trials:
        yield Notice(
            "The search was extended after its test,",
            f"by {counted(added_trials, 'trial')}. The winner has not changed.",
        )
    if len(run.tests) == 1:
        return

    image_checksums = {use.details.get("images") for use in run.tests} - {None}
    if len(image_checksums) > 1:
        yield Notice(
            "The test images were changed between its uses.",
            "These figures are of the latest images, and cannot be set beside the earlier ones.",
        )
    was_extended_between_tests = any(
        earlier.trials != later.trials or earlier.winner != later.winner
        for earlier, later in pairwise(run.tests)
    )
    if was_extended_between_tests:
        yield Notice(
            "This run was tested, extended and tested again.",
            f"The test set was used {len(run.tests)} times. Test scores were known when the search "
            "went on, so the later ones are not from untouched data. Report every use.",
        )
    else:
        yield Notice(
            f"The test set was used {len(run.tests)} times.", "Each use was of the same winner."
        )


def _winner_at_edge(result: SearchResult) -> Iterator[Notice]:
    run = result.run
    best = result.winner
    if best is None or len(run.search_trials) < 2:
        return
    params = run.space.without_unread(best.params)
    at_edge = []
    for parameter in run.space.searched:
        # The winner was drawn from one case's range, which may be narrower than all of them.
        case = replace(parameter.case_for(params), cases=())
        if parameter.name not in params or case.fixed:
            continue
        value = params[parameter.name]
        end = ChartAxis(case, run.space.settings_class).edge(value)
        if end:
            at_edge.append(f"{parameter.name} = {value_text(value)} ({end} end)")
    if at_edge:
        yield Notice(
            "The winner sits on the edge of a range.",
            f"{', '.join(at_edge)}. That may be chance. If protoprop sweep finds a better value "
            "beyond, widen the range in a new search, warm-started from this one.",
        )
