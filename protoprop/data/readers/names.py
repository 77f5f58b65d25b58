"""The parsing of labels and split names, as people type them and programs export them."""

import ast
import csv
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from functools import lru_cache

from protoprop.data.labels import SPLITS, UNUSED, Pair

# This maps each accepted name of a split to our own name for it.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    UNUSED: UNUSED,
}
NA = "NA"  # This is how R writes a missing value.
# These words name held-out images, but do not say whether they are for validation or the test.
_HELD_OUT_WORDS = ("holdout", "heldout", "eval", "evaluation", "query", "gallery")
_SPLIT_BY_WORD = SPLIT_NAMES | dict.fromkeys(_HELD_OUT_WORDS, "other")
# This matches [...], {...}, ('...') and R's c("..."), and captures the inside.
_LIST = re.compile(r"(?:[\[{]|c?\((?=['\"]))(.*)[\]})]", re.DOTALL)
# This captures a quoted string, and the colon after it if it is a dictionary's key.
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(\s*:)?""")
_POSTGRES_ELEMENT = r"""(?:"(?:[^"\\]|\\.)*+"|[^,"'{}]++)"""
_POSTGRES_ARRAY = re.compile(rf"\{{{_POSTGRES_ELEMENT}(?:,{_POSTGRES_ELEMENT})*+\}}")
_NUMPY_ARRAY = re.compile(r"\[\s*[-\d.]+(\s+[-\d.]+)+\s*\]")
_MAX_LIST_CHARACTERS = 10_000
_STRAY_PUNCTUATION = " ,;:!?*'\"`。"


@lru_cache(maxsize=4096)
def normalise_label(label: str) -> str:
    """Give one form to labels that look the same. Letter case and punctuation are kept.

    Args:
        label: The label as it was written.

    Returns:
        The label with composed accents (NFC), single spaces, none at its ends, and no zero-width
        spaces.
    """
    return " ".join(unicodedata.normalize("NFC", label).replace("\u200b", "").split())


@lru_cache(maxsize=4096)
def words_in_name(text: str) -> frozenset[str]:
    """Split the name of a column, file or folder into words.

    Args:
        text: A name such as `isTrain` or `testset_01`.

    Returns:
        Its words of ASCII letters in lower case, each without an ending "set" or "data". The
        examples give {"is", "train"} and {"test"}. "subset" stays whole.
    """
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)
    return frozenset(re.sub(r"(?<=...)(?<!sub)(set|data)$", "", word.lower()) for word in words)


def splits_mentioned_in(text: str, ignoring: str = "") -> set[str]:
    """Find all the splits that a name mentions.

    Args:
        text: The name or path of a column, file or folder.
        ignoring: Text whose words do not count, such as an image's own labels.

    Returns:
        Any of "train", "val", "test" and "unused", and "other" for a word such as "holdout" that
        does not say which split is held out.
    """
    words = words_in_name(text) - words_in_name(ignoring)
    return {_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD}


def split_named_in(text: str, ignoring: str = "") -> str:
    """Return the one split that a name such as `train2017` stands for.

    Args:
        text: The name or path of a column, file or folder.
        ignoring: Text whose words do not count, such as an image's own labels.

    Returns:
        "train", "val" or "test" if the name mentions that split and no other, and otherwise "".
    """
    splits = splits_mentioned_in(text, ignoring)
    if len(splits) == 1 and splits <= set(SPLITS):
        return splits.pop()
    return ""


def _spelling_key(label: str) -> str:
    """Drop letter case, stray punctuation, the kind of gap between words, and pandas's `.0`."""
    label = unicodedata.normalize("NFKC", label).casefold().removesuffix(".0")
    label = label.lstrip(_STRAY_PUNCTUATION).rstrip(f".{_STRAY_PUNCTUATION}")
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])", " ", label)


def spelling_errors(located_pairs: Iterable[tuple[str, Pair]]) -> Iterator[str]:
    """Find labels that are spelt in two ways within a column, such as `Red` or `red.` and `red`.

    Args:
        located_pairs: A (location, pair) for each pair. The location is a line or a folder in
            which the pair occurs, for the message.

    Yields:
        An error message for each spelling of a label after its first.
    """
    spellings: dict[tuple[str, str], dict[str, str]] = {}
    for location, pair in located_pairs:
        attribute_column = pair[2] if len(pair) > 2 else "attribute"
        for column, label in ((attribute_column, pair[0]), ("object", pair[1])):
            locations = spellings.setdefault((column, _spelling_key(label)), {})
            locations.setdefault(label, location)
    for (column, _), locations in spellings.items():
        (first, first_location), *others = locations.items()
        for label, location in others:
            yield (
                f"{location}: the {column} {label!r} differs only in letter case or punctuation "
                f"from {first!r} ({first_location}). "
                f"Spell them alike, or rename one if they are two {column}s."
            )


@lru_cache(maxsize=4096)
def parse_list_cell(cell: str) -> tuple[str, ...]:
    """Parse a cell that may hold a list, as JSON, Python, NumPy, R or PostgreSQL writes one.

    Args:
        cell: The cell's text. It is a list if it has brackets around quoted values, around values
            with commas between them, or around nothing.

    Returns:
        The list's values, or the cell itself as the only value if it is not a list.
    """
    match = _LIST.fullmatch(cell[:_MAX_LIST_CHARACTERS])
    if not match:
        return (cell,)
    inside = match[1]
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        quoted = _QUOTED.findall(inside)
        if quoted:
            return tuple(ast.literal_eval(text) for text, is_key in quoted if not is_key)
    if "," in inside or not inside:
        return tuple(inside.split(","))
    return (cell,)


def parse_list_column(cells: Sequence[str]) -> list[tuple[str, ...]]:
    """Parse a column's cells as `parse_list_cell` does, and also lists such as `[0 2]` or `{red}`.

    `[red]` may be a label, so a list of one unquoted value counts only if all the column's cells
    are lists.

    Args:
        cells: The column's cells.

    Returns:
        The values in each cell.
    """
    all_lists = all(_LIST.fullmatch(cell) for cell in set(cells) - {""})
    parsed = {
        cell: _parse_unquoted_list(cell, all_lists) or parse_list_cell(cell) for cell in set(cells)
    }
    return [parsed[cell] for cell in cells]


def _parse_unquoted_list(cell: str, all_lists: bool) -> tuple[str, ...]:
    """Return the values of a list such as `[0 2]`, `{red,green}` or `[red]`, or else none."""
    inside = cell[1:-1]
    if _NUMPY_ARRAY.fullmatch(cell):
        return tuple(inside.split())
    if _POSTGRES_ARRAY.fullmatch(cell[:_MAX_LIST_CHARACTERS]) and (all_lists or "," in inside):
        return tuple(next(csv.reader([inside], escapechar="\\")))
    is_single_value = all_lists and cell.startswith("[") and not re.search("[,'\"]", inside)
    return (inside,) if is_single_value else ()


def na_means_missing(column: Set[str]) -> bool:
    """Check whether a column has the value `NA`, as R's mark for a missing value.

    Args:
        column: The column's distinct values.

    Returns:
        Whether `NA` is among them, unless all the others are codes such as EU and APAC. Then `NA`
        is taken for a code too.
    """
    others = column - {NA, ""}
    among_codes = bool(others) and all(re.fullmatch("[A-Z]{2,5}", other) for other in others)
    return NA in column and not among_codes


def find_joined_labels(labels: Set[str]) -> Iterator[tuple[str, bool]]:
    """Find the labels that seem to be several labels in one cell.

    Args:
        labels: A column's distinct labels.

    Yields:
        Each such label, and whether that is certain. `red;green` is certain if both parts are
        labels too, while `red/green` and `red and green` may be real names.
    """
    known = {label.casefold() for label in labels}
    for label in sorted(labels):
        strict_parts = _split_label(label, r"[,;|]")
        loose_parts = _split_label(label, r"[,;|/+&]| and ")
        words = _split_label(label, " ")
        if len(strict_parts) > 1 and known.issuperset(strict_parts):
            yield label, True
        elif (
            re.search("[;|]", label)
            or (len(loose_parts) > 1 and not known.isdisjoint(loose_parts))
            or (len(words) > 1 and known.issuperset(words))
        ):
            yield label, False


def _split_label(label: str, separator_pattern: str) -> list[str]:
    return [part.strip() for part in re.split(separator_pattern, label.casefold())]
