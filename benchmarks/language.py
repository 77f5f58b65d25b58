"""What language gives with few images a pair, and for objects that training never had.

python benchmarks/language.py few-shot catalogue/labels.csv
python benchmarks/language.py new-objects catalogue/labels.csv

Both train the priors of `custom-language`, once a split seed, and print a line of JSON a model.
All splits share one list of features, so `--set precision=bfloat16` applies to every image.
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

from protoprop.data import Dataset, Split, open_dataset
from protoprop.data.opening import open_whole
from protoprop.data.readers.labels_table import format_labels_table
from protoprop.data.readers.layouts import read_labels
from protoprop.model.assembly import Candidate, Trained, assemble, benchmark_model
from protoprop.model.card import Member, Recipe
from protoprop.settings import DataConfig, Settings
from protoprop.training.loop import Trainer
from search.space import load_space

MODELS: dict[str, dict[str, Any]] = {
    "language": {},
    "without": {"node_features": "prototypes"},
    "zero_shot": {"model": "zero_shot"},
}


def within(split: Split, every: Split) -> Split:
    """The same images, as rows of `every`."""
    rows = {every.path(row).resolve(): row for row in range(len(every))}
    own = [rows[split.path(row).resolve()] for row in range(len(split))]
    return replace(split, within=(every, np.array(own)))


def opened(data: DataConfig, every: Split) -> Dataset:
    dataset = open_dataset(data)
    train, val, test = (within(split, every) for split in dataset.splits)
    return replace(dataset, train=train, val=val, test=test)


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


def few_shot(
    settings: Settings, data: DataConfig, every: Dataset, options: argparse.Namespace
) -> None:
    whole = opened(data, every.train)
    runs = [(name, shots) for shots in options.shots for name in ("language", "without")]
    for name, shots in [("zero_shot", 1), *runs]:
        dataset = with_shots(whole, shots)
        model = trained(replace(settings, **MODELS[name]), dataset, data)
        predictor, split = benchmark_model(model, dataset), getattr(dataset, options.side)
        found: dict[str, Any] = {"model": name, "shots": shots * (name != "zero_shot")}
        found |= {"split_seed": data.split_seed, "epoch": model.member.epoch}
        for world in predictor.card.calibration:
            figures = predictor.evaluate(split, world).as_dict(predictor.biases(world))
            found[world] = {key: figures[key] for key in ("hm", "auc", "hm_at_val_bias")}
        print(json.dumps(found), flush=True)


def new_objects(
    settings: Settings, data: DataConfig, every: Dataset, options: argparse.Namespace
) -> None:
    labels = read_labels(data)
    new = random.Random(data.split_seed).sample(sorted({row.object for row in labels.rows}), 5)
    with tempfile.TemporaryDirectory() as folder:
        rest = replace(labels, rows=[row for row in labels.rows if row.object not in new])
        (table := Path(folder, "labels.csv")).write_text(
            format_labels_table(rest, Path(folder), None)
        )
        dataset = opened(data := replace(data, root=str(table)), every.train)
        model = assemble([Candidate([trained(settings, dataset, data)])], dataset, {})
    more, held_out = model.with_labels(objects=new), getattr(dataset, options.side)
    objects = np.array(every.vocabulary.objects)[every.vocabulary.objects_of(every.train.labels)]
    found: dict[str, Any] = {"split_seed": data.split_seed, "objects": new}
    for name, predictor, split, words in (
        ("new", more, every.train.select("val", np.isin(objects, new)), every.vocabulary),
        ("before", model, held_out, dataset.vocabulary),
        ("after", more, held_out, dataset.vocabulary),
    ):
        known = predictor.vocabulary
        named = [
            (known.attributes[a], known.objects[o]) for a, o in predictor.top_answers(split).labels
        ]
        right = np.equal(named, [words.pair_name(pair) for pair in split.labels.ravel().tolist()])
        found[name] = {"images": len(split), "accuracy": right.all(axis=1).mean()}
        found[name]["object_accuracy"] = right[:, 1].mean()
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
    every = open_whole(space.data)
    for seed in options.seeds:
        study(
            space.settings(space.default_params()),
            replace(space.data, split_seed=seed),
            every,
            options,
        )


if __name__ == "__main__":
    main()
