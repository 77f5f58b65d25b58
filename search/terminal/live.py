"""What a launch shows: a live leaderboard on a terminal, and plain lines when piped."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from rich.live import Live

from search.privacy import redact
from search.report.tables import percent
from search.report.text import assignments, metric_name, value_text
from search.state.ranking import leaderboard
from search.state.records import Run, Trial
from search.terminal.console import plain_console, say
from search.terminal.standings import board, standing

_HEARTBEAT_SECONDS = 300


class Terminal:
    """Shows a search's progress. The run's logs/search.log has a line for every trial too."""

    draws_board = False

    def __init__(self, folder: Path) -> None:
        self._console = plain_console()
        self._log = folder / "logs" / "search.log"
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._ended: dict[int, Trial] = {}
        self._open: set[int] = set()
        self._spoke = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def notify(self, message: str) -> None:
        self._say(message, on_screen=True)

    def changed(self, trial: Trial) -> None:
        if trial.active:
            self._open.add(trial.number)
        elif trial.number in self._open:
            self._open.remove(trial.number)
            self._ended[trial.number] = replace(trial, evaluations=[*trial.evaluations])

    def refresh(self, run: Run) -> None:
        live = self.draws_board or self._console.is_terminal
        now = standing(run, active=True) if self._ended else ""
        leader = leaderboard(run)[:1] if self._ended else []
        for trial in self._ended.values():
            self._say(f"{_ending(run, trial)} [{now}]", on_screen=False)
            is_news = trial.state == "complete" and trial.number in (t.number for t in leader)
            if is_news and not live:
                self.notify(f"Best so far: {_ending(run, trial, with_settings=False)} ({now}).")
        self._ended.clear()
        if live:
            self.draw(run)
        elif time.monotonic() - self._spoke > _HEARTBEAT_SECONDS:
            self.notify(f"So far: {standing(run, True)}.")

    def draw(self, run: Run) -> None:
        self._live.start()
        self._live.update(board(run, True, self._console.width), refresh=True)

    def _say(self, message: str, on_screen: bool) -> None:
        self._spoke, message = time.monotonic(), redact(message)
        if on_screen:
            self._console.print(message, soft_wrap=True)
        with suppress(OSError):  # a log is not worth a search
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")


class SweepProgress:
    """Prints a line as each training of a sweep ends.

    Args:
        param: The setting that the sweep varies.
    """

    def __init__(self, param: str) -> None:
        self._param = param
        self._ended: list[Trial] = []

    def notify(self, message: str) -> None:
        """Print a message."""
        say(message)

    def changed(self, trial: Trial) -> None:
        """Note a trial that has ended."""
        if trial.finished:
            self._ended.append(trial)

    def refresh(self, run: Run) -> None:
        """Print the trials that have ended since the last call."""
        for trial in self._ended:
            value = value_text((run.space.unlisted | trial.params)[self._param])
            left = sum(not other.finished for other in run.trials)
            say(f"{self._param}={value}, seed {trial.seed}: {_outcome(run, trial)}; {left} to go")
        self._ended.clear()


def _outcome(run: Run, trial: Trial) -> str:
    text = f"{trial.state} at epoch {trial.epochs:g}"
    if best := trial.best(run.metric):
        text += f", val {metric_name(run.metric)} {percent(best.val[run.metric])}"
    return text


def _ending(run: Run, trial: Trial, with_settings: bool = True) -> str:
    text = _outcome(run, trial)
    if trial.is_finalist:
        return f"Finalist {trial.number} (trial {trial.source}, {trial.variation}) {text}"
    priors, read = run.space.default_params().items(), run.space.read_by(trial.params)
    searched = {parameter.name for parameter in run.space.searched} & read
    changed = {k: v for k, v in trial.params.items() if (k, v) not in priors and k in searched}
    name = (
        f"Probe {trial.number} ({trial.sample:,} images)"
        if trial.sample
        else f"Trial {trial.number}"
    )
    if not with_settings:
        return f"{name.lower()} {text}"
    return f"{name} {text}: {assignments(changed, ' ') or 'the default configuration'}"
