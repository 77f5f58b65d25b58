"""`search.compare`, and what the `compare` command shares with it."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from protoprop.data import DataReport
from protoprop.support.errors import InputError, did_you_mean
from search.api.request import SearchRequest, load
from search.api.runs import SearchRun
from search.api.search_queue import at_once, attempt, locked, run_searches
from search.api.tuning import StrPath, as_request
from search.errors import translate_os_errors
from search.report.comparison.entries import Comparison
from search.report.comparison.page import DATA_FILE, FILE, write_comparison
from search.space.overrides import as_overrides
from search.state.result import SearchResult
from search.strategy.allocation import plan_finalists
from search.terminal.console import say
from search.workflows import resume
from search.workflows.comparison_grid import (
    ComparisonCell,
    comparison_grid,
    first_begun,
    folder_names,
    is_table,
    listed,
    split_changes,
)

if TYPE_CHECKING:
    import pandas as pd

_FOR_NEW_SEARCHES = (
    *("space", "models", "splits", "budget", "trials", "set"),
    *("address", "parallel", "retry_failed", "dry_run"),
)
_ONE_SEED = (
    "Warning:  each winner will be measured on one seed, which gives no error bars. For three, "
    "pass --set finalists.seeds=3 with a --budget of 6 or more."
)


@dataclass(frozen=True)
class ComparisonFolder:
    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def page(self) -> Path:
        return self.folder / FILE

    @property
    def summary(self) -> dict[str, Any]:
        """As in comparison.json."""
        return json.loads((self.folder / DATA_FILE).read_bytes())

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each model and split, with columns such as `val_hm` and `cost_spent`."""
        import pandas as pd

        return pd.json_normalize(self.summary["rows"], sep="_")


def compare(
    runs: Sequence[StrPath] = (),
    *,
    out: StrPath,
    space: StrPath | Mapping[str, Any] | None = None,
    models: Sequence[str] = (),
    splits: Sequence[StrPath] = (),
    budget: float | str | None = None,
    trials: int | None = None,
    data: StrPath | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    address: str | None = None,
    test: bool = False,
    against: str | None = None,
    parallel: int | None = None,
    retry_failed: bool = False,
    trust_code: bool = False,
    progress: bool = True,
) -> ComparisonFolder:
    """Writes the table of `runs` that exist, or first searches each of `models` in `space`.

    The arguments are the command's flags, and those shared with `tune` are as there. A model that
    fails gives a warning and a row with an `error`; the same call tries it again.
    """
    flags: dict[str, Any] = {"data": data, "trials": trials, "budget": budget, "address": address}
    flags |= {"test": test, "retry_failed": retry_failed, "out": out}
    models, splits = listed(models), listed(splits)
    shared = as_request("compare", space or "", set, flags, models=models, splits=splits)
    runs = [runs] if isinstance(runs, str | PathLike) else list(runs)
    with translate_os_errors():
        result = make_comparison(
            shared, runs, models, splits, against, parallel, trust_code, progress
        )
    for entry in result.entries:
        if entry.problem:
            warnings.warn(f"{entry.name} has no final result: {entry.problem}", stacklevel=2)
    return ComparisonFolder(Path(out).expanduser())


def make_comparison(
    shared: SearchRequest,
    runs: Sequence[StrPath],
    models: list[str],
    splits: list[str],
    against: str | None,
    parallel: int | None,
    trust_code: bool,
    progress: bool = True,
) -> Comparison:
    """shared: what all the searches have in common. One that fails is an entry with a `problem`."""
    folder = shared.out or Path()
    shared = replace(shared, experiment=folder.resolve().name)
    asked = {"models": models, "splits": splits, "parallel": parallel, "set": shared.overrides}
    if runs and (flag := next(filter((vars(shared) | asked).get, _FOR_NEW_SEARCHES), None)):
        raise InputError(
            f"--{flag.replace('_', '-')} is for new searches, and run folders were given too. "
            "Give one or the other; several models are separated by commas, with no spaces."
        )
    if runs:
        opened = [SearchRun(run, trust_code or getattr(run, "trusted", False)) for run in runs]
        return _of_runs(opened, shared, against, folder)
    if not (shared.space and models):
        raise InputError(
            "nothing to compare. Give run folders, or give --space and name the models, as in "
            "--models protoprop,independent."
        )
    against, searches = _reference(against, models), plan_grid(shared, models, splits, folder)
    first = load(next(iter(searches.values())), quiet=True)
    parallel = at_once(parallel, shared.address, timed=isinstance(first.budget, str))
    budget = first.budget or math.inf
    if progress and isinstance(budget, float) and plan_finalists(first, budget).winner < 2:
        say(_ONE_SEED)
    problems: dict[ComparisonCell, str | None] = {}

    def table() -> Comparison:
        return Comparison([c.entry(problems.get(c)) for c in searches], against, shared.test)

    if shared.dry_run:
        problems.update(run_searches(searches, 1, progress))
        return table()
    with locked(folder), closing(run_searches(searches, parallel, progress)) as endings:
        for cell, problem in endings:
            problems[cell] = problem
            write_comparison(table(), folder)
    return table()


def _of_runs(
    runs: list[SearchRun], shared: SearchRequest, against: str | None, out: Path
) -> Comparison:
    cells = comparison_grid([run.read() for run in runs])
    against = _reference(against, [cell.model for cell in cells])
    due = [run for run in runs if shared.test and not SearchResult(run.read()).test]
    for run in due:
        run.require_trust()
    with locked(out):
        problems = {run.folder: attempt(run.test, shared.data) for run in due}
        result = Comparison([c.entry(problems.get(c.folder)) for c in cells], against, shared.test)
        write_comparison(result, out)
    return result


def _reference(against: str | None, models: Sequence[str]) -> str:
    if against is not None and against not in models:
        advice = did_you_mean(against, dict.fromkeys(models))
        raise InputError(f"--against {against}: it is not among the models. {advice}")
    return against or models[0]


def plan_grid(
    shared: SearchRequest, models: Sequence[str], splits: Sequence[str], folder: Path
) -> dict[ComparisonCell, SearchRequest]:
    """Every search, checked, so that a mistake in the last is found before the first is run."""
    model_folders, searches = folder_names(models, "--models"), {}
    for split, split_folder in folder_names(splits, "--splits").items() or [("", "")]:
        cells = [
            ComparisonCell(m, split or None, folder / split_folder / f)
            for m, f in model_folders.items()
        ]
        like = first_begun(cell.folder for cell in cells)
        # A table that is a split stands in for data that the space may not name.
        data = split if split and is_table(split) else shared.data
        on_split = replace(shared, data=data, like=like.folder if like else None)
        base = load(_changed(on_split, {"model": models[0]}), like, quiet=True)
        keys = split_changes(base.data, split, "--splits") if split else {}
        on_split = _changed(on_split, {f"data.{key}": value for key, value in keys.items()})
        checked: dict[str, DataReport] = {}
        for cell in cells:
            name = "-".join(filter(None, (base.name, cell.folder.name, split_folder)))
            searches[cell] = _changed(on_split, {"model": cell.model, "name": name})
            space = load(searches[cell], like, quiet=True)
            if (key := repr(space.data)) not in checked:
                checked[key] = resume.checked_data(space.data, like)
            if len({report.fingerprint for report in checked.values()}) > 1:
                raise InputError(
                    f"models: {cell.model} would be searched on other data than the models before "
                    "it. Take the key that changes the data out of its section."
                )
            cell.check(space, checked[key])
    return searches


def _changed(request: SearchRequest, changes: dict[str, object]) -> SearchRequest:
    return replace(request, overrides=[*request.overrides, *as_overrides(changes)])
