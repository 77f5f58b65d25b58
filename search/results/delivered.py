"""The test figures of `best/`, exactly as `predict` answers."""

from dataclasses import replace
from typing import Any

import numpy as np

from protoprop.evaluation import answers
from protoprop.evaluation.loop import measure
from protoprop.evaluation.noise import hm_totals, pair_noise
from protoprop.model.predictor import Predictor
from search.results.analysis import Predictions
from search.state.verdict import bounds


def delivered(model: Predictor, predictions: Predictions) -> dict[str, Any]:
    """`summary.json`'s entry of that name; docs/delivered.md has its keys."""
    test, right, world = predictions.dataset.test, predictions.correct, model.world
    found: dict[str, Any] = answers.accuracies(
        predictions.predicted == predictions.truth, predictions.seen
    )
    seen, unseen = found["seen_accuracy"], found["unseen_accuracy"]
    hm = 2 * seen * unseen / (seen + unseen or 1)
    noise = pair_noise(hm_totals(right, test.labels, predictions.seen))
    # The field's closed world leaves out validation's unseen pairs, and `predict` cannot.
    every = replace(test, candidate=np.ones_like(test.candidate))
    swept = measure(model.scores(test, world), model.vocabulary, every, world, 1)
    settings = model.card.recipe.settings
    protocol = model.evaluate(test, settings.world, settings.topk)
    at_bias = protocol.hm_at(model.bias[settings.world])
    return found | {
        "hm": hm,
        "hm_interval": noise and bounds(hm, noise),
        "hm_at_best_bias": swept.hm_exact,
        "auc": swept.auc,
        "ece": answers.calibration_error(right, predictions.probability),
        "members": len(model.card.members),
        "world": world,
        "images": len(test),
        "unseen_images": int((~predictions.seen).sum()),
        "protocol": {"hm": protocol.hm, "auc": protocol.auc, "hm_at_val_bias": at_bias},
        "reliability": answers.reliability(right, predictions.probability),
        "coverage": answers.coverage(right, predictions.probability, predictions.familiar),
    }
