"""Lay out a comparison as a grid of models and splits, with one search in each cell."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from protoprop.data import DataReport
from protoprop.data.readers.layouts import read_labels
from protoprop.data.splits.unseen_pairs import unseen_percent
from protoprop.settings import DataConfig
from protoprop.support.errors import FieldError, InputError
from search.report.comparison.entries import ComparisonEntry, search_entry
from search.space import Space
from search.space.loading import absolute_path
from search.state import journal
from search.state.ranking import winner
from search.state.records import Run
from search.workflows import resume
from search.workflows.checks import check_methods

# These data keys choose one split of a data set.
_SPLIT_KEYS = (
    "split",
    "unseen",
    "variant",
    "split_id",
    "seen_seed",
    "split_seed",
    "unseen_pairs",
    "split_method",
)


@dataclass(frozen=True)
class ComparisonCell:
    """A cell of a comparison is the search of one model on one split.

    Args:
        model: The model's name in the comparison's table.
        split: The split's name, or None if the comparison has only one.
        folder: The search's run folder, which need not exist yet.
    """

    model: str
    split: str | None
    folder: Path

    def check(self, space: Space, data: DataReport) -> None:
        """Check that this cell's search could be started or resumed, without starting it.

        Args:
            space: The search's space.
            data: Its checked data.

        Raises:
            InputError: The model cannot learn the data, or the folder holds another search.
        """
        check_methods(space, data.dataset.vocabulary)
        try:
            resume.resumable_run(resume.new_run(self.folder, space, data))
        except InputError as error:
            raise InputError(
                f"{error}\nTo start {self.model} again and keep the others, move that folder."
            ) from None

    def entry(self, error: str | None = None) -> ComparisonEntry:
        """Read this cell's results from its run folder.

        Args:
            error: Why its search failed, if it did. The entry is then marked as failed.

        Returns:
            The cell's entry in the comparison. If there is no run yet, its `problem` says so.
        """
        if journal.exists(self.folder):
            entry = search_entry(self.model, self.split, journal.read_run(self.folder))
        else:
            entry = ComparisonEntry(self.model, self.split, problem="its search has not begun")
        return replace(entry, problem=error, failed=True) if error else entry


def first_run_with_results(folders: Iterable[Path]) -> Run | None:
    """Return the first run among some folders that has a result.

    A comparison's other searches follow it, so that all have one split and one set of defaults.

    Args:
        folders: Run folders, which need not exist.

    Returns:
        The run, or None if no trial in any of them has been validated.
    """
    for folder in folders:
        run = resume.run_with_results(folder)
        if run:
            return run
    return None


def comparison_grid(runs: Sequence[Run]) -> list[ComparisonCell]:
    """Arrange existing runs as the cells of a comparison, and name their models and splits.

    Args:
        runs: Runs on the same data, or on several splits of it with the same models on each.

    Returns:
        A cell for each run, with those of one split together.

    Raises:
        InputError: A run is given twice, or the runs' data differs in any other way.
    """
    resolved_folders = [run.folder.resolve() for run in runs]
    for run, folder in zip(runs, resolved_folders, strict=True):
        if resolved_folders.count(folder) > 1:
            raise InputError(f"{run.folder}: is given twice.")
    by_fingerprint: dict[str, list[Run]] = {}
    for run in runs:
        by_fingerprint.setdefault(run.fingerprint, []).append(run)
    runs_by_split = list(by_fingerprint.values())
    models_by_split = [_model_names(split_runs) for split_runs in runs_by_split]
    split_names = _split_names([split_runs[0] for split_runs in runs_by_split])

    first_models = models_by_split[0]
    has_same_models = all(set(names) == set(first_models) for names in models_by_split)
    has_distinct_splits = len(set(split_names)) == len(runs_by_split)
    is_grid = len(first_models) > 1 and has_same_models and has_distinct_splits
    if len(runs_by_split) > 1 and not is_grid:
        lines = [f"  {run.folder}: {run.dataset_name} ({run.fingerprint})\n" for run in runs]
        raise InputError(
            f"these runs are on different data, so their scores cannot be compared:\n"
            f"{''.join(lines)}Give runs with one fingerprint, or the same models on each split."
        )
    cells = []
    for split_runs, names, split in zip(runs_by_split, models_by_split, split_names, strict=True):
        for run, name in zip(split_runs, names, strict=True):
            cells.append(ComparisonCell(name, split, run.folder))
    return cells


def _model_names(runs: Sequence[Run]) -> list[str]:
    """Name each run by its winner's method or, if that is ambiguous, by its folder or its path."""
    names = []
    for run in runs:
        best = winner(run)
        params = best.params if best else run.space.default_params()
        names.append(run.space.settings(params).model)
    base_names = [run.folder.resolve().name for run in runs]
    paths = [str(run.folder) for run in runs]
    for fallbacks in (base_names, paths):
        names = [
            fallback if names.count(name) > 1 else name
            for name, fallback in zip(names, fallbacks, strict=True)
        ]
    return names


def _split_names(runs: Sequence[Run]) -> list[str | None]:
    """Return a name for each run's split, made of the data keys in which the runs differ.

    All the names are None unless the runs are on different splits of one data set.
    """
    configs = [asdict(run.space.data) for run in runs]
    varying = [key for key in _SPLIT_KEYS if len({config[key] for config in configs}) > 1]
    if not varying or len({config["root"] for config in configs}) > 1:
        return [None] * len(runs)
    names: list[str | None] = []
    for config in configs:
        parts = [config[key] if key == "split" else f"{key}={config[key]}" for key in varying]
        names.append(", ".join(parts))
    return names


def split_at_commas(names: Sequence[str | PathLike[str]] | PathLike[str]) -> list[str]:
    """Flatten the values of a flag that may be repeated, or given as a comma-separated list.

    Args:
        names: One string or path, or several. Each may hold several names with commas between them.

    Returns:
        The stripped names in order, without repeats or empty ones.
    """
    texts = [names] if isinstance(names, str | PathLike) else names
    parts = [part.strip() for text in texts for part in fspath(text).split(",")]
    return list(dict.fromkeys(part for part in parts if part))


def is_table(name: str) -> bool:
    """Return whether a split is given as a table's path, and not as a ratio such as 4:6.

    Args:
        name: The split as the user wrote it.

    Returns:
        True if that path exists, whatever it holds.
    """
    return os.path.exists(absolute_path(name))  # noqa: PTH110


def split_changes(data: DataConfig, name: str, flag: str) -> dict[str, Any]:
    """Return the data keys to change in order to get a named split.

    Args:
        data: The data's present keys.
        name: A ratio of unseen to seen pairs, such as 4:6, or the path of a table that holds a
            split of its own.
        flag: The command-line flag that gave the name, for messages.

    Returns:
        One key with its value: `root` for a table, `split` if the data comes with several splits,
        or else `unseen`, which is the fraction of pairs to hold out.

    Raises:
        InputError: The name is neither a ratio nor a path, or the data states one fixed split.
    """
    if is_table(name):
        return {"root": absolute_path(name)}
    try:
        unseen_share = unseen_percent(name) / 100
    except FieldError:
        raise InputError(
            f"{flag} {name}: no such split. Give unseen:seen, such as 4:6, or a table's path."
        ) from None
    labels = read_labels(replace(data, split=name))
    if "split" in labels.config_keys:
        return {"split": name}
    if any(row.split for row in labels.rows):
        raise InputError(
            f"{data.root}: has one split only, its own, so {flag} {name} cannot apply. To split a "
            """table again, ignore its split column: --set 'data.columns.split=""'."""
        )
    return {"unseen": unseen_share}


def folder_name(name: str) -> str:
    """Turn the name of a model, a split or a row into a safe folder name, such as 4-6 for 4:6.

    Args:
        name: Any text.

    Returns:
        The name with hyphens in place of unsafe characters. It is empty if it has no others.
    """
    return re.sub(r"[^\w.+]+", "-", name).strip("-.")


def folder_names(names: Sequence[str], flag: str) -> dict[str, str]:
    """Give each of some names a folder name of its own.

    Args:
        names: The names of models or of splits.
        flag: The command-line flag that gave them, for messages.

    Returns:
        A mapping from each name to its folder name.

    Raises:
        InputError: A folder name would be empty, or two would be equal if case is ignored.
    """
    folders = {name: folder_name(name) for name in names}
    name_by_folder: dict[str, str] = {}
    for name, folder in folders.items():
        if not folder:
            raise InputError(f"{flag}: {name!r} is not a name.")
        earlier = name_by_folder.setdefault(folder.casefold(), name)
        if earlier != name:
            raise InputError(f"{flag}: {earlier} and {name} would share a folder. Rename one.")
    return folders
