"""Printing lines and the report's tables on the terminal."""

import typer
from rich import box, table
from rich.console import Console
from rich.text import Text

from search.privacy import redact
from search.report.tables import Table


def plain_console() -> Console:
    """Return a Rich console that prints names and paths as they are, with no markup or emoji."""
    return Console(highlight=False, markup=False, emoji=False)


def to_rich_table(source: Table) -> table.Table:
    """Convert one of the report's tables to one that a Rich console can print.

    Args:
        source: The table. Its bold cells are not marked.

    Returns:
        The Rich table, with its numeric columns aligned to the right.
    """
    rich_table = table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for title, is_numeric in zip(source.header, source.numeric, strict=True):
        rich_table.add_column(Text(title), justify="right" if is_numeric else "left")
    for row in source.rows:
        rich_table.add_row(*map(Text, row))
    return rich_table


def say(*lines: object) -> None:
    """Print to standard output, with any credentials masked.

    Args:
        *lines: What to print, each on a line of its own. With none, nothing is printed.
    """
    for line in lines:
        typer.echo(redact(str(line)))


def say_labelled(label: str, text: str) -> None:
    """Print a line whose text begins in the same column as that of the other labelled lines.

    Args:
        label: A short word such as "Winner", which gets a colon.
        text: The rest of the line.
    """
    say(f"{label + ':':<10}{text}")
