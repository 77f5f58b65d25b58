"""Tables of text, and how to write them so that no label is taken for markup or a formula."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from protoprop.support.files import atomic_write
from protoprop.support.tables import NUMBER, as_text_cell
from search.report.text import capitalised, metric_name

MISSING = "–"

_FIGURE = re.compile(rf"{NUMBER}( ± {NUMBER})?")
# An underscore between letters or digits is plain text already, as in batch_size.
_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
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
    """Fractions as the paper prints them: "96.7 ± 0.7", or "96.7" with no standard error."""
    return f"{100 * mean:.1f}" + ("" if error is None else f" ± {100 * error:.1f}")


def points(difference: float, error: float | None = None) -> str:
    """Such as "+1.2 ± 0.7"."""
    spread = "" if error is None else f" ± {100 * error:.1f}"
    return f"{100 * difference:+.1f}{spread}".replace("-", "−")


def metric_text(metrics: Mapping[str, Any], key: str) -> str:
    """One metric of `ranking.mean_and_error`, in percent."""
    return percent(metrics[key], metrics.get(f"{key}_se")) if key in metrics else MISSING


def measures(metrics: Mapping[str, Any], keys: Iterable[str], side: str = "") -> dict[str, str]:
    """A row's cells for these metrics, by their titles. side: such as "test"."""
    return {capitalised(f"{side} {metric_name(k)}".strip()): metric_text(metrics, k) for k in keys}


@dataclass(frozen=True)
class Table:
    """bold: the (row, column) of each cell that stands out, in all formats but CSV."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    bold: frozenset[tuple[int, int]] = frozenset()

    @classmethod
    def of(cls, records: Iterable[Mapping[str, object]]) -> "Table":
        """From rows that each name their columns."""
        rows = list(records)
        return cls(list(rows[0]) if rows else [], [list(map(str, row.values())) for row in rows])

    @property
    def numeric(self) -> list[bool]:
        """Which columns hold only figures, and so align to the right. The first names the rows."""
        return [
            column > 0
            and all(row[column] == MISSING or _FIGURE.fullmatch(row[column]) for row in self.rows)
            for column in range(len(self.header))
        ]

    def to_markdown(self) -> str:
        header, *rows = self._cells(as_markdown, "**{}**")
        rule = ["---:" if numeric else "---" for numeric in self.numeric]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def to_latex(self) -> str:
        """A `tabular` for the booktabs package."""
        header, *rows = (" & ".join(row) + r" \\" for row in self._cells(_latex, r"\textbf{{{}}}"))
        columns = "".join("r" if numeric else "l" for numeric in self.numeric)
        top = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"]
        return "\n".join([*top, *rows, r"\bottomrule", r"\end{tabular}", ""])

    def to_csv(self) -> str:
        text = io.StringIO()
        csv.writer(text).writerows(map(as_text_cell, row) for row in (self.header, *self.rows))
        return text.getvalue()

    def save(self, folder: Path, name: str) -> None:
        """Writes `name`.md, .tex and .csv. With no rows, it removes those of an earlier table."""
        # Without the byte-order mark, Excel garbles "±".
        texts = {"md": self.to_markdown(), "tex": self.to_latex(), "csv": f"\ufeff{self.to_csv()}"}
        for suffix, text in texts.items():
            store(folder / f"{name}.{suffix}", text if self.rows else None)

    def _cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        return [
            [(bold if (y, x) in self.bold else "{}").format(escape(c)) for x, c in enumerate(row)]
            for y, row in enumerate((self.header, *self.rows), start=-1)
        ]


def store(path: Path, text: str | None) -> None:
    """Replaces the file whole, or with None removes it."""
    if text is None:
        path.unlink(missing_ok=True)
        return
    with atomic_write(path) as scratch:
        scratch.write_bytes(text.encode(errors="backslashreplace"))


def _one_line(cell: str) -> str:
    return " ".join(cell.split())


def as_markdown(cell: str) -> str:
    """Return the text on one line, escaped so that Markdown shows it as it is."""
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", _one_line(cell))


def _latex(cell: str) -> str:
    # Two hyphens would be set as one dash.
    return re.sub("-(?=-)", "-{}", _one_line(cell).translate(_LATEX))
