"""How many of `data audit`'s first rows are labels that were made wrong.

It splits a table, gives 5% of the training rows another object at random, trains the priors of the
space `custom` on that, and audits the run.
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

SWAPPED, FIRST = 0.05, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/audit"))
    options = parser.parse_args()
    table, rng = options.out.absolute() / "labels.csv", np.random.default_rng(options.seed)
    write_split(DataConfig(options.table, split_seed=options.seed), table, overwrite=True)
    rows = pd.read_csv(table, dtype=str, keep_default_na=False)
    training, objects = rows.index[rows["split"] == "train"], set(rows["object"])
    chosen = rng.choice(training, round(SWAPPED * len(training)), replace=False)
    rows.loc[chosen, "object"] = [rng.choice(sorted(objects - {o})) for o in rows["object"][chosen]]
    rows.to_csv(table, index=False)

    os.environ["PROTOPROP_EXECUTOR"] = "inline"
    doubts = search.tune("custom", data=table, out=options.out / "run", budget=1).audit()
    swapped = {Path(image).name for image in rows["image"][chosen]}
    found = [Path(doubt["image"]).name in swapped for doubt in doubts]
    counts = {"swapped": len(swapped), "listed": len(found), "swapped_and_listed": sum(found)}
    print(json.dumps({f"swapped_among_first_{FIRST}": sum(found[:FIRST]), **counts}))


if __name__ == "__main__":
    main()
