"""Gives each row a search of its one configuration, in a folder that may hold it already."""

from dataclasses import asdict
from functools import partial
from itertools import count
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
from search.workflows.comparison_grid import ComparisonCell, first_begun, folder_name

_OF_A_SEARCH = "sampler", "sampler_file", "budget", "max_hours", "portfolio", "limits"


def winning_overrides(run: Run) -> list[Override]:
    """The overrides that turn any space into the winner of the search `run`.

    The data comes too: under another split, images that chose the winner would be test images.
    The seeds follow the search's own, on which the winner may just have been lucky.
    """
    if run.kind != "search" or (best := winner(run)) is None:
        raise InputError(f"--from {run.folder}: it has no winner. Give a finished search.")
    run.space.settings(best.params)  # refuses a model whose code the run names but does not hold
    fixed = {name: {"value": value} for name, value in best.params.items()}
    seed = max(trial.seed for trial in run.trials) + 1
    return as_overrides({"parameters": fixed, "data": asdict(run.space.data), "seed": seed})


def keys_of(run: Run) -> dict[str, Any]:
    """Return the keys that `--from` takes from its run where no `--space` is given."""
    return run.space.model_dump(include={"name", "metric", "resources", "checkpoints", "faults"})


def followed(folder: Path, source: Path | None) -> Run | None:
    """The run whose split and defaults new rows take: an earlier row, or else `--from`'s."""
    held = (path.parent for path in sorted(folder.rglob(journal.FILE)))
    return first_begun([*held, *filter(None, [source])])


class AblationPlan:
    """The searches of the rows on one split, each in a folder of its own below `folder`."""

    def __init__(
        self, base: Space, seeds: int, folder: Path, split: str = "", source: Path | None = None
    ) -> None:
        self.base, self.seeds, self.folder, self.split = base, seeds, folder, split
        self.like = followed(folder, source)
        self.data = resume.checked_data(base.data, self.like)
        self.searches: dict[ComparisonCell, Space] = {}
        self._held = {run.folder: run.space for run in self.runs()}
        # Journals of formats 1 and 2 hold all the rows of an ablation in one run.
        self._whole = old = journal.read_run(folder) if journal.exists(folder) else None
        terms = "ablation", self.data.fingerprint, base.metric
        if old and (old.kind, old.fingerprint, old.space.metric) != terms:
            held = "an ablation on other data or another metric" * (old.kind == "ablation")
            raise InputError(f"{folder}: holds {held or 'a search'}. Pass another --out.")

    def runs(self) -> list[Run]:
        """Those of earlier commands' rows too."""
        paths = sorted(self.folder.glob(f"*/{journal.FILE}"))
        return [journal.read_run(path.parent) for path in paths]

    def add(self, row: AblationRow) -> ComparisonCell:
        """Rows of one configuration share the search of the first."""
        params, held = row.params(self.base.default_params()), self._held
        wanted = training_identity(self.base, params, self.base.seed)
        same = (
            p for p, s in held.items() if training_identity(s, s.default_params(), s.seed) == wanted
        )
        if place := next(same, None):
            params = held[place].default_params()  # it may spell them otherwise
        else:
            stem = folder_name(row.label).lower()[:60] or "row"
            places = (self.folder / (f"{stem}-{n}" if n > 1 else stem) for n in count(1))
            place = next(p for p in places if p not in held)
        cell = next((c for c in self.searches if c.folder == place), None)
        if cell is None:
            cell = ComparisonCell(row.label, self.split or None, place)
            name = f"{self.base.name}-{place.name}" + f"-{self.folder.name}" * bool(self.split)
            self.searches[cell] = held[place] = _fixed(self.base, params, self.seeds, name)
            cell.check(held[place], self.data)
        return cell

    def carry_over(self) -> None:
        """Begins each new search with the seeds that the folder's own journal holds for it."""
        for cell, space in self.searches.items():
            if (old := self._whole) and not journal.exists(cell.folder):
                wanted = resume.new_run(cell.folder, space, self.data)
                with resume.open_run(wanted, partial(adopt_seeds, old)):
                    pass

    def untested(self) -> list[ComparisonCell]:
        """The rows that have a result, and no test of it on today's test images."""
        images = images_digest(self.data.dataset.test)
        runs = {c: journal.read_run(c.folder) for c in self.searches if not c.entry().problem}
        uses = {cell: SearchResult(run).test for cell, run in runs.items()}
        return [cell for cell, use in uses.items() if not use or use.details["images"] != images]


def _fixed(base: Space, params: Params, seeds: int, name: str) -> Space:
    """A search of `params` alone, which trains it to the end on each seed."""
    changes = {
        "name": name,
        "parameters": {name: {"value": value} for name, value in params.items()},
        "run_cap": 1,
        "early_terminate": {"type": "none"},
        "finalists": {"seeds": seeds},
        "validation": {"folds": 0},
        "ensemble": 1,
    }
    kept = {key: value for key, value in base.to_dict().items() if key not in _OF_A_SEARCH}
    return Space.model_validate(kept | changes)
