"""`data audit`: likely wrong labels, by models that did not train on them (Northcutt et al. 2021).

Pair folds would not do: they leave most images out, and hide whole pairs.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from protoprop.data import Dataset, load_image
from protoprop.data.labels import written_cells
from protoprop.data.splits.folds import image_folds, without_validation
from protoprop.data.vocabulary import ColumnLabels
from protoprop.evaluation.calibration import inverse_temperature
from protoprop.evaluation.held_out import HeldOut
from protoprop.model.card import Card, Member
from protoprop.support.files import encodable
from protoprop.support.hashing import checksum
from search.cluster.workers import TaskContext, TaskNeeds, Workers
from search.report.page import write_report
from search.results.error_analysis import thumbnail
from search.results.final_test import run_dataset
from search.state.audit import Audit, read_audit
from search.state.records import Run
from search.workflows.checks import require_same_files
from search.workflows.refit import delivered_card, train_blind

_VERSION = 2  # of the method, so that an earlier one's result is not reused
_FOLDS = 4
# A model doubts whatever it has hardly seen, so a label with fewer training images is not judged.
_FEWEST_EXAMPLES = 5
_LEAST_CONFIDENCE = 0.9
_PICTURES = 12


class _Doubt(NamedTuple):
    """odds: the log odds of `rival`, a pair of the group's open world, against the label."""

    odds: float
    row: int
    group: int
    rival: int


def audit(run: Run, data: str | None, workers: Workers, notify: Callable[[str], None]) -> Audit:
    """Find the likely wrong labels among the training and validation images.

    Args:
        run: The finished search. The caller holds its lock.
        data: Where its data is now, if that has moved.
        workers: Where the folds are trained.
        notify: Is told the progress.

    Returns:
        The audit, which is stored in the run's folder too.
    """
    card = delivered_card(run)
    first = card.members[0]
    searched = run_dataset(run, data)  # first, as a stored audit is not of labels changed since
    basis = checksum([_VERSION, run.fingerprint, asdict(first.recipe.settings), first.epoch])
    if (stored := read_audit(run.folder)) and stored.basis == basis:
        return stored
    require_same_files(run.digests, [m.recipe.settings for m in card.members], card.vocabulary)
    dataset = without_validation(searched)
    folds = range(len(image_folds(dataset, _FOLDS)))
    work = TaskNeeds("the audit", searched, [first.recipe.settings], trains=True)
    each_fold = workers.map(work, [partial(_doubts_in_fold, first, fold) for fold in folds])
    doubts: list[_Doubt] = []
    for fold in folds:
        notify(f"Training the winner's settings without part {fold + 1} of {_FOLDS} of the images.")
        doubts += next(each_fold)
    found = _described(sorted(doubts, reverse=True), dataset, card, basis)
    found.save(run.folder)
    write_report(run)
    return found


def _doubts_in_fold(member: Member, number: int, workplace: TaskContext) -> list[_Doubt]:
    """Train without one fold of the images, and judge that fold's labels."""
    fold = image_folds(without_validation(workplace.dataset()), _FOLDS)[number]
    assert fold.val.within
    scores = train_blind(member, fold, workplace).held_out()["open"]
    doubts: list[_Doubt] = []
    vocabulary = fold.vocabulary
    columns = zip(
        vocabulary.cells(fold.train.labels), vocabulary.cells(fold.val.labels), strict=True
    )
    for group, (trained, cells) in enumerate(columns):
        rivals, odds = _rivals(scores[group], _hardly_trained(trained))
        rows = fold.val.within[1][cells.seen_or_unseen].tolist()
        doubts += map(_Doubt, odds.tolist(), rows, [group] * len(rows), rivals.tolist())
    return doubts


def _hardly_trained(trained: ColumnLabels) -> torch.Tensor:
    """Return for each pair of the open world whether training has too few of either label."""
    vocabulary = trained.column.vocabulary
    attributes, objects = vocabulary.pairs[trained.pairs[trained.known].ravel()].T
    rare_attribute = (
        np.bincount(attributes, minlength=len(vocabulary.attributes)) < _FEWEST_EXAMPLES
    )
    rare_object = np.bincount(objects, minlength=len(vocabulary.objects)) < _FEWEST_EXAMPLES
    return torch.from_numpy(np.logical_or.outer(rare_attribute, rare_object).ravel())


def _rivals(held: HeldOut, hardly_trained: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return for each image the best other pair, and its log odds against the label."""
    judged = ~hardly_trained[held.pairs[:, 0]]
    scale = inverse_temperature(replace(held, pairs=held.pairs[judged], scores=held.scores[judged]))
    best = held.scores[:, 1:].max(dim=1, keepdim=True)
    odds = scale * (best.values[:, 0] - held.scores[:, 0])
    return held.pairs[:, 1:].gather(1, best.indices)[:, 0], odds.where(judged, -torch.inf)


def _described(doubts: list[_Doubt], dataset: Dataset, card: Card, basis: str) -> Audit:
    """doubts: the strongest first. An image's strongest gives its object and its confidence."""
    split, groups = dataset.train, dataset.vocabulary.opened().columns
    cells = written_cells(dataset.vocabulary, split.labels, card.recipe.data.separator)
    rows: dict[int, dict[str, Any]] = {}
    for odds, row, group, rival in doubts:
        if (confidence := float(expit(odds))) < _LEAST_CONFIDENCE:
            break
        attribute, obj = groups[group].vocabulary.pair_name(rival)
        if row not in rows:
            own = {name: column[row] for name, column in cells.items()}
            suggested = {f"suggested_{k}": value for k, value in (own | {"object": obj}).items()}
            rows[row] = {"image": encodable(split.files[row]), **own, **suggested}
            rows[row]["confidence"] = confidence
        rows[row][f"suggested_{groups[group].name}"] = attribute
    pictures = [thumbnail(load_image(split.path(row), card.view)) for row in list(rows)[:_PICTURES]]
    return Audit(basis, len(split), list(rows.values()), pictures, [g.name for g in groups])
