"""`protoprop evaluate`: which images to score, and whether the model has met them before."""

from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from protoprop.data import (
    Dataset,
    fingerprint,
    met_in,
    open_dataset,
    reopen_dataset,
    with_clean_test,
)
from protoprop.data.dataset import SplitName
from protoprop.data.labels import MISSING, Labels, Row, named_pairs
from protoprop.data.opening import without_missing
from protoprop.data.readers.columns import Columns, NoHeaderError
from protoprop.data.readers.layouts import read_labels
from protoprop.data.splits.leaks import marked
from protoprop.model.card import MARKS_FILE, Card
from protoprop.model.labelled import assess
from protoprop.model.predictor import Predictor
from protoprop.settings import DataConfig, World
from protoprop.support.errors import InputError
from protoprop.support.wording import counted
from search.space.loading import absolute
from search.state import journal


def data_config(card: Card, root: str, columns: dict[str, str], **keys: Any) -> DataConfig:
    """The model's keys, so that its own data splits as it did. Its columns fit only that data.

    keys: others, where they are not None.
    """
    own, groups = card.recipe.data, list(card.vocabulary.sizes)
    if root != own.root and Path(absolute(root)).resolve() != Path(own.root).resolve():
        own = replace(own, columns={}, encoding=None, missing="error")
    named = ({"attribute": groups} if groups else {}) | own.columns | columns
    return replace(own, root=root, columns=named, **{k: v for k, v in keys.items() if v})


def evaluate(
    model: Predictor,
    folder: Path,
    data: DataConfig,
    split: SplitName | None,
    world: World | None,
    new_share: float | None = None,
) -> dict[str, Any]:
    """The scores, and notes on them. If `folder` is a run's, a use of its test set is recorded."""
    data, blanked = _with_all_groups(model, data)
    if model.card.result.get("refit"):
        labels, notes = _new_to_refit(folder, data, split)
        return assess(model, _without(labels, blanked), world, new_share) | {"notes": notes}
    home = folder.resolve()
    run = next(filter(journal.exists, [home, home.parent] if home.name == "best" else [home]), None)
    card, rows = model.card, journal.read_run(run).rows if run else None
    # The model's data may have moved to where the user points.
    here = _as_trained(card, data, rows)
    there = here if data == card.recipe.data else _as_trained(card, card.recipe.data, rows)
    labels = _chosen(data, split, here) if split else read_labels(data)
    notes = [*labels.warnings, *_skip_missing(labels, data)]
    files = [row.file for row in labels.rows]
    met = Counter(sides := met_in(own, labels.root, files) if (own := there or here) else [])
    if not own:
        notes.append(
            f"The model's own data is not at {card.recipe.data.root}, so whether these "
            "images are among its training or test images could not be checked."
        )
    if met["train"]:
        note = f"The model was trained on {counted(met['train'], 'image')} of these"
        if split == "train" or (split and here):
            notes.append(f"{note}, which inflates the scores.")
        else:
            notes.append(
                f"{note}, which are in no score. --split train scores its training images."
            )
            labels.rows = [r for r, side in zip(labels.rows, sides, strict=True) if side != "train"]
            if not labels.rows:
                raise InputError(f"{data.root}: {notes[-1]}")
    if met["test"]:
        kept = f"It is recorded in {run}." if run else "No run is here to record it, so report it."
        notes.append(
            f"The model's test set holds {counted(met['test'], 'image')} of these, so this was a "
            f"use of the test set. {kept}"
        )
    with journal.locked(run) if met["test"] and run else nullcontext():
        assessment = assess(model, _without(labels, blanked), world, new_share)
        if met["test"] and run:
            from search.results.publish import count_test_use  # it loads the report's libraries

            count_test_use(run)
    if assessment["world"] == "open" and card.rests_on_list:  # a stored model's own protocol
        notes.append("These scores depend on the unseen pairs that the model's data lists.")
    return assessment | {"notes": notes}


def _with_all_groups(model: Predictor, data: DataConfig) -> tuple[DataConfig, set[str]]:
    """And the groups not to score. With fewer columns, a table would split otherwise."""
    groups, named = list(model.vocabulary.sizes), Columns(data.columns).attributes()
    every, asked = ({name.casefold() for name in names} for names in (groups, named))
    if asked < every:
        with suppress(NoHeaderError):
            read_labels(whole := replace(data, columns=data.columns | {"attribute": groups}))
            return whole, every - asked
    return data, set()


def _without(labels: Labels, groups: set[str]) -> Labels:
    def kept(row: Row) -> Row:
        return row._replace(pairs=tuple(p for p in row.pairs if p[-1].casefold() not in groups))

    return replace(labels, rows=list(map(kept, labels.rows))) if groups else labels


def _new_to_refit(
    folder: Path, data: DataConfig, split: SplitName | None
) -> tuple[Labels, list[str]]:
    """It has no held-out images of its own, so it carries a list of those that it trained on."""
    labels = _chosen(data, split, None) if split else read_labels(data)
    notes = [*labels.warnings, *_skip_missing(labels, data)]
    files = [row.file for row in labels.rows]
    met = marked(folder.expanduser() / MARKS_FILE, labels.root, files, labels.compares)
    if all(met):
        raise InputError(
            f"{data.root}: a refit model was trained on all of these images, so they cannot score "
            "it. Give new images, or quote the test of the run's best/."
        )
    if any(met):
        trained = counted(sum(met), "image")
        notes.append(f"The model was trained on {trained} of these, which are in no score.")
    labels.rows = [row for row, known in zip(labels.rows, met, strict=True) if not known]
    return labels, notes


def _skip_missing(labels: Labels, data: DataConfig) -> list[str]:
    listed = len(labels.rows)
    if data.missing == "skip":
        labels.rows = [row for row in without_missing(labels).rows if row.split != MISSING]
    lost = listed - len(labels.rows)
    return [f"Left out {counted(lost, 'row')} whose image is gone."] if lost else []


def _as_trained(card: Card, config: DataConfig, rows: bytes | None) -> Dataset | None:
    """The model's own data, split as it was then, if that is what `config` names."""
    expected = card.result.get("fingerprint", "")
    with suppress(InputError):
        if fingerprint(dataset := reopen_dataset(config, expected, rows)) == expected:
            return dataset
    return None


def _chosen(data: DataConfig, name: SplitName, own: Dataset | None) -> Labels:
    """Of other data, the part that it states; or else the part that a search would derive."""
    if own is None and (labels := read_labels(data)).has_split:
        if rows := [row for row in labels.rows if row.split == name]:
            return replace(labels, rows=rows, listed={name: labels.listed.get(name, set())})
        if name != "val":
            raise InputError(f"{data.root}: has no {name} images. Choose another --split, or none.")
    dataset = own or open_dataset(data)
    clean = with_clean_test(dataset) if name == "test" else dataset
    split = getattr(clean, name)
    words, pairs = dataset.vocabulary, named_pairs(dataset.vocabulary)
    images = zip(split.files, words.objects_of(split.labels), split.pair_sets(), strict=True)
    rows = [
        Row(file, words.objects[obj], tuple(pairs[p] for p in own)) for file, obj, own in images
    ]
    listed = {name: {pairs[p] for p in (split.candidate & ~words.seen).nonzero()[0]}}
    notes = list(dataset.warnings)
    if lost := clean.left_out.get(MISSING):
        notes.append(f"The data's split left out {counted(lost, 'row')} whose image is gone.")
    groups = tuple(group.name for group in words.groups)
    return Labels(dataset.name, split.root, rows, listed=listed, warnings=notes, groups=groups)
