"""The modules that a user's method imports: which are installed, and which are stored with it.

A module that is not installed is stored with the method, and always imported from there. So a
stored model gives the same answers when the file is later edited, or is not there.
"""

import builtins
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import packages_distributions
from importlib.util import decode_source, find_spec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, NamedTuple

from typing_extensions import override

from protoprop.settings.plugins import Plugin

_ALWAYS_AVAILABLE = {*sys.stdlib_module_names, "__main__", "protoprop", "search"}


class ImportRequirements(NamedTuple):
    """What some code needs in order to be imported on another machine.

    Args:
        installed: Each installed top-level module, with the distributions that provide it.
        uninstalled: The files or folders of the modules that no distribution provides.
    """

    installed: dict[str, list[str]]
    uninstalled: list[Path]


def import_requirements(modules: Iterable[str]) -> ImportRequirements:
    """Sort modules into installed ones and others, and follow the others' imports in turn.

    The standard library and this project are left out. So is a module that cannot be found on this
    machine, which is taken to be optional. No module is run.

    Args:
        modules: The names of top-level modules.

    Returns:
        These modules, and all that the uninstalled ones import, directly or indirectly.
    """
    distributions = packages_distributions()
    requirements = ImportRequirements({}, [])
    visited = set(_ALWAYS_AVAILABLE)
    pending = set(modules) - visited
    while pending:
        name = min(pending)
        visited.add(name)
        if name in distributions:
            requirements.installed[name] = distributions[name]
        elif spec := find_spec(name):
            path = _location(spec)
            requirements.uninstalled.append(path)
            pending |= imports_in(path)
        pending -= visited
    return requirements


def imports_in(path: Path) -> set[str]:
    """Find what a module or a package imports, by parsing its source.

    Args:
        path: A module's file, or a package's folder.

    Returns:
        The names of the top-level modules that it imports, inside functions too.
    """
    names: set[str] = set()
    for file, source in sources_in(path).items():
        names |= Plugin(name="", member="", file=file, source=source).imports
    return names


def files_in(path: Path) -> list[Path]:
    """List the files of a module or a package.

    Args:
        path: A module's file, or a package's folder.

    Returns:
        The file itself, or all files under the folder in sorted order, except `.pyc` files.
    """
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if file.is_file() and file.suffix != ".pyc")


def sources_in(path: Path) -> dict[str, str]:
    """Read the Python files of a module or a package.

    Args:
        path: A module's file, or a package's folder.

    Returns:
        Each file's source, by its path relative to the parent of `path`, with forward slashes.
    """
    return {
        file.relative_to(path.parent).as_posix(): decode_source(file.read_bytes())
        for file in files_in(path)
        if file.suffix == ".py"
    }


def modules_to_store(plugin: Plugin) -> tuple[tuple[str, str], ...]:
    """Read the modules that a user's method imports and that are not installed.

    A package with compiled parts cannot be stored as source. It is left out, and imported as usual.

    Args:
        plugin: The user's method.

    Returns:
        Each file's relative path and source, sorted by path, as `Plugin.modules` holds them.
    """
    sources: dict[str, str] = {}
    for path in import_requirements(plugin.imports).uninstalled:
        if not any(file.suffix == ".so" for file in files_in(path)):
            sources |= sources_in(path)
    return tuple(sorted(sources.items()))


class StoredModuleImporter(MetaPathFinder, Loader):
    """An import hook that serves a method's stored modules as parts of a package of their own.

    Constructing it adds it to `sys.meta_path` for the rest of the process. Code that runs with
    `builtins` as its `__builtins__` gets the stored modules under their usual names. Other code in
    the process, which may have other versions of them, is not affected.

    Args:
        package: A name that no other module has.
        sources: Each file's source, by its relative path.
    """

    def __init__(self, package: str, sources: Mapping[str, str]) -> None:
        self._package = package
        self._sources = sources
        paths = [PurePosixPath(path) for path in sources]
        self._folders = {str(folder) for path in paths for folder in path.parents}
        self._top_level_names = {path.parts[0].removesuffix(".py") for path in paths}
        self.builtins = vars(builtins) | {"__import__": self._import}
        sys.meta_path.insert(0, self)

    @override
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        stem = "/".join(parts) or "."
        is_folder = stem in self._folders
        file = f"{stem}/__init__.py" if is_folder else f"{stem}.py"
        if package != self._package or not (is_folder or file in self._sources):
            return None
        return ModuleSpec(name, self, origin=file, is_package=is_folder)

    @override
    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        file = module.__spec__.origin
        module.__file__ = _path_on_this_machine(file)  # The module may read data files beside it.
        vars(module)["__builtins__"] = self.builtins
        exec(compile(self._sources.get(file, ""), file, "exec", dont_inherit=True), vars(module))

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Act as `__import__`, but redirect an absolute import of a stored module to its copy."""
        top_level_name = name.partition(".")[0]
        if level or top_level_name not in self._top_level_names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top_level_name}"]


def _location(spec: ModuleSpec) -> Path:
    """Return a package's folder, or a module's file."""
    location, *_ = spec.submodule_search_locations or [str(spec.origin)]
    return Path(location)


def _path_on_this_machine(file: str) -> str:
    """Return where the original of a stored file lies on `sys.path`, or else its relative path."""
    top_level_name = PurePosixPath(file).parts[0].removesuffix(".py")
    with suppress(ImportError, ValueError):
        spec = PathFinder.find_spec(top_level_name)
        if spec:
            return str(_location(spec).parent / file)
    return file
