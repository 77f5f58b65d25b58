"""The reports' tables and notices, as printed."""

import typer
from rich import box, table
from rich.console import Console
from rich.text import Text

from search.privacy import redact
from search.report.tables import Table


def plain_console() -> Console:
    """Prints names and paths as they are, whatever brackets they hold."""
    return Console(highlight=False, markup=False, emoji=False)


def drawn(source: Table) -> table.Table:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for title, numeric in zip(source.header, source.numeric, strict=True):
        grid.add_column(Text(title), justify="right" if numeric else "left")
    for row in source.rows:
        grid.add_row(*map(Text, row))
    return grid


def say(*lines: object) -> None:
    for line in lines:
        typer.echo(redact(str(line)))


def say_labelled(label: str, text: str) -> None:
    """Print a line whose text begins in the same column as that of the other labelled lines."""
    say(f"{label + ':':<10}{text}")
