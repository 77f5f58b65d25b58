"""Measure what text features give with few images a pair, and for objects that were not trained.

python benchmarks/language.py few-shot catalogue/labels.csv
python benchmarks/language.py new-objects catalogue/labels.csv

Both train the default configuration of `custom-language` once for each split seed, and print a line
of JSON for each model. All splits share one cache of features, so `--set precision=bfloat16`
applies to every image.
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
from protoprop.data.opening import open_all_for_training
from protoprop.data.readers.labels_table import format_labels_table
from protoprop.data.readers.layouts import read_labels
from protoprop.model.assembly import Candidate, TrainedModel, assemble, benchmark_model
from protoprop.model.card import Member, Recipe
from protoprop.settings import DataConfig, Settings
from protoprop.training.loop import Trainer
from search.space import load_space

MODELS: dict[str, dict[str, Any]] = {
    "language": {},
    "without": {"node_features": "prototypes"},
    "zero_shot": {"model": "zero_shot"},
}


def as_selection(split: Split, all_images: Split) -> Split:
    """Return the split as a selection from `all_images`, so that it shares their caches."""
    row_of = {all_images.path(row).resolve(): row for row in range(len(all_images))}
    rows = [row_of[split.path(row).resolve()] for row in range(len(split))]
    return replace(split, selected_from=(all_images, np.array(rows)))


def open_with_shared_cache(data: DataConfig, all_images: Split) -> Dataset:
    """Open a data set whose three splits all use the caches of `all_images`."""
    dataset = open_dataset(data)
    train, val, test = (as_selection(split, all_images) for split in dataset.splits)
    return replace(dataset, train=train, val=val, test=test)


def train_best(settings: Settings, dataset: Dataset, data: DataConfig) -> TrainedModel:
    """Train a configuration, and return the model at its best validation HM."""
    trainer = Trainer(settings, dataset, data)
    best_hm = -1.0
    best_epoch = 0.0
    best_weights = b""
    while not trainer.done:
        result = trainer.advance()
        if result.metrics.hm > best_hm:
            best_hm = result.metrics.hm
            best_epoch = result.epoch
            best_weights = trainer.weights()
    return TrainedModel(Member(Recipe(settings, data), best_epoch), best_weights)


def with_shots(dataset: Dataset, shots: int) -> Dataset:
    """Return the data set with at most so many training images of each pair, chosen at random."""
    labels = dataset.train.labels.ravel()
    counts: Counter[int] = Counter()
    keep = np.zeros(len(labels), dtype=bool)
    for row in np.random.default_rng(0).permutation(len(labels)):
        counts[labels[row]] += 1
        keep[row] = counts[labels[row]] <= shots
    return replace(dataset, train=dataset.train.select("train", keep))


def few_shot(
    settings: Settings, data: DataConfig, unsplit: Dataset, options: argparse.Namespace
) -> None:
    """Print the scores of the zero-shot model, and of each number of shots with and without text.

    Args:
        settings: The default configuration.
        data: The data's keys, with this split seed.
        unsplit: The whole table, with every image in its training split.
        options: The command line's options.
    """
    full_dataset = open_with_shared_cache(data, unsplit.train)
    runs = [(name, shots) for shots in options.shots for name in ("language", "without")]
    for name, shots in [("zero_shot", 1), *runs]:
        dataset = with_shots(full_dataset, shots)
        model = train_best(replace(settings, **MODELS[name]), dataset, data)
        predictor = benchmark_model(model, dataset)
        split = getattr(dataset, options.side)
        result: dict[str, Any] = {
            "model": name,
            "shots": 0 if name == "zero_shot" else shots,
            "split_seed": data.split_seed,
            "epoch": model.member.epoch,
        }
        for world in predictor.card.calibration:
            figures = predictor.evaluate(split, world).as_dict(predictor.biases(world))
            result[world] = {key: figures[key] for key in ("hm", "auc", "hm_at_val_bias")}
        print(json.dumps(result), flush=True)


def new_objects(
    settings: Settings, data: DataConfig, unsplit: Dataset, options: argparse.Namespace
) -> None:
    """Train without five objects, add them by name, and print the accuracy on new and old images.

    The arguments are those of `few_shot`.
    """
    labels = read_labels(data)
    all_objects = sorted({row.object for row in labels.rows})
    hidden_objects = random.Random(data.split_seed).sample(all_objects, 5)
    with tempfile.TemporaryDirectory() as folder:
        other_rows = [row for row in labels.rows if row.object not in hidden_objects]
        table = Path(folder, "labels.csv")
        table.write_text(format_labels_table(replace(labels, rows=other_rows), Path(folder), None))
        data = replace(data, root=str(table))
        dataset = open_with_shared_cache(data, unsplit.train)
        model = assemble([Candidate([train_best(settings, dataset, data)])], dataset, {})

    extended_model = model.with_labels(objects=hidden_objects)
    old_images = getattr(dataset, options.side)
    object_indices = unsplit.vocabulary.objects_of(unsplit.train.labels)
    image_objects = np.array(unsplit.vocabulary.objects)[object_indices]
    new_images = unsplit.train.select("val", np.isin(image_objects, hidden_objects))
    result: dict[str, Any] = {"split_seed": data.split_seed, "objects": hidden_objects}
    for name, predictor, split, split_vocabulary in (
        ("new", extended_model, new_images, unsplit.vocabulary),
        ("before", model, old_images, dataset.vocabulary),
        ("after", extended_model, old_images, dataset.vocabulary),
    ):
        vocabulary = predictor.vocabulary
        predicted = [
            (vocabulary.attributes[attribute_index], vocabulary.objects[object_index])
            for attribute_index, object_index in predictor.top_answers(split).labels
        ]
        expected = [split_vocabulary.pair_name(pair) for pair in split.labels.ravel().tolist()]
        is_correct = np.equal(predicted, expected)
        result[name] = {
            "images": len(split),
            "accuracy": is_correct.all(axis=1).mean(),
            "object_accuracy": is_correct[:, 1].mean(),
        }
    print(json.dumps(result), flush=True)


def main() -> None:
    """Run the chosen study for each split seed."""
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
    unsplit = open_all_for_training(space.data)
    for seed in options.seeds:
        settings = space.settings(space.default_params())
        study(settings, replace(space.data, split_seed=seed), unsplit, options)


if __name__ == "__main__":
    main()
