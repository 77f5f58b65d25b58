"""Record a table that benchmarks/regret.py replays: a full grid, never stopped early.

python benchmarks/data/record_grid.py data/set-cards/labels.csv --processes 4

The held-out table adds `--seeds 2 3 4 5 --precision float32 --to FILE`.
"""

import argparse
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

sys.path[0] = str(Path(__file__).parents[2])

from protoprop.data import open_dataset
from protoprop.settings import DataConfig, Settings
from protoprop.training.loop import DivergedError, Trainer

FIXED = {
    "backbone": "small",
    "weights": "none",
    "epochs": 20,
    "batch_size": 64,
    "eval_every": 1,
}
GRID: dict[str, list[Any]] = {
    "lr": [1e-4, 5e-4, 2e-3, 5e-3],
    "lambda_hsic": [0.0, 1.0, 5.0, 10.0, 25.0, 50.0],
    "graph_layers": [1, 2],
    "lambda_clst": [0.01, 0.1],
}


@cache
def _open(root: str) -> Any:
    torch.set_num_threads(1)
    data = DataConfig(root, 48, copies="identical", unseen_pairs="same", split_method="balanced")
    return open_dataset(data), data


def learning_curve(root: str, precision: str, point: dict[str, Any]) -> list[dict[str, Any]]:
    """Train one point of the grid on its seed, and return a row an epoch until any divergence."""
    searched = {name: point[name] for name in GRID}
    settings = Settings.from_dict(FIXED | {"precision": precision} | searched)
    dataset, data = _open(root)
    trainer = Trainer(settings, dataset, data, point["seed"])
    rows = []
    with suppress(DivergedError):
        while not trainer.done:
            result = trainer.advance()
            row = point | {"epoch": result.epoch}
            for name in "hm", "auc", "hm_exact", "auc_exact":
                row[f"val_{name}"] = round(getattr(result.metrics, name), 5)
            row["loss"] = round(result.losses["loss"], 4)
            row["seconds"] = round(result.seconds, 3)
            rows.append(row)
    return rows


def main() -> None:
    """Train the whole grid, and rewrite the Parquet file after each training."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--to", default=Path(__file__).with_name("set-cards-grid.parquet"))
    arguments = parser.parse_args()
    axes = {"seed": arguments.seeds} | GRID
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    record = partial(learning_curve, arguments.labels, arguments.precision)
    rows = []
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        for done, curve in enumerate(pool.map(record, points), 1):
            rows += curve
            pq.write_table(pa.Table.from_pylist(rows), arguments.to, compression="zstd")
            print(f"{done}/{len(points)}", end=" ", flush=True)


if __name__ == "__main__":
    main()
