"""A search's leaderboard, winner and test results, for a live terminal and for `status`."""

from collections import Counter

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table as RichTable
from rich.text import Text

from protoprop.support.wording import counted
from search.effects import estimate_effects
from search.report import final_model_scores, settings
from search.report.headline import METRICS_LEGEND, describe_spending, headline
from search.report.notices import cautions, search_advice
from search.report.run_tables import (
    attribute_columns_table,
    describe_protocol,
    main_results_table,
    selection_table,
)
from search.report.tables import MISSING, Table, metric_text, percent
from search.report.text import assignments, duration, value_text
from search.space import Params
from search.state.cost import cost
from search.state.ranking import leaderboard, missing_trainings
from search.state.records import Run, TestUse, Trial, TrialTest
from search.state.result import SearchResult
from search.strategy.plan import estimate_seconds_left, estimate_trainings_left
from search.terminal.console import plain_console, say, say_labelled, to_rich_table

_MAX_LEADERS = 5
_MAX_RUNNING = 4
# The leaderboard's columns before the settings take this many characters.
_FIXED_COLUMNS_WIDTH = 36
_BOARD_LEGEND = "Each trial's best validation, one seed, in percent. Pruned means stopped early."
_SELECTION_LEGEND = (
    "The final selection: each leader's mean validation score as it got fresh seeds."
)
_IMPORTANCE_LEGEND = (
    "Each setting's share of the settings' effect on a whole training, in percent, with its 95% "
    "interval. Best minus worst is in points."
)


def describe_progress(run: Run, active: bool) -> str:
    """Say how far a search has got.

    Args:
        run: The search.
        active: Whether a process is working on it. Only then is the remaining time estimated.

    Returns:
        A phrase such as "4.2 of 12 trainings spent, 7.8 left, 9 trials, about 2.0 min left".
    """
    parts = [describe_spending(run), counted(len(run.search_trials), "trial")]
    finalists = run.finalist_trials
    planned_finalists = len(finalists) + len(missing_trainings(run))
    if planned_finalists:
        finished_finalists = sum(trial.finished for trial in finalists)
        parts.append(f"{finished_finalists}/{planned_finalists} follow-up trainings")
    remaining_seconds = estimate_seconds_left(run) if active else None
    if remaining_seconds:
        parts.append(f"about {duration(remaining_seconds)} left")
    return ", ".join(parts)


def render_leaderboard(run: Run, active: bool, width: int) -> RenderableType:
    """Lay out a search's progress bar, its five leading trials and up to four running ones.

    Args:
        run: The search.
        active: Whether a process is working on it. If not, unfinished trials show as stopped.
        width: The available width in characters, which limits how many settings are shown.

    Returns:
        An object for a Rich console to print.
    """
    spent_trainings = cost(run).spent
    total_trainings = (spent_trainings + estimate_trainings_left(run)) or 1
    progress = RichTable.grid(padding=(0, 2))
    progress.add_row(
        ProgressBar(total_trainings, spent_trainings, width=20),
        Text(describe_progress(run, active)),
    )
    state_counts = Counter(trial.state for trial in run.search_trials if not trial.active)
    tally = ", ".join(f"{count} {state}" for state, count in sorted(state_counts.items()))
    title = Text.assemble(
        (run.space.name, "bold"), f" on {run.dataset_name}", (f"  {tally}", "dim")
    )
    return Group(title, progress, "", _trials_table(run, active, width), Text(_BOARD_LEGEND, "dim"))


def print_standings(run: Run, active: bool, details: bool = False) -> None:
    """Print the leaderboard, the winner and the headline results.

    Args:
        run: The search.
        active: Whether a process is working on it.
        details: Whether to add the final selection, the importances and the test's tables.
    """
    console = plain_console()
    console.print("", render_leaderboard(run, active, console.width), "")
    result = SearchResult(run)
    best = result.winner
    if run.kind != "search" or best is None:
        return
    is_decided = result.is_finished and not active
    chosen = assignments(_notable_settings(run, best.trial), " ")
    label = "Winner" if is_decided else "Leader"
    say_labelled(label, f"trial {best.trial.number}: {chosen}".rstrip(": "))
    effects = estimate_effects(run) if is_decided or details else None
    if run.space.searched and is_decided:
        say_labelled("Settings", settings.describe_effects(run, effects))
    print_headline(result)
    if details:
        _print_table(_SELECTION_LEGEND, selection_table(run))
        _print_table(_IMPORTANCE_LEGEND, settings.importance_table(effects))
        if result.test:
            print_test_details(result.test)
    if is_decided:
        say(*search_advice(result))
    say(*cautions(result))


def print_headline(result: SearchResult) -> None:
    """Print the result for a paper, that of `predict`, and the gain over the default configuration.

    Args:
        result: The search's result. If it has no up-to-date test, validation scores are printed.
    """
    say("")
    for item in headline(result).results:
        say(f"{item.label}: {item.value}")
        for note in item.notes:
            say(f"    {note}")
    say(METRICS_LEGEND)


def print_test_details(use: TestUse) -> None:
    """Print the tables of a test that the headline leaves out.

    Args:
        use: The test.
    """
    model_scores = use.details.get("delivered")
    if model_scores:
        model_legend = (
            f"What predict does, in percent. {final_model_scores.legend(model_scores)} "
            f"{final_model_scores.attribute_columns_legend(model_scores)}"
        )
        _print_table(model_legend.strip(), final_model_scores.scores_table(model_scores))
        say(final_model_scores.describe_abstention(model_scores))

    # The table is transposed to a column for each configuration, so that it fits in 80 characters.
    results = main_results_table(use)
    header, *rows = zip(results.header, *results.rows, strict=True)
    spread = "mean ± standard error" if len(use.details["seeds"]) > 1 else "one seed"
    paper_legend = (
        f"For a paper, in percent (single models, {describe_protocol(use)}; {spread}). The "
        "protocol tunes a bias for unseen pairs on the test images; HM at validation bias takes "
        "validation's."
    )
    _print_table(paper_legend, Table(header, rows))
    by_column = attribute_columns_table(use.test, ("hm", "auc", "accuracy"))
    _print_table("The winner in each attribute column.", by_column)
    if model_scores:
        say(final_model_scores.describe_protocol_scores(model_scores))


def print_trial_test(use: TrialTest) -> None:
    """Print the result of `test --trial`.

    Args:
        use: The test of that one trial.
    """
    say(
        f"Trial {use.trial}, on its one seed, in percent",
        f"By the field's protocol: test HM {percent(use.test['hm'])}, "
        f"AUC {percent(use.test['auc'])}",
        f"What predict --trial {use.trial} does: {percent(use.delivered['accuracy'])}% of test "
        "images right",
    )


def _trials_table(run: Run, active: bool, width: int) -> RichTable:
    leaders = leaderboard(run)[:_MAX_LEADERS]
    leader_numbers = {trial.number for trial in leaders}
    other_running = [
        trial
        for trial in run.trials
        if trial.state == "running" and trial.number not in leader_numbers
    ]
    trials = leaders + other_running[:_MAX_RUNNING]
    configurations = [run.space.without_unread(trial.params) for trial in trials]
    columns = _setting_columns(configurations, width - _FIXED_COLUMNS_WIDTH)
    rows = []
    for trial, *values in zip(trials, *columns.values(), strict=True):
        best = trial.best(run.metric)
        scores = [metric_text(best.val if best else {}, key) for key in ("hm", "auc")]
        state = _state_text(trial, is_run_active=active)
        rows.append([str(trial.number), state, f"{trial.epochs:g}", *scores, *values])
    header = ["trial", "state", "epochs", "val\nHM", "val\nAUC", *columns]
    table = to_rich_table(Table(header, rows))
    table.row_styles = ["cyan" if trial.active else "" for trial in trials]
    return table


def _state_text(trial: Trial, is_run_active: bool) -> str:
    if not trial.active:
        return trial.state
    if not is_run_active:
        return "stopped"
    return "finalist" if trial.is_finalist else "running"


def _setting_columns(configurations: list[Params], free_width: int) -> dict[str, list[str]]:
    """Return the cells of the settings in which these configurations differ, by their headers.

    If not all of them fit, those with the most distinct values are preferred.
    """
    names = dict.fromkeys(name for params in configurations for name in params)
    columns = {
        name.replace("_", "\n"): [
            value_text(params.get(name, MISSING)) for params in configurations
        ]
        for name in names
    }
    value_counts = {header: len(set(cells) - {MISSING}) for header, cells in columns.items()}
    fitting = set()
    for header, cells in sorted(columns.items(), key=lambda item: -value_counts[item[0]]):
        width = 2 + max(map(len, header.split() + cells))
        if value_counts[header] > 1 and width <= free_width:
            fitting.add(header)
            free_width -= width
    return {header: cells for header, cells in columns.items() if header in fitting}


def _notable_settings(run: Run, trial: Trial) -> Params:
    """Return the settings that its model reads, and that are searched or differ from trial 0's."""
    searched_names = {parameter.name for parameter in run.space.searched}
    first_params = run.trials[0].params
    return {
        name: value
        for name, value in run.space.without_unread(trial.params).items()
        if name in searched_names or first_params.get(name) != value
    }


def _print_table(legend: str, table: Table) -> None:
    if table.rows:
        say("", legend)
        plain_console().print(to_rich_table(table))
