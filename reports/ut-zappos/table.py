"""Prints what study.py wrote to results.jsonl, or to the file named, as Markdown tables."""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from scipy.stats import ttest_rel

sys.path[0] = str(Path(__file__).parents[2])

from search.report.tables import Table, metric_text
from search.state.ranking import mean_and_error

Seeds = dict[int, dict[str, Any]]
WITH, WITHOUT = "lambda_hsic 10", "lambda_hsic 0"  # how the names of two rows to compare end
TESTED = [("test", key) for key in ("auc", "hm", "best_seen", "best_unseen")] + [("val", "auc")]
VALIDATED = [("val", "auc"), ("val", "hm")]
PAIRED = [("test", "auc"), ("test", "hm"), *VALIDATED]


def title(split: str, key: str) -> str:
    return f"{split} {key.replace('_', ' ') if '_' in key else key.upper()}"


def means(rows: dict[str, Seeds], columns: list[tuple[str, str]]) -> Table:
    lines = []
    for name, seeds in rows.items():
        results = seeds.values()
        scores = [metric_text(mean_and_error([r[s] for r in results]), key) for s, key in columns]
        seconds = statistics.median(r["seconds"] for r in results)
        lines.append([name, *scores, str(len(seeds)), f"{seconds:.0f}"])
    return Table(["row", *(title(*column) for column in columns), "seeds", "seconds a seed"], lines)


def paired(ours: Seeds, theirs: Seeds) -> Table:
    """A seed fixes the starting weights, the order of the images and their crops on both sides."""
    seeds, lines = sorted(ours.keys() & theirs.keys()), []
    for split, key in PAIRED:
        sides = [[100 * side[seed][split][key] for seed in seeds] for side in (ours, theirs)]
        test = ttest_rel(*sides)
        low, high = test.confidence_interval()
        figures = f"{(low + high) / 2:+.1f}", f"{low:+.1f} to {high:+.1f}", f"{test.pvalue:.2f}"
        lines.append([title(split, key), *figures])
    return Table([f"over {len(seeds)} seeds", "gain from HSIC", "95% interval", "p"], lines)


def curves(rows: dict[str, Seeds]) -> Table:
    """Validation AUC as training goes on, as the mean over seeds."""
    means_by_row = {}
    for name, seeds in rows.items():
        aucs = defaultdict(list)
        for result in seeds.values():
            for epoch, auc, _ in result["curve"]:
                aucs[epoch].append(auc)
        means_by_row[name] = {epoch: f"{100 * statistics.mean(a):.1f}" for epoch, a in aucs.items()}
    epochs = sorted({epoch for row in means_by_row.values() for epoch in row})
    lines = [[name, *(row.get(e, "") for e in epochs)] for name, row in means_by_row.items()]
    return Table(["val AUC at epoch", *(f"{epoch:g}" for epoch in epochs)], lines)


def main() -> None:
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("results.jsonl")
    rows: dict[str, Seeds] = defaultdict(dict)
    for result in sorted(map(json.loads, path.read_text().splitlines()), key=lambda r: r["row"]):
        fold = "" if result.get("fold") is None else f", fold {result['fold']}"
        rows[result["row"] + fold][result["seed"]] = result
    tested = {name: seeds for name, seeds in rows.items() if "test" in next(iter(seeds.values()))}
    gains = [
        paired(seeds, tested[other])
        for name, seeds in tested.items()
        if name.endswith(WITH) and (other := name.replace(WITH, WITHOUT)) in tested
    ]
    untested = {name: seeds for name, seeds in rows.items() if name not in tested}
    tables = (means(tested, TESTED), *gains, curves(tested), means(untested, VALIDATED))
    print(*(table.to_markdown() for table in tables if table.rows), sep="\n")


if __name__ == "__main__":
    main()
