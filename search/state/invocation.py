"""The command that started a launch, kept as data so that the one to resume it can be printed."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from search.privacy import redact

# This key of `Invocation.arguments` holds the positional arguments, which no flag names.
POSITIONAL = ""


@dataclass(frozen=True)
class Invocation:
    """A shell command or a Python call. Its fields are stored in the journal.

    Args:
        name: The subcommand, such as "search", or the function, such as "tune".
        arguments: Plain data by flag or keyword. A list is a flag that was given several times.
        is_python: Whether it is a function of the package `search`.
    """

    name: str
    arguments: dict[str, Any]
    is_python: bool = False

    @classmethod
    def from_arguments(
        cls, name: str, arguments: Mapping[str, Any], is_python: bool = False
    ) -> Self:
        """Create an invocation that is safe to store, with any credentials masked.

        Args:
            name: The subcommand or the function.
            arguments: The values by flag or keyword. Paths and NumPy numbers become plain data.
            is_python: Whether it is a Python call.

        Returns:
            The invocation.
        """
        return cls(name, _storable(arguments), is_python)

    def __str__(self) -> str:
        """Return the command or the call as one would type it."""
        if self.is_python:
            keywords = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
            return f"search.{self.name}({keywords})"
        tokens = ["protoprop", self.name]
        for flag, values in self.arguments.items():
            for value in values if isinstance(values, list) else [values]:
                if flag != POSITIONAL:
                    tokens.append(f"--{flag}")
                if value is not True:
                    tokens.append(str(value))
        return shlex.join(tokens)

    def resume_command(self, folder: Path, launch_directory: Path, data_root: Path) -> str:
        """Return the command that resumes the run, even if the run or its project has moved.

        Args:
            folder: The absolute path at which the run is now.
            launch_directory: The working directory of the launch.
            data_root: The absolute path of the run's data.

        Returns:
            A Python call, or a shell command. That begins with `cd` if it must be run in another
            directory than the current one.
        """
        if self.is_python:
            return str(self._with_out(folder) if self.name == "tune" else self)
        directory = self._project_directory(folder, launch_directory, data_root)
        command = self
        if self.name in ("search", "ablate"):  # The other commands' --out holds several runs.
            is_inside = folder.is_relative_to(directory)
            command = self._with_out(folder.relative_to(directory) if is_inside else folder)
        if directory == Path.cwd():
            return str(command)
        return f"cd {shlex.quote(str(directory))} && {command}"

    def _with_out(self, out: Path) -> Self:
        """Return a copy in which `out` is that folder, in place of any that was given."""
        others = {name: value for name, value in self.arguments.items() if name != "out"}
        return replace(self, arguments=others | {"out": str(out)})

    def _project_directory(self, folder: Path, launch_directory: Path, data_root: Path) -> Path:
        """Return where the launch began or, if the whole project has moved, where that is now."""
        space = self.arguments.get("space")
        relative_paths = [Path(space)] if space and not Path(space).is_absolute() else []
        if data_root.is_relative_to(launch_directory):
            relative_paths.append(data_root.relative_to(launch_directory))

        def count_existing(directory: Path) -> int:
            return sum((directory / path).exists() for path in relative_paths)

        candidates = [launch_directory, Path.cwd()]
        if not folder.is_relative_to(launch_directory):
            # A run that has left the directory has most likely taken its project along.
            parents = [parent for parent in folder.parents if count_existing(parent)]
            candidates = parents + candidates
        return max((path for path in candidates if path.is_dir()), key=count_existing)


def _storable(value: Any) -> Any:
    """Return a value as plain data for JSON, with any credentials masked."""
    if isinstance(value, str | PathLike):
        return redact(fspath(value))
    if isinstance(value, Mapping):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    is_numpy_number = hasattr(value, "item")
    return value.item() if is_numpy_number else value
