"""Labels and split names as people type them."""

import ast
import csv
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from functools import lru_cache

from protoprop.data.labels import SPLITS, UNUSED, Pair

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    UNUSED: UNUSED,
}
NA = "NA"
_HELD_OUT = ("holdout", "heldout", "eval", "evaluation", "query", "gallery")
_SIDES = SPLIT_NAMES | dict.fromkeys(_HELD_OUT, "other")
_LIST = re.compile(r"(?:[\[{]|c?\((?=['\"]))(.*)[\]})]", re.DOTALL)
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(\s*:)?""")
_ELEMENT = r"""(?:"(?:[^"\\]|\\.)*+"|[^,"'{}]++)"""
_POSTGRES_ARRAY = re.compile(rf"\{{{_ELEMENT}(?:,{_ELEMENT})*+\}}")
_STRAY = " ,;:!?*'\"`。"


@lru_cache(maxsize=4096)
def normalise_label(label: str) -> str:
    """One form for labels that look alike: single spaces, and accents as Linux composes them."""
    return " ".join(unicodedata.normalize("NFC", label).replace("\u200b", "").split())


@lru_cache(maxsize=4096)
def name_words(text: str) -> frozenset[str]:
    """Of a name such as `isTrain` or `testset_01`."""
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)
    return frozenset(re.sub(r"(?<=...)(?<!sub)(set|data)$", "", word.lower()) for word in found)


def splits_in(text: str, but: str = "") -> set[str]:
    """The splits that a name mentions, or "other" for one held out. but: words that are labels."""
    return {_SIDES[word] for word in name_words(text) - name_words(but) if word in _SIDES}


def split_in(text: str, but: str = "") -> str:
    """The split that a name such as `train2017` stands for, if one."""
    sides = splits_in(text, but)
    return sides.pop() if len(sides) == 1 and sides <= set(SPLITS) else ""


def _plain(label: str) -> str:
    """Less letter case, stray punctuation, the kind of gap between words, and pandas's `.0`."""
    label = unicodedata.normalize("NFKC", label).casefold().removesuffix(".0")
    label = label.lstrip(_STRAY).rstrip(f".{_STRAY}")
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])", " ", label)


def second_spellings(placed: Iterable[tuple[str, Pair]]) -> Iterator[str]:
    """A message for each `Red` or `red.` beside `red`, given each pair with a place of it."""
    spellings: dict[tuple[str, str], dict[str, str]] = {}
    for place, pair in placed:
        for kind, label in ((pair[2] if pair[2:] else "attribute", pair[0]), ("object", pair[1])):
            spellings.setdefault((kind, _plain(label)), {}).setdefault(label, place)
    for (kind, _), places in spellings.items():
        (first, first_place), *others = places.items()
        for label, place in others:
            yield (
                f"{place}: the {kind} {label!r} differs only in letter case or punctuation from "
                f"{first!r} ({first_place}). "
                f"Spell them alike, or rename one if they are two {kind}s."
            )


@lru_cache(maxsize=4096)
def parse_list_cell(cell: str) -> tuple[str, ...]:
    """The labels in a list as JSON, Python, NumPy, R or Postgres writes it; else the cell."""
    if not (inner := _LIST.fullmatch(cell[:10_000])):
        return (cell,)
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        if quoted := _QUOTED.findall(inner[1]):
            return tuple(ast.literal_eval(text) for text, is_key in quoted if not is_key)
    return tuple(inner[1].split(",")) if "," in inner[1] or not inner[1] else (cell,)


def lists_in(cells: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the labels in each cell of a column, which may be lists with or without quotes.

    `[red]` may be a label, so a list of one bare value counts only if all the column's cells are
    lists.
    """
    all_lists = all(_LIST.fullmatch(cell) for cell in set(cells) - {""})
    read = {cell: _bare_list(cell, all_lists) or parse_list_cell(cell) for cell in set(cells)}
    return [read[cell] for cell in cells]


def _bare_list(cell: str, all_lists: bool) -> tuple[str, ...]:
    if re.fullmatch(r"\[\s*[-\d.]+(\s+[-\d.]+)+\s*\]", cell):  # NumPy's numbers
        return tuple(cell[1:-1].split())
    inner = cell[1:-1]
    if _POSTGRES_ARRAY.fullmatch(cell[:10_000]) and (all_lists or "," in inner):
        return tuple(next(csv.reader([inner], escapechar="\\")))
    is_single = all_lists and cell.startswith("[") and not re.search("[,'\"]", inner)
    return (inner,) if is_single else ()


def marks_unknowns(column: Set[str]) -> bool:
    """Return whether a column's values include R's mark for a missing one.

    Among codes such as EU and APAC, `NA` is taken for a code too.
    """
    others = column - {NA, ""}
    among_codes = others and all(re.fullmatch("[A-Z]{2,5}", other) for other in others)
    return NA in column and not among_codes


def joined_labels(labels: Set[str]) -> Iterator[tuple[str, bool]]:
    """The labels that seem to be several of the others, each with whether that is certain."""
    known = {label.casefold() for label in labels}
    for label in sorted(labels):
        marked, loose, spaced = (
            [part.strip() for part in re.split(separator, label.casefold())]
            for separator in (r"[,;|]", r"[,;|/+&]| and ", " ")
        )
        if len(marked) > 1 and known.issuperset(marked):
            yield label, True
        elif (
            re.search("[;|]", label)
            or (len(loose) > 1 and not known.isdisjoint(loose))
            or (len(spaced) > 1 and known.issuperset(spaced))
        ):
            yield label, False
