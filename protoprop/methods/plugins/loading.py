"""Finding and running a researcher's own method. docs/methods.md is the manual."""

import linecache
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import metadata, util
from pathlib import Path
from types import ModuleType
from typing import Any

from protoprop.methods.plugins.modules import CarriedModules, modules_to_carry
from protoprop.settings import METHOD_SETTINGS, METHODS, Settings
from protoprop.settings.combined import BUILT_IN_OPTIONS
from protoprop.settings.plugins import Plugin, options_of
from protoprop.support.errors import FieldError, InputError, did_you_mean
from protoprop.support.hashing import checksum

ENTRY_POINTS = "protoprop.methods"


def find_plugin(name: str, folders: Sequence[Path]) -> Plugin:
    """Runs the code that `name` means, to learn its settings.

    name: FILE.py:Class, with FILE under one of `folders`; or an entry point's.
    """
    file, _, member = name.rpartition(":")
    package = ""
    if file.endswith(".py"):
        paths = [folder / Path(file).expanduser() for folder in folders]
        path = next((path for path in paths if path.is_file()), None)
        if path is None:
            raise FieldError("model", f"model: there is no file {paths[0].absolute()}.")
    else:
        path, member, package = _installed(name)
    try:
        source = util.decode_source(path.read_bytes())
    except (OSError, SyntaxError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read as Python ({error}). Save it as UTF-8.") from None
    plugin = Plugin(name, member, path.name, source, package)
    cls = model_class(plugin)
    with translate_plugin_errors(plugin, at=cls):
        # After it has run, as it may itself put its modules' folder on the path.
        return replace(_with_declarations(plugin, cls), modules=modules_to_carry(plugin))


def names_code(name: str) -> bool:
    """Whether `find_plugin` would run any."""
    return ".py:" in name or name in metadata.entry_points(group=ENTRY_POINTS).names


def model_class(plugin: Plugin) -> Any:
    from protoprop.methods.base import Model

    module = _run(plugin.file, plugin.source, plugin.package, plugin.modules)
    models = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Model) and value is not Model
    }
    if plugin.member not in models:
        advice = f"It has: {', '.join(models)}." if models else "Write one."
        raise InputError(
            f"{plugin.file}: has no subclass of protoprop.Model named {plugin.member}. {advice}"
        )
    return models[plugin.member]


@contextmanager
def translate_plugin_errors(
    plugin: Plugin | None, at: object = None, catch: Any = (Exception, SystemExit)
) -> Iterator[None]:
    """Turns an error into an `InputError` that shows the plug-in's line.

    at: the class or function to blame for an error that none of its lines raised.
    """
    try:
        yield
    except catch as error:
        if not plugin or (
            isinstance(error, InputError) and str(error).startswith(f"{plugin.file}:")
        ):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == plugin.file]
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and error.filename == plugin.file:
            lines, cause = [error.lineno], f"SyntaxError: {error.msg}"
        elif isinstance(error, ModuleNotFoundError):
            cause = f"{error}. Install it, or put that module's folder on PYTHONPATH or sys.path."
        elif isinstance(error, InputError):
            cause = str(error)
        line = (lines[-1] if lines else None) or _line_of(plugin, at)
        shown = plugin.source.split("\n")[line - 1].strip()
        raise InputError(f"{plugin.file}:{line}: {cause}\n    {shown}") from None


def _line_of(plugin: Plugin, thing: object) -> int:
    """Where the plug-in defines a function of its own, or else its class."""
    code = getattr(thing, "__code__", None)
    if code and code.co_filename == plugin.file:
        return code.co_firstlineno
    starts = (f"class {plugin.member}(", f"class {plugin.member}:")
    lines = enumerate(plugin.source.split("\n"), start=1)
    return next((number for number, line in lines if line.startswith(starts)), 1)


@cache
def _run(file: str, source: str, package: str, modules: tuple[tuple[str, str], ...]) -> ModuleType:
    module = ModuleType(f"protoprop_plugin_{checksum([source, modules])}")
    sys.modules[module.__name__] = module
    module.__package__, module.__file__ = package, file
    if modules:
        carried = CarriedModules(f"{module.__name__}_modules", dict(modules))
        vars(module)["__builtins__"] = carried.builtins
    # Tracebacks show its lines on any node, where the file need not exist.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    with translate_plugin_errors(Plugin("", "", file, source)):
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _installed(name: str) -> tuple[Path, str, str]:
    """An entry point's file, class and package."""
    points = metadata.entry_points(group=ENTRY_POINTS)
    if name not in points.names:
        advice = did_you_mean(name, [*METHODS, *sorted(points.names)])
        raise FieldError("model", f"model cannot be {name!r}. {advice} Your own is FILE.py:Class.")
    point = points[name]
    try:
        spec = util.find_spec(point.module)
    except ImportError:
        spec = None
    if spec is None or not spec.origin or not point.attr:
        raise FieldError("model", f"model: {name} is {point.value}, which cannot be found.")
    return Path(spec.origin), point.attr, spec.parent or ""


def _with_declarations(plugin: Plugin, cls: Any) -> Plugin:
    own = tuple(s for s in options_of(cls) if s != BUILT_IN_OPTIONS.get(s.name))
    others = cls.reads - {setting.name for setting in own}
    if unknown := sorted(others - set(Settings.field_names())):
        advice = did_you_mean(unknown[0], sorted(METHOD_SETTINGS))
        raise InputError(f"reads names {unknown[0]!r}, which is none of our settings. {advice}")
    plugin = replace(plugin, reads=tuple(sorted(others & METHOD_SETTINGS)), settings=own)
    for setting in own:
        Settings.extended((plugin,)).check(setting.name, setting.default)
    return plugin
