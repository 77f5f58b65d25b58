"""The modules that a user's method imports: which are installed, and which it must carry.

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

from protoprop.settings.plugins import Plugin

_EVERYWHERE = {*sys.stdlib_module_names, "__main__", "protoprop", "search"}


class ImportRequirements(NamedTuple):
    """What some code imports.

    Args:
        installed: Top-level modules, with the packages that provide them.
        loose: The files or folders of the others.
    """

    installed: dict[str, list[str]]
    loose: list[Path]


def import_requirements(modules: Iterable[str]) -> ImportRequirements:
    """Follow the imports of these modules. One that cannot be found here is optional."""
    providers, needs = packages_distributions(), ImportRequirements({}, [])
    waiting, known = set(modules), set(_EVERYWHERE)
    while waiting := waiting - known:
        known.add(name := min(waiting))
        if name in providers:
            needs.installed[name] = providers[name]
        elif spec := find_spec(name):
            place, *_ = spec.submodule_search_locations or [str(spec.origin)]
            needs.loose.append(Path(place))
            waiting |= imports_in(needs.loose[-1])
    return needs


def imports_in(path: Path) -> set[str]:
    """Return the top-level modules that a module's file, or a package's folder, imports."""
    sources = (Plugin("", "", name, source) for name, source in sources_in(path).items())
    return {name for source in sources for name in source.imports}


def files_in(path: Path) -> list[Path]:
    """Return a module's file, or all the files of a package."""
    below = (file for file in path.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return sorted(below) if path.is_dir() else [path]


def sources_in(path: Path) -> dict[str, str]:
    """Return the source of each Python file of a module or package, by its path from there."""
    return {
        file.relative_to(path.parent).as_posix(): decode_source(file.read_bytes())
        for file in files_in(path)
        if file.suffix == ".py"
    }


def modules_to_carry(plugin: Plugin) -> tuple[tuple[str, str], ...]:
    """Return the path and source of each file that the method imports and that is not installed.

    A package with compiled parts cannot be carried as source, and is imported as usual.
    """
    carried: dict[str, str] = {}
    for path in import_requirements(plugin.imports).loose:
        if not any(file.suffix == ".so" for file in files_in(path)):
            carried |= sources_in(path)
    return tuple(sorted(carried.items()))


class CarriedModules(MetaPathFinder, Loader):
    """Imports a method's stored modules as parts of a package of their own.

    Code that runs with `builtins` as its `__builtins__` gets them under their usual names. Other
    code in the process, which may have other versions of them, is not affected.

    Args:
        package: A name that no other module has.
        sources: Each file's source, by its path.
    """

    def __init__(self, package: str, sources: Mapping[str, str]) -> None:
        self._package, self._sources = package, sources
        paths = [PurePosixPath(path) for path in sources]
        self._folders = {str(folder) for path in paths for folder in path.parents}
        self._names = {path.parts[0].removesuffix(".py") for path in paths}
        self.builtins = vars(builtins) | {"__import__": self._import}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Find the package, and the stored modules within it."""
        package, *parts = name.split(".")
        place = "/".join(parts) or "."
        is_folder = place in self._folders
        file = f"{place}/__init__.py" if is_folder else f"{place}.py"
        if package != self._package or not (is_folder or file in self._sources):
            return None
        return ModuleSpec(name, self, origin=file, is_package=is_folder)

    def exec_module(self, module: ModuleType) -> None:
        """Run a stored module."""
        assert module.__spec__ and module.__spec__.origin
        file = module.__spec__.origin
        module.__file__ = _on_this_machine(file)  # so that data files beside it are found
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
        first = name.partition(".")[0]
        if level or first not in self._names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{first}"]


def _on_this_machine(file: str) -> str:
    name = PurePosixPath(file).parts[0].removesuffix(".py")
    with suppress(ImportError, ValueError):
        if spec := PathFinder.find_spec(name):
            place, *_ = spec.submodule_search_locations or [str(spec.origin)]
            return str(Path(place).parent / file)
    return file
