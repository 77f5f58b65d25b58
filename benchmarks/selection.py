"""Whether choosing on pair folds gives a better test result than choosing on validation alone.

Each table is split with several seeds, and each split searched twice at one budget: as by default,
and with `validation.folds: 0` and `ensemble: 1`. Every search is tested once. Finished ones are
kept, so several of these commands can share `--out`. reports/selection has the results.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).parents[1])

from search.report.tables import Table, percent
from search.state.journal import read_run

WAYS = {"folds": (), "validation": ("validation.folds=0", "ensemble=1")}


def search(table: Path, seed: int, way: str, options: argparse.Namespace) -> None:
    folder = options.out / f"{table.parent.name}-{seed}" / way
    changes = f"data.split_seed={seed}", f"seed={seed}", "resources.cpus_per_trial=1", *WAYS[way]
    command = [sys.executable, "-m", "search", "search", "--space", "custom", "--test"]
    command += ["--data", str(table), "--out", str(folder), "--budget", str(options.budget)]
    command += [part for change in (*changes, *options.set) for part in ("--set", change)]
    subprocess.run(command, check=True, env=os.environ | {"PROTOPROP_EXECUTOR": "inline"})


def figures(split: Path) -> tuple[dict[str, float], dict[str, Any]]:
    """Test HMs. The priors' are pooled over both searches, whose trial 0 is the same training."""
    new, old = (read_run(split / way).tests[-1] for way in WAYS)
    sides = (use.details["baseline"] if use.winner else use.details for use in (new, old))
    priors = {seed["seed"]: seed["test"]["hm"] for side in sides for seed in side["seeds"]}
    delivered = new.details["delivered"]
    return {
        "priors": statistics.fmean(priors.values()),
        "validation's winner": old.test["hm"],
        "folds' winner": new.test["hm"],
        "best/": delivered["protocol"]["hm"],
        "validation's winner, own bias": old.test["hm_at_val_bias"],
        "best/, own bias": delivered["protocol"]["hm_at_val_bias"],
        "best/, open": delivered["hm_at_best_bias"],
        "best/, open, own bias": delivered["hm"],
        "ECE": delivered["ece"],
    }, {"priors won": not new.winner, "members": delivered["members"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, help="with none, it only sums up")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--budget", type=int, default=20)
    parser.add_argument("--set", nargs="+", default=[], help="changes to the space `custom`")
    parser.add_argument("--out", type=Path, default=Path("runs/selection"))
    options = parser.parse_args()
    for seed in options.seeds:
        for table in options.tables:
            for way in WAYS:
                search(table, seed, way, options)
    ended = [p.parents[1] for p in sorted(options.out.glob("*/validation/test"))]
    found = {split.name: figures(split) for split in ended}
    scores = [each[0] for each in found.values()]
    means = {key: statistics.fmean(row[key] for row in scores) for key in scores[0]}
    blank = dict.fromkeys(next(iter(found.values()))[1], "")
    rows = (
        {"split": name} | {key: percent(value) for key, value in hms.items()} | rest
        for name, (hms, rest) in (found | {"mean": (means, blank)}).items()
    )
    print(Table.of(rows).to_markdown())
    (options.out / "results.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
