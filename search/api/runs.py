"""`search.open_run`, which gives a search's folder as an object."""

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
    run_audit,
    run_final_test,
    run_refit,
    run_step,
    run_trial_export,
    run_trial_test,
    run_with_output_on_stderr,
)
from search.space import Value
from search.space.document import to_json_text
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
    """A search that has ended, was stopped or is under way, as `tune` and `open_run` return it.

    Each attribute is read from the journal anew, and metrics are fractions. A run can be used
    wherever a path can. `search.open_run` is another name for this class.

    Args:
        folder: The search's folder.
        trust_code: Whether the code of a user's method that the folder holds may run. If it holds
            any, the methods that train, test or load a model need this, here or in their call.

    Attributes:
        folder: The search's folder, as a `Path`.

    Raises:
        protoprop.InputError: The folder does not hold a search.

    Example:
        >>> import search
        >>> run = search.open_run("runs/mine")
        >>> run.best.params
        >>> run.trials.nlargest(5, "val_hm")
    """

    def __init__(self, folder: str | PathLike[str], trust_code: bool = False) -> None:
        self.folder = Path(folder).expanduser()
        self.trusted = trust_code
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
        """Read the journal, and return its records. Their types are internal, and may change."""
        return journal.read_run(self.folder)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`: the winner, the final model, the cost and any test."""
        return summarize(self.read())

    @property
    def trials(self) -> "pd.DataFrame":
        """A row for each search trial, with its settings, its state and its best validation."""
        return self._data_frame("trials")

    @property
    def finalists(self) -> "pd.DataFrame":
        """A row for each other training, as on a fold or a fresh seed of the trial in `source`."""
        return self._data_frame("finalists")

    @property
    def curves(self) -> "pd.DataFrame":
        """A row for each validation of a search trial, with its epoch, losses and metrics."""
        return self._data_frame("curves")

    @property
    def finalist_curves(self) -> "pd.DataFrame":
        """A row for each validation of a training in `finalists`."""
        return self._data_frame("finalist_curves")

    @property
    def best(self) -> ScoredConfiguration:
        """The winner or the leader so far, with `params` and `val` (such as `hm` and `hm_se`)."""
        best = winner(self.read())
        if best is None:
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
        """Score the winner and the final model, or one trial, on the test set.

        Each call is recorded as a use of the test set, and updates the summary and the report.

        Args:
            data: Where the data is now, if it has moved.
            trial: The number of a trial to score in place of the winner. If its weights were not
                kept, it is trained again first.
            trust_code: Whether the code of a method that the folder holds may run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            The winner's or the trial's test metrics by the field's protocol, such as `hm` and
            `auc`, as fractions. The winner's are means over its evaluation seeds. The final
            model's own scores are then in `summary["delivered"]`.

        Raises:
            protoprop.InputError: The winner is to be tested but the search is unfinished, or the
                data is not the run's.

        Example:
            >>> search.open_run("runs/mine").test()["hm"]
        """
        step = run_final_test if trial is None else partial(run_trial_test, trial)
        return self._run_step(step, data, trust_code, address)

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

        The same call resumes after an interruption. A plot and a table go to `sweeps/PARAM` in the
        run's folder.

        Args:
            param: The setting to vary.
            values: Its values. By default they are those that the space lists, or five in its
                range and the winner's own.
            seeds: How many trainings each value gets.
            data: Where the data is now, if it has moved.
            trust_code: Whether the code of a method that the folder holds may run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            For each `value`, the `mean` of the search's metric over the seeds, as a fraction, and
            its 95% `interval`, which is None with one seed.

        Raises:
            protoprop.InputError: The search is unfinished, or the setting or a value is not valid.
            search.SearchError: No training gave a score.

        Example:
            >>> search.open_run("runs/aoclevr").sweep("lr", [1e-4, 1e-3])
        """
        from search.api.sweeping import SweepRequest, run_sweep

        value_list = None if values is None else json.loads(to_json_text(values))
        data_path = None if data is None else fspath(data)
        flags = {
            POSITIONAL: self.folder,
            "param": param,
            "values": to_json_text(value_list) if value_list else None,
            "seeds": seeds,
            "data": data_path,
            "address": address,
        }
        invocation = Invocation.from_arguments(
            "sweep", {flag: value for flag, value in flags.items() if value}
        )
        request = SweepRequest(
            invocation, param=param, values=value_list, seeds=seeds, data=data_path, address=address
        )
        self.require_trust(trust_code)
        return run_with_output_on_stderr(partial(run_sweep, self.folder, request)).records()

    def refit(
        self,
        data: str | PathLike[str] | None = None,
        *,
        trust_code: bool = False,
        address: str | None = None,
    ) -> "Predictor":
        """Train the final model again on every labelled image, the test's too, into `refit/`.

        No image is left to score the new model, so quote the test of `best/`, which stays as it is.

        Args:
            data: Data to use in place of the run's, such as a table that has grown.
            trust_code: Whether the code of a method that the folder holds may run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            The new model, ready to `predict`.

        Example:
            >>> search.open_run("runs/mine").refit().predict(["photo.jpg"])
        """
        from protoprop.model.predictor import load

        return load(self._run_step(run_refit, data, trust_code, address), trust_code=True)

    def audit(
        self,
        data: str | PathLike[str] | None = None,
        *,
        trust_code: bool = False,
        address: str | None = None,
    ) -> list[dict[str, Any]]:
        """Find the training and validation labels that are likely to be wrong.

        This trains four models by cross-validation, and opens no test image. The run keeps the
        result in `audit.json`, so asking again is free.

        Args:
            data: Where the data is now, if it has moved.
            trust_code: Whether the code of a method that the folder holds may run.
            address: A Ray cluster whose workers do the work, or "local" for this machine.

        Returns:
            A row for each doubtful label, the likeliest to be wrong first. It has `image`,
            `attribute`, `object`, `suggested_attribute`, `suggested_object` and `confidence`, which
            is the probability of the suggestion if one of the two pairs is right.

        Example:
            >>> doubts = search.open_run("runs/mine").audit()
            >>> [row["image"] for row in doubts[:10]]
        """
        return self._run_step(run_audit, data, trust_code, address)

    def report(self, to: str | PathLike[str] | None = None) -> Path:
        """Write `report.html`, with its tables as Markdown, LaTeX and CSV.

        It needs only the run's folder, and works while the search is running.

        Args:
            to: The folder to write to. By default it is the run's.

        Returns:
            The path of `report.html`.

        Example:
            >>> search.open_run("runs/mine").report(to="for-the-paper")
        """
        from search.report.page import write_report

        return write_report(self.read(), None if to is None else Path(to))

    def model(
        self, device: str | None = None, *, trial: int | None = None, trust_code: bool = False
    ) -> "Predictor":
        """Load the final model, or one trial's, ready to `predict`.

        Args:
            device: Such as "cpu" or "cuda". By default it is a GPU if there is one.
            trial: The number of a trial to use in place of `best/`. If its weights were not kept,
                it is trained again first.
            trust_code: Whether the code of a method that the folder holds may run.

        Returns:
            The model, as `protoprop.load` returns it.

        Example:
            >>> search.open_run("runs/mine").model("cpu").predict(["photo.jpg"])
        """
        from protoprop.model.predictor import load

        folder = self.folder if trial is None else self.trial_folder(trial, trust_code=trust_code)
        return load(folder, device, trust_code=trust_code or self.trusted)

    def trial_folder(self, trial: int, *, trust_code: bool = False) -> Path:
        """Write one trial as a model, unless that has been done.

        Args:
            trial: Its number. If its weights were not kept, it is trained again.
            trust_code: Whether the code of a method that the folder holds may run.

        Returns:
            The model's folder, `trials/N` in the run's.
        """
        from search.workflows.any_trial import exported_trial

        folder = exported_trial(self.read(), trial)
        if folder:
            return folder
        step = partial(run_trial_export, trial)
        return self._run_step(step, data=None, trust_code=trust_code, address=None)

    def require_trust(self, trust_code: bool = False) -> None:
        """Check that the run holds no method's code, or that its code is trusted.

        Args:
            trust_code: Whether to trust it, even if the run was opened without that.

        Raises:
            protoprop.InputError: It holds code that is not trusted.
        """
        names = [plugin.name for plugin in self.read().space.plugins]
        require_trust(names, trust_code or self.trusted, self.folder)

    def _run_step(
        self,
        step: Step[Result],
        data: str | PathLike[str] | None,
        trust_code: bool,
        address: str | None,
    ) -> Result:
        self.require_trust(trust_code)
        return run_step(step, self.read(), None if data is None else fspath(data), address)

    def _data_frame(self, name: str) -> "pd.DataFrame":
        from search.results.publish import parquet_tables

        return parquet_tables(self.read())[name].to_pandas()


open_run = SearchRun
