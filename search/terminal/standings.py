"""A search's leaderboard, winner and test results, for a live terminal and for `status`."""

from collections import Counter

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table as Grid
from rich.text import Text

from search.report import delivered
from search.report.answer import spending, test_finding
from search.report.choice import race_table
from search.report.notices import cautions, search_advice
from search.report.run_tables import group_table, main_results, protocol
from search.report.tables import MISSING, Table, metric_text, percent
from search.report.text import assignments, duration, metric_name, value_text
from search.state.cost import cost
from search.state.ranking import (
    baseline,
    leaderboard,
    missing_trainings,
    outstanding,
    raced,
    winner,
)
from search.state.records import Run, TestUse, Trial
from search.state.verdict import CONFIDENCE, current_test, interval
from search.strategy.plan import seconds_to_go, trainings_to_go
from search.terminal.console import drawn, plain_console, say

_LEADERS, _RUNNING = 8, 4
_SCORE_WIDTH = 36  # of the columns before the settings


def standing(run: Run, active: bool) -> str:
    """Such as `4.2 of 12 trainings spent, 7.8 left, 9 trials, about 2 min left`."""
    parts = [spending(run), f"{len(run.search_trials)} trials"]
    seeds = [trial.finished for trial in run.finalist_trials]
    if planned := len(seeds) + len(missing_trainings(run)):
        parts.append(f"{sum(seeds)}/{planned} finalists")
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
    parts: list[RenderableType] = [title, head, "", _trials(run, active, width)]
    return Group(*parts, "", drawn(race)) if (race := race_table(run)).rows else Group(*parts)


def _trials(run: Run, active: bool, width: int) -> Grid:
    shown = leaderboard(run)[:_LEADERS]
    numbers = {trial.number for trial in shown}
    shown += [t for t in run.trials if t.state == "running" and t.number not in numbers][:_RUNNING]
    settings, rows = _setting_columns(shown, width - _SCORE_WIDTH), []
    for trial, *values in zip(shown, *settings.values(), strict=True):
        best = trial.best(run.metric)
        scores = [metric_text(best.val if best else {}, key) for key in ("hm", "auc")]
        under_way = "stopped" if not active else "finalist" if trial.is_finalist else "running"
        state = under_way if trial.active else trial.state
        rows.append([str(trial.number), state, f"{trial.epochs:g}", *scores, *values])
    grid = drawn(Table(["trial", "state", "epochs", "val\nHM", "val\nAUC", *settings], rows))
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


def print_standings(run: Run, active: bool) -> None:
    console = plain_console()
    console.print("", board(run, active, console.width), "")
    if run.kind != "search" or (best := winner(run)) is None:
        return
    decided = not (active or outstanding(run))
    seeds = f"over {len(best.seeds)} seed(s)" if best.reseeded else "on the search's seed"
    score = f"val {metric_name(run.metric)} {metric_text(best.val, run.metric)}"
    line = f"trial {best.trial.number}, {score} {seeds}"
    if ends := interval(run, best):
        line += f", {CONFIDENCE:.0%} interval {percent(ends[0])} to {percent(ends[1])}"
    elif not best.fair and len(run.search_trials) > 1:
        line += ", which flatters it"
    if best.trial.number and not raced(run, run.trials[0]) and (priors := baseline(run)):
        line += f" (the priors: {metric_text(priors.val, run.metric)})"
    read = best.params.keys() & run.space.read_by(best.params)
    chosen = {p.name: best.params[p.name] for p in run.space.searched if p.name in read}
    say(f"{'Winner' if decided else 'Leader'}: {line}", f"  {assignments(chosen, '  ')}")
    if test := current_test(run):
        print_test(test)
    say(*(search_advice(run) if decided else ()), *cautions(run))


def print_test(use: TestUse) -> None:
    if found := use.details.get("delivered"):
        say("\nThe delivered model on the test images, in percent, as predict answers")
        plain_console().print(drawn(delivered.table(found)), "")
        say(
            f"{delivered.what(found)} {delivered.when_sure(found)}",
            f"HM: {delivered.hm_note(found)}. {delivered.of_groups(found)}".strip(),
        )
    # A column for each configuration, not each metric, so that it fits in 80 characters.
    results = main_results(use)
    header, *rows = zip(results.header, *results.rows, strict=True)
    spread = "mean ± standard error" if len(use.details["seeds"]) > 1 else "one seed"
    say(f"\nTest results for papers, in percent (single models, {protocol(use)}; {spread})")
    plain_console().print(drawn(Table(header, rows)), "")
    if (groups := group_table(use.test, ("hm", "auc", "accuracy"))).rows:
        plain_console().print(drawn(groups), "")
    say(test_finding(use))
