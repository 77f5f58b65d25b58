"""Give each row of an ablation a search of its one configuration, reusing any earlier one."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from protoprop.data.fingerprints import images_digest
from protoprop.support.errors import InputError
from search.space import Params, Space
from search.space.overrides import Override, as_overrides
from search.state import journal
from search.state.ranking import winner
from search.state.records import Run
from search.state.result import SearchResult
from search.workflows import resume
from search.workflows.ablations.compat import adopt_seeds
from search.workflows.ablations.rows import AblationRow, training_identity
from search.workflows.comparison_grid import ComparisonCell, first_run_with_results, folder_name

# These keys of a space mean nothing for a single configuration, so a row does not inherit them.
_SEARCH_ONLY_KEYS = "sampler", "sampler_file", "budget", "max_hours", "portfolio", "limits"


def winning_overrides(run: Run) -> list[Override]:
    """Return the overrides that fix any space at the winning configuration of a search.

    They set the data keys too: under another split, images that chose the winner would be test
    images. The seeds follow the search's own, on which the winner may just have been lucky.

    Args:
        run: The search that `--from` names.

    Returns:
        Overrides of `parameters`, `data` and `seed`.

    Raises:
        InputError: The run is not a search, or has no winner.
    """
    best = winner(run) if run.kind == "search" else None
    if best is None:
        raise InputError(f"--from {run.folder}: it has no winner. Give a finished search.")
    # This refuses a method whose code the run names but does not hold.
    run.space.settings(best.params)
    parameters = {name: {"value": value} for name, value in best.params.items()}
    seed = max(trial.seed for trial in run.trials) + 1
    return as_overrides({"parameters": parameters, "data": asdict(run.space.data), "seed": seed})


def inherited_space_keys(run: Run) -> dict[str, Any]:
    """Return the keys of a space that an ablation takes from `--from` if no `--space` is given.

    Args:
        run: The search that `--from` names.

    Returns:
        Its space's `name`, `metric`, `resources`, `checkpoints` and `faults`.
    """
    return run.space.model_dump(include={"name", "metric", "resources", "checkpoints", "faults"})


def reference_run(folder: Path, source: Path | None) -> Run | None:
    """Return the run whose split and defaults an ablation's new rows take.

    Args:
        folder: The ablation's folder, which need not exist.
        source: The folder of the search that `--from` names, if any.

    Returns:
        The first earlier row that has a result, or else the source if that has one, or else None.
    """
    folders = [path.parent for path in sorted(folder.rglob(journal.FILE))]
    if source:
        folders.append(source)
    return first_run_with_results(folders)


class AblationPlan:
    """This plans the searches of an ablation's rows on one split, each in a folder of its own.

    Creating it opens and checks the data. It trains nothing.

    Args:
        base: The space whose default configuration the rows change.
        seeds: How many seeds each row is trained on.
        folder: The folder below which the rows' runs are.
        split: The split's name, if the ablation has several.
        source: The folder of the search that `--from` names, if any.

    Attributes:
        like: The run whose split and defaults the rows take, or None.
        data: The checked data.
        searches: The space of each distinct search that `add` has planned, by its cell.

    Raises:
        InputError: The data fails its check, or the folder holds a search or a different ablation.
    """

    def __init__(
        self, base: Space, seeds: int, folder: Path, split: str = "", source: Path | None = None
    ) -> None:
        self.base = base
        self.seeds = seeds
        self.folder = folder
        self.split = split
        self.like = reference_run(folder, source)
        self.data = resume.checked_data(base.data, self.like)
        self.searches: dict[ComparisonCell, Space] = {}
        self._space_by_folder = {run.folder: run.space for run in self.runs()}
        # Journals of formats 1 and 2 hold all the rows of an ablation in one run.
        old = journal.read_run(folder) if journal.exists(folder) else None
        self._old_ablation = old
        if old and old.kind != "ablation":
            raise InputError(f"{folder}: holds a search. Pass another --out.")
        if old and (old.fingerprint != self.data.fingerprint or old.space.metric != base.metric):
            raise InputError(
                f"{folder}: holds an ablation on other data or another metric. Pass another --out."
            )

    def runs(self) -> list[Run]:
        """Read the run of every row in the folder, including the rows of earlier commands."""
        paths = sorted(self.folder.glob(f"*/{journal.FILE}"))
        return [journal.read_run(path.parent) for path in paths]

    def add(self, row: AblationRow) -> ComparisonCell:
        """Plan the search of a row, unless one with the same configuration is planned already.

        If an earlier command has trained the configuration, its folder is used again.

        Args:
            row: The row.

        Returns:
            The search's cell. Rows with one configuration share the cell of the first.

        Raises:
            InputError: The row's settings are invalid, or its folder holds a different search.
        """
        params = row.params(self.base.default_params())
        folder = self._folder_with(params)
        if folder:
            # The earlier search may spell the same configuration differently.
            params = self._space_by_folder[folder].default_params()
        else:
            folder = self._free_folder(row.label)
        for cell in self.searches:
            if cell.folder == folder:
                return cell
        name = f"{self.base.name}-{folder.name}"
        if self.split:
            name += f"-{self.folder.name}"
        space = _fixed_space(self.base, params, self.seeds, name)
        cell = ComparisonCell(row.label, self.split or None, folder)
        self.searches[cell] = space
        self._space_by_folder[folder] = space
        cell.check(space, self.data)
        return cell

    def _folder_with(self, params: Params) -> Path | None:
        """Return the folder of the stored or planned search that trains this configuration."""
        wanted = training_identity(self.base, params, self.base.seed)
        for folder, space in self._space_by_folder.items():
            if training_identity(space, space.default_params(), space.seed) == wanted:
                return folder
        return None

    def _free_folder(self, label: str) -> Path:
        stem = folder_name(label).lower()[:60] or "row"
        folder = self.folder / stem
        number = 1
        while folder in self._space_by_folder:
            number += 1
            folder = self.folder / f"{stem}-{number}"
        return folder

    def adopt_old_format_seeds(self) -> None:
        """Create each new row's run with the seeds that an old-format journal holds for it.

        This does nothing unless the folder holds an ablation of format 1 or 2.
        """
        if self._old_ablation is None:
            return
        for cell, space in self.searches.items():
            if not journal.exists(cell.folder):
                wanted = resume.new_run(cell.folder, space, self.data)
                with resume.open_for_launch(wanted, partial(adopt_seeds, self._old_ablation)):
                    pass

    def untested(self) -> list[ComparisonCell]:
        """Return the planned rows that have a result, but no test on the present test images."""
        present_images = images_digest(self.data.dataset.test)
        cells = []
        for cell in self.searches:
            if cell.entry().problem:
                continue
            test_use = SearchResult(journal.read_run(cell.folder)).test
            if not test_use or test_use.details["images"] != present_images:
                cells.append(cell)
        return cells


def _fixed_space(base: Space, params: Params, seeds: int, name: str) -> Space:
    """Return the space of a search that trains `params` alone, to the end and on each seed."""
    changes = {
        "name": name,
        "parameters": {setting: {"value": value} for setting, value in params.items()},
        "run_cap": 1,
        "early_terminate": {"type": "none"},
        "finalists": {"seeds": seeds},
        "validation": {"folds": 0},
        "ensemble": 1,
    }
    inherited = {
        key: value for key, value in base.to_dict().items() if key not in _SEARCH_ONLY_KEYS
    }
    return Space.model_validate(inherited | changes)
