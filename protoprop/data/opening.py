"""From a configuration to a `Dataset`: split today, as a stored run had it, or written down."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from protoprop import compat
from protoprop.compat import RELEASED_DEFAULTS
from protoprop.data.check import HOW_TO_FIND
from protoprop.data.dataset import Dataset
from protoprop.data.fingerprints import fingerprint as fingerprint_of
from protoprop.data.images.bit_depth import white_level
from protoprop.data.images.scan import missing_files, require_usable
from protoprop.data.labels import (
    COPIES,
    GROUPS,
    MISSING,
    PLACES,
    UNSEEN_PAIRS,
    UNUSED,
    LabelRow,
    Labels,
)
from protoprop.data.readers.columns import Columns
from protoprop.data.readers.labels_table import LEFT_OUT_COLUMN, format_labels_table
from protoprop.data.readers.layouts import read_labels
from protoprop.data.readers.text import EncodingError
from protoprop.data.splits.automatic import lacks_validation, split_labels, take_validation
from protoprop.data.splits.leaks import duplicate_ids_by_file, without_leaks
from protoprop.settings import DataConfig
from protoprop.support.cache import cache_dir
from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write, encodable
from protoprop.support.wording import counted, short_list

_AUTOMATIC_SPLIT = "unseen", "unseen_pairs", "split_seed", "split_method"
_SPLIT_KEYS = "split", "variant", "split_id", "seen_seed", "images_per_pair", *_AUTOMATIC_SPLIT
_ROWS_FORMAT = b"split rows 1\n"


def open_dataset(config: DataConfig) -> Dataset:
    """Reads the labels at `config.root`, and makes as much of a split as they do not bring."""
    labels = read_labels(config)
    if labels.doubt:
        raise InputError(labels.doubt)
    return _dataset(_split(labels, config, duplicate_ids_by_file(labels)), config)


def open_whole(config: DataConfig) -> Dataset:
    """Every labelled image as a training image, but for rows that the data itself sets aside."""
    labels = read_labels(config)
    labels.rows = [
        row._replace(split="train") for row in labels.rows if not _set_aside(row, labels)
    ]
    labels.listed = {"val": set().union(*labels.listed.values())}
    dataset = _dataset(without_missing(labels) if config.missing == "skip" else labels, config)
    train = dataset.train
    require_usable(train.root, train.files, "Restore the files, or remove their rows")
    return replace(dataset, val=train.select("val", np.zeros(len(train), dtype=bool)))


def _set_aside(row: LabelRow, labels: Labels) -> bool:
    """Return whether the user marked the row unused, and not `data split` to keep sides apart."""
    reason = dict(zip(labels.extra_names, row.extras, strict=False)).get(LEFT_OUT_COLUMN)
    return row.split == UNUSED and reason not in (COPIES, GROUPS, UNSEEN_PAIRS)


def write_split(config: DataConfig, target: Path, *, overwrite: bool = False) -> Dataset:
    """Writes a new split as a labels table. Data with train and test only keeps its test rows."""
    if target.suffix.lower() != ".csv":
        raise InputError(f"{target}: the split is written as CSV. Name a file that ends in .csv.")
    labels = read_labels(config)
    if labels.root.is_relative_to(cache_dir()):
        raise InputError(
            f"{config.root}: its images exist only in the cache, where a table cannot rely on "
            "them. Unpack them into a folder, and split that."
        )
    if not lacks_validation(labels) or Columns(config.columns).wants_new_split:
        if labels.has_split or labels.doubt:
            labels.warnings.append("The data has its own split, which this one does not follow.")
        labels.rows, labels.listed = [row._replace(split="") for row in labels.rows], {}
    labels.copies = config.copies  # also of a benchmark's images
    names = duplicate_ids_by_file(labels)
    labels = _split(labels, config, names)
    if unread := [r.file for r in labels.rows if r.file not in names and r.split != MISSING]:
        labels.warnings.append(
            f"{counted(len(unread), 'image')} could not be read, nor compared: "
            f"{short_list(unread)}."
        )
    text = format_labels_table(labels, target.parent, config.separator)
    if odd := [encodable(line) for line in text.splitlines() if encodable(line) != line]:
        raise InputError(
            f"{target}: cannot hold file names that are not UTF-8: {short_list(odd, 2)}."
        )
    try:
        if not overwrite and target.exists() and target.read_bytes() != text.encode():
            raise InputError(f"{target}: has other content. Name a new file, or add --force.")
        with atomic_write(target) as scratch:
            scratch.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error.strerror}.") from None
    return labels.to_dataset()


def split_rows(dataset: Dataset) -> bytes:
    """Which split each row went to, or why it was left out, for `reopen_dataset`."""
    return _ROWS_FORMAT + zlib.compress(dataset.places)


def reopen_dataset(config: DataConfig, fingerprint: str, rows: bytes | None) -> Dataset:
    """The data as a stored run or model saw it, if it is still that: compare the fingerprints.

    rows: from `split_rows`. Without them, the split that has this fingerprint is looked for.
    """
    places = None if rows is None else _places(rows)
    for labels in _readings(config):
        for split in _splits(labels, config, places):
            if fingerprint_of(split.to_dataset()) == fingerprint:
                return _dataset(split, config)
    return open_dataset(config)


def _places(rows: bytes) -> list[str]:
    with suppress(zlib.error, IndexError):
        if rows.startswith(_ROWS_FORMAT):
            return [PLACES[code] for code in zlib.decompress(rows.removeprefix(_ROWS_FORMAT))]
    raise InputError(
        "The run's record of its split is damaged, or from a later release. "
        "Restore the run, or upgrade protoprop-search."
    )


def _readings(config: DataConfig) -> Iterator[Labels]:
    for implied in ({}, *compat.IMPLIED_COLUMNS):
        try:
            yield read_labels(replace(config, columns=implied | config.columns), lenient=True)
        except EncodingError:
            for encoding in () if config.encoding else compat.IMPLIED_ENCODINGS:
                yield from _readings(replace(config, encoding=encoding))
            return
        except InputError:
            continue


def _splits(labels: Labels, config: DataConfig, places: list[str] | None) -> Iterator[Labels]:
    if places is not None:
        if len(places) == len(labels.rows):
            placed = zip(labels.rows, places, strict=True)
            yield replace(labels, rows=[row._replace(split=place) for row, place in placed])
        return
    with suppress(InputError):
        yield _split(labels, config, duplicate_ids_by_file(labels))
    with suppress(InputError):
        yield _completed(
            replace(labels, warnings=[*labels.warnings, compat.OLD_SPLIT_WARNING]), config, {}
        )


def _split(labels: Labels, config: DataConfig, names: Mapping[str, str]) -> Labels:
    if labels.has_split:
        labels = without_leaks(labels, names)
    # Taking validation from training makes more pairs unseen.
    labels = without_leaks(_completed(labels, config, names), names)
    # Last, so that the other rows stay where they were before a file went.
    return without_missing(labels) if config.missing == "skip" else labels


def without_missing(labels: Labels) -> Labels:
    """Gives the rows whose image is gone the place MISSING."""
    lost = missing_files(labels.root, [row.file for row in labels.rows])
    rows = [row._replace(split=MISSING) if row.file in lost else row for row in labels.rows]
    if all(row.split == MISSING for row in rows):
        raise InputError(
            f"{labels.root}: none of the images is there, such as {min(lost)}. {HOW_TO_FIND}"
        )
    return replace(labels, rows=rows)


def _completed(labels: Labels, config: DataConfig, names: Mapping[str, str]) -> Labels:
    if not labels.has_split:
        labels = split_labels(labels, config, names)
        labels.options = _AUTOMATIC_SPLIT
    elif lacks_validation(labels):
        labels = take_validation(labels, config, names)
        labels.options += ("split_seed",)
    for key in _SPLIT_KEYS:
        defaults = (
            getattr(DataConfig, key),
            RELEASED_DEFAULTS["data"][key],
            "stable",
        )  # as stored runs have
        if key not in labels.options and getattr(config, key) not in defaults:
            heeded = f" It heeds {', '.join(labels.options)}." if labels.options else ""
            labels.warnings.append(f"data.{key} has no effect on this data.{heeded}")
    return labels


def _dataset(labels: Labels, config: DataConfig) -> Dataset:
    dataset = labels.to_dataset()
    words, notes = replace(dataset.vocabulary, label_phrases=config.label_phrases), dataset.warnings
    if strays := config.label_phrases.keys() - {
        *words.attributes,
        *words.objects,
        *words.column_sizes,
    }:
        notes += (f"data.names has words for what is no label here: {short_list(sorted(strays))}.",)
    dataset = replace(
        dataset, vocabulary=words, warnings=notes, skips_missing=config.missing == "skip"
    )
    if dataset.native_size:  # AO-CLEVr and the built-in shapes have 8 bits.
        return dataset
    return replace(dataset, white=white_level(dataset.train, config.white))
