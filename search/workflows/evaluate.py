"""`protoprop evaluate`: which images to score, and whether the model has met them before."""

from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from protoprop.data import Dataset, fingerprint, open_dataset, reopen_dataset, with_clean_test
from protoprop.data.dataset import SplitName
from protoprop.data.labels import MISSING, LabelRow, Labels, named_pairs
from protoprop.data.opening import without_missing
from protoprop.data.readers.columns import Columns, NoHeaderError
from protoprop.data.readers.layouts import read_labels
from protoprop.model.assessment import assess
from protoprop.model.card import Card
from protoprop.model.known_images import KnownImages
from protoprop.model.predictor import Predictor
from protoprop.model.stored import IMAGES_FILE, model_file, model_folder
from protoprop.settings import DataConfig, World
from protoprop.support.errors import InputError
from protoprop.support.wording import counted
from search.space.loading import absolute
from search.state import journal


def data_config(card: Card, root: str, columns: dict[str, str], **keys: Any) -> DataConfig:
    """Return how to read the data at `root` for this model.

    Args:
        card: The model's. Its keys are kept, so that its own data splits as it did.
        root: The data to score.
        columns: Those that the user named.
        **keys: Other data keys, where they are not None.

    Returns:
        The keys, with the columns that the model was trained on wherever the data has them.

    Raises:
        InputError: The data has another column in place of one that the model was told to learn.
    """
    trained, groups = card.recipe.data, list(card.vocabulary.column_sizes)
    is_own = root == trained.root or Path(absolute(root)).resolve() == Path(trained.root).resolve()
    base = trained if is_own else replace(trained, columns={}, encoding=None, missing="error")
    named = ({"attribute": groups} if groups else {}) | base.columns | columns
    config = replace(base, root=root, columns=named, **{k: v for k, v in keys.items() if v})
    return config if is_own else _with_models_columns(card, config)


def _with_models_columns(card: Card, config: DataConfig) -> DataConfig:
    chosen = {role: name for role, name in card.recipe.data.columns.items() if name}
    headers = chosen | card.result.get("columns", {})
    wanted = {role: headers[role] for role in ("attribute", "object") if role in headers}
    wanted = {role: name for role, name in wanted.items() if role not in config.columns}
    # Both, where the table has both. Then each alone, as the other may go by its usual name.
    for found in wanted, *({role: name} for role, name in wanted.items()), {}:
        with suppress(NoHeaderError):
            candidate = replace(config, columns=config.columns | found)
            read = read_labels(candidate).columns
            break
    else:
        return config  # reading it says which column it lacks
    for role in (wanted.keys() - found.keys()) & chosen.keys() & read.keys():
        if read[role].casefold() != role:
            raise InputError(
                f"{config.root}: has no column {wanted[role]!r}, which is the {role} that the "
                f"model learned. To score it against another, pass --column {role}={read[role]}."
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
    """Score a model on labelled images, less those that it was trained on.

    Args:
        model: The model.
        folder: Where it was loaded from. If that is a run's, a use of its test set is recorded.
        data: The images, from `data_config`.
        split: Only that part of them.
        world: The pairs to rank; the model's own by default.
        new_share: The share of images that are expected to show an untrained pair.

    Returns:
        What `evaluate --json` prints.
    """
    data, blanked = _with_all_groups(model, data)
    card, home = model.card, model_folder(folder).resolve()
    run = _run_of(home)
    rows = journal.read_run(run).rows if run else None
    known = _known_images(card, home, data, rows)
    own = _as_trained(card, data, rows) if split else None
    labels = _chosen(data, split, own, known) if split else read_labels(data)
    notes = [*labels.warnings, *_skip_missing(labels, data)]
    sides = known.splits_of(labels) if known else [""] * len(labels.rows)
    met = Counter(sides)
    if not known:
        notes.append(
            f"The model has no list of its images, and its data is not at {card.recipe.data.root} "
            "as it was, so whether it was trained or tested on these could not be checked."
        )
    if met["train"]:
        note = f"The model was trained on {counted(met['train'], 'image')} of these"
        if (split == "train" and not card.result.get("refit")) or own:
            notes.append(f"{note}, which inflates the scores.")
        else:
            notes.append(f"{note}, which are in no score.")
            labels.rows = [r for r, side in zip(labels.rows, sides, strict=True) if side != "train"]
            if not labels.rows:
                raise _nothing_new(card, data)
    if met["test"]:
        kept = f"It is recorded in {run}." if run else "No run is here to record it, so report it."
        notes.append(
            f"The model's test set holds {counted(met['test'], 'image')} of these, so this was a "
            f"use of the test set. {kept}"
        )
    with journal.locked(run) if met["test"] and run else nullcontext():
        assessment = assess(model, _without(labels, blanked), world, new_share).as_dict()
        if met["test"] and run:
            from search.results.publish import count_test_use  # it loads the report's libraries

            count_test_use(run)
    if assessment["world"] == "open" and card.depends_on_pair_list:  # a stored model's own protocol
        notes.append("These scores depend on the unseen pairs that the model's data lists.")
    return assessment | {"notes": notes}


def _run_of(model: Path) -> Path | None:
    """Return the run whose `best/` or `trials/N` this folder is, if any."""
    if model.name == "best" and journal.exists(model.parent):
        return model.parent
    if model.parent.name == "trials" and journal.exists(model.parents[1]):
        return model.parents[1]
    return None


def _known_images(
    card: Card, folder: Path, data: DataConfig, rows: bytes | None
) -> KnownImages | None:
    """Return the model's own list or, for a model of format 3 or earlier, that of its data."""
    if card.result.get("lists_images") or card.result.get("refit"):
        return KnownImages.read(model_file(folder, IMAGES_FILE))
    # The data may have moved to where the user points.
    dataset = _as_trained(card, card.recipe.data, rows) or _as_trained(card, data, rows)
    return KnownImages.of(dataset) if dataset else None


def _nothing_new(card: Card, data: DataConfig) -> InputError:
    refit = card.result.get("refit")
    other_way = "quote the test of the run's best/" if refit else "pass --split train"
    return InputError(
        f"{data.root}: the model was trained on all of these images, so they cannot score it. "
        f"Give new images, or {other_way}."
    )


def _with_all_groups(model: Predictor, data: DataConfig) -> tuple[DataConfig, set[str]]:
    """And the groups not to score. With fewer columns, a table would split otherwise."""
    groups, named = list(model.vocabulary.column_sizes), Columns(data.columns).attributes()
    every, asked = ({name.casefold() for name in names} for names in (groups, named))
    if asked < every:
        with suppress(NoHeaderError):
            read_labels(whole := replace(data, columns=data.columns | {"attribute": groups}))
            return whole, every - asked
    return data, set()


def _without(labels: Labels, groups: set[str]) -> Labels:
    def kept(row: LabelRow) -> LabelRow:
        return row._replace(pairs=tuple(p for p in row.pairs if p[-1].casefold() not in groups))

    return replace(labels, rows=list(map(kept, labels.rows))) if groups else labels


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


def _chosen(
    data: DataConfig, name: SplitName, own: Dataset | None, known: KnownImages | None
) -> Labels:
    """Return one part of the data.

    Of the model's own data that is the part as training had it, also if the table has changed
    since. Of other data it is the part that the data states, or else that a search would make.
    """
    labels = None if own else read_labels(data)
    if labels and labels.has_split:
        if rows := [row for row in labels.rows if row.split == name]:
            return replace(labels, rows=rows, listed={name: labels.listed.get(name, set())})
        if name != "val":
            raise InputError(f"{data.root}: has no {name} images. Choose another --split, or none.")
    if labels and known:
        sides = zip(labels.rows, known.splits_of(labels), strict=True)
        if rows := [row for row, side in sides if side == name]:
            return replace(labels, rows=rows, listed={})
    dataset = own or open_dataset(data)
    clean = with_clean_test(dataset) if name == "test" else dataset
    split = getattr(clean, name)
    words, pairs = dataset.vocabulary, named_pairs(dataset.vocabulary)
    images = zip(split.files, words.objects_of(split.labels), split.pair_sets(), strict=True)
    rows = [
        LabelRow(file, words.objects[obj], tuple(pairs[p] for p in own))
        for file, obj, own in images
    ]
    listed = {name: {pairs[p] for p in (split.candidate & ~words.seen).nonzero()[0]}}
    notes = list(dataset.warnings)
    if lost := clean.left_out.get(MISSING):
        notes.append(f"The data's split left out {counted(lost, 'row')} whose image is gone.")
    groups = tuple(group.name for group in words.columns)
    return Labels(
        dataset.name, split.root, rows, listed=listed, warnings=notes, attribute_columns=groups
    )
