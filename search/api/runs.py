"""`search.open_run`: a run folder as an object."""

from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from protoprop.settings.own_method import require_trust
from protoprop.support.errors import InputError
from search.api.follow_up import Result, Step, carry_out_step, run_audit, run_final_test, run_refit
from search.state import journal
from search.state.ranking import Contender, winner
from search.state.records import Run
from search.state.summary import summarize

if TYPE_CHECKING:
    import pandas as pd

    from protoprop.model.predictor import Predictor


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
        return self._work(run_final_test, data, trust_code, address)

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

        return load(self._work(run_refit, data, trust_code, address), trust_code=True)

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
        return self._work(run_audit, data, trust_code, address)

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
        step: Step[Result],
        data: str | PathLike[str] | None,
        trust_code: bool,
        address: str | None,
    ) -> Result:
        run = self.read()
        names = [plugin.name for plugin in run.space.plugins]
        require_trust(names, trust_code or self.trusted, self.folder)
        return carry_out_step(step, run, None if data is None else fspath(data), address)

    def _frame(self, name: str) -> "pd.DataFrame":
        from search.results.publish import tables

        return tables(self.read())[name].to_pandas()


open_run = SearchRun
