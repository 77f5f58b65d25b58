"""A search's leaderboard, winner and test results, for a live terminal and for `status`."""

from collections import Counter

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table as Grid
from rich.text import Text

from search.effects import estimate_effects
from search.report import delivered, settings
from search.report.headline import METRICS_LEGEND, headline, spending
from search.report.notices import cautions, search_advice
from search.report.run_tables import group_table, main_results, protocol, selection_table
from search.report.tables import MISSING, Table, metric_text, percent
from search.report.text import assignments, duration, value_text
from search.state.cost import cost
from search.state.ranking import (
    leaderboard,
    missing_trainings,
)
from search.state.records import Run, TestUse, Trial, TrialTest
from search.state.result import SearchResult
from search.strategy.plan import seconds_to_go, trainings_to_go
from search.terminal.console import drawn, plain_console, say, say_labelled

_LEADERS, _RUNNING = 5, 4
_BOARD_LEGEND = "Each trial's best validation, one seed, in percent. Pruned means stopped early."
_RACE_LEGEND = "The final selection: each leader's mean validation score as it got fresh seeds."
_IMPORTANCE_LEGEND = (
    "Each setting's share of the settings' effect on a whole training, in percent, with its 95% "
    "interval. Best minus worst is in points."
)
_SCORE_WIDTH = 36  # of the columns before the settings


def standing(run: Run, active: bool) -> str:
    """Such as `4.2 of 12 trainings spent, 7.8 left, 9 trials, about 2 min left`."""
    parts = [spending(run), f"{len(run.search_trials)} trials"]
    seeds = [trial.finished for trial in run.finalist_trials]
    if planned := len(seeds) + len(missing_trainings(run)):
        parts.append(f"{sum(seeds)}/{planned} follow-up trainings")
    if active and (seconds := seconds_to_go(run)):
        parts.append(f"about {duration(seconds)} left")
    return ", ".join(parts)


def board(run: Run, active: bool, width: int) -> RenderableType:
    done = cost(run).spent
    total = done + trainings_to_go(run) or 1
    counts = Counter(trial.state for trial in run.search_trials if not trial.active)
    tally = ", ".join(f"{n} {s}" for s, n in sorted(counts.items()))
    head = Grid.grid(padding=(0, 2))
    head.add_row(ProgressBar(total, done, width=20), Text(standing(run, active)))
    title = Text.assemble(
        (run.space.name, "bold"), f" on {run.dataset_name}", (f"  {tally}", "dim")
    )
    return Group(title, head, "", _trials(run, active, width), Text(_BOARD_LEGEND, "dim"))


def _trials(run: Run, active: bool, width: int) -> Grid:
    shown = leaderboard(run)[:_LEADERS]
    numbers = {trial.number for trial in shown}
    shown += [t for t in run.trials if t.state == "running" and t.number not in numbers][:_RUNNING]
    columns, rows = _setting_columns(shown, width - _SCORE_WIDTH), []
    for trial, *values in zip(shown, *columns.values(), strict=True):
        best = trial.best(run.metric)
        scores = [metric_text(best.val if best else {}, key) for key in ("hm", "auc")]
        under_way = "stopped" if not active else "finalist" if trial.is_finalist else "running"
        state = under_way if trial.active else trial.state
        rows.append([str(trial.number), state, f"{trial.epochs:g}", *scores, *values])
    grid = drawn(Table(["trial", "state", "epochs", "val\nHM", "val\nAUC", *columns], rows))
    grid.row_styles = ["cyan" if trial.active else "" for trial in shown]
    return grid


def _setting_columns(trials: list[Trial], room: int) -> dict[str, list[str]]:
    """The settings in which these trials differ, as many as fit, those with most values first."""
    columns = {
        key.replace("_", "\n"): [value_text(trial.params.get(key, MISSING)) for trial in trials]
        for key in dict.fromkeys(key for trial in trials for key in trial.params)
    }
    fitting = set()
    for header, cells in sorted(columns.items(), key=lambda item: -len(set(item[1]))):
        width = 2 + max(map(len, header.split() + cells))
        if len(set(cells)) > 1 and width <= room:
            fitting.add(header)
            room -= width
    return {header: cells for header, cells in columns.items() if header in fitting}


def print_standings(run: Run, active: bool, details: bool = False) -> None:
    """Print the leaderboard, the winner and the headline results.

    Args:
        run: The search.
        active: Whether a process is working on it.
        details: Whether to add the final selection, the importances and the test's tables.
    """
    console = plain_console()
    console.print("", board(run, active, console.width), "")
    result = SearchResult(run)
    best = result.winner
    if run.kind != "search" or best is None:
        return
    is_decided = result.is_finished and not active
    read = best.params.keys() & run.space.read_by(best.params)
    shown = {p.name for p in run.space.searched} | {
        name for name, value in best.params.items() if run.trials[0].params.get(name) != value
    }
    chosen = {name: value for name, value in best.params.items() if name in read & shown}
    label = "Winner" if is_decided else "Leader"
    say_labelled(label, f"trial {best.trial.number}: {assignments(chosen, ' ')}".rstrip(": "))
    effects = estimate_effects(run) if is_decided or details else None
    if run.space.searched and is_decided:
        say_labelled("Settings", settings.finding(run, effects))
    print_headline(result)
    if details:
        _print_table(_RACE_LEGEND, selection_table(run))
        _print_table(_IMPORTANCE_LEGEND, settings.importance_table(effects))
        if result.test:
            print_test_details(result.test)
    say(*(search_advice(result) if is_decided else ()), *cautions(result))


def print_headline(result: SearchResult) -> None:
    """Print the result for a paper, that of `predict`, and the gain over the default."""
    say("")
    for line in headline(result).results:
        say(f"{line.label}: {line.value}", *(f"    {note}" for note in line.notes))
    say(METRICS_LEGEND)


def print_test_details(use: TestUse) -> None:
    """Print the tables of a test that the headline leaves out."""
    found = use.details.get("delivered")
    if found:
        legend = f"What predict does, in percent. {delivered.legend(found)}"
        _print_table(f"{legend} {delivered.of_groups(found)}".strip(), delivered.table(found))
        say(delivered.when_sure(found))
    # A column for each configuration, not each metric, so that it fits in 80 characters.
    results = main_results(use)
    header, *rows = zip(results.header, *results.rows, strict=True)
    spread = "mean ± standard error" if len(use.details["seeds"]) > 1 else "one seed"
    legend = (
        f"For a paper, in percent (single models, {protocol(use)}; {spread}). The protocol tunes a "
        "bias for unseen pairs on the test images; HM at validation bias takes validation's."
    )
    _print_table(legend, Table(header, rows))
    _print_table("The winner in each group.", group_table(use.test, ("hm", "auc", "accuracy")))
    if found:
        say(delivered.by_protocol(found))


def print_trial_test(use: TrialTest) -> None:
    """Print the test of one trial."""
    say(
        f"Trial {use.trial}, on its one seed, in percent",
        f"By the field's protocol: test HM {percent(use.test['hm'])}, "
        f"AUC {percent(use.test['auc'])}",
        f"What predict --trial {use.trial} does: {percent(use.delivered['accuracy'])}% of test "
        "images right",
    )


def _print_table(legend: str, table: Table) -> None:
    if table.rows:
        say("", legend)
        plain_console().print(drawn(table))
