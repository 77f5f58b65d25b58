"""Write what an ablation adds to a comparison: the paper's tables, Figure 4 and each seed."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from protoprop.data.splits.unseen_pairs import unseen_percent
from search.report.comparison import charts
from search.report.comparison.entries import Comparison, ComparisonEntry
from search.report.run_tables import ALL_LABELS_METRICS
from search.report.tables import Table, metric_text, write_or_remove
from search.report.text import metric_name
from search.state.records import Run
from search.state.result import SearchResult
from search.workflows.ablations.plan import AblationPlan

FORMAT = 1
_TEST_HEADINGS = {
    "hm_seen": "Test seen",
    "hm_unseen": "Test unseen",
    "hm": "Test HM",
    "auc": "Test AUC",
    "best_seen": "Test best seen",
    "best_unseen": "Test best unseen",
}


def paper_table(entries: Sequence[ComparisonEntry], first_heading: str = "Configuration") -> Table:
    """Build a table of an ablation's results, laid out as in the paper.

    Args:
        entries: One entry for each row. A row is labelled by its split, or else by its model.
        first_heading: The heading of the column with those labels.

    Returns:
        Each row's number of seeds, validation HM and test metrics. The metrics are in percent, as
        the mean and its standard error.
    """
    test_means = [entry.test.mean for entry in entries if entry.test]
    headings = dict(_TEST_HEADINGS)
    for key in ALL_LABELS_METRICS:  # Only data with several attribute columns has these metrics.
        if any(key in means for means in test_means):
            headings[key] = f"Test {metric_name(key)}"
    rows = []
    for entry in entries:
        seed_count = len(entry.val.seeds) if entry.val else 0
        val_hm = metric_text(entry.val.mean if entry.val else {}, "hm")
        test_cells = [metric_text(entry.test.mean if entry.test else {}, key) for key in headings]
        rows.append([entry.split or entry.model, str(seed_count), val_hm, *test_cells])
    return Table([first_heading, "Seeds", "Val HM", *headings.values()], rows)


def write_ablation_json(plan: AblationPlan) -> None:
    """Write `ablation.json`, which has the validation and test metrics of every tested seed.

    Args:
        plan: The ablation. Every row that its folder holds on the same data is included, also
            those of earlier commands.
    """
    path = plan.folder / "ablation.json"
    fingerprint = plan.data.fingerprint
    runs = [run for run in plan.runs() if run.fingerprint == fingerprint]
    records = [record for run in runs for record in _seed_records(run)]
    # Of a row that has no run of its own, this file alone holds the test scores.
    with suppress(FileNotFoundError, ValueError, KeyError):
        checksums = {record["weights"] for record in records}
        earlier = json.loads(path.read_bytes())["trials"]
        records += [
            record
            for record in earlier
            if "run" not in record and record["weights"] not in checksums
        ]
    content = {
        "format": FORMAT,
        "dataset": {"name": plan.data.dataset.name, "fingerprint": fingerprint},
        "trials": records,
        "test_uses": max((run.test_uses for run in runs), default=0),
    }
    write_or_remove(path, json.dumps(content) + "\n")


def _seed_records(run: Run) -> list[dict[str, Any]]:
    """Return the entries of `ablation.json` for one row's seeds, if it has a current test."""
    test_use = SearchResult(run).test
    if not test_use:
        return []
    records = []
    for seed in sorted(test_use.details["seeds"], key=lambda seed: seed["seed"]):
        trial = run.trials[seed["trial"]]
        best = trial.best(run.metric)
        if not best:
            continue
        records.append(
            {
                "run": run.folder.name,
                "trial": trial.number,
                "params": trial.params,
                "seed": trial.seed,
                "state": trial.state,
                "weights": trial.model.sha256 if trial.model else None,
                "val": best.val,
                "test": seed["test"],
            }
        )
    return records


# The paper's Figure 4 has these ratios of unseen to seen pairs.
RATIOS = "2:8", "3:7", "4:6", "5:5", "6:4", "7:3"

# These are the results on AO-CLEVr at each ratio, in percent, from Table 1 of the paper's appendix.
PUBLISHED = {
    "ProtoProp": {
        "hm_seen": (98.6, 96.3, 97.9, 96.7, 95.6, 91.5),
        "hm_unseen": (99.3, 81.7, 95.5, 63.1, 38.6, 39.3),
        "hm": (98.9, 88.4, 96.7, 76.4, 54.6, 54.9),
    },
    "CGE": {
        "hm_seen": (96.7, 98.2, 95.5, 94.1, 95.4, 77.9),
        "hm_unseen": (96.0, 74.4, 80.4, 55.4, 33.2, 22.3),
        "hm": (96.4, 84.6, 87.3, 69.7, 49.3, 34.7),
    },
    "Causal": {
        "hm_seen": (89.7, 80.9, 84.1, 83.8, 86.1, 69.3),
        "hm_unseen": (77.7, 72.2, 67.4, 47.1, 26.9, 22.8),
        "hm": (83.2, 75.7, 74.7, 59.8, 40.9, 33.7),
    },
    "TMN": {
        "hm_seen": (85.8, 86.5, 83.8, 84.7, 83.7, 88.1),
        "hm_unseen": (79.7, 62.2, 68.1, 38.0, 18.1, 5.8),
        "hm": (82.4, 72.0, 74.5, 51.5, 29.1, 10.8),
    },
}


def draw_figure4(entries: Sequence[ComparisonEntry], folder: Path, beside_published: bool) -> None:
    """Plot one model's test metrics against the split, as the paper's Figure 4 does.

    Args:
        entries: The model's entry on each split.
        folder: Where `figure4.png`, `figure4.svg` and `figure4.pdf` are written.
        beside_published: Whether to draw the published results on AO-CLEVr too. Every split must
            then be named by its ratio, such as 4:6.
    """
    label = f"{entries[0].model}, this run"
    dataset_name = _common_words([entry.run.dataset_name for entry in entries if entry.run])
    if dataset_name:
        label += f", on {dataset_name}"
    comparison = Comparison([replace(entry, model=label) for entry in entries], label, testing=True)
    splits = [str(split) for split in comparison.splits]
    published = {}
    if beside_published:
        splits = sorted({*splits, *RATIOS}, key=unseen_percent)
        for method, curves in PUBLISHED.items():
            published[f"{method}, published, on AO-CLEVr"] = {
                key: dict(zip(RATIOS, values, strict=True)) for key, values in curves.items()
            }
    with charts.styled():
        figure = charts.split_curves(comparison, charts.FIGURE_4, splits, published)
        charts.save(figure, folder, "figure4", ("png", "svg", "pdf"))


def _common_words(names: Sequence[str]) -> str:
    """Return the words of the first name that all of the names have."""
    if not names:
        return ""
    common = [word for word in names[0].split() if all(word in name.split() for name in names)]
    return " ".join(common)
