"""`search.open_run`: a run folder as an object."""

import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from protoprop.evaluation.answers import nested
from protoprop.settings.own_method import require_trust
from protoprop.support.errors import InputError
from search.cluster import requested
from search.cluster.workers import Workers, choose_address, open_workers
from search.errors import explained
from search.privacy.telemetry import silence_telemetry
from search.state import journal
from search.state.ranking import Contender, winner
from search.state.records import Run
from search.state.summary import summarize

if TYPE_CHECKING:
    import pandas as pd

    from protoprop.model.predictor import Predictor

Result = TypeVar("Result")
# Work on a finished run, given where its data is now.
_Step = Callable[[Run, str | None, Workers], Result]


class SearchRun:
    """A search's folder, whether it has ended, was stopped or is under way.

    Each attribute is read from the journal anew.
    trust_code: allows it to run a method's code that the folder holds.
    """

    def __init__(self, folder: str | PathLike[str], trust_code: bool = False) -> None:
        self.folder, self.trusted = Path(folder).expanduser(), trust_code
        if self.read().kind != "search":
            raise InputError(
                f"{folder}: is an ablation, which has no winner. `protoprop ablate` itself tests "
                "it and writes its tables. Give a search's folder."
            )

    def __repr__(self) -> str:
        return f"search.open_run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    def read(self) -> Run:
        """The journal's records."""
        return journal.read_run(self.folder)

    @property
    def summary(self) -> dict[str, Any]:
        """As in summary.json."""
        return summarize(self.read())

    @property
    def trials(self) -> "pd.DataFrame":
        """A row for each search trial: its settings, its state and its best validation."""
        return self._frame("trials")

    @property
    def finalists(self) -> "pd.DataFrame":
        """The same for each training on a fold or a fresh seed. `source` is its search trial."""
        return self._frame("finalists")

    @property
    def curves(self) -> "pd.DataFrame":
        """A row for each validation of a search trial."""
        return self._frame("curves")

    @property
    def finalist_curves(self) -> "pd.DataFrame":
        """The same for the trainings on folds and fresh seeds."""
        return self._frame("finalist_curves")

    @property
    def best(self) -> Contender:
        """The winner, or the leader so far. It has `params`, and `val` with means and errors."""
        if (best := winner(self.read())) is None:
            raise InputError(f"{self.folder}: no trial has a score yet.")
        return best

    def test(
        self,
        data: str | PathLike[str] | None = None,
        *,
        trust_code: bool = False,
        address: str | None = None,
    ) -> dict[str, Any]:
        """Score the winner on the test set. Each call is recorded as a use of it.

        Args:
            data: Where the data is now, if it has moved.
            trust_code: Allows a method's code that the folder holds to run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            The winner's test metrics, as fractions.
        """
        return self._work(_test, data, trust_code, address)

    def refit(
        self,
        data: str | PathLike[str] | None = None,
        *,
        trust_code: bool = False,
        address: str | None = None,
    ) -> "Predictor":
        """Train the model of `best/` again on every labelled image, into `refit/`.

        Args:
            data: Data to use in place of the run's, such as a table that has grown.
            trust_code: Allows a method's code that the folder holds to run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            The new model.
        """
        from protoprop.model.predictor import load

        return load(self._work(_refit, data, trust_code, address), trust_code=True)

    def audit(
        self,
        data: str | PathLike[str] | None = None,
        *,
        trust_code: bool = False,
        address: str | None = None,
    ) -> list[dict[str, Any]]:
        """Find the training and validation labels that are likely to be wrong.

        Args:
            data: Where the data is now, if it has moved.
            trust_code: Allows a method's code that the folder holds to run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            A row for each doubtful label, the likeliest first.
        """
        return self._work(_audit, data, trust_code, address)

    def report(self, to: str | PathLike[str] | None = None) -> Path:
        """Writes report.html and its tables, in the run's folder or in `to`. Returns the page."""
        from search.report.page import write_report

        return write_report(self.read(), None if to is None else Path(to))

    def model(self, device: str | None = None, *, trust_code: bool = False) -> "Predictor":
        """The model in `best/`, ready to `predict`."""
        from protoprop.model.predictor import load

        return load(self.folder, device, trust_code=trust_code or self.trusted)

    def _work(
        self,
        step: _Step[Result],
        data: str | PathLike[str] | None,
        trust_code: bool,
        address: str | None,
    ) -> Result:
        run = self.read()
        names = [plugin.name for plugin in run.space.plugins]
        require_trust(names, trust_code or self.trusted, self.folder)
        address = choose_address(run, address, _say)
        work = partial(_locked, step, self.folder, None if data is None else fspath(data), address)
        if not requested(address):
            return work()
        from search.api.driver_process import call_apart

        # Its progress goes where this process's would, and not among a command's results.
        with redirect_stdout(sys.stderr):
            return call_apart(work)

    def _frame(self, name: str) -> "pd.DataFrame":
        from search.results.publish import tables

        return tables(self.read())[name].to_pandas()


def _locked(step: _Step[Result], folder: Path, data: str | None, address: str | None) -> Result:
    with explained(), journal.locked(folder):
        run = journal.read_run(folder)
        with open_workers(run, address, _say) as workers:
            return step(run, data, workers)


def _test(run: Run, data: str | None, workers: Workers) -> dict[str, Any]:
    silence_telemetry()
    from search.results.final_test import run_test
    from search.results.publish import publish
    from search.tracking import sync

    with closing(journal.Journal(run.folder)) as opened:
        use = run_test(opened, data, workers)
        publish(opened.run)
        sync(opened.run, _say)
    return nested(use.test)


def _refit(run: Run, data: str | None, workers: Workers) -> Path:
    from search.workflows.refit import refit

    return refit(run, data, workers, _say)


def _audit(run: Run, data: str | None, workers: Workers) -> list[dict[str, Any]]:
    from search.workflows.audit import audit

    return audit(run, data, workers, _say).rows


def _say(message: str) -> None:
    print(message, file=sys.stderr)


open_run = SearchRun
