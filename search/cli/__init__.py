"""The `protoprop` command.

Each subcommand imports what it needs only when it runs, so that `--help` and the light commands
start quickly. A subcommand's docstring is its help text.
"""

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
    help="Find the best compositional zero-shot model for your data, and test it.\n\n"
    "Every command exits with 0 when done, 2 on bad input, 1 when it failed, and 128 plus the "
    "signal's number when it was interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    runs.search,
    runs.status,
    runs.test,
    runs.sweep,
    runs.refit,
    runs.report,
    model.train,
    predict.predict,
    model.evaluate,
    model.export,
    compare.compare,
    compare.ablate,
    compare.splits,
):
    app.command()(command)
app.add_typer(data.app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"protoprop-search {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Take the options that stand before any command."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `protoprop` command, and exit the process with its status.

    An expected error is printed to standard error with no traceback. The status is 2 for bad
    input, 1 for a search that cannot go on, and 128 plus the signal's number for an interrupt.

    Args:
        arguments: The command line after the program's name. By default it is that of `sys.argv`.
    """
    silence_telemetry()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label may have characters that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        refuse_windows()
        with interruptible(), translate_os_errors():
            app(arguments, prog_name="protoprop")
    except InputError as error:
        _exit_with(f"Error: {error}", 2)
    except SearchError as error:
        _exit_with(f"Error: {error}", 1)
    except Interrupted as signal:
        _exit_with(f"Stopped by {signal}. Run the same command to go on.", signal.exit_status)


def _exit_with(message: str, status: int) -> NoReturn:
    print(shortened(redact(message)), file=sys.stderr)
    sys.exit(status)
