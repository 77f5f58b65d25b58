"""What an ablation writes beside a comparison's files: the paper's tables, Figure 4, each seed."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from protoprop.data.splits.unseen_pairs import unseen_percent
from search.report.comparison import charts
from search.report.comparison.entries import Comparison, ComparisonEntry
from search.report.run_tables import WHOLE
from search.report.tables import Table, metric_text, store
from search.report.text import metric_name
from search.state.result import SearchResult
from search.workflows.ablations.plan import AblationPlan

FORMAT = 1
_TITLES = {
    "hm_seen": "Test seen",
    "hm_unseen": "Test unseen",
    "hm": "Test HM",
    "auc": "Test AUC",
    "best_seen": "Test best seen",
    "best_unseen": "Test best unseen",
}


def paper_table(entries: Sequence[ComparisonEntry], first: str = "Configuration") -> Table:
    tested = [entry.test.mean for entry in entries if entry.test]
    whole = (key for key in WHOLE if any(key in own for own in tested))
    titles = _TITLES | {key: f"Test {metric_name(key)}" for key in whole}
    rows = [
        [entry.split or entry.model, str(len(entry.val.seeds) if entry.val else 0)]
        + [metric_text(entry.val.mean if entry.val else {}, "hm")]
        + [metric_text(entry.test.mean if entry.test else {}, key) for key in titles]
        for entry in entries
    ]
    return Table([first, "Seeds", "Val HM", *titles.values()], rows)


def write_seeds(plan: AblationPlan) -> None:
    """ablation.json, with every row that the folder holds on this data."""
    path, fingerprint = plan.folder / "ablation.json", plan.data.fingerprint
    runs = [run for run in plan.runs() if run.fingerprint == fingerprint]
    trials = [
        {
            "run": run.folder.name,
            "trial": trial.number,
            "params": trial.params,
            "seed": trial.seed,
            "state": trial.state,
            "weights": trial.model and trial.model.sha256,
            "val": best.val,
            "test": seed["test"],
        }
        for run in runs
        if (use := SearchResult(run).test)
        for seed in sorted(use.details["seeds"], key=lambda seed: seed["seed"])
        if (best := (trial := run.trials[seed["trial"]]).best(run.metric))
    ]
    # Of a row that has no run of its own, this file alone holds the test scores.
    with suppress(FileNotFoundError, ValueError, KeyError):
        weights, stored = {t["weights"] for t in trials}, json.loads(path.read_bytes())["trials"]
        trials += [t for t in stored if "run" not in t and t["weights"] not in weights]
    dataset = {"name": plan.data.dataset.name, "fingerprint": fingerprint}
    uses = max((run.test_uses for run in runs), default=0)
    content = {"format": FORMAT, "dataset": dataset, "trials": trials, "test_uses": uses}
    store(path, json.dumps(content) + "\n")


RATIOS = "2:8", "3:7", "4:6", "5:5", "6:4", "7:3"

# AO-CLEVr, in percent, from the appendix's Table 1.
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
    """figure4.png, .svg and .pdf. entries: one model's, on each split."""
    names = [entry.run.dataset_name.split() for entry in entries if entry.run]
    shared = " ".join(w for first in names[:1] for w in first if all(w in name for name in names))
    label = f"{entries[0].model}, this run" + f", on {shared}" * bool(shared)
    ours = Comparison([replace(entry, model=label) for entry in entries], label, testing=True)
    splits, published = [str(split) for split in ours.splits], {}
    if beside_published:
        splits = sorted({*splits, *RATIOS}, key=unseen_percent)
        published = {
            f"{method}, published, on AO-CLEVr": {
                key: dict(zip(RATIOS, values, strict=True)) for key, values in curves.items()
            }
            for method, curves in PUBLISHED.items()
        }
    with charts.styled():
        figure = charts.split_curves(ours, charts.FIGURE_4, splits, published)
        charts.save(figure, folder, "figure4", ("png", "svg", "pdf"))
