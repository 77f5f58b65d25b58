"""The progress of a launch: a live leaderboard on a terminal, and plain lines when piped."""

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
from search.terminal.standings import describe_progress, render_leaderboard

_HEARTBEAT_SECONDS = 300


class Terminal:
    """The display of a running search, which is used as a context manager.

    On a terminal it redraws a leaderboard in place. Piped output instead gets a line for each new
    leader, and one on the progress after five minutes of silence. Either way, `logs/search.log`
    gets every message, and a line each time that a trial pauses or ends.

    Args:
        folder: The run's folder.

    Attributes:
        always_draws: Whether `draw` is called even if the output is not a terminal.
    """

    always_draws = False

    def __init__(self, folder: Path) -> None:
        self._console = plain_console()
        self._log_file = folder / "logs" / "search.log"
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._unreported: dict[int, Trial] = {}
        self._active_numbers: set[int] = set()
        self._last_message_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def notify(self, message: str) -> None:
        """Print a message, and add it to the log.

        Args:
            message: The text. Any credentials in it are masked.
        """
        self._write(message, on_screen=True)

    def changed(self, trial: Trial) -> None:
        """Note a change to a trial. The next `refresh` reports it if it has paused or ended.

        Args:
            trial: The trial, as it has just been journalled.
        """
        if trial.active:
            self._active_numbers.add(trial.number)
        elif trial.number in self._active_numbers:
            self._active_numbers.remove(trial.number)
            # It is copied because it may be promoted, and so change, before it is reported.
            self._unreported[trial.number] = replace(trial, evaluations=[*trial.evaluations])

    def refresh(self, run: Run) -> None:
        """Report the trials that have paused or ended since the last call, and update the display.

        Args:
            run: The search, as it is now.
        """
        is_live = self.always_draws or self._console.is_terminal
        if self._unreported:
            self._report_trials(run, announce_leader=not is_live)
        if is_live:
            self.draw(run)
        elif time.monotonic() - self._last_message_time > _HEARTBEAT_SECONDS:
            self.notify(f"So far: {describe_progress(run, active=True)}.")

    def draw(self, run: Run) -> None:
        """Draw the leaderboard over the previous one.

        Args:
            run: The search, as it is now.
        """
        self._live.start()
        board = render_leaderboard(run, active=True, width=self._console.width)
        self._live.update(board, refresh=True)

    def _report_trials(self, run: Run, announce_leader: bool) -> None:
        progress = describe_progress(run, active=True)
        leader_numbers = [trial.number for trial in leaderboard(run)[:1]]
        for trial in self._unreported.values():
            self._write(f"{_describe_trial(run, trial)} [{progress}]", on_screen=False)
            if announce_leader and trial.state == "complete" and trial.number in leader_numbers:
                description = _describe_trial(run, trial, with_settings=False)
                self.notify(f"Best so far: {description} ({progress}).")
        self._unreported.clear()

    def _write(self, message: str, on_screen: bool) -> None:
        self._last_message_time = time.monotonic()
        message = redact(message)
        if on_screen:
            self._console.print(message, soft_wrap=True)
        with suppress(OSError):  # A log that cannot be written must not stop the search.
            self._log_file.parent.mkdir(exist_ok=True)
            with self._log_file.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")


class SweepProgress:
    """The display of a running sweep, which prints a line as each training ends.

    Args:
        param: The setting that the sweep varies.
    """

    def __init__(self, param: str) -> None:
        self._param = param
        self._unreported: list[Trial] = []

    def notify(self, message: str) -> None:
        """Print a message.

        Args:
            message: The text. Any credentials in it are masked.
        """
        say(message)

    def changed(self, trial: Trial) -> None:
        """Note a change to a trial. The next `refresh` prints it if it has ended.

        Args:
            trial: The trial, as it has just been journalled.
        """
        if trial.finished:
            self._unreported.append(trial)

    def refresh(self, run: Run) -> None:
        """Print the trials that have ended since the last call.

        Args:
            run: The sweep's own run, as it is now.
        """
        for trial in self._unreported:
            value = value_text((run.space.setting_defaults | trial.params)[self._param])
            outcome = _describe_outcome(run, trial)
            remaining = sum(not other.finished for other in run.trials)
            say(f"{self._param}={value}, seed {trial.seed}: {outcome}; {remaining} to go")
        self._unreported.clear()


def _describe_outcome(run: Run, trial: Trial) -> str:
    """Return a phrase such as "complete at epoch 5, val HM 81.3"."""
    text = f"{trial.state} at epoch {trial.epochs:g}"
    best = trial.best(run.metric)
    if best:
        text += f", val {metric_name(run.metric)} {percent(best.val[run.metric])}"
    return text


def _describe_trial(run: Run, trial: Trial, with_settings: bool = True) -> str:
    """Return a trial's name and outcome, and the settings in which it differs from the default."""
    outcome = _describe_outcome(run, trial)
    if trial.is_finalist:
        return f"Finalist {trial.number} (trial {trial.source}, {trial.seed_or_fold}) {outcome}"
    if trial.sample:
        title = f"Probe {trial.number} ({trial.sample:,} images)"
    else:
        title = f"Trial {trial.number}"
    if not with_settings:
        return f"{title.lower()} {outcome}"
    default_items = run.space.default_params().items()
    searched_names = {parameter.name for parameter in run.space.searched}
    differing = {
        name: value
        for name, value in run.space.without_unread(trial.params).items()
        if name in searched_names and (name, value) not in default_items
    }
    return f"{title} {outcome}: {assignments(differing, ' ') or 'the default configuration'}"
