"""What language gives with few images a pair, and for objects that training never had.

python benchmarks/language.py few-shot catalogue/labels.csv
python benchmarks/language.py new-objects catalogue/labels.csv

Both train the priors of `custom-language`, once a split seed, and print a line of JSON a model.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

sys.path[0] = str(Path(__file__).parents[1])

from protoprop.data import Dataset, open_dataset
from protoprop.data.readers.labels_table import format_labels_table
from protoprop.data.readers.layouts import read_labels
from protoprop.model.assembly import Candidate, Trained, assemble, for_protocol
from protoprop.model.card import Member, Recipe
from protoprop.model.labelled import assess
from protoprop.settings import DataConfig, Settings
from protoprop.training.loop import Trainer
from search.space import load_space

MODELS: dict[str, dict[str, Any]] = {
    "language": {},
    "without": {"node_features": "prototypes"},
    "zero_shot": {"model": "zero_shot"},
}


def trained(settings: Settings, dataset: Dataset, data: DataConfig) -> Trained:
    """At its best validation HM."""
    trainer, best = Trainer(settings, dataset, data), (-1.0, 0.0, b"")
    while not trainer.done:
        if (result := trainer.advance()).metrics.hm > best[0]:
            best = result.metrics.hm, result.epoch, trainer.weights()
    return Trained(Member(Recipe(settings, data), best[1]), best[2])


def with_shots(dataset: Dataset, shots: int) -> Dataset:
    """So many training images of each pair, or all that it has. Validation stays whole."""
    labels, taken = dataset.train.labels.ravel(), Counter[int]()
    keep = np.zeros(len(labels), dtype=bool)
    for row in np.random.default_rng(0).permutation(len(labels)):
        taken[labels[row]] += 1
        keep[row] = taken[labels[row]] <= shots
    return replace(dataset, train=dataset.train.select("train", keep))


def few_shot(settings: Settings, data: DataConfig, options: argparse.Namespace) -> None:
    whole = open_dataset(data)
    runs = [(name, shots) for shots in options.shots for name in ("language", "without")]
    for name, shots in [("zero_shot", 1), *runs]:
        dataset = with_shots(whole, shots)
        model = trained(replace(settings, **MODELS[name]), dataset, data)
        predictor, split = for_protocol(model, dataset), getattr(dataset, options.side)
        found: dict[str, Any] = {"model": name, "shots": shots * (name != "zero_shot")}
        found |= {"split_seed": data.split_seed, "epoch": model.member.epoch}
        for world in predictor.card.calibration:
            figures = predictor.evaluate(split, world).as_dict(predictor.biases(world))
            found[world] = {key: figures[key] for key in ("hm", "auc", "hm_at_val_bias")}
        print(json.dumps(found), flush=True)


def new_objects(settings: Settings, data: DataConfig, options: argparse.Namespace) -> None:
    labels = read_labels(data)
    new = random.Random(data.split_seed).sample(sorted({row.object for row in labels.rows}), 5)
    with tempfile.TemporaryDirectory() as folder:
        rest = replace(labels, rows=[row for row in labels.rows if row.object not in new])
        (table := Path(folder, "labels.csv")).write_text(
            format_labels_table(rest, Path(folder), None)
        )
        dataset = open_dataset(data := replace(data, root=str(table)))
        model = assemble([Candidate([trained(settings, dataset, data)])], dataset, {})
        held_out, others = set(getattr(dataset, options.side).files), read_labels(data)
    others.rows = [row for row in others.rows if row.file in held_out]
    labels.rows = [row for row in labels.rows if row.object in new]
    more = model.with_labels(objects=new)
    found: dict[str, Any] = {"split_seed": data.split_seed, "objects": new}
    for name, scored in (
        ("new", assess(more, labels)),
        ("before", assess(model, others)),
        ("after", assess(more, others)),
    ):
        found[name] = {key: scored[key] for key in ("images", "accuracy", "object_accuracy")}
    print(json.dumps(found), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["few-shot", "new-objects"])
    parser.add_argument("table")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--side", choices=["val", "test"], default="test")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    space = load_space("custom-language", options.set, data=options.table)
    study = few_shot if options.study == "few-shot" else new_objects
    for seed in options.seeds:
        study(space.settings(space.priors()), replace(space.data, split_seed=seed), options)


if __name__ == "__main__":
    main()
