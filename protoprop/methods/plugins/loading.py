"""Finds a user's own method, and runs its code. docs/methods.md is the user's guide."""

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

from protoprop.methods.plugins.modules import StoredModuleImporter, modules_to_store
from protoprop.settings import METHOD_SETTINGS, METHODS, Settings
from protoprop.settings.combined import BUILT_IN_OPTIONS
from protoprop.settings.plugins import Plugin, options_of
from protoprop.support.errors import FieldError, InputError, did_you_mean
from protoprop.support.hashing import checksum

# An installed package names its methods in this group of entry points.
ENTRY_POINTS = "protoprop.methods"


def find_plugin(name: str, folders: Sequence[Path]) -> Plugin:
    """Find a user's method, and run its module to learn its settings.

    Args:
        name: A value of the setting `model`: either `FILE.py:Class`, or an entry point's name.
        folders: Where to look for FILE, in order.

    Returns:
        The method as plain data that a run can store: its source, its settings, and the source of
        the modules that it imports and that are not installed.

    Raises:
        FieldError: There is no such file or entry point.
        InputError: The code cannot be read or run, lacks the class, or declares a bad setting.
    """
    file, _, class_name = name.rpartition(":")
    package = ""
    if file.endswith(".py"):
        paths = [folder / Path(file).expanduser() for folder in folders]
        path = next((path for path in paths if path.is_file()), None)
        if path is None:
            raise FieldError("model", f"model: there is no file {paths[0].absolute()}.")
    else:
        path, class_name, package = _resolve_entry_point(name)
    try:
        source = util.decode_source(path.read_bytes())
    except (OSError, SyntaxError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read as Python ({error}). Save it as UTF-8.") from None
    plugin = Plugin(name, class_name, path.name, source, package)
    cls = model_class(plugin)
    with translate_plugin_errors(plugin, culprit=cls):
        # The imports are followed only now, as the code may itself put their folder on sys.path.
        return replace(_with_declared_settings(plugin, cls), modules=modules_to_store(plugin))


def refers_to_plugin(name: str) -> bool:
    """Tell whether a value of the setting `model` names a user's code, without running any.

    Args:
        name: The value.

    Returns:
        True for `FILE.py:Class`, and for the name of an installed entry point.
    """
    return ".py:" in name or name in metadata.entry_points(group=ENTRY_POINTS).names


def model_class(plugin: Plugin) -> Any:
    """Run a plug-in's stored source, once in each process, and return its class.

    Args:
        plugin: The user's method. Its original files need not exist.

    Returns:
        The subclass of `Model` that the plug-in names.

    Raises:
        InputError: The source fails to run, or defines no such class.
    """
    from protoprop.methods.base import Model

    module = _run_source(plugin.file, plugin.source, plugin.package, plugin.modules)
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
    plugin: Plugin | None, culprit: object = None, catch: Any = (Exception, SystemExit)
) -> Iterator[None]:
    """Turn an exception in the block into an `InputError` that shows the plug-in's line at fault.

    Args:
        plugin: The user's method. With None, as for a built-in method, exceptions pass unchanged.
        culprit: The plug-in's class or function whose first line is shown, if the traceback has no
            line of the plug-in.
        catch: The exception types to translate.

    Yields:
        Nothing.

    Raises:
        InputError: The block raised one of `catch`.
    """
    try:
        yield
    except catch as error:
        if not plugin:
            raise
        if isinstance(error, InputError) and str(error).startswith(f"{plugin.file}:"):
            raise  # It has been translated already.
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == plugin.file]
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and error.filename == plugin.file:
            line_numbers = [error.lineno]
            cause = f"SyntaxError: {error.msg}"
        elif isinstance(error, ModuleNotFoundError):
            cause = f"{error}. Install it, or put that module's folder on PYTHONPATH or sys.path."
        elif isinstance(error, InputError):
            cause = str(error)
        innermost_line = line_numbers[-1] if line_numbers else None
        line_number = innermost_line or _definition_line(plugin, culprit)
        source_line = plugin.source.split("\n")[line_number - 1].strip()
        raise InputError(f"{plugin.file}:{line_number}: {cause}\n    {source_line}") from None


def _definition_line(plugin: Plugin, culprit: object) -> int:
    """Return the line at which the plug-in defines this function, or else that of its class."""
    code = getattr(culprit, "__code__", None)
    if code and code.co_filename == plugin.file:
        return code.co_firstlineno
    class_headers = (f"class {plugin.member}(", f"class {plugin.member}:")
    for number, line in enumerate(plugin.source.split("\n"), start=1):
        if line.startswith(class_headers):
            return number
    return 1


@cache
def _run_source(
    file: str, source: str, package: str, modules: tuple[tuple[str, str], ...]
) -> ModuleType:
    """Run a plug-in's source as a new module, whose imports find the stored modules first."""
    module = ModuleType(f"protoprop_plugin_{checksum([source, modules])}")
    sys.modules[module.__name__] = module
    module.__package__ = package
    module.__file__ = file
    if modules:
        importer = StoredModuleImporter(f"{module.__name__}_modules", dict(modules))
        vars(module)["__builtins__"] = importer.builtins
    # This lets tracebacks show the source's lines on any node, where the file need not exist.
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    with translate_plugin_errors(Plugin(name="", member="", file=file, source=source)):
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _resolve_entry_point(name: str) -> tuple[Path, str, str]:
    """Return the file, the class name and the package of an installed entry point."""
    entry_points = metadata.entry_points(group=ENTRY_POINTS)
    if name not in entry_points.names:
        advice = did_you_mean(name, [*METHODS, *sorted(entry_points.names)])
        raise FieldError("model", f"model cannot be {name!r}. {advice} Your own is FILE.py:Class.")
    entry_point = entry_points[name]
    try:
        spec = util.find_spec(entry_point.module)
    except ImportError:
        spec = None
    if spec is None or not spec.origin or not entry_point.attr:
        raise FieldError("model", f"model: {name} is {entry_point.value}, which cannot be found.")
    return Path(spec.origin), entry_point.attr, spec.parent or ""


def _with_declared_settings(plugin: Plugin, cls: Any) -> Plugin:
    """Return the plug-in with the settings that its class adds and reads, after checking them."""
    added_settings = tuple(
        setting for setting in options_of(cls) if setting != BUILT_IN_OPTIONS.get(setting.name)
    )
    built_in_reads = cls.reads - {setting.name for setting in added_settings}
    unknown = sorted(built_in_reads - set(Settings.field_names()))
    if unknown:
        advice = did_you_mean(unknown[0], sorted(METHOD_SETTINGS))
        raise InputError(f"reads names {unknown[0]!r}, which is not a built-in setting. {advice}")
    reads = tuple(sorted(built_in_reads & METHOD_SETTINGS))
    plugin = replace(plugin, reads=reads, settings=added_settings)
    for setting in added_settings:
        Settings.with_plugins((plugin,)).check(setting.name, setting.default)
    return plugin
