"""Opening a data set from its configuration, with a new split or with that of a stored run."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from protoprop import compat
from protoprop.compat import RELEASED_DEFAULTS
from protoprop.data.check import HOW_TO_LOCATE_IMAGES
from protoprop.data.dataset import Dataset
from protoprop.data.fingerprints import fingerprint as fingerprint_of
from protoprop.data.images.bit_depth import white_level
from protoprop.data.images.scan import missing_files, require_usable
from protoprop.data.labels import (
    ASSIGNMENTS,
    COPIES,
    GROUPS,
    MISSING,
    UNSEEN_PAIRS,
    UNUSED,
    LabelRow,
    Labels,
)
from protoprop.data.readers.columns import ColumnMapping
from protoprop.data.readers.labels_table import LEFT_OUT_COLUMN, format_labels_table
from protoprop.data.readers.layouts import read_labels
from protoprop.data.readers.text import EncodingError
from protoprop.data.splits.automatic import lacks_validation, split_labels, take_validation
from protoprop.data.splits.leaks import duplicate_ids_by_file, without_leaks
from protoprop.settings import DataConfig
from protoprop.support.cache import cache_dir
from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write, escape_surrogates
from protoprop.support.wording import counted, short_list

_AUTOMATIC_SPLIT_KEYS = "unseen", "unseen_pairs", "split_seed", "split_method"
_SPLIT_KEYS = "split", "variant", "split_id", "seen_seed", "images_per_pair", *_AUTOMATIC_SPLIT_KEYS
_ENCODED_SPLIT_HEADER = b"split rows 1\n"


def open_dataset(config: DataConfig) -> Dataset:
    """Read the data set at `config.root`, and make whatever part of a split it does not bring.

    Data with no split gets a seeded one, and data with only training and test rows gets validation
    rows from training. Rows that would leak between splits are left out. The images are scanned for
    near-duplicates, which is slow the first time and cached afterwards.

    Args:
        config: Where the data is and how to split it.

    Returns:
        The data set. Use `check_dataset` to learn whether it is fit for a search.

    Raises:
        InputError: The data cannot be read or split, or it seems to state a split that is unclear.
    """
    labels = read_labels(config)
    if labels.split_error:
        raise InputError(labels.split_error)
    labels = _split_without_leaks(labels, config, duplicate_ids_by_file(labels))
    return _build_dataset(labels, config)


def open_all_for_training(config: DataConfig) -> Dataset:
    """Read a data set with every labelled image in training, whatever split the data states.

    Only the rows that the user marked as unused are left out, and those with a missing image if
    `config.missing` is "skip".

    Args:
        config: Where the data is and how to read it.

    Returns:
        A data set whose validation and test splits are empty.

    Raises:
        InputError: The data cannot be read, or one of its images cannot be used.
    """
    labels = read_labels(config)
    labels.rows = [
        row._replace(split="train") for row in labels.rows if not _is_excluded_by_user(row, labels)
    ]
    labels.listed = {"val": set().union(*labels.listed.values())}
    if config.missing == "skip":
        labels = without_missing(labels)
    dataset = _build_dataset(labels, config)
    train = dataset.train
    require_usable(train.root, train.files, "Restore the files, or remove their rows")
    return replace(dataset, val=train.select("val", np.zeros(len(train), dtype=bool)))


def _is_excluded_by_user(row: LabelRow, labels: Labels) -> bool:
    """Return whether the user marked the row unused, and not `data split` to prevent a leak."""
    reason = dict(zip(labels.extra_names, row.extras, strict=False)).get(LEFT_OUT_COLUMN)
    return row.split == UNUSED and reason not in (COPIES, GROUPS, UNSEEN_PAIRS)


def write_split(config: DataConfig, target: Path, *, overwrite: bool = False) -> Dataset:
    """Make a new split and write it as a labels table, as `protoprop data split` does.

    Data with only training and test rows keeps its test rows. Any other split that the data states
    is ignored, with a warning.

    Args:
        config: Where the data is and how to split it.
        target: The CSV file to write. The image paths in it are relative to its folder.
        overwrite: Whether to replace a file that has other content.

    Returns:
        The data set with the split that was written.

    Raises:
        InputError: The data cannot be read or split, its images exist only in the cache or have
            names that are not UTF-8, or `target` is no CSV file or cannot be written.
    """
    if target.suffix.lower() != ".csv":
        raise InputError(f"{target}: the split is written as CSV. Name a file that ends in .csv.")
    labels = read_labels(config)
    if labels.root.is_relative_to(cache_dir()):
        raise InputError(
            f"{config.root}: its images exist only in the cache, where a table cannot rely on "
            "them. Unpack them into a folder, and split that."
        )
    if not lacks_validation(labels) or ColumnMapping(config.columns).wants_new_split:
        if labels.has_split or labels.split_error:
            labels.warnings.append("The data has its own split, which this one does not follow.")
        labels.rows = [row._replace(split="") for row in labels.rows]
        labels.listed = {}
    labels.copies = config.copies  # In a new split, this rule applies to a benchmark's images too.
    duplicate_ids = duplicate_ids_by_file(labels)
    labels = _split_without_leaks(labels, config, duplicate_ids)
    unreadable = [
        row.file for row in labels.rows if row.file not in duplicate_ids and row.split != MISSING
    ]
    if unreadable:
        labels.warnings.append(
            f"{counted(len(unreadable), 'image')} could not be read, nor checked for duplicates: "
            f"{short_list(unreadable)}."
        )
    text = format_labels_table(labels, target.parent, config.separator)
    not_utf8 = [
        escape_surrogates(line) for line in text.splitlines() if escape_surrogates(line) != line
    ]
    if not_utf8:
        raise InputError(
            f"{target}: cannot hold file names that are not UTF-8: {short_list(not_utf8, 2)}."
        )
    try:
        if not overwrite and target.exists() and target.read_bytes() != text.encode():
            raise InputError(f"{target}: has other content. Name a new file, or add --force.")
        with atomic_write(target) as scratch:
            scratch.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error.strerror}.") from None
    return labels.to_dataset()


def encode_split(dataset: Dataset) -> bytes:
    """Encode which split each row went to, or why it was left out, for a run to store.

    Args:
        dataset: The data set.

    Returns:
        A compressed record from which `reopen_dataset` restores the same split.
    """
    return _ENCODED_SPLIT_HEADER + zlib.compress(dataset.row_assignments)


def reopen_dataset(config: DataConfig, fingerprint: str, rows: bytes | None) -> Dataset:
    """Open a data set with the split that a stored run or model used.

    Args:
        config: The stored data configuration.
        fingerprint: The stored fingerprint of the data.
        rows: The stored result of `encode_split`. If None, today's way of splitting and that of
            earlier releases are tried until one gives the fingerprint.

    Returns:
        The data set that has this fingerprint. If the data has changed so that none has, the result
        is that of `open_dataset`, so the caller must compare the fingerprints.

    Raises:
        InputError: `rows` is damaged or from a later release, or the data cannot be opened.
    """
    assignments = None if rows is None else _decode_assignments(rows)
    for labels in _possible_readings(config):
        for assigned in _possible_splits(labels, config, assignments):
            if fingerprint_of(assigned.to_dataset()) == fingerprint:
                return _build_dataset(assigned, config)
    return open_dataset(config)


def _decode_assignments(encoded: bytes) -> list[str]:
    """Return each row's split, or its reason for being in none, as `encode_split` stored it."""
    with suppress(zlib.error, IndexError):
        if encoded.startswith(_ENCODED_SPLIT_HEADER):
            codes = zlib.decompress(encoded.removeprefix(_ENCODED_SPLIT_HEADER))
            return [ASSIGNMENTS[code] for code in codes]
    raise InputError(
        "The run's record of its split is damaged, or from a later release. "
        "Restore the run, or upgrade protoprop-search."
    )


def _possible_readings(config: DataConfig) -> Iterator[Labels]:
    """Yield the labels as read today, then with each column or encoding that old runs assumed."""
    for implied in ({}, *compat.IMPLIED_COLUMNS):
        try:
            yield read_labels(replace(config, columns=implied | config.columns), lenient=True)
        except EncodingError:
            if not config.encoding:
                for encoding in compat.IMPLIED_ENCODINGS:
                    yield from _possible_readings(replace(config, encoding=encoding))
            return
        except InputError:
            continue


def _possible_splits(
    labels: Labels, config: DataConfig, assignments: list[str] | None
) -> Iterator[Labels]:
    """Yield the stored split if there is one, or else today's and then that of formats 1 and 2."""
    if assignments is not None:
        if len(assignments) == len(labels.rows):
            rows = [
                row._replace(split=assignment)
                for row, assignment in zip(labels.rows, assignments, strict=True)
            ]
            yield replace(labels, rows=rows)
        return
    with suppress(InputError):
        yield _split_without_leaks(labels, config, duplicate_ids_by_file(labels))
    with suppress(InputError):
        with_warning = replace(labels, warnings=[*labels.warnings, compat.OLD_SPLIT_WARNING])
        yield _complete_split(with_warning, config, duplicate_ids={})


def _split_without_leaks(
    labels: Labels, config: DataConfig, duplicate_ids: Mapping[str, str]
) -> Labels:
    """Complete the split, and leave out the rows that leak or, if asked, have no image."""
    if labels.has_split:
        labels = without_leaks(labels, duplicate_ids)
    labels = _complete_split(labels, config, duplicate_ids)
    # Taking validation from training makes more pairs unseen, so there may be new leaks.
    labels = without_leaks(labels, duplicate_ids)
    # This comes last, so that the loss of a file does not move the other rows.
    return without_missing(labels) if config.missing == "skip" else labels


def without_missing(labels: Labels) -> Labels:
    """Leave out the rows whose image file does not exist.

    Args:
        labels: The labels, which are not changed.

    Returns:
        A copy that still has those rows, with `MISSING` as their split.

    Raises:
        InputError: Every image is missing.
    """
    missing = missing_files(labels.root, [row.file for row in labels.rows])
    rows = [row._replace(split=MISSING) if row.file in missing else row for row in labels.rows]
    if all(row.split == MISSING for row in rows):
        raise InputError(
            f"{labels.root}: none of the images is there, such as {min(missing)}. "
            f"{HOW_TO_LOCATE_IMAGES}"
        )
    return replace(labels, rows=rows)


def _complete_split(labels: Labels, config: DataConfig, duplicate_ids: Mapping[str, str]) -> Labels:
    """Make the splits that the data lacks, and warn of split keys that had no effect."""
    if not labels.has_split:
        labels = split_labels(labels, config, duplicate_ids)
        labels.config_keys = _AUTOMATIC_SPLIT_KEYS
    elif lacks_validation(labels):
        labels = take_validation(labels, config, duplicate_ids)
        labels.config_keys += ("split_seed",)
    for key in _SPLIT_KEYS:
        # A stored run has the defaults of its release, such as the split method "stable".
        defaults = (getattr(DataConfig, key), RELEASED_DEFAULTS["data"][key], "stable")
        if key not in labels.config_keys and getattr(config, key) not in defaults:
            warning = f"data.{key} has no effect on this data."
            if labels.config_keys:
                warning += f" These keys do: {', '.join(labels.config_keys)}."
            labels.warnings.append(warning)
    return labels


def _build_dataset(labels: Labels, config: DataConfig) -> Dataset:
    """Convert split labels to a data set, and add its label phrases and its white level."""
    dataset = labels.to_dataset()
    vocabulary = replace(dataset.vocabulary, label_phrases=config.label_phrases)
    warnings = dataset.warnings
    known_names = {*vocabulary.attributes, *vocabulary.objects, *vocabulary.column_sizes}
    unknown_names = sorted(config.label_phrases.keys() - known_names)
    if unknown_names:
        warnings += (
            f"data.names has words for what is no label here: {short_list(unknown_names)}.",
        )
    dataset = replace(
        dataset, vocabulary=vocabulary, warnings=warnings, skips_missing=config.missing == "skip"
    )
    if dataset.native_size:  # AO-CLEVr and the built-in shapes have 8 bits.
        return dataset
    return replace(dataset, white=white_level(dataset.train, config.white))
