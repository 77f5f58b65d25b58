"""Compare a tested run's final model with logistic regression on the same frozen features.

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
from protoprop.evaluation.loop import metrics_from_blocks
from protoprop.evaluation.metrics import Metrics
from protoprop.settings import World
from search.results.final_test import open_run_dataset
from search.results.publish import record_test_use
from search.state import journal

STRENGTHS = 0.003, 0.01, 0.03


def evaluate_scores(scores: torch.Tensor, data: Dataset, split: Split, world: World) -> Metrics:
    """Evaluate the scores of every attribute × object, among the pairs that `predict` ranks."""
    world_scores = scores if world == "open" else scores[:, data.vocabulary.open_indices()]
    return metrics_from_blocks(
        [world_scores], data.vocabulary, _with_all_candidates(split), world, 1
    )


def _with_all_candidates(split: Split) -> Split:
    return replace(split, candidate=np.ones_like(split.candidate))


def regression_scores(features: list[Any], data: Dataset, strength: float) -> list[torch.Tensor]:
    """Fit the two regressions on the training images, and score every attribute × object.

    Args:
        features: The features of the training, validation and test images.
        data: The data set.
        strength: scikit-learn's `C`, the inverse of the regularisation.

    Returns:
        The log probabilities on validation and on test, each (images, pairs).
    """
    attribute_head, object_head = (
        LogisticRegression(C=strength, max_iter=200).fit(features[0], labels)
        for labels in data.vocabulary.pairs[data.train.labels.ravel()].T
    )
    scores = []
    for split_features in features[1:]:
        attributes = torch.tensor(attribute_head.predict_log_proba(split_features))
        objects = torch.tensor(object_head.predict_log_proba(split_features))
        scores.append((attributes[:, :, None] + objects[:, None]).flatten(1))
    return scores


def main() -> None:
    """Print both models' test HM at the bias chosen on validation, in each world."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    folder = parser.parse_args().run
    with journal.locked(folder):
        record_test_use(folder)
    model = protoprop.load(folder)
    data = open_run_dataset(journal.read_run(folder))
    pooled = []
    for split in data.splits:
        batches = model.ensemble.features_of(split, model.view)
        pooled.append(torch.cat([by_member[0].pooled for by_member in batches]))
    scaler = StandardScaler().fit(pooled[0])
    features = [scaler.transform(split_features) for split_features in pooled]

    val_scores = {}
    test_scores = {}
    for strength in STRENGTHS:
        val_scores[strength], test_scores[strength] = regression_scores(features, data, strength)
    for world in get_args(World):
        on_val = {
            strength: evaluate_scores(scores, data, data.val, world)
            for strength, scores in val_scores.items()
        }
        best = max(STRENGTHS, key=lambda strength: on_val[strength].hm)
        on_test = evaluate_scores(test_scores[best], data, data.test, world)
        regression_hm = on_test.hm_at(on_val[best].bias)
        our_metrics = model.evaluate(_with_all_candidates(data.test), world)
        our_hm = our_metrics.as_dict(model.biases(world))["hm_at_val_bias"]
        print(json.dumps({"world": world, "ours": our_hm, "regression": regression_hm, "C": best}))


if __name__ == "__main__":
    main()
