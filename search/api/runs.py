"""`search.open_run`: a run folder as an object."""

import json
from collections.abc import Iterable
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from protoprop.settings.plugins import require_trust
from protoprop.support.errors import InputError
from search.api.follow_up import (
    Result,
    Step,
    in_subprocess,
    run_audit,
    run_final_test,
    run_refit,
    run_step,
    run_trial_export,
    run_trial_test,
)
from search.space import Value
from search.space.document import as_text
from search.state import journal
from search.state.invocation import POSITIONAL, Invocation
from search.state.ranking import ScoredConfiguration, winner
from search.state.records import Run
from search.state.summary import summarize

if TYPE_CHECKING:
    import pandas as pd

    from protoprop.model.predictor import Predictor

DEFAULT_SEEDS = 3


class SearchRun:
    """A search's folder, whether it has ended, was stopped or is under way.

    Each attribute is read from the journal anew.
    trust_code: allows it to run a method's code that the folder holds.
    """

    def __init__(self, folder: str | PathLike[str], trust_code: bool = False) -> None:
        self.folder, self.trusted = Path(folder).expanduser(), trust_code
        kind = self.read().kind
        if kind == "sweep":
            raise InputError(f"{folder}: is a sweep, which has no winner. Give a search's folder.")
        if kind == "ablation":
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
    def best(self) -> ScoredConfiguration:
        """The winner, or the leader so far. It has `params`, and `val` with means and errors."""
        if (best := winner(self.read())) is None:
            raise InputError(f"{self.folder}: no trial has a score yet.")
        return best

    def test(
        self,
        data: str | PathLike[str] | None = None,
        *,
        trial: int | None = None,
        trust_code: bool = False,
        address: str | None = None,
    ) -> dict[str, Any]:
        """Score the winner, or one trial, on the test set. Each call is recorded as a use of it.

        Args:
            data: Where the data is now, if it has moved.
            trial: The trial to score in place of the winner.
            trust_code: Allows a method's code that the folder holds to run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            The test metrics by the field's protocol, as fractions.
        """
        step = run_final_test if trial is None else partial(run_trial_test, trial)
        return self._work(step, data, trust_code, address)

    def sweep(
        self,
        param: str,
        values: Iterable[Value] | None = None,
        *,
        seeds: int = DEFAULT_SEEDS,
        data: str | PathLike[str] | None = None,
        trust_code: bool = False,
        address: str | None = None,
    ) -> list[dict[str, Any]]:
        """Train the winner to full length at each value of one setting, and score it on validation.

        The same call goes on after an interruption. A plot and a table go to `sweeps/PARAM`.

        Args:
            param: The setting to vary.
            values: Its values. By default they are those of the space, or five in its range.
            seeds: How many trainings each value gets.
            data: Where the data is now, if it has moved.
            trust_code: Allows a method's code that the folder holds to run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            For each `value`, the `mean` of the search's metric over the seeds, as a fraction, and
            its 95% `interval`, which is None with one seed.

        Example:
            >>> search.open_run("runs/aoclevr").sweep("lr", [1e-4, 1e-3])
        """
        from search.api.sweeping import SweepRequest, run_sweep

        listed = None if values is None else json.loads(as_text(values))
        moved = None if data is None else fspath(data)
        flags = {POSITIONAL: self.folder, "param": param, "values": listed and as_text(listed)}
        flags |= {"seeds": seeds, "data": moved, "address": address}
        invocation = Invocation.of("sweep", {flag: value for flag, value in flags.items() if value})
        request = SweepRequest(invocation, param, listed, seeds, moved, address)
        self.require_trust(trust_code)
        return in_subprocess(partial(run_sweep, self.folder, request)).records()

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

    def model(
        self, device: str | None = None, *, trial: int | None = None, trust_code: bool = False
    ) -> "Predictor":
        """Load the final model, or one trial's, ready to `predict`.

        Args:
            device: Such as "cpu" or "cuda". By default it is a GPU if there is one.
            trial: A trial to use in place of `best/`. If its weights were not kept, it is trained
                again first.
            trust_code: Allows a method's code that the folder holds to run.

        Returns:
            The model.
        """
        from protoprop.model.predictor import load

        folder = self.folder if trial is None else self.trial_folder(trial, trust_code=trust_code)
        return load(folder, device, trust_code=trust_code or self.trusted)

    def trial_folder(self, trial: int, *, trust_code: bool = False) -> Path:
        """Write one trial as a model, unless that has been done.

        Args:
            trial: Its number. If its weights were not kept, it is trained again.
            trust_code: Allows a method's code that the folder holds to run.

        Returns:
            The model's folder, `trials/N` in the run's.
        """
        from search.workflows.any_trial import exported_trial

        return exported_trial(self.read(), trial) or self._work(
            partial(run_trial_export, trial), None, trust_code, None
        )

    def require_trust(self, trust_code: bool = False) -> None:
        """Raise `InputError` if the run holds a method's code that may not be run."""
        names = [plugin.name for plugin in self.read().space.plugins]
        require_trust(names, trust_code or self.trusted, self.folder)

    def _work(
        self,
        step: Step[Result],
        data: str | PathLike[str] | None,
        trust_code: bool,
        address: str | None,
    ) -> Result:
        self.require_trust(trust_code)
        return run_step(step, self.read(), None if data is None else fspath(data), address)

    def _frame(self, name: str) -> "pd.DataFrame":
        from search.results.publish import tables

        return tables(self.read())[name].to_pandas()


open_run = SearchRun
