"""How a launch was asked for, kept as data so that the command to resume it can be printed."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from search.privacy import redact

# The key of the arguments that no flag names.
POSITIONAL = ""


@dataclass(frozen=True)
class Invocation:
    """A command or a Python call.

    Args:
        name: The subcommand, such as "search", or the function, such as "tune".
        arguments: Plain data by flag or keyword. A list is a flag that was given several times.
        is_python: Whether it is a function of the package `search`.
    """

    name: str
    arguments: dict[str, Any]
    is_python: bool = False

    @classmethod
    def of(cls, name: str, arguments: Mapping[str, Any], is_python: bool = False) -> Self:
        """Record these arguments, with any credentials in them masked."""
        return cls(name, _storable(arguments), is_python)

    def __str__(self) -> str:
        """Return it as one would type it."""
        if self.is_python:
            keywords = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
            return f"search.{self.name}({keywords})"
        words = ["protoprop", self.name]
        for flag, values in self.arguments.items():
            for value in values if isinstance(values, list) else [values]:
                if flag != POSITIONAL:
                    words.append(f"--{flag}")
                if value is not True:
                    words.append(str(value))
        return shlex.join(words)

    def resuming(self, folder: Path, began: Path, data: Path) -> str:
        """Return what resumes its run, from wherever the run and its reader now are.

        Args:
            folder: Where the run is now.
            began: The working directory of the launch.
            data: The absolute path of the run's data.
        """
        if self.is_python:
            return str(self._with_out(folder) if self.name == "tune" else self)
        directory = self._project_directory(folder, began, data)
        command = self
        if self.name in ("search", "ablate"):  # the others' --out holds several runs
            is_inside = folder.is_relative_to(directory)
            command = self._with_out(folder.relative_to(directory) if is_inside else folder)
        move = "" if directory == Path.cwd() else f"cd {shlex.quote(str(directory))} && "
        return f"{move}{command}"

    def _with_out(self, out: Path) -> Self:
        others = {name: value for name, value in self.arguments.items() if name != "out"}
        return replace(self, arguments=others | {"out": str(out)})

    def _project_directory(self, folder: Path, began: Path, data: Path) -> Path:
        """Return where the launch began or, if the whole project has moved, where that is now."""
        space = self.arguments.get("space")
        named = [Path(space)] if space and not Path(space).is_absolute() else []
        if data.is_relative_to(began):
            named.append(data.relative_to(began))

        def count_found(directory: Path) -> int:
            return sum((directory / path).exists() for path in named)

        # A run that has left the directory has most likely taken its project along.
        around = [] if folder.is_relative_to(began) else list(filter(count_found, folder.parents))
        candidates = (path for path in (*around, began, Path.cwd()) if path.is_dir())
        return max(candidates, key=count_found)


def _storable(value: Any) -> Any:
    if isinstance(value, str | PathLike):
        return redact(fspath(value))
    if isinstance(value, Mapping):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return value.item() if hasattr(value, "item") else value  # a NumPy number
