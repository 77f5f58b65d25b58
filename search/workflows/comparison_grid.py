"""The places in a comparison's table: its models and splits, and the runs that fill them."""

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
from search.space.loading import absolute
from search.state import journal
from search.state.ranking import winner
from search.state.records import Run
from search.workflows import resume
from search.workflows.checks import check_methods

_SPLIT_KEYS = (
    *("split", "unseen", "variant", "split_id", "seen_seed"),
    *("split_seed", "unseen_pairs", "split_method"),
)


@dataclass(frozen=True)
class ComparisonCell:
    """One model on one split, and the folder of its search."""

    model: str
    split: str | None
    folder: Path

    def check(self, space: Space, data: DataReport) -> None:
        """Refuses a folder that holds another search, and a model that cannot learn the data."""
        check_methods(space, data.dataset.vocabulary)
        try:
            resume.resumable(resume.new_run(self.folder, space, data))
        except InputError as error:
            raise InputError(
                f"{error}\nTo start {self.model} anew and keep the others, move that folder."
            ) from None

    def entry(self, error: str | None = None) -> ComparisonEntry:
        entry = ComparisonEntry(self.model, self.split, problem="its search has not begun")
        if journal.exists(self.folder):
            entry = search_entry(self.model, self.split, journal.read_run(self.folder))
        return replace(entry, problem=error, failed=True) if error else entry


def first_begun(folders: Iterable[Path]) -> Run | None:
    """The run that the others follow, so that all have one split and one set of defaults."""
    return next(filter(None, map(resume.begun, folders)), None)


def comparison_grid(runs: Sequence[Run]) -> list[ComparisonCell]:
    """Runs on the same data; or on several splits of it, each with the same models."""
    places = [run.folder.resolve() for run in runs]
    if twice := [run.folder for run in runs if places.count(run.folder.resolve()) > 1]:
        raise InputError(f"{twice[0]}: is given twice.")
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.fingerprint, []).append(run)
    firsts = [group[0] for group in groups.values()]
    models = [_model_names(group) for group in groups.values()]
    splits = _split_names(firsts)
    alike = len(models[0]) > 1 and all(set(names) == set(models[0]) for names in models)
    if len(groups) > 1 and not (alike and len(set(splits)) == len(groups)):
        lines = (f"  {r.folder}: {r.dataset_name} ({r.fingerprint})\n" for r in runs)
        raise InputError(
            f"these runs are on different data, so their scores cannot be compared:\n"
            f"{''.join(lines)}Give runs with one fingerprint, or the same models on each split."
        )
    return [
        ComparisonCell(name, split, run.folder)
        for group, names, split in zip(groups.values(), models, splits, strict=True)
        for run, name in zip(group, names, strict=True)
    ]


def _model_names(runs: Sequence[Run]) -> list[str]:
    """Each winner's model; where that does not tell them apart, the folder's name or its path."""
    params = [best.params if (best := winner(run)) else run.space.default_params() for run in runs]
    names = [run.space.settings(chosen).model for run, chosen in zip(runs, params, strict=True)]
    for fallback in (lambda run: run.folder.resolve().name, lambda run: str(run.folder)):
        pairs = zip(names, runs, strict=True)
        names = [fallback(run) if names.count(name) > 1 else name for name, run in pairs]
    return names


def _split_names(runs: Sequence[Run]) -> list[str | None]:
    """By the keys in which they differ. All None unless they are splits of one data set."""
    configs = [asdict(run.space.data) for run in runs]
    varying = [key for key in _SPLIT_KEYS if len({config[key] for config in configs}) > 1]
    if not varying or len({config["root"] for config in configs}) > 1:
        return [None] * len(runs)
    return [", ".join(c[k] if k == "split" else f"{k}={c[k]}" for k in varying) for c in configs]


def listed(names: Sequence[str | PathLike[str]] | PathLike[str]) -> list[str]:
    """Names, each of which may be several with commas between them."""
    texts = [names] if isinstance(names, str | PathLike) else names
    parts = (part.strip() for text in texts for part in fspath(text).split(","))
    return list(dict.fromkeys(filter(None, parts)))


def is_table(name: str) -> bool:
    return os.path.exists(absolute(name))  # noqa: PTH110


def split_changes(data: DataConfig, name: str, flag: str) -> dict[str, Any]:
    """name: unseen:seen pairs, or the path of a table that holds a split of its own."""
    if is_table(name):
        return {"root": absolute(name)}
    try:
        share = unseen_percent(name) / 100
    except FieldError:
        raise InputError(
            f"{flag} {name}: no such split. Give unseen:seen, such as 4:6, or a table's path."
        ) from None
    labels = read_labels(replace(data, split=name))
    if "split" in labels.options:
        return {"split": name}
    if any(row.split for row in labels.rows):
        raise InputError(
            f"{data.root}: has one split only, its own, so {flag} {name} cannot apply. To split a "
            """table anew, pass over its split column: --set 'data.columns.split=""'."""
        )
    return {"unseen": share}


def folder_name(name: str) -> str:
    """Such as 4-6 for 4:6."""
    return re.sub(r"[^\w.+]+", "-", name).strip("-.")


def folder_names(names: Sequence[str], flag: str) -> dict[str, str]:
    owners: dict[str, str] = {}
    folders = {name: folder_name(name) for name in names}
    for name, folder in folders.items():
        if not folder:
            raise InputError(f"{flag}: {name!r} is not a name.")
        if (other := owners.setdefault(folder.casefold(), name)) != name:
            raise InputError(f"{flag}: {other} and {name} would share a folder. Rename one.")
    return folders
