"""The mapping from a labels table's header to the roles of its columns.

A role is what a column holds: "image", "attribute", "object", "split" or "group". If there are
several attribute columns, their roles are "attribute", "attribute 2", "attribute 3" and so on.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from protoprop.data.labels import SPLITS, UNUSED
from protoprop.support.errors import FieldError, InputError, did_you_mean

REQUIRED_ROLES = ("image", "attribute", "object")
# Each string lists names of equal rank, in the form that `_normalise_name` gives. An earlier string
# wins, so `color` beside `attribute` is just another column.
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
# In the tables that we write, the attribute columns stand beside these, and so need other names.
_RESERVED_NAMES = (
    *("image", "object", "split", "group", "probability", "seen"),
    *("error", "abstained", "rank", "confidence", "correct"),
)
# These parts of messages show how to map a split's codes, ask for a new split, and map a column.
CODES_HINT = "--column train=0 --column val=1 --column test=2, with your own values"
NEW_SPLIT_HINT = """--column split= (in a space file, data.columns: {split: ""})"""
_MAP_HINT = "data.columns in the space file, or --column {}=NAME"


class NoHeaderError(InputError):
    """The error for a table that lacks a required column, or one that the user named."""


class ColumnMapping:
    """The user's instructions for reading a table, by which its columns are found.

    A role that the user did not map is looked for under its usual names.

    Args:
        mapped: The data key `columns`. It maps a role to its column's name, or to "" for no
            column, and "attribute" may have several names. It may also map a split's name to
            that split's codes in the split column, separated by commas.
        separator: The text between the values in an attribute's cell, or None for one value.
        literal: Whether cells are taken as they are written, which is `data.cells: text`.

    Attributes:
        split_codes: The split that each of the user's codes stands for, by the code in lower case.

    Raises:
        FieldError: If the separator is empty, a role is unknown, a required role is mapped to no
            column, or a code is given to two splits.
    """

    def __init__(
        self, mapped: Mapping[str, Any], separator: str | None = None, literal: bool = False
    ) -> None:
        if separator == "":
            raise FieldError("separator", "separator cannot be empty. Give one, such as ';'.")
        self.separator = separator
        self.literal = literal
        split_names = (*SPLITS, UNUSED)
        self.split_codes = _parse_split_codes(mapped, split_names)

        names_by_role = {role: name for role, name in mapped.items() if role not in split_names}
        for role, name in names_by_role.items():
            if role not in _USUAL_NAMES:
                advice = did_you_mean(role, [*_USUAL_NAMES, *split_names])
                raise FieldError("columns", f"columns cannot map {role!r}. {advice}")
            if role in REQUIRED_ROLES and name in ("", None, []):
                raise FieldError("columns", f"columns must give {role} a column's name.")
        self._names_by_role = {
            role: "" if name is None else str(name) for role, name in names_by_role.items()
        }
        self._mapped_attributes = names_by_role.get("attribute")

    def attribute_names(self, header: Sequence[str] = ()) -> list[str]:
        """Return the names that the user gave for the attribute columns.

        Args:
            header: A table's header, if one is known. Names that were given as one string are
                split at commas, unless the header has a column of that whole name.

        Returns:
            The names in the user's order. The list is empty if "attribute" is not mapped.
        """
        given = self._mapped_attributes
        if given is None:
            return []
        if isinstance(given, list | tuple):
            names = list(given)
        elif given in header:
            names = [given]
        else:
            names = str(given).split(",")
        return [str(name).strip() for name in names]

    def count_required_columns(self, header: Sequence[str]) -> int:
        """Count the required roles for which a row has a column's name.

        Args:
            header: The cells of a row that may be the header.

        Returns:
            How many of image, attribute and object it names, from 0 to 3.
        """
        mapped = self._mapped_names(header)
        return sum(bool(_matching_columns(role, header, mapped)) for role in REQUIRED_ROLES)

    def locate(self, header: Sequence[str], location: str) -> dict[str, int]:
        """Find the column of each role in a table's header.

        Args:
            header: The columns' names.
            location: The header's file and line, for messages.

        Returns:
            Each role's index in the header. An optional role with no column is left out.

        Raises:
            NoHeaderError: If a required column is missing, or one that the user named.
            InputError: If two columns fit one role, one column has two roles, or an attribute
                column's name is repeated or reserved.
        """
        _check_attribute_names(self.attribute_names(header))
        mapped = self._mapped_names(header)
        roles = {}
        for role in _USUAL_NAMES | mapped:
            matches = _matching_columns(role, header, mapped)
            base_role = role.split()[0]  # The user knows "attribute 2" only as "attribute".
            hint = _MAP_HINT.format(base_role)
            if len(matches) > 1:
                names = " and ".join(repr(header[index]) for index in matches)
                raise InputError(
                    f"{location}: the columns {names} could each be the {base_role}. "
                    f"Rename one, or choose with {hint}."
                )
            has_codes = role == "split" and bool(self.split_codes)
            if matches:
                roles[role] = matches[0]
            elif role in REQUIRED_ROLES or mapped.get(role) or has_codes:
                present = ", ".join(repr(name[:40]) for name in header[:20]) or "nothing"
                raise NoHeaderError(
                    f"{location}: no column {mapped.get(role, role)!r} in the header, which has "
                    f"{present}. Give a column that name, or choose one with {hint}."
                )
        if len(set(roles.values())) < len(roles):
            raise FieldError("columns", "columns gives one column two roles. Map each only once.")
        return roles

    @property
    def wants_new_split(self) -> bool:
        """Whether the user mapped "split" to no column, which asks for a new split."""
        return self._names_by_role.get("split") == ""

    def _mapped_names(self, header: Sequence[str]) -> dict[str, str]:
        """Return the user's column name for each mapped role, with a role for each attribute."""
        mapped = dict(self._names_by_role)
        for number, name in enumerate(self.attribute_names(header), start=1):
            role = "attribute" if number == 1 else f"attribute {number}"
            mapped[role] = name
        return mapped


def _parse_split_codes(mapped: Mapping[str, Any], split_names: Sequence[str]) -> dict[str, str]:
    """Return the split of each code, from entries such as `train: "0,1"` or `train: [0, 1]`."""
    assignments = set()
    for split in split_names:
        if split in mapped:
            codes = "" if mapped[split] is None else str(mapped[split])
            for code in codes.split(","):
                assignments.add((code.strip(" []'").lower().removesuffix(".0"), split))
    split_by_code = dict(assignments)
    conflicts = assignments - set(split_by_code.items())
    if conflicts:
        code, _ = min(conflicts)
        raise FieldError("columns", f"columns gives {code!r} to two splits. Keep one.")
    return split_by_code


def attribute_column_indices(roles: Mapping[str, int]) -> list[int]:
    """Return where a table's attribute columns are.

    Args:
        roles: Each role's index in the header, from `locate`.

    Returns:
        The attribute columns' indices, in the order in which the user named them.
    """
    return [index for role, index in roles.items() if role.startswith("attribute")]


def _check_attribute_names(names: Sequence[str]) -> None:
    """Refuse a name that is empty or repeated or, among several, reserved."""
    keys = [_normalise_name(name) or name for name in names]
    for name, key in zip(names, keys, strict=True):
        if keys.count(key) > 1 or not name:
            cause = f"the column {name!r} twice" if name else "a column with no name"
            raise FieldError("columns", f"columns gives attribute {cause}. Name each once.")
        if len(names) > 1 and key in _RESERVED_NAMES:
            raise FieldError(
                "columns", f"an attribute column cannot be named {name!r}. Rename the column."
            )


def name_clash_errors(column_names: Sequence[str]) -> Iterator[str]:
    """Find attribute columns that are named like a column that we derive from another label.

    Beside a column `rust`, for example, our tables have `rust_probability` and `predicted_rust`.

    Args:
        column_names: The attribute columns' names.

    Yields:
        An error message for each name that clashes.
    """
    derived = set()
    for label in (*column_names, "object"):
        derived |= {f"{label}_probability", f"predicted_{label}", f"suggested_{label}"}
    for name in derived.intersection(column_names):
        yield f"the attribute column {name!r} is named like a column of our answers. Rename it."


def _matching_columns(role: str, header: Sequence[str], mapped: Mapping[str, str]) -> list[int]:
    """Return the indices of the columns that fit a role best, of which there should be one."""
    keys = [_normalise_name(name) for name in header]
    if role in mapped:
        if not mapped[role]:
            return []
        exact = [index for index, name in enumerate(header) if name == mapped[role]]
        mapped_key = _normalise_name(mapped[role])
        similar = [index for index, key in enumerate(keys) if key and key == mapped_key]
        return exact or similar
    taken = {_normalise_name(name) for name in mapped.values()}
    for usual_names in _USUAL_NAMES[role]:
        available = set(usual_names.split()) - taken
        matches = [index for index, key in enumerate(keys) if key in available]
        if matches:
            return matches
    return []


def _normalise_name(name: str) -> str:
    """Keep only a name's letters and digits, in lower case."""
    return re.sub(r"[\W_]+", "", name).casefold()
