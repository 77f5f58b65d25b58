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
from search.api.request import SearchRequest, load_request_space
from search.api.runs import SearchRun
from search.api.search_queue import (
    choose_parallelism,
    error_message_of,
    lock_comparison,
    run_searches,
)
from search.api.tuning import StrPath, as_request
from search.errors import translate_os_errors
from search.report.comparison.entries import Comparison
from search.report.comparison.page import DATA_FILE, PAGE_FILE, write_comparison
from search.space.overrides import as_overrides
from search.state.result import SearchResult
from search.strategy.allocation import plan_finalists
from search.terminal.console import say
from search.workflows import resume
from search.workflows.comparison_grid import (
    ComparisonCell,
    comparison_grid,
    first_run_with_results,
    folder_names,
    is_table,
    split_at_commas,
    split_changes,
)

if TYPE_CHECKING:
    import pandas as pd

_ONE_SEED_WARNING = (
    "Warning:  each winner will be measured on one seed, which gives no error bars. For three, "
    "pass --set finalists.seeds=3 with a --budget of 6 or more."
)


@dataclass(frozen=True)
class ComparisonFolder:
    """The files of a comparison, as `search.compare` returns them.

    It can be used wherever a path can.

    Args:
        folder: The folder that holds them.

    Example:
        >>> result = search.compare(["runs/mine", "runs/other"], out="comparison")
        >>> result.table[["model", "val_hm"]]
    """

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def page(self) -> Path:
        """The path of `comparison.html`."""
        return self.folder / PAGE_FILE

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `comparison.json`, in which scores are fractions."""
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
    """Compare several models, and write their tables, charts and page.

    Give either `runs` that exist, or a `space` and the `models` to search in it at one budget. The
    same call resumes those searches. A model that fails gives a warning and a row with an `error`,
    and the same call tries it again. With `runs`, only `out`, `data`, `test`, `against` and
    `trust_code` apply.

    Args:
        runs: Searches that exist, as folders or as the runs that `tune` returns. They must be on
            the same data, or on several splits of it with the same models on each.
        out: The folder for the comparison's files. New searches go to `out/<split>/<model>`.
        space: A space file, the name of a shipped space, or a dict with a file's keys.
        models: The models to search: built-in methods, your own as `FILE.py:Class`, or variants
            from the space's `models`.
        splits: The splits to search each model on, as unseen:seen pairs such as "4:6", or as paths
            of tables that each hold a split. By default the data is used as it is.
        budget: All that each search may spend, as a number of full trainings or as a wall time
            such as "6h". By default it is the space's.
        trials: The maximum number of trials in each search, in place of the space's budget.
        data: The data, in place of the space's `data.root`. With `runs` and `test`, it says where
            their data is now if it has moved.
        set: Changes to the space for every search, as for `tune`.
        address: A Ray cluster to run the searches on, as for `tune`.
        test: Whether to test each winner that has not been tested. Its run records that use of
            the test set.
        against: The model from which differences are taken. By default it is the first.
        parallel: How many searches run at once on a cluster. The default is 3, or 1 with a budget
            in wall time. On one machine they take turns.
        retry_failed: Whether to train the searches' failed trials again.
        trust_code: Whether testing `runs` may run the code of a method that their folders hold.
        progress: Whether to print the searches' progress.

    Returns:
        The comparison's files, with its table as a pandas frame.

    Raises:
        protoprop.InputError: The space, the data, a run or an argument is wrong. Every search is
            checked before the first starts.
        search.SearchError: The comparison cannot go on, as when the disk is full.

    Example:
        >>> import search
        >>> result = search.compare(
        ...     space="custom",
        ...     data="labels.csv",
        ...     models=["protoprop", "additive"],
        ...     budget=20,
        ...     out="runs/table",
        ... )
        >>> result.table[["model", "val_hm"]]
    """
    request_fields = {
        "data": data,
        "trials": trials,
        "budget": budget,
        "address": address,
        "test": test,
        "retry_failed": retry_failed,
        "out": out,
    }
    models = split_at_commas(models)
    splits = split_at_commas(splits)
    shared = as_request("compare", space or "", set, request_fields, models=models, splits=splits)
    runs = [runs] if isinstance(runs, str | PathLike) else list(runs)
    with translate_os_errors():
        comparison = make_comparison(
            shared,
            runs=runs,
            models=models,
            splits=splits,
            against=against,
            parallel=parallel,
            trust_code=trust_code,
            progress=progress,
        )
    for entry in comparison.entries:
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
    """Compare runs that exist, or search each model on each split, and write the comparison.

    The files are rewritten as each search ends. A dry run only prints each search's plan.

    Args:
        shared: What all the searches have in common. Its `out` is the comparison's folder.
        runs: The searches to compare. If there are none, new ones are started or resumed.
        models: The models to search.
        splits: The splits to search them on. With none, the data is used as it is.
        against: The model from which differences are taken, or None for the first.
        parallel: How many searches run at once, or None for the default.
        trust_code: Whether testing `runs` may run the code of a method that their folders hold.
        progress: Whether to print the searches' progress.

    Returns:
        The comparison, in which a search that failed is an entry with a `problem`.

    Raises:
        InputError: An argument, the space or the data is wrong, or the folder is in use.
    """
    folder = shared.out or Path()
    shared = replace(shared, experiment=folder.resolve().name)
    if runs:
        _refuse_flags_of_new_searches(shared, models, splits, parallel)
        opened = [SearchRun(run, trust_code or getattr(run, "trusted", False)) for run in runs]
        return _compare_existing(opened, shared, against, folder)
    if not (shared.space and models):
        raise InputError(
            "nothing to compare. Give run folders, or give --space and name the models, as in "
            "--models protoprop,independent."
        )

    reference = _reference_model(against, models)
    searches = plan_grid(shared, models, splits, folder)
    first_space = load_request_space(next(iter(searches.values())), quiet=True)
    has_time_budget = isinstance(first_space.budget, str)
    parallel = choose_parallelism(parallel, shared.address, has_time_budget)
    budget = first_space.budget or math.inf
    if (
        progress
        and isinstance(budget, float)
        and plan_finalists(first_space, budget).winner_seeds < 2
    ):
        say(_ONE_SEED_WARNING)
    problems: dict[ComparisonCell, str | None] = {}

    def current_comparison() -> Comparison:
        entries = [cell.entry(problems.get(cell)) for cell in searches]
        return Comparison(entries, reference, testing=shared.test)

    if shared.dry_run:
        problems.update(run_searches(searches, parallel=1, progress=progress))
        return current_comparison()
    with lock_comparison(folder), closing(run_searches(searches, parallel, progress)) as outcomes:
        for cell, problem in outcomes:
            problems[cell] = problem
            write_comparison(current_comparison(), folder)
    return current_comparison()


def plan_grid(
    shared: SearchRequest, models: Sequence[str], splits: Sequence[str], folder: Path
) -> dict[ComparisonCell, SearchRequest]:
    """Make and check the request of every search, so that no mistake is found halfway through.

    The models on one split take the split and the defaults of the first of them that has begun.

    Args:
        shared: What all the searches have in common.
        models: The models to search.
        splits: The splits to search them on. With none, the data is used as it is.
        folder: The comparison's folder.

    Returns:
        The request for each model on each split. Its folder is the cell's, not the request's `out`.

    Raises:
        InputError: A space, a split or the data is wrong, the models would get different data, or
            a search's folder holds another search.
    """
    model_folders = folder_names(models, "--models")
    split_folders = folder_names(splits, "--splits") or {"": ""}
    searches = {}
    for split, split_folder in split_folders.items():
        cells = [
            ComparisonCell(model, split or None, folder / split_folder / model_folder)
            for model, model_folder in model_folders.items()
        ]
        like = first_run_with_results(cell.folder for cell in cells)
        # A table that is a split stands in for data that the space may not name.
        data = split if split and is_table(split) else shared.data
        split_request = replace(shared, data=data, like=like.folder if like else None)
        base = load_request_space(
            _with_overrides(split_request, {"model": models[0]}), like, quiet=True
        )
        data_keys = split_changes(base.data, split, "--splits") if split else {}
        split_request = _with_overrides(
            split_request, {f"data.{key}": value for key, value in data_keys.items()}
        )

        data_reports: dict[str, DataReport] = {}
        for cell in cells:
            name = "-".join(filter(None, (base.name, cell.folder.name, split_folder)))
            searches[cell] = _with_overrides(split_request, {"model": cell.model, "name": name})
            space = load_request_space(searches[cell], like, quiet=True)
            data_key = repr(space.data)
            if data_key not in data_reports:
                data_reports[data_key] = resume.checked_data(space.data, like)
            if len({report.fingerprint for report in data_reports.values()}) > 1:
                raise InputError(
                    f"models: {cell.model} would be searched on other data than the models before "
                    "it. Take the key that changes the data out of its section."
                )
            cell.check(space, data_reports[data_key])
    return searches


def _refuse_flags_of_new_searches(
    shared: SearchRequest, models: list[str], splits: list[str], parallel: int | None
) -> None:
    values_by_flag = {
        "--space": shared.space,
        "--models": models,
        "--splits": splits,
        "--budget": shared.budget,
        "--trials": shared.trials,
        "--set": shared.overrides,
        "--address": shared.address,
        "--parallel": parallel,
        "--retry-failed": shared.retry_failed,
        "--dry-run": shared.dry_run,
    }
    for flag, value in values_by_flag.items():
        if value:
            raise InputError(
                f"{flag} is for new searches, and run folders were given too. "
                "Give one or the other; several models are separated by commas, with no spaces."
            )


def _compare_existing(
    runs: list[SearchRun], shared: SearchRequest, against: str | None, out: Path
) -> Comparison:
    """Write the comparison of these runs, after testing the untested ones if that is asked for."""
    cells = comparison_grid([run.read() for run in runs])
    reference = _reference_model(against, [cell.model for cell in cells])
    runs_to_test = [run for run in runs if shared.test and not SearchResult(run.read()).test]
    for run in runs_to_test:
        run.require_trust()
    with lock_comparison(out):
        problems = {run.folder: error_message_of(run.test, shared.data) for run in runs_to_test}
        entries = [cell.entry(problems.get(cell.folder)) for cell in cells]
        comparison = Comparison(entries, reference, testing=shared.test)
        write_comparison(comparison, out)
    return comparison


def _reference_model(against: str | None, models: Sequence[str]) -> str:
    if against is not None and against not in models:
        advice = did_you_mean(against, dict.fromkeys(models))
        raise InputError(f"--against {against}: it is not among the models. {advice}")
    return against or models[0]


def _with_overrides(request: SearchRequest, changes: dict[str, object]) -> SearchRequest:
    return replace(request, overrides=[*request.overrides, *as_overrides(changes)])
