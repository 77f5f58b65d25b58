"""The `data audit` command finds likely wrong labels by confident learning.

Each label is judged by a model that did not train on its image (Northcutt et al. 2021), through
cross-validation over images. Pair folds would not do: they leave most images out, and hide whole
pairs.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from protoprop.data import Dataset, load_image
from protoprop.data.labels import labels_as_table
from protoprop.data.splits.folds import image_folds, merge_validation_into_training
from protoprop.data.vocabulary import ColumnLabels
from protoprop.evaluation.calibration import inverse_temperature
from protoprop.evaluation.held_out import HeldOutScores
from protoprop.model.card import Card, Member
from protoprop.support.files import escape_surrogates
from protoprop.support.hashing import checksum
from search.cluster.workers import TaskContext, TaskNeeds, Workers
from search.report.page import write_report
from search.results.error_analysis import thumbnail
from search.results.final_test import open_run_dataset
from search.state.audit import Audit, read_audit
from search.state.records import Run
from search.workflows.checks import require_same_files
from search.workflows.refit import final_model_card, train_without_validation

_METHOD_VERSION = 2  # Raise this when the method changes, so that no stored result is reused.
_FOLDS = 4
# A model doubts whatever it has hardly seen, so a label with fewer training images is not judged.
_MIN_TRAINING_IMAGES = 5
_MIN_CONFIDENCE = 0.9
_MAX_THUMBNAILS = 12


class _Doubt(NamedTuple):
    """This is the best alternative to one image's label in one attribute column.

    Args:
        log_odds: The log odds of the alternative against the label.
        row: The image's position among the audited images.
        column_index: The attribute column's position.
        alternative: The alternative pair, as an index into that column's open world.
    """

    log_odds: float
    row: int
    column_index: int
    alternative: int


def audit(run: Run, data: str | None, workers: Workers, notify: Callable[[str], None]) -> Audit:
    """Find the likely wrong labels among the training and validation images.

    It trains the settings of the final model's first member once for each of four folds of the
    images. The result is saved as `audit.json`, and the report is written again. If the run has an
    audit of the same data and settings already, that is returned with no training.

    Args:
        run: The finished search. The caller holds its lock.
        data: Where its data is now, if that has moved.
        workers: Where the folds are trained.
        notify: A function that shows progress messages.

    Returns:
        The audit, which lists each label for which another is at least nine times as likely.

    Raises:
        InputError: The search has no final model, or its data or pretrained weights have changed.
        SearchError: A training diverged.
    """
    card = final_model_card(run)
    first_member = card.members[0]
    settings = first_member.recipe.settings
    # The data is checked first, as a stored audit does not hold for labels that have changed since.
    searched_data = open_run_dataset(run, data)
    basis = checksum([_METHOD_VERSION, run.fingerprint, asdict(settings), first_member.epoch])
    stored = read_audit(run.folder)
    if stored and stored.basis == basis:
        return stored
    all_settings = [member.recipe.settings for member in card.members]
    require_same_files(run.digests, all_settings, card.vocabulary)
    dataset = merge_validation_into_training(searched_data)
    folds = range(len(image_folds(dataset, _FOLDS)))
    needs = TaskNeeds("the audit", searched_data, [settings], trains=True)
    by_fold = workers.map(needs, [partial(_doubts_in_fold, first_member, fold) for fold in folds])
    doubts: list[_Doubt] = []
    for fold in folds:
        notify(f"Training the winner's settings without part {fold + 1} of {_FOLDS} of the images.")
        doubts += next(by_fold)
    result = _build_audit(sorted(doubts, reverse=True), dataset, card, basis)
    result.save(run.folder)
    write_report(run)
    return result


def _doubts_in_fold(member: Member, number: int, context: TaskContext) -> list[_Doubt]:
    """Train without one fold of the images, and judge that fold's labels."""
    fold = image_folds(merge_validation_into_training(context.dataset()), _FOLDS)[number]
    assert fold.val.selected_from
    _, audited_rows = fold.val.selected_from
    scores = train_without_validation(member, fold, context).validation_scores()["open"]
    vocabulary = fold.vocabulary
    by_column = zip(
        vocabulary.labels_by_column(fold.train.labels),
        vocabulary.labels_by_column(fold.val.labels),
        strict=True,
    )
    doubts = []
    for index, (training_labels, held_out_labels) in enumerate(by_column):
        alternatives, log_odds = _best_alternatives(scores[index], _has_rare_label(training_labels))
        rows = audited_rows[held_out_labels.seen_or_unseen].tolist()
        images = zip(log_odds.tolist(), rows, alternatives.tolist(), strict=False)
        doubts += [_Doubt(odds, row, index, alternative) for odds, row, alternative in images]
    return doubts


def _has_rare_label(training_labels: ColumnLabels) -> torch.Tensor:
    """Return for each pair of the open world whether training has too few of either label."""
    vocabulary = training_labels.column.vocabulary
    pairs_by_image = training_labels.pairs[training_labels.known].tolist()
    # A row repeats a pair where other images have more values, and each must count once.
    attributes = vocabulary.pairs[[pair for pairs in pairs_by_image for pair in set(pairs)], 0]
    objects = vocabulary.pairs[[pairs[0] for pairs in pairs_by_image], 1]
    attribute_counts = np.bincount(attributes, minlength=len(vocabulary.attributes))
    object_counts = np.bincount(objects, minlength=len(vocabulary.objects))
    is_rare = np.logical_or.outer(
        attribute_counts < _MIN_TRAINING_IMAGES, object_counts < _MIN_TRAINING_IMAGES
    )
    return torch.from_numpy(is_rare.ravel())


def _best_alternatives(
    held_out: HeldOutScores, has_rare_label: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return for each image the best other pair, and its log odds against the label.

    The log odds are minus infinity for an image whose label is too rare to be judged.
    """
    pairs = held_out.pairs
    scores = held_out.scores
    is_judged = ~has_rare_label[pairs[:, 0]]
    scale = inverse_temperature(replace(held_out, pairs=pairs[is_judged], scores=scores[is_judged]))
    best = scores[:, 1:].max(dim=1, keepdim=True)
    log_odds = scale * (best.values[:, 0] - scores[:, 0])
    alternatives = pairs[:, 1:].gather(1, best.indices)[:, 0]
    return alternatives, log_odds.where(is_judged, -torch.inf)


def _build_audit(doubts: list[_Doubt], dataset: Dataset, card: Card, basis: str) -> Audit:
    """Return an audit with one row for each confidently doubted image.

    `doubts` come strongest first. An image's strongest gives its suggested object and confidence.
    """
    split = dataset.train
    open_columns = dataset.vocabulary.open_world().columns
    label_table = labels_as_table(dataset.vocabulary, split.labels, card.recipe.data.separator)
    rows: dict[int, dict[str, Any]] = {}
    for log_odds, row, column_index, alternative in doubts:
        confidence = float(expit(log_odds))
        if confidence < _MIN_CONFIDENCE:
            break
        column = open_columns[column_index]
        attribute, obj = column.vocabulary.pair_name(alternative)
        if row not in rows:
            labels = {name: values[row] for name, values in label_table.items()}
            suggested = labels | {"object": obj}
            rows[row] = {
                "image": escape_surrogates(split.files[row]),
                **labels,
                **{f"suggested_{name}": value for name, value in suggested.items()},
                "confidence": confidence,
            }
        rows[row][f"suggested_{column.name}"] = attribute
    pictured_rows = list(rows)[:_MAX_THUMBNAILS]
    pictures = [thumbnail(load_image(split.path(row), card.view)) for row in pictured_rows]
    column_names = [column.name for column in open_columns]
    return Audit(basis, len(split), list(rows.values()), pictures, column_names)
