"""What a launch shows: a live leaderboard on a terminal, and plain lines when piped."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from rich.live import Live

from search.privacy.redaction import redact
from search.report.tables import percent
from search.report.text import assignments, metric_name
from search.state.records import Run, Trial
from search.terminal.console import plain_console
from search.terminal.standings import board, standing

_HEARTBEAT_SECONDS = 300


class Terminal:
    """Each line also goes to the run's logs/search.log."""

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
        for trial in self._ended.values():
            self._say(f"{_ending(run, trial)} [{now}]", on_screen=not live)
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


def _ending(run: Run, trial: Trial) -> str:
    text = f"{trial.state} at epoch {trial.epochs:g}"
    if best := trial.best(run.metric):
        text += f", val {metric_name(run.metric)} {percent(best.val[run.metric])}"
    if trial.is_finalist:
        return f"Finalist {trial.number} (trial {trial.source}, {trial.variation}) {text}"
    priors, read = run.space.priors().items(), run.space.read_by(trial.params)
    searched = {parameter.name for parameter in run.space.searched} & read
    changed = {k: v for k, v in trial.params.items() if (k, v) not in priors and k in searched}
    name = (
        f"Probe {trial.number} ({trial.sample:,} images)"
        if trial.sample
        else f"Trial {trial.number}"
    )
    return f"{name} {text}: {assignments(changed, ' ') or 'the priors'}"
