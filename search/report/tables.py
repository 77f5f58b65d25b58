"""Tables of text, written as Markdown, LaTeX and CSV so that no label is taken for markup."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from protoprop.support.files import atomic_write
from protoprop.support.tables import NUMBER_PATTERN, as_text_cell
from search.report.text import capitalised, metric_name

# This fills a cell that has no value.
MISSING = "–"

_NUMERIC_CELL = re.compile(rf"{NUMBER_PATTERN}( ± {NUMBER_PATTERN})?")
# An underscore between letters or digits is plain text already, as in batch_size.
_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        # At the start of a row, these two would be read as arguments of the \\ before them.
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "−": "$-$",
        "–": r"\textendash{}",
        "λ": r"$\lambda$",
        "σ": r"$\sigma$",
    }
)


def percent(mean: float, error: float | None = None) -> str:
    """Format a fraction in percent as the paper does, with one decimal place and no "%".

    Args:
        mean: The fraction.
        error: Its standard error as a fraction, if it has one.

    Returns:
        Text such as "96.7 ± 0.7", or "96.7" with no standard error.
    """
    if error is None:
        return f"{100 * mean:.1f}"
    return f"{100 * mean:.1f} ± {100 * error:.1f}"


def signed_points(difference: float) -> str:
    """Format a difference of two fractions in percentage points, always with its sign.

    Args:
        difference: The difference, as a fraction.

    Returns:
        Text such as "+1.2" or "−0.4", with a typographic minus.
    """
    return f"{100 * difference:+.1f}".replace("-", "−")


def metric_text(metrics: Mapping[str, Any], key: str) -> str:
    """Format one metric in percent, with its standard error if that is known.

    Args:
        metrics: Fractions by key. A metric's standard error is under `<key>_se`.
        key: The metric, such as "hm".

    Returns:
        Text such as "96.7 ± 0.7", or a dash if the metric is missing.
    """
    return percent(metrics[key], metrics.get(f"{key}_se")) if key in metrics else MISSING


def metric_cells(
    metrics: Mapping[str, Any], keys: Iterable[str], split: str = ""
) -> dict[str, str]:
    """Format several metrics as the cells of a table's row.

    Args:
        metrics: Fractions by key, as for `metric_text`.
        keys: The metrics to show.
        split: A word to put before each title, such as "test".

    Returns:
        Each metric's text by its title, such as `{"Test HM": "96.7 ± 0.7"}`.
    """
    cells = {}
    for key in keys:
        title = capitalised(f"{split} {metric_name(key)}".strip())
        cells[title] = metric_text(metrics, key)
    return cells


@dataclass(frozen=True)
class Table:
    """A table whose cells are text.

    Args:
        header: The titles of the columns.
        rows: The cells of each row.
        bold: The (row, column) of each cell to set in bold, in every format but CSV. Row 0 is the
            first below the header.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    bold: frozenset[tuple[int, int]] = frozenset()

    @classmethod
    def of(cls, records: Iterable[Mapping[str, object]]) -> "Table":
        """Make a table from rows that map column titles to values.

        Args:
            records: The rows, which must all have the same keys in the same order.

        Returns:
            The table, with each value converted by `str`.
        """
        rows = list(records)
        header = list(rows[0]) if rows else []
        return cls(header, [list(map(str, row.values())) for row in rows])

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds only numbers. The first, which names the rows, never counts."""
        return [
            column > 0 and all(_is_numeric_or_missing(row[column]) for row in self.rows)
            for column in range(len(self.header))
        ]

    def to_markdown(self) -> str:
        """Return the table as Markdown, with its numeric columns aligned to the right."""
        header, *rows = self._escaped_rows(as_markdown, bold_format="**{}**")
        rule = ["---:" if is_numeric else "---" for is_numeric in self.numeric]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def to_latex(self) -> str:
        """Return the table as a LaTeX `tabular`, which needs the booktabs package."""
        escaped_rows = self._escaped_rows(_as_latex, bold_format=r"\textbf{{{}}}")
        header, *rows = (" & ".join(row) + r" \\" for row in escaped_rows)
        alignment = "".join("r" if is_numeric else "l" for is_numeric in self.numeric)
        top = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
        return "\n".join([*top, *rows, r"\bottomrule", r"\end{tabular}", ""])

    def to_csv(self) -> str:
        """Return the table as CSV, in which a spreadsheet takes no cell for a formula."""
        text = io.StringIO()
        csv.writer(text).writerows(map(as_text_cell, row) for row in (self.header, *self.rows))
        return text.getvalue()

    def save(self, folder: Path, name: str) -> None:
        """Write the table as `.md`, `.tex` and `.csv` files.

        A table with no rows removes those files instead, so that none is left from an earlier one.

        Args:
            folder: The folder to write to.
            name: The files' name without a suffix.
        """
        # Without the byte-order mark, Excel garbles "±".
        texts = {"md": self.to_markdown(), "tex": self.to_latex(), "csv": f"\ufeff{self.to_csv()}"}
        for suffix, text in texts.items():
            write_or_remove(folder / f"{name}.{suffix}", text if self.rows else None)

    def _escaped_rows(self, escape: Callable[[str], str], bold_format: str) -> list[list[str]]:
        """Return the header and then each row, with the cells escaped and the bold ones marked."""
        escaped_rows = []
        for row_index, row in enumerate((self.header, *self.rows), start=-1):
            cells = []
            for column_index, cell in enumerate(row):
                is_bold = (row_index, column_index) in self.bold
                cells.append(bold_format.format(escape(cell)) if is_bold else escape(cell))
            escaped_rows.append(cells)
        return escaped_rows


def write_or_remove(path: Path, text: str | None) -> None:
    """Replace a text file atomically, or remove it.

    Args:
        path: The file.
        text: Its new content, which is written as UTF-8. None removes the file if it exists.
    """
    if text is None:
        path.unlink(missing_ok=True)
        return
    with atomic_write(path) as scratch:
        scratch.write_bytes(text.encode(errors="backslashreplace"))


def as_markdown(cell: str) -> str:
    """Escape text so that Markdown shows it as it is.

    Args:
        cell: Any text.

    Returns:
        The text on one line, with a backslash before each character that would be markup.
    """
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", _one_line(cell))


def _as_latex(cell: str) -> str:
    # Two hyphens would be set as one dash.
    return re.sub("-(?=-)", "-{}", _one_line(cell).translate(_LATEX_ESCAPES))


def _one_line(cell: str) -> str:
    return " ".join(cell.split())


def _is_numeric_or_missing(cell: str) -> bool:
    return cell == MISSING or _NUMERIC_CELL.fullmatch(cell) is not None
