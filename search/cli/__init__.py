"""The `protoprop` command. Each subcommand imports what it needs when it runs."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from protoprop import __version__
from protoprop.support.errors import InputError
from search.cli import compare, data, model, predict, runs
from search.cli.long_errors import shortened
from search.errors import (
    Interrupted,
    SearchError,
    interruptible,
    refuse_windows,
    translate_os_errors,
)
from search.privacy import redact, silence_telemetry

app = typer.Typer(
    help="Find the best compositional zero-shot model for your data, and test it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(runs.search, runs.status, runs.test, runs.sweep, runs.refit, runs.report),
    *(model.train, predict.predict, model.evaluate, model.export),
    *(compare.compare, compare.ablate, compare.splits),
):
    app.command()(command)
app.add_typer(data.app, name="data")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"protoprop-search {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Take the options that stand before any command."""


def main(arguments: Sequence[str] | None = None) -> None:
    silence_telemetry()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the locale
    try:
        refuse_windows()
        with interruptible(), translate_os_errors():
            app(arguments, prog_name="protoprop")
    except InputError as error:
        _leave(f"Error: {error}", 2)
    except SearchError as error:
        _leave(f"Error: {error}", 1)
    except Interrupted as signal:
        _leave(f"Stopped by {signal}. Run the same command to go on.", signal.exit_status)


def _leave(message: str, status: int) -> NoReturn:
    print(shortened(redact(message)), file=sys.stderr)
    sys.exit(status)
