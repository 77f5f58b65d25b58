"""Measure how many of the first rows of `data audit` are labels that were made wrong on purpose.

It splits a table, gives 5% of the training rows another object at random, trains the default
configuration of the space `custom` on that, and audits the run.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

sys.path[0] = str(Path(__file__).parents[1])

import search
from protoprop.data.opening import write_split
from protoprop.settings import DataConfig

SWAPPED_SHARE = 0.05
TOP_ROWS = 100


def main() -> None:
    """Corrupt some labels, audit a run on them, and print the counts as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/audit"))
    options = parser.parse_args()
    table = options.out.absolute() / "labels.csv"
    rng = np.random.default_rng(options.seed)
    write_split(DataConfig(options.table, split_seed=options.seed), table, overwrite=True)
    rows = pd.read_csv(table, dtype=str, keep_default_na=False)
    training_rows = rows.index[rows["split"] == "train"]
    objects = set(rows["object"])
    swap_count = round(SWAPPED_SHARE * len(training_rows))
    swapped_rows = rng.choice(training_rows, swap_count, replace=False)
    rows.loc[swapped_rows, "object"] = [
        rng.choice(sorted(objects - {true_object})) for true_object in rows["object"][swapped_rows]
    ]
    rows.to_csv(table, index=False)

    os.environ["PROTOPROP_EXECUTOR"] = "inline"
    suspects = search.tune("custom", data=table, out=options.out / "run", budget=1).audit()
    swapped_images = {Path(image).name for image in rows["image"][swapped_rows]}
    was_swapped = [Path(suspect["image"]).name in swapped_images for suspect in suspects]
    counts = {
        f"swapped_among_first_{TOP_ROWS}": sum(was_swapped[:TOP_ROWS]),
        "swapped": len(swapped_images),
        "listed": len(was_swapped),
        "swapped_and_listed": sum(was_swapped),
    }
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
