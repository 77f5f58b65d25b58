"""Compare a timed search of `custom` with its default configuration, and with stock Ray Tune.

Each search has a cold cache and all of this machine's cores, so run nothing beside it. Each is
tested once. Searches that `--results` has already are not run again.

    python benchmarks/suite.py suite/*/split.csv --budgets 90s 5m
    python benchmarks/suite.py suite/eth80/labels.csv --seeds 1 2 3 --budgets default 5m stock:5m
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

ROOT = Path(__file__).resolve().parents[1]
# These flags train trial 0 and nothing else, on all of the cores.
DEFAULT_ALONE = "--trials", "1", "--set", "finalists.top=0", "--set", "resources.concurrency=1"


def run_ours(folder: Path, flags: list[str], budget: str) -> list[dict[str, Any]]:
    """Search and test through the command, and return the figures of `best/`."""
    command = [sys.executable, "-m", "search"]
    limit = DEFAULT_ALONE if budget == "default" else ("--budget", budget)
    started = time.monotonic()
    _call([*command, "search", "--space", "custom", "--out", "run", *flags, *limit], folder)
    seconds = time.monotonic() - started
    _call([*command, "test", "run"], folder)
    summary = json.loads((folder / "run" / "summary.json").read_text())
    test = summary["delivered"]
    model = summary["model"]
    protocol = test["protocol"]
    figures = {name: test[name] for name in ("auc", "hm", "ece", "protocol")}
    figures["seconds"] = seconds
    figures["hm_lost"] = protocol["hm_open"] - protocol["hm_at_val_bias_open"]
    figures |= {name: model[name] for name in ("size_mb", "latency_ms", "members")}
    figures["val_auc"] = model["val"]["auc"]
    figures["trials"] = sum(summary["trials"].values())
    return [figures]


def run_stock(folder: Path, flags: list[str], budget: str) -> list[dict[str, Any]]:
    """Search with stock Ray Tune, and return the figures of each trial that led."""
    script = str(ROOT / "benchmarks" / "stock_search.py")
    _call([sys.executable, script, *flags, "--budget", budget, "--out", "leaders.json"], folder)
    return json.loads((folder / "leaders.json").read_text())


def _call(command: list[str], folder: Path) -> None:
    variables = os.environ | {"PROTOPROP_CACHE": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    with (folder / "output.log").open("a") as log:
        subprocess.run(command, cwd=folder, env=variables, stdout=log, stderr=log, check=True)


def _read(results: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, results.read_text().splitlines())) if results.exists() else []


def main() -> None:
    """Run the searches that the results lack, and print each table's mean over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--budgets", nargs="+", default=["5m"], help="or default, or stock:TIME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the search")
    parser.add_argument("--set", nargs="+", default=[], help="changes to the space")
    parser.add_argument("--results", type=Path, default=Path("suite.jsonl"))
    parser.add_argument("--work", type=Path, help="where the runs are kept")
    options = parser.parse_args()
    for budget, seed, table in itertools.product(options.budgets, options.seeds, options.tables):
        case = {"data": f"{table.parent.name}/{table.name}", "budget": budget, "seed": seed}
        case["set"] = options.set
        if any(row | case == row for row in _read(options.results)):
            continue
        folder = Path(tempfile.mkdtemp(prefix=f"{table.parent.name}-{budget}-", dir=options.work))
        flags = ["--data", str(table.absolute())]
        for change in f"seed={seed}", *options.set:
            flags += ["--set", change]
        run = run_stock if budget.startswith("stock:") else run_ours
        rows = run(folder.absolute(), flags, budget.removeprefix("stock:"))
        shutil.rmtree(folder / "cache" if options.work else folder)
        with options.results.open("a") as file:
            file.writelines(f"{json.dumps(case | row)}\n" for row in rows)
    rows = [row for row in _read(options.results) if row["set"] == options.set]
    last = pd.DataFrame(rows).groupby(["budget", "data", "seed"]).tail(1)
    for figure in last.columns.intersection(["auc", "seconds", "ece", "hm_lost"]):
        means = last.pivot_table(figure, "budget", "data", sort=False)
        print(f"\n{figure}\n{means.assign(mean=means.mean(axis=1)).round(3).to_string()}")


if __name__ == "__main__":
    main()
