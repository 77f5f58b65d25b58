"""Which column of a table holds what."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from protoprop.data.labels import SPLITS, UNUSED
from protoprop.support.errors import FieldError, InputError, did_you_mean

REQUIRED = ("image", "attribute", "object")
# An earlier group of names wins, so `color` beside `attribute` is just another column.
_USUAL_NAMES = {
    "image": (
        "image",
        "file filename filepath path img imagefile imagefilename imagename imagepath imgpath",
    ),
    "attribute": ("attribute", "attr", "color colour"),
    "object": ("object", "obj", "shape"),
    "split": ("split", "set subset"),
    "group": ("group", "groupid"),
}
# A group's name heads columns in the tables that we write, beside these.
_OURS = "image object split group probability seen error abstained rank confidence correct"
HOW_TO_CODE = "--column train=0 --column val=1 --column test=2, with your own values"
NEW_SPLIT = """--column split= (in a space file, data.columns: {split: ""})"""
_HOW_TO_MAP = "data.columns in the space file, or --column {}=NAME"


class NoHeaderError(InputError):
    """A table lacks the columns of a labels table."""


class Columns:
    """Finds columns by the names that the user mapped, else by their usual names.

    A role mapped to "" has no column. A split is mapped to its values in the split's column.
    `attribute` may be mapped to several columns, whose roles are then "attribute", "attribute 2"...
    """

    def __init__(
        self, mapped: Mapping[str, Any], separator: str | None = None, literal: bool = False
    ) -> None:
        """literal: whether cells are taken as they are written, which is `data.cells: text`."""
        self.literal = literal
        if separator == "":
            raise FieldError("separator", "separator cannot be empty. Give one, such as ';'.")
        self.separator, sides = separator, (*SPLITS, UNUSED)
        codes = {
            (value.strip(" []'").lower().removesuffix(".0"), side)
            for side in sides
            if side in mapped
            for value in str("" if mapped[side] is None else mapped[side]).split(",")
        }
        self.codes = dict(codes)
        if twice := codes - set(self.codes.items()):
            raise FieldError("columns", f"columns gives {min(twice)[0]!r} to two splits. Keep one.")
        mapped = {role: name for role, name in mapped.items() if role not in sides}
        for role, name in mapped.items():
            if role not in _USUAL_NAMES:
                advice = did_you_mean(role, [*_USUAL_NAMES, *sides])
                raise FieldError("columns", f"columns cannot map {role!r}. {advice}")
            if role in REQUIRED and name in ("", None, []):
                raise FieldError("columns", f"columns must give {role} a column's name.")
        self._mapped = {role: "" if name is None else str(name) for role, name in mapped.items()}
        self._attributes = mapped.get("attribute")

    def attributes(self, header: Sequence[str] = ()) -> list[str]:
        """The names that `attribute` is mapped to. Commas part them, unless a header has those."""
        given = self._attributes
        if not isinstance(given, list | tuple):
            given = [] if given is None else [given] if given in header else str(given).split(",")
        return [str(name).strip() for name in given]

    def required_matches(self, header: Sequence[str]) -> int:
        """How many of the required columns a row names."""
        wanted = self._wanted(header)
        return sum(bool(_matches(role, header, wanted)) for role in REQUIRED)

    def locate(self, header: Sequence[str], place: str) -> dict[str, int]:
        _check_groups(self.attributes(header))
        roles, wanted = {}, self._wanted(header)
        for role in _USUAL_NAMES | wanted:
            matches, kind = _matches(role, header, wanted), role.split()[0]
            if len(matches) > 1:
                names = " and ".join(repr(header[index]) for index in matches)
                raise InputError(
                    f"{place}: the columns {names} could each be the {kind}. "
                    f"Rename one, or choose with {_HOW_TO_MAP.format(kind)}."
                )
            if matches:
                roles[role] = matches[0]
            elif role in REQUIRED or wanted.get(role) or (role == "split" and self.codes):
                found = ", ".join(repr(name[:40]) for name in header[:20]) or "nothing"
                raise NoHeaderError(
                    f"{place}: no column {wanted.get(role, role)!r} in the header, which has "
                    f"{found}. Name a column so, or choose one with {_HOW_TO_MAP.format(kind)}."
                )
        if len(set(roles.values())) < len(roles):
            raise FieldError("columns", "columns gives one column two roles. Map each only once.")
        return roles

    @property
    def wants_new_split(self) -> bool:
        return self._mapped.get("split") == ""

    def _wanted(self, header: Sequence[str]) -> dict[str, str]:
        names = enumerate(self.attributes(header), 1)
        return self._mapped | {
            f"attribute {n}" if n > 1 else "attribute": name for n, name in names
        }


def attribute_columns(roles: Mapping[str, int]) -> list[int]:
    return [index for role, index in roles.items() if role.startswith("attribute")]


def _check_groups(names: Sequence[str]) -> None:
    keys = [_key(name) or name for name in names]
    for name, key in zip(names, keys, strict=True):
        if keys.count(key) > 1 or not name:
            cause = f"the column {name!r} twice" if name else "a column with no name"
            raise FieldError("columns", f"columns gives attribute {cause}. Name each once.")
        if len(names) > 1 and key in _OURS.split():
            raise FieldError(
                "columns", f"a group of attributes cannot be named {name!r}. Rename the column."
            )


def clashing_names(column_names: Sequence[str]) -> Iterator[str]:
    """Yield a message for each attribute column that is named like a column that we derive."""
    labels = [*column_names, "object"]
    derived = {f"{name}_probability" for name in labels}
    derived |= {f"{prefix}_{name}" for name in labels for prefix in ("predicted", "suggested")}
    for name in derived.intersection(column_names):
        yield f"the attribute column {name!r} is named like a column of our answers. Rename it."


def _matches(role: str, header: Sequence[str], wanted: Mapping[str, str]) -> list[int]:
    keys = [_key(name) for name in header]
    if role in wanted:
        exact = [index for index, name in enumerate(header) if name == wanted[role]]
        near = [index for index, key in enumerate(keys) if key and key == _key(wanted[role])]
        return (exact or near) if wanted[role] else []
    taken = {_key(name) for name in wanted.values()}
    for names in _USUAL_NAMES[role]:
        free = set(names.split()) - taken
        if found := [index for index, key in enumerate(keys) if key in free]:
            return found
    return []


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()
