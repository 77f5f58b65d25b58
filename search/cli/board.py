"""The leaderboard, for a live terminal and for `status`."""

from rich import box
from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from search.progress import progress
from search.records import Run, Trial
from search.report.tables import metric_text, percent
from search.selection import finalists, leaderboard
from search.space import Params, Value
from search.summary import count_states

_LEADERS, _RUNNING = 8, 4


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def show(value: Value) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def changes(run: Run, params: Params) -> str:
    """How a configuration differs from the priors, which is shorter than all of it."""
    priors = run.space.priors()
    changed = [f"{k}={show(v)}" for k, v in params.items() if k not in priors or priors[k] != v]
    return " ".join(changed) or "the priors"


def name(trial: Trial) -> str:
    again = "" if trial.source is None else f" (trial {trial.source}, seed {trial.seed})"
    return f"{'Trial' if trial.source is None else 'Finalist'} {trial.number}{again}"


def standing(run: Run, active: bool) -> str:
    """Such as `5/12 trials, 0/9 finalists, about 2 min left`."""
    state = progress(run)
    parts = ["{}/{} trials".format(*state.trials)]
    if state.finalists[1]:
        parts.append("{}/{} finalists".format(*state.finalists))
    if active and state.seconds_left:
        parts.append(f"about {duration(state.seconds_left)} left")
    return ", ".join(parts)


def board(run: Run, active: bool) -> RenderableType:
    state = progress(run)
    done, total = (a + b for a, b in zip(state.trials, state.finalists, strict=True))
    counts = count_states(run.search_trials)
    tally = ", ".join(f"{n} {s}" for s, n in counts.items() if n and s != "running")
    head = Table.grid(padding=(0, 2))
    head.add_row(ProgressBar(total, done, width=20), Text(standing(run, active)))
    title = Text.assemble(
        (run.space.name, "bold"), f" on {run.dataset_name}", (f"  {tally}", "dim")
    )
    parts: list[RenderableType] = [title, head, _trials(run, active)]
    if ranked := finalists(run):
        table = _table("finalist", "seeds", "val HM", "val AUC")
        for entry in ranked:
            scores = (metric_text(entry.val, key) for key in ("hm", "auc"))
            settings = Text(changes(run, entry.params))
            table.add_row(str(entry.trial.number), str(len(entry.seeds)), *scores, settings)
        parts.append(table)
    return Group(*parts)


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="left" if column == "state" else "right", no_wrap=True)
    table.add_column("settings that differ from the priors", overflow="fold")
    return table


def _trials(run: Run, active: bool) -> Table:
    shown = leaderboard(run)[:_LEADERS]
    numbers = {trial.number for trial in shown}
    shown += [t for t in run.trials if t.state == "running" and t.number not in numbers][:_RUNNING]
    table = _table("trial", "state", "epochs", "val HM", "val AUC")
    for trial in shown:
        best = trial.best(run.metric)
        scores = [percent(best.val[key]) if best else "" for key in ("hm", "auc")]
        state = trial.state if active or trial.finished else "stopped"
        settings = changes(run, trial.params)
        if trial.source is not None:
            settings = f"finalist: trial {trial.source} with seed {trial.seed}"
        cells = str(trial.number), state, f"{trial.epochs:g}", *scores, Text(settings)
        table.add_row(*cells, style=None if trial.finished else "cyan")
    return table
