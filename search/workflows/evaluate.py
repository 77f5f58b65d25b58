"""The `evaluate` command chooses the images to score, and checks if the model has met them."""

from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from protoprop.data import Dataset, fingerprint, open_dataset, reopen_dataset, with_clean_test
from protoprop.data.dataset import SplitName
from protoprop.data.labels import MISSING, LabelRow, Labels, named_pairs
from protoprop.data.opening import without_missing
from protoprop.data.readers.columns import ColumnMapping, NoHeaderError
from protoprop.data.readers.layouts import read_labels
from protoprop.model.assessment import assess
from protoprop.model.card import Card
from protoprop.model.known_images import KnownImages
from protoprop.model.predictor import Predictor
from protoprop.model.stored import IMAGES_FILE, model_file, model_folder
from protoprop.settings import DataConfig, World
from protoprop.support.errors import InputError
from protoprop.support.wording import counted
from search.space.loading import absolute_path
from search.state import journal


def data_config(card: Card, root: str, columns: dict[str, str], **keys: Any) -> DataConfig:
    """Return the data keys with which to read some labelled images for a model.

    Args:
        card: The model's card. Its data keys are kept, so that its own data splits as it did.
        root: The path of the data to score.
        columns: The table columns that the user named, by their role, such as "object".
        **keys: Other data keys that the user gave. Those that are None or empty are ignored.

    Returns:
        The keys, with the columns that the model was trained on wherever the data has them.

    Raises:
        InputError: The data has another column in place of one that the model was told to learn.
    """
    trained_on = card.recipe.data
    is_training_data = (
        root == trained_on.root
        or Path(absolute_path(root)).resolve() == Path(trained_on.root).resolve()
    )
    if is_training_data:
        base = trained_on
    else:
        base = replace(trained_on, columns={}, encoding=None, missing="error")
    attribute_columns = list(card.vocabulary.column_sizes)
    model_columns = {"attribute": attribute_columns} if attribute_columns else {}
    given_keys = {key: value for key, value in keys.items() if value}
    config = replace(base, root=root, columns=model_columns | base.columns | columns, **given_keys)
    return config if is_training_data else _with_learned_columns(card, config)


def _with_learned_columns(card: Card, config: DataConfig) -> DataConfig:
    """Name the attribute and object columns that the model learned, where the table has them."""
    named_in_training = {role: name for role, name in card.recipe.data.columns.items() if name}
    headers = named_in_training | card.result.get("columns", {})
    wanted = {
        role: headers[role]
        for role in ("attribute", "object")
        if role in headers and role not in config.columns
    }
    # Both are tried first. Then each is tried alone, as the other may go by its usual name.
    attempts = [wanted, *({role: name} for role, name in wanted.items()), {}]
    for matched in attempts:
        with suppress(NoHeaderError):
            candidate = replace(config, columns=config.columns | matched)
            actual = read_labels(candidate).columns
            break
    else:
        return config  # Reading the data will say which column it lacks.
    unmatched_roles = wanted.keys() - matched.keys()
    for role in unmatched_roles & named_in_training.keys() & actual.keys():
        if actual[role].casefold() != role:
            raise InputError(
                f"{config.root}: has no column {wanted[role]!r}, which is the {role} that the "
                f"model learned. To score it against another, pass --column {role}={actual[role]}."
            )
    return candidate


def evaluate(
    model: Predictor,
    folder: Path,
    data: DataConfig,
    split: SplitName | None,
    world: World | None,
    new_share: float | None = None,
) -> dict[str, Any]:
    """Score a model on labelled images, leaving out those that it was trained on.

    Training images and their near-duplicates are scored only if `split` asks for them, or for a
    part of the model's own data.

    Args:
        model: The model.
        folder: Where it was loaded from. If that is in a run, and any of the images is in the
            model's test set, a use of the test set is recorded in the run's journal.
        data: The images, from `data_config`.
        split: The part of the data to score. None scores all of it.
        world: The world to predict in. None takes the model's own.
        new_share: The expected fraction of images of unseen pairs, as in `Predictor.predict`.

    Returns:
        What `evaluate --json` prints: the metrics, and warnings under `notes`.

    Raises:
        InputError: The data cannot be read, or has no image that can score the model.
    """
    data, unscored_columns = _with_all_attribute_columns(model, data)
    card = model.card
    folder = model_folder(folder).resolve()
    run_folder = _run_folder_of(folder)
    stored_split = journal.read_run(run_folder).rows if run_folder else None
    known = _known_images(card, folder, data, stored_split)
    if split:
        training_data = _open_as_trained(card, data, stored_split)
        labels = _labels_of_split(data, split, training_data, known)
    else:
        training_data = None
        labels = read_labels(data)
    notes = [*labels.warnings, *_drop_missing_rows(labels, data)]

    # For each row, this names the model's split that held its image, or is empty.
    former_splits = known.splits_of(labels) if known else [""] * len(labels.rows)
    overlap = Counter(former_splits)
    if not known:
        notes.append(
            f"The model has no list of its images, and its data is not at {card.recipe.data.root} "
            "as it was, so whether it was trained or tested on these could not be checked."
        )
    if overlap["train"]:
        note = f"The model was trained on {counted(overlap['train'], 'image')} of these"
        if (split == "train" and not card.result.get("refit")) or training_data:
            notes.append(f"{note}, which inflates the scores.")
        else:
            notes.append(f"{note}, which are in no score.")
            rows = zip(labels.rows, former_splits, strict=True)
            labels.rows = [row for row, former_split in rows if former_split != "train"]
            if not labels.rows:
                raise _no_new_images_error(card, data)
    if overlap["test"]:
        if run_folder:
            recording = f"It is recorded in {run_folder}."
        else:
            recording = "No run is here to record it, so report it."
        notes.append(
            f"The model's test set holds {counted(overlap['test'], 'image')} of these, so this was "
            f"a use of the test set. {recording}"
        )

    tested_run = run_folder if overlap["test"] else None
    with journal.locked(tested_run) if tested_run else nullcontext():
        scored_labels = _without_columns(labels, unscored_columns)
        assessment = assess(model, scored_labels, world, new_share).as_dict()
        if tested_run:
            # The import is late, as it loads the report's libraries.
            from search.results.publish import record_test_use

            record_test_use(tested_run)
    # `assess` allows this only for a stored model that was validated in the open world.
    if assessment["world"] == "open" and card.depends_on_pair_list:
        notes.append("These scores depend on the unseen pairs that the model's data lists.")
    return assessment | {"notes": notes}


def _run_folder_of(folder: Path) -> Path | None:
    """Return the run whose `best/` or `trials/N` this folder is, if any."""
    if folder.name == "best" and journal.exists(folder.parent):
        return folder.parent
    if folder.parent.name == "trials" and journal.exists(folder.parents[1]):
        return folder.parents[1]
    return None


def _known_images(
    card: Card, folder: Path, data: DataConfig, stored_split: bytes | None
) -> KnownImages | None:
    """Return the model's own list or, for a model of format 3 or earlier, that of its data."""
    if card.result.get("lists_images") or card.result.get("refit"):
        return KnownImages.read(model_file(folder, IMAGES_FILE))
    # The data may have moved to where the user points.
    for config in card.recipe.data, data:
        dataset = _open_as_trained(card, config, stored_split)
        if dataset:
            return KnownImages.of(dataset)
    return None


def _no_new_images_error(card: Card, data: DataConfig) -> InputError:
    is_refit = card.result.get("refit")
    other_way = "quote the test of the run's best/" if is_refit else "pass --split train"
    return InputError(
        f"{data.root}: the model was trained on all of these images, so they cannot score it. "
        f"Give new images, or {other_way}."
    )


def _with_all_attribute_columns(model: Predictor, data: DataConfig) -> tuple[DataConfig, set[str]]:
    """Name all of the model's attribute columns, if the table has them and the user named fewer.

    With fewer columns, a table would be split differently.

    Returns:
        The data keys, and the case-folded names of any added columns, which are not to be scored.
    """
    model_columns = list(model.vocabulary.column_sizes)
    all_names = {name.casefold() for name in model_columns}
    asked_names = {name.casefold() for name in ColumnMapping(data.columns).attribute_names()}
    if asked_names < all_names:
        with suppress(NoHeaderError):
            widened = replace(data, columns=data.columns | {"attribute": model_columns})
            read_labels(widened)
            return widened, all_names - asked_names
    return data, set()


def _without_columns(labels: Labels, column_names: set[str]) -> Labels:
    """Blank every row's cells in these attribute columns, whose names are case-folded."""
    if not column_names:
        return labels
    rows = []
    for row in labels.rows:
        pairs = tuple(pair for pair in row.pairs if pair[-1].casefold() not in column_names)
        rows.append(row._replace(pairs=pairs))
    return replace(labels, rows=rows)


def _drop_missing_rows(labels: Labels, data: DataConfig) -> list[str]:
    """Under `--missing skip`, remove the rows with no image file, and return a note if any."""
    row_count = len(labels.rows)
    if data.missing == "skip":
        labels.rows = [row for row in without_missing(labels).rows if row.split != MISSING]
    dropped = row_count - len(labels.rows)
    return [f"Left out {counted(dropped, 'row')} whose image is gone."] if dropped else []


def _open_as_trained(card: Card, config: DataConfig, stored_split: bytes | None) -> Dataset | None:
    """Open the model's own data with the split that it had, or return None if this is not it."""
    expected = card.result.get("fingerprint", "")
    with suppress(InputError):
        dataset = reopen_dataset(config, expected, stored_split)
        if fingerprint(dataset) == expected:
            return dataset
    return None


def _labels_of_split(
    data: DataConfig, name: SplitName, training_data: Dataset | None, known: KnownImages | None
) -> Labels:
    """Return one part of the data.

    Of the model's own data that is the part as training had it, also if the table has changed
    since. Of other data it is the part that the data states, or else that a search would make.
    """
    if training_data:
        return _split_as_labels(training_data, name)
    labels = read_labels(data)
    if labels.has_split:
        rows = [row for row in labels.rows if row.split == name]
        if rows:
            return replace(labels, rows=rows, listed={name: labels.listed.get(name, set())})
        if name != "val":
            raise InputError(f"{data.root}: has no {name} images. Choose another --split, or none.")
    if known:
        former_splits = zip(labels.rows, known.splits_of(labels), strict=True)
        rows = [row for row, former_split in former_splits if former_split == name]
        if rows:
            return replace(labels, rows=rows, listed={})
    return _split_as_labels(open_dataset(data), name)


def _split_as_labels(dataset: Dataset, name: SplitName) -> Labels:
    """Convert one split of a data set from indices back to rows of named labels."""
    cleaned = with_clean_test(dataset) if name == "test" else dataset
    split = getattr(cleaned, name)
    vocabulary = dataset.vocabulary
    pair_names = named_pairs(vocabulary)
    images = zip(split.files, vocabulary.objects_of(split.labels), split.pair_sets(), strict=True)
    rows = [
        LabelRow(file, vocabulary.objects[obj], tuple(pair_names[pair] for pair in pairs))
        for file, obj, pairs in images
    ]
    (unseen_candidates,) = (split.candidate & ~vocabulary.seen).nonzero()
    notes = list(dataset.warnings)
    missing_count = cleaned.left_out.get(MISSING)
    if missing_count:
        notes.append(
            f"The data's split left out {counted(missing_count, 'row')} whose image is gone."
        )
    return Labels(
        dataset.name,
        split.root,
        rows,
        listed={name: {pair_names[pair] for pair in unseen_candidates}},
        warnings=notes,
        attribute_columns=tuple(column.name for column in vocabulary.columns),
    )
