"""The flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from protoprop.support.errors import FieldError

if TYPE_CHECKING:
    from search.space.overrides import Override
    from search.state.invocation import Invocation

SpaceFile = Annotated[
    str,
    typer.Option(
        "--space",
        metavar="FILE",
        help="A space file, or a shipped one: custom, custom-language, aoclevr, cgqa, utzappos, "
        "or utzappos- with authors, laptop, best, compare or language.",
    ),
]
Data = Annotated[str | None, typer.Option(metavar="PATH", help="Replaces data.root.")]
Column = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=NAME",
        help="The table's column for image, attribute (or several: A,B), object, split or group "
        "(no NAME: none), or the split column's values for train, val, test or unused.",
    ),
]
Separator = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Between an attribute's values, if a cell may hold several."),
]
Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Of a table's text or an archive's names, such as cp1251."),
]
Missing = Annotated[
    Literal["error", "skip"] | None,
    typer.Option(help="skip leaves out the rows whose image is gone, which are an error."),
]
Out = Annotated[
    Path | None, typer.Option(metavar="RUN", help="The run's folder, in runs/ by default.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="A dotted key (data.image_size=64), or a parameter to fix (epochs=2).",
    ),
]
Budget = Annotated[
    str | None,
    typer.Option(metavar="N|TIME", help="All that it may spend: full trainings, or such as 6h."),
]
Address = Annotated[
    str | None,
    typer.Option(metavar="RAY", help="A Ray cluster: auto or HOST:PORT. local for none."),
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A search's folder.")]
ModelFolder = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A run, or its best/ or refit/ folder.")
]
TrialNumber = Annotated[
    int | None,
    typer.Option(
        "--trial",
        metavar="N",
        help="Use that trial of the run, which is trained again if its weights were not kept.",
    ),
]
Details = Annotated[bool, typer.Option("--details", help="Print the further tables too.")]
Moved = Annotated[
    str | None, typer.Option(metavar="PATH", help="Where the data is now, if it has moved.")
]
World = Annotated[
    Literal["closed", "open"] | None,
    typer.Option(
        help="Rank the pairs that the data lists, or every attribute × object. By default the "
        "model's own: open for your own data."
    ),
]
NewShare = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="The share of images expected to show an untrained pair."),
]
AddAttribute = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="One that was never trained; with several groups, GROUP=NAME."
    ),
]
AddObject = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="One that was never trained.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the code of a method that the folder holds.")
]


def read_overrides(texts: Overrides, column: Column, **data_flags: str | None) -> list["Override"]:
    """Parse `--set`, and add each data flag that was given, such as `--encoding`, as `data.KEY`."""
    from search.space.overrides import as_overrides

    keys = {f"data.{key}": value for key, value in data_flags.items() if value}
    keys |= {f"data.columns.{role}": name for role, name in column_roles(column).items()}
    return [*as_overrides(texts or ()), *as_overrides(keys)]


def column_roles(mappings: Column) -> dict[str, str]:
    columns: dict[str, str] = {}
    for mapping in mappings or []:
        role, equals, name = map(str.strip, mapping.partition("="))
        if not equals:
            raise FieldError("columns", f"{mapping!r} has no '='. Write it like attribute=finish.")
        more = role == "attribute" and role in columns
        columns[role] = f"{columns[role]},{name}" if more else name
    return columns


def invocation_of(context: typer.Context) -> "Invocation":
    """Return the running command with the arguments that it was given."""
    from search.state.invocation import POSITIONAL, Invocation

    arguments = {}
    for parameter in context.command.params:
        name, flag = str(parameter.name), parameter.opts[0]
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            key = flag.removeprefix("--") if flag.startswith("--") else POSITIONAL
            arguments[key] = context.params[name]
    return Invocation.of(str(context.info_name), arguments)


def chosen_model(model: Path, trial: int | None, trust_code: bool) -> Path:
    """Return the folder of the model that MODEL and `--trial` name."""
    if trial is None:
        return model
    from search.api.runs import open_run

    return open_run(model, trust_code).trial_folder(trial)
