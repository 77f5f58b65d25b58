"""The test figures of `best/`, exactly as `predict` answers."""

import statistics
from dataclasses import replace
from typing import cast

import numpy as np

from protoprop.data import Dataset
from protoprop.evaluation import answers
from protoprop.evaluation.loop import measure
from protoprop.evaluation.noise import hm_totals, in_mean, pair_noise
from protoprop.model.predictor import Predictor
from search.state.records import DeliveredScores
from search.state.verdict import bounds

_PROTOCOL = {
    key + world for key in ("hm", "auc", "hm_at_val_bias") for world in ("", "_open", "_closed")
}


def delivered(
    model: Predictor, dataset: Dataset, marked: answers.Marked, protocol: dict[str, float]
) -> DeliveredScores:
    """`summary.json`'s entry of that name; docs/delivered.md has its keys.

    protocol: its figures as a single model's are measured.
    """
    test, right, guesses, world = dataset.test, marked.right, marked.guesses, model.world
    # The field's closed world leaves out validation's unseen pairs, and `predict` cannot.
    every = replace(test, candidate=np.ones_like(test.candidate))
    swept = measure(model.scores(test, world), model.vocabulary, every, world, 1)
    groups, totals = {}, []
    for place, cells in enumerate(marked.groups):
        if own := swept.groups.get(cells.group.name):
            hits = marked.pair_right(place)
            seen, unseen = float(hits[cells.seen].mean()), float(hits[cells.unseen].mean())
            hm = 2 * seen * unseen / (seen + unseen or 1)
            groups[cells.group.name] = {"hm": hm, "hm_at_best_bias": own.hm_exact, "auc": own.auc}
            kept = cells.sided
            totals.append(hm_totals(hits[kept], cells.pairs[kept, 0], cells.seen[kept]))
    hm, noise = statistics.fmean(own["hm"] for own in groups.values()), pair_noise(in_mean(totals))
    figures = marked.figures()
    if model.vocabulary.sizes:
        figures |= marked.on_new_combinations(dataset.train.labels) | answers.flattened(groups)
    scores = answers.nested(figures) | {
        "hm": hm,
        "hm_interval": noise and bounds(hm, noise),
        "hm_at_best_bias": swept.hm_exact,
        "auc": swept.auc,
        "members": len(model.card.members),
        "world": world,
        "images": len(test),
        "unseen_images": int(marked.unseen.sum()),
        "protocol": {key: figure for key, figure in protocol.items() if key in _PROTOCOL},
        "reliability": answers.reliability(*marked.staked),
        "coverage": answers.coverage(right, guesses.probability, guesses.familiar),
    }
    return cast(DeliveredScores, scores)
