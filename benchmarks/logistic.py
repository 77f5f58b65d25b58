"""A tested run's delivered model beside logistic regression on the same frozen features.

One regression names the attribute and one the object, and a pair scores their product. Its strength
and its bias are chosen on validation, in each world. This is a further use of the run's test set.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

sys.path[0] = str(Path(__file__).parents[1])

import protoprop
from protoprop.data import Dataset, Split
from protoprop.evaluation.loop import measure
from protoprop.evaluation.metrics import Metrics
from protoprop.settings import World
from search.results.final_test import run_dataset
from search.results.publish import count_test_use
from search.state import journal

STRENGTHS = 0.003, 0.01, 0.03


def scored(scores: torch.Tensor, data: Dataset, split: Split, world: World) -> Metrics:
    """Among the pairs that `predict` ranks. scores: of every attribute × object."""
    listed = scores if world == "open" else scores[:, data.vocabulary.open_indices()]
    every = replace(split, candidate=np.ones_like(split.candidate))
    return measure([listed], data.vocabulary, every, world, 1)


def regressions(features: list[Any], data: Dataset, strength: float) -> list[torch.Tensor]:
    """The scores on validation and on test."""
    heads = [
        LogisticRegression(C=strength, max_iter=200).fit(features[0], labels)
        for labels in data.vocabulary.pairs[data.train.labels.ravel()].T
    ]
    logs = ([torch.tensor(head.predict_log_proba(x)) for head in heads] for x in features[1:])
    return [(attributes[:, :, None] + objects[:, None]).flatten(1) for attributes, objects in logs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    folder = parser.parse_args().run
    with journal.locked(folder):
        count_test_use(folder)
    model, data = protoprop.load(folder), run_dataset(journal.read_run(folder))
    pooled = [
        torch.cat([each[0].pooled for each in model.ensemble.features_of(split, model.view)])
        for split in data.splits
    ]
    features = list(map(StandardScaler().fit(pooled[0]).transform, pooled))
    fits = {strength: regressions(features, data, strength) for strength in STRENGTHS}
    for world in get_args(World):
        on_val = {c: scored(fit[0], data, data.val, world) for c, fit in fits.items()}
        chosen = max(STRENGTHS, key=lambda c: on_val[c].hm)
        theirs = scored(fits[chosen][1], data, data.test, world).hm_at(on_val[chosen].bias)
        every = replace(data.test, candidate=np.ones_like(data.test.candidate))
        ours = model.evaluate(every, world).as_dict(model.biases(world))["hm_at_val_bias"]
        print(json.dumps({"world": world, "ours": ours, "regression": theirs, "C": chosen}))


if __name__ == "__main__":
    main()
