"""Read recorded learning curves, which a simulated search looks up in place of training.

This module imports nothing of the product.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

GRID = Path(__file__).parents[1] / "data"
_GRID_SETTINGS = "lr", "lambda_hsic", "graph_layers", "lambda_clst"
# Of the grid's training seeds, a search sees this many. The others score its choice.
_GRID_SEEDS_SEEN = 3
_MAX_LEVELS = 32  # A hyperparameter with more values than this counts as a continuous range.


@dataclass(frozen=True)
class Column:
    """One hyperparameter, given by its rank among the table's values, so that no scale is assumed.

    Args:
        values: Each row's rank, which for a continuous range is scaled to lie from 0 to 1.
        levels: The number of distinct values, or 0 for a continuous range.
        ordered: Whether the values have an order. If False, they are categories.
    """

    values: np.ndarray
    levels: int
    ordered: bool = True


@dataclass(frozen=True)
class Table:
    """The learning curves of a set of configurations, each of which is a row.

    Args:
        columns: The hyperparameters.
        scores: The validation scores that a search sees, (seeds, rows, epochs). They are fractions,
            and NaN from a divergence on.
        held_out: Each row's quality when trained to the end, by evidence that the search does not
            see. Higher is better.
    """

    columns: list[Column]
    scores: np.ndarray
    held_out: np.ndarray

    @property
    def rows(self) -> int:
        """The number of configurations."""
        return self.scores.shape[1]

    @property
    def epochs(self) -> int:
        """The number of epochs in a full training."""
        return self.scores.shape[2]

    def regret(self, rows: np.ndarray | int) -> np.ndarray:
        """Return these rows' regret: 0 for the best configuration, and 100 for the median one."""
        best = self.held_out.max()
        median = np.median(self.held_out)
        return 100 * (best - self.held_out[rows]) / ((best - median) or 1)

    def worst_row(self) -> int:
        """Return the worst row that does not diverge, as one that does costs next to nothing."""
        return int(np.where(np.isnan(self.scores[0, :, -1]), np.inf, self.held_out).argmin())

    def nearest(self, point: list[float], untried: np.ndarray) -> int:
        """Return the row nearest to a suggested point, among those that the mask `untried` has."""
        distances = np.zeros(self.rows)
        for column, value in zip(self.columns, point, strict=True):
            offsets = (column.values - value) / max(column.levels - 1, 1)
            distances += offsets**2 if column.ordered else offsets != 0
        return int(np.where(untried, distances, np.inf).argmin())


# A task's tables are taken in turn, one for each search seed.
Task = list[Table]
Family = dict[str, Task]


def read_family(folder: Path) -> Family:
    """Read a family of tasks.

    Args:
        folder: `GRID`, or a folder with a Parquet file for each task. A file has a column for each
            hyperparameter, and lists of losses in `val_curve` and, optionally, `test_curve`.

    Returns:
        The tasks by name.

    Raises:
        ValueError: If the folder has no such files.
    """
    if folder == GRID:
        return {"grid": _read_grid()}
    paths = sorted(folder.glob("*.parquet"))
    if not paths:
        raise ValueError(f"{folder}: no .parquet files. Give a folder of recorded curves.")
    return {path.stem: [_read_task(path)] for path in paths}


def _read_task(path: Path) -> Table:
    recorded = pq.read_table(path)
    if "val_curve" not in recorded.column_names:
        raise ValueError(f"{path}: it has no column val_curve.")
    val = _losses(recorded["val_curve"])
    test = _losses(recorded["test_curve"]) if "test_curve" in recorded.column_names else val
    best_epochs = np.nan_to_num(val, nan=np.inf).argmin(axis=1)
    test_losses = test[np.arange(len(val)), best_epochs]
    settings = {
        name: recorded[name].to_numpy()
        for name in recorded.column_names
        if not (name.endswith("_curve") or name.startswith("__"))
    }
    # A row without a test loss gets the worst one.
    held_out = -np.fmin(test_losses, np.nanmax(test_losses))
    return Table(_columns(settings), scores=np.exp(-val)[None], held_out=held_out)


def _losses(curves: pa.ChunkedArray) -> np.ndarray:
    """Return curves as an array, (rows, epochs), with NaN from a curve's end or divergence on."""
    rows = curves.to_pylist()
    length = max(map(len, rows))
    losses = np.array([row + [None] * (length - len(row)) for row in rows], dtype=float)
    return np.where(np.logical_and.accumulate(np.isfinite(losses), axis=1), losses, np.nan)


def _columns(settings: dict[str, np.ndarray]) -> list[Column]:
    """Convert hyperparameters to columns, and drop those that never vary."""
    plain = []
    # Columns named `cat:NAME:VALUE` are the one-hot parts of one categorical hyperparameter.
    one_hot_parts: dict[str, list[np.ndarray]] = {}
    for name, values in settings.items():
        if name.startswith("cat:"):
            one_hot_parts.setdefault(name.split(":")[1], []).append(values)
        else:
            plain.append((values, values.dtype != object))
    merged = [(np.column_stack(parts).argmax(axis=1), False) for parts in one_hot_parts.values()]
    columns = []
    for values, ordered in plain + merged:
        levels, ranks = np.unique(values if ordered else values.astype(str), return_inverse=True)
        if ordered and len(levels) > _MAX_LEVELS:
            columns.append(Column(ranks / (len(levels) - 1), 0))
        elif len(levels) > 1:
            columns.append(Column(ranks, len(levels), ordered))
    return columns


def _read_grid() -> Task:
    """Return our grid's tables, one with each training seed as the search's own."""
    files = sorted(GRID.glob("*.parquet"))
    wanted = [*_GRID_SETTINGS, "seed", "epoch", "val_hm"]
    recorded = pa.concat_tables(pq.read_table(file, columns=wanted) for file in files)
    settings, row = np.unique(
        np.column_stack([recorded[name] for name in _GRID_SETTINGS]), axis=0, return_inverse=True
    )
    seeds, seed = np.unique(recorded["seed"], return_inverse=True)
    epoch = recorded["epoch"].to_numpy().astype(int) - 1
    scores = np.full((len(seeds), len(settings), epoch.max() + 1), np.nan)
    scores[seed, row, epoch] = recorded["val_hm"]
    columns = _columns(dict(zip(_GRID_SETTINGS, settings.T, strict=True)))
    tables = []
    for search_seed in range(len(seeds)):
        rotated = np.roll(scores, -search_seed, axis=0)
        held_out = np.nan_to_num(rotated[_GRID_SEEDS_SEEN:]).max(axis=2).mean(axis=0)
        tables.append(Table(columns, rotated[:_GRID_SEEDS_SEEN], held_out))
    return tables
