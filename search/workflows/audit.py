"""`data audit`: likely wrong labels, by models that did not train on them (Northcutt et al. 2021).

The race's folds would not do: they leave most images out, and hide whole pairs.
"""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import torch
from scipy.special import expit

from protoprop.data import Dataset, Vocabulary, load_image
from protoprop.data.splits.folds import image_folds, without_validation
from protoprop.evaluation.calibration import sharpness
from protoprop.evaluation.held_out import HeldOut
from protoprop.model.card import Card
from protoprop.support.files import checksum, encodable
from search.report.page import write_report
from search.results.analysis import thumbnail
from search.results.final_test import run_dataset
from search.state.audit import Audit, read_audit
from search.state.records import Run
from search.workflows.refit import delivered_card, train_blind

_FOLDS = 4
_LEAST_CONFIDENCE = 0.9
_PICTURES = 12


def audit(run: Run, data: str | None, notify: Callable[[str], None]) -> Audit:
    """Of the training and validation images. Hold the run's lock."""
    card = delivered_card(run)
    first = card.members[0]
    basis = checksum([run.fingerprint, asdict(first.recipe.settings), first.epoch])
    if (stored := read_audit(run.folder)) and stored.basis == basis:
        return stored
    dataset = without_validation(run_dataset(run, data))
    doubts: list[tuple[float, int, int]] = []
    for place, fold in enumerate(image_folds(dataset, _FOLDS), 1):
        notify(f"Training the winner's settings without part {place} of {_FOLDS} of the images.")
        assert fold.val.within
        rivals, odds = _rivals(train_blind(first, fold).held_out()["open"])
        doubts += zip(odds.tolist(), fold.val.within[1].tolist(), rivals.tolist(), strict=True)
    found = _described(sorted(doubts, reverse=True), dataset, card, basis)
    found.save(run.folder)
    write_report(run)
    return found


def _rivals(held: HeldOut) -> tuple[torch.Tensor, torch.Tensor]:
    """For each image, the best other pair and its log odds against the label."""
    best = held.scores[:, 1:].max(dim=1, keepdim=True)
    odds = sharpness([held]) * (best.values[:, 0] - held.scores[:, 0])
    return held.pairs[:, 1:].gather(1, best.indices)[:, 0], odds


def _described(
    doubts: list[tuple[float, int, int]], dataset: Dataset, card: Card, basis: str
) -> Audit:
    split, every = dataset.train, dataset.vocabulary.opened()
    kept = [doubt for doubt in doubts if expit(doubt[0]) >= _LEAST_CONFIDENCE]
    rows = [
        {"image": encodable(split.files[row])}
        | _named(dataset.vocabulary, split.labels[row], "")
        | _named(every, rival, "suggested_")
        | {"confidence": float(expit(np.float64(odds)))}
        for odds, row, rival in kept
    ]
    pixels = (load_image(split.path(row), card.view) for _, row, _ in kept[:_PICTURES])
    return Audit(basis, len(split), rows, list(map(thumbnail, pixels)))


def _named(vocabulary: Vocabulary, pair: int, prefix: str) -> dict[str, str]:
    attribute, obj = vocabulary.pair_name(pair)
    return {f"{prefix}attribute": attribute, f"{prefix}object": obj}
