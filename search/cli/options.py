"""The flags and arguments that several commands share, and the functions that read them."""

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
        help="A space file, or the name of a shipped space: custom, custom-language, aoclevr, "
        "cgqa, utzappos, or utzappos- followed by authors, laptop, best, compare or language.",
    ),
]
Data = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        help="A table, folder or archive of labelled images, in place of the file's data.root.",
    ),
]
Column = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=NAME",
        help="Name the table's column for a role: image, attribute (or several, as A,B), object, "
        "split or group. An empty NAME means that it has none. The roles train, val, test and "
        "unused name the split column's values instead. Can be repeated.",
    ),
]
Separator = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT", help="The text between an attribute's values, if a cell may hold several."
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The encoding of a table's text or an archive's file names, such as cp1251, if it is "
        "not Unicode.",
    ),
]
Missing = Annotated[
    Literal["error", "skip"] | None,
    typer.Option(
        help="What to do with a row whose image file is missing. It is an error unless skip "
        "leaves such rows out."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change the space: set a dotted key (data.image_size=64), fix a setting (epochs=2), "
        "or search it over a list ('epochs=[2, 4]'). Can be repeated.",
    ),
]
Address = Annotated[
    str | None,
    typer.Option(
        metavar="RAY",
        help="The Ray cluster to run on, as auto or HOST:PORT. local uses this machine even if "
        "RAY_ADDRESS is set or this is a Ray job.",
    ),
]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Train the trials that failed again.")
]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A search's folder.")]
ModelFolder = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="A search's folder, which stands for its best/, or a model's own folder such as "
        "best/ or refit/.",
    ),
]
TrialNumber = Annotated[
    int | None,
    typer.Option(
        "--trial",
        metavar="N",
        help="Use this trial of the run in place of the final model. If its weights were not "
        "kept, it is trained again first.",
    ),
]
MovedData = Annotated[
    str | None, typer.Option(metavar="PATH", help="Where the run's data is now, if it has moved.")
]
World = Annotated[
    Literal["closed", "open"] | None,
    typer.Option(
        help="The pairs to choose among: those that the data lists (closed), or every attribute × "
        "object (open). The default is the model's own world, which is open for your own data."
    ),
]
NewShare = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        help="The fraction of images that you expect to show a pair that was never trained on. "
        "For a model of your own data, the default is the fraction in your table.",
    ),
]
AddAttribute = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Add an attribute that was never trained on, to a model that uses language. With "
        "several attribute columns, write COLUMN=NAME. Can be repeated.",
    ),
]
AddObject = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Add an object that was never trained on, to a model that uses language. Can be "
        "repeated.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code",
        help="Allow the code of a user's method that is stored with the run or model to be run.",
    ),
]


def read_overrides(
    assignments: Overrides, column: Column, **data_flags: str | None
) -> list["Override"]:
    """Turn `--set` and the flags about the data into overrides.

    Args:
        assignments: The `KEY=VALUE` of each `--set`, or None if there is none.
        column: The `ROLE=NAME` of each `--column`, which becomes `data.columns.ROLE`.
        **data_flags: Flags such as `encoding`. Each that was given becomes `data.<flag>`.

    Returns:
        The overrides. Those of `--set` come first, so the other flags take precedence.

    Raises:
        InputError: A `--set` or a `--column` is malformed.
    """
    from search.space.overrides import as_overrides

    data_keys = {f"data.{key}": value for key, value in data_flags.items() if value}
    data_keys |= {f"data.columns.{role}": name for role, name in column_roles(column).items()}
    return [*as_overrides(assignments or ()), *as_overrides(data_keys)]


def column_roles(mappings: Column) -> dict[str, str]:
    """Parse the `--column` flags.

    Args:
        mappings: Each flag's `ROLE=NAME`, or None if there is none.

    Returns:
        The name for each role. Several flags for `attribute` are joined with commas, and for any
        other role the last one counts.

    Raises:
        FieldError: A flag has no "=".
    """
    columns: dict[str, str] = {}
    for mapping in mappings or []:
        role, equals, name = map(str.strip, mapping.partition("="))
        if not equals:
            raise FieldError("columns", f"{mapping!r} has no '='. Write it like attribute=finish.")
        if role == "attribute" and role in columns:
            columns[role] += f",{name}"
        else:
            columns[role] = name
    return columns


def invocation_of(context: typer.Context) -> "Invocation":
    """Record the running command, so that a run can later say how to resume it.

    Args:
        context: The command's context.

    Returns:
        Its name, and the arguments that were typed on the command line, without the defaults.
    """
    from search.state.invocation import POSITIONAL, Invocation

    arguments = {}
    for parameter in context.command.params:
        name = str(parameter.name)
        flag = parameter.opts[0]
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            key = flag.removeprefix("--") if flag.startswith("--") else POSITIONAL
            arguments[key] = context.params[name]
    return Invocation.from_arguments(str(context.info_name), arguments)


def resolve_model_folder(model: Path, trial: int | None, trust_code: bool) -> Path:
    """Return the folder of the model that the argument MODEL and `--trial` name.

    Args:
        model: A run's folder or a model's.
        trial: A trial of that run, or None. It is written as a model unless that has been done,
            which may mean training it again.
        trust_code: Whether the code of a method that the run holds may run.

    Returns:
        `model` itself, or with a trial its `trials/N`.
    """
    if trial is None:
        return model
    from search.api.runs import open_run

    return open_run(model, trust_code).trial_folder(trial)
