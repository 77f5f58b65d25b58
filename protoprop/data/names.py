"""Labels and split names as people type them."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from protoprop.data.labels import UNUSED, Pair
from protoprop.errors import InputError

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
    UNUSED: UNUSED,
}


@lru_cache(maxsize=4096)
def tidy(label: str) -> str:
    """One form for labels that look alike: single spaces, and accents as Linux composes them."""
    return " ".join(unicodedata.normalize("NFC", label).replace("\u200b", "").split())


def require_one_spelling(placed: Iterable[tuple[str, Pair]]) -> None:
    """Refuses `Red` beside `red`, given each pair with a place where it occurs."""
    first: dict[tuple[str, str], tuple[str, str]] = {}
    for place, pair in placed:
        for kind, label in zip(("attribute", "object"), pair, strict=True):
            other, other_place = first.setdefault((kind, label.casefold()), (label, place))
            if other != label:
                raise InputError(
                    f"{place}: the {kind} {label!r} differs only in letter case from {other!r} "
                    f"({other_place}). Spell them alike, or rename one if they are two {kind}s."
                )
