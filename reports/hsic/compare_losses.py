"""Compare the paper's equations with the authors' code, and HSIC with none, on validation alone.

    python reports/hsic/compare_losses.py data/clevr-renders

Each training prints one line of JSON. No test image is opened. README.md has the results.
"""

import argparse
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

sys.path[0] = str(Path(__file__).parents[2])

from protoprop import DataConfig, Settings
from protoprop.data import open_dataset
from protoprop.methods.protoprop import losses
from protoprop.training.loop import Trainer

BASE = {
    "backbone": "microsoft/resnet-18",
    "known_pairs": "listed",
    "batch_size": 64,
    "epochs": 5,
    "eval_every": 1,
    "precision": "bfloat16",
}
PAPER = {
    "class_score": "max",
    "cluster_metric": "l2",
    "hsic_bandwidth": "median",
    "graph_bias": False,
}
AUTHORS = {
    "class_score": "pooled",
    "cluster_metric": "score",
    "hsic_bandwidth": "median_squared",
    "graph_bias": True,
}
ROWS: dict[str, dict[str, Any]] = {
    "paper": PAPER,
    "authors": AUTHORS,
    "authors-no-hsic": AUTHORS | {"lambda_hsic": 0},
    "authors-fixed-denominator": AUTHORS,
}


def hsic_with_fixed_denominator(first: Tensor, second: Tensor, known: Tensor | None) -> Tensor:
    """Return normalised HSIC with no gradient through its denominator."""
    first, second = losses._center(first, known), losses._center(second, known)
    norms = first.detach().norm() * second.norm()
    return (first * second).sum() / norms.clamp_min(1e-6)


def train(root: str, row: str, seed: int) -> dict[str, Any]:
    """Train one row on one seed, and return its validation curves."""
    data = DataConfig(root, image_size=64)
    settings = Settings(**BASE | ROWS[row])
    trainer = Trainer(settings, open_dataset(data), data, seed)
    remedy = patch.object(losses, "normalized_hsic", hsic_with_fixed_denominator)
    with remedy if row == "authors-fixed-denominator" else nullcontext():
        curve = [trainer.advance().metrics for _ in trainer.plan]
    return {
        "val_hm": [round(metrics.hm, 4) for metrics in curve],
        "val_auc": [round(metrics.auc, 4) for metrics in curve],
    }


def main() -> None:
    """Train the rows that the command line names, one seed after another."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    args = parser.parse_args()
    for seed in args.seeds:
        for row in args.rows:
            curves = train(args.data, row, seed)
            print(json.dumps({"row": row, "seed": seed} | curves), flush=True)


if __name__ == "__main__":
    main()
