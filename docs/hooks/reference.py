"""The MkDocs hook that generates the references of the commands, the settings and the keys.

A page asks for one with a line such as `<!-- generated: settings -->`. Names, types, bounds and
defaults come from the declarations, and descriptions from `Args:` in the classes' docstrings or
from the flags' help. A key without a description is a warning, which fails the strict build.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import griffe
from mkdocs.plugins import get_plugin_logger
from typer.main import get_command

from protoprop.settings import METHOD_SETTINGS, METHODS, DataConfig, Settings
from protoprop.settings.shared import SharedSettings
from search.cli import app
from search.space import Space
from search.space.sections import Section

log = get_plugin_logger(__name__)

_MARKER = re.compile(r"^<!-- generated: ([\w ]+) -->$", re.MULTILINE)
# A run stores some fields of `Space` that no file may give. Their descriptions begin like this.
_INTERNAL_FIELD = "Not a key of a file."
_TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "text", dict: "mapping"}
_BOUND_SIGNS = {"low": "≥", "above": ">", "high": "≤", "below": "<"}


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace each marker in a page with the reference that it names."""
    return _MARKER.sub(lambda match: "\n\n".join(GENERATORS[match[1]]()), markdown)


def commands() -> Iterator[str]:
    """Yield a section for each command, with its usage and its flags."""
    for path, command in _leaf_commands(get_command(app), "protoprop"):
        context = command.context_class(command, info_name=path)
        yield f"## {path.removeprefix('protoprop ')}"
        yield inspect.cleandoc(command.help)
        usage = _plain_usage(" ".join(command.collect_usage_pieces(context)))
        yield f"```text\n{path} {usage}\n```"
        rows = [_flag_row(parameter, context) for parameter in command.params]
        yield _table(["Argument", "Default", "Meaning"], rows)


def settings() -> Iterator[str]:
    """Yield the tables of the shared settings, the methods' own, and which method reads what."""
    shared = SharedSettings.field_names()
    yield "## Shared settings"
    yield "Every method reads these, apart from the [exceptions](#which-method-reads-what) below."
    yield _field_table(SharedSettings, [name for name in shared if name not in METHOD_SETTINGS])
    yield "## Opt-in settings"
    yield "These apply to the methods that list them in `reads`."
    yield _field_table(SharedSettings, [name for name in shared if name in METHOD_SETTINGS])

    yield "## Settings of single methods"
    for readers, names in _own_settings_by_readers().items():
        yield f"### {', '.join(readers)}"
        yield _field_table(METHODS[readers[0]].options, names)

    yield "## Which method reads what"
    rows = [
        [f"`{name}`", _names(method.reads), _names(method.ignored_settings)]
        for name, method in METHODS.items()
    ]
    yield _table(["`model`", "Also reads", "Shared settings that it ignores"], rows)


def data_keys() -> Iterator[str]:
    """Yield the table of the keys under `data`."""
    yield _field_table(DataConfig, DataConfig.field_names())


def space_keys() -> Iterator[str]:
    """Yield the table of a space file's keys, with those of its sections as dotted names."""
    yield _table(["Key", "Default", "Meaning"], _space_rows(Space))


GENERATORS: dict[str, Callable[[], Iterator[str]]] = {
    "commands": commands,
    "settings": settings,
    "data keys": data_keys,
    "space keys": space_keys,
}


def _leaf_commands(command: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield path, command
        return
    for name, subcommand in command.commands.items():
        yield from _leaf_commands(subcommand, f"{path} {name}")


def _flag_row(parameter: Any, context: Any) -> list[str]:
    usage, _ = parameter.get_help_record(context)
    is_switch = getattr(parameter, "is_flag", False)
    default = "required" if parameter.required else ""
    if not is_switch and parameter.default is not None:
        default = _value(parameter.default)
    return [f"`{_plain_usage(usage)}`", default, parameter.help or ""]


def _plain_usage(usage: str) -> str:
    """Remove the braces that Typer puts around a required argument."""
    return re.sub(r"[{}]", "", usage).replace("......", "...")


def _own_settings_by_readers() -> dict[tuple[str, ...], list[str]]:
    """Group the settings that options classes declare by the methods that read them."""
    grouped: dict[tuple[str, ...], list[str]] = {}
    for name in Settings.field_names():
        if name not in SharedSettings.field_names():
            readers = tuple(key for key, method in METHODS.items() if name in method.reads)
            grouped.setdefault(readers, []).append(name)
    method_order = list(METHODS)
    return dict(sorted(grouped.items(), key=lambda item: method_order.index(item[0][0])))


def _field_table(documented: type, names: Iterable[str]) -> str:
    """Return a row for each named field of `DataConfig` or `Settings`."""
    declared = DataConfig if documented is DataConfig else Settings
    fields = {field.name: field for field in dataclasses.fields(declared)}
    hints = get_type_hints(declared)
    rows = []
    for name in names:
        field = fields[name]
        default = field.default if field.default is not dataclasses.MISSING else {}
        allowed = _allowed_values(declared.field_type(name), field)
        if NoneType in get_args(hints[name]):
            allowed += ", or `null`"
        rows.append([f"`{name}`", _value(default), allowed, _description(documented, name)])
    return _table(["Name", "Default", "Values", "Meaning"], rows)


def _allowed_values(kind: Any, field: dataclasses.Field[Any]) -> str:
    if get_origin(kind) is Literal:
        return ", ".join(map(_value, get_args(kind)))
    bounds = [f"{_BOUND_SIGNS[name]}&nbsp;{bound:g}" for name, bound in field.metadata.items()]
    return " ".join([_TYPE_NAMES[get_origin(kind) or kind], " and ".join(bounds)]).strip()


def _space_rows(section: type[Section], prefix: str = "") -> Iterator[list[str]]:
    for name, field in section.model_fields.items():
        key, meaning = prefix + name, _description(section, name)
        if meaning.startswith(_INTERNAL_FIELD):
            continue
        if isinstance(field.default, Section):
            yield [f"**`{key}`**", "", meaning]
            yield from _space_rows(type(field.default), f"{key}.")
        else:
            has_default = not field.is_required() and field.default_factory is None
            yield [f"`{key}`", _value(field.default) if has_default else "", meaning]


def _description(cls: type, name: str) -> str:
    """Return a name's entry under `Args:` in the docstring of a class or of one of its bases."""
    for base in cls.__mro__:
        docstring = griffe.Docstring(base.__doc__ or "")
        for section in griffe.parse_google(docstring, warnings=False):
            if section.kind is griffe.DocstringSectionKind.parameters:
                for argument in section.value:
                    if argument.name == name:
                        return re.sub(r"\bNone\b", "`null`", argument.description)
    log.warning(f"{cls.__module__}.{cls.__name__}: describe {name} under Args: in the docstring.")
    return ""


def _value(value: object) -> str:
    """Return a value as a space file spells it."""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for cells in [header, ["---"] * len(header), *rows]:
        lines.append("| " + " | ".join(" ".join(cell.split()) for cell in cells) + " |")
    return "\n".join(lines)
