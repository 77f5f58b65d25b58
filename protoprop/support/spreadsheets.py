"""Keeps text from being run as a formula by a spreadsheet that opens one of our CSV files."""

import re

_STARTS_A_FORMULA = "=", "+", "-", "@"
NUMBER = r"[-+]?\d[\d,]*\.?\d*(e[-+]?\d+)?"


def as_text_cell(cell: str) -> str:
    """Return the cell, after an apostrophe if it starts like a formula and is not a number."""
    return f"'{cell}" if _is_formula(cell) else cell


def as_path_cell(path: str) -> str:
    """Return the same for a path, which a leading `./` leaves usable."""
    return f"./{path}" if _is_formula(path) else path


def from_text_cell(cell: str) -> str:
    """Undo `as_text_cell`."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    return cell.lstrip().startswith(_STARTS_A_FORMULA) and not re.fullmatch(NUMBER, cell)
