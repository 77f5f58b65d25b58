"""The store for trials' checkpoints, weights and scores: a folder, or a prefix in an object store.

A file is written under a new name, then the journal commits its pointer, and only then is the
file that it supersedes deleted. So the journal never points at half a file.
"""

import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from pyarrow import fs

from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write
from protoprop.support.hashing import sha256_hex
from search.privacy import redact
from search.state.records import Launch, Run, StoredFile

LAUNCH_MARKER_PREFIX = "launch-"
# A leading dot marks a file that was left half written.
_TRIAL_FILE_NAME = re.compile(r"\.?trial-\d+-[0-9a-f]{8}\.")


def new_file_name(trial: int, suffix: str) -> str:
    """Return a unique name for a new file of a trial.

    No name is used twice, so a worker that is presumed dead cannot overwrite its successor's file.

    Args:
        trial: The trial's number.
        suffix: The extension without its dot, such as "checkpoint".

    Returns:
        A name with a random part, such as "trial-3-1a2b3c4d.checkpoint".
    """
    return f"trial-{trial}-{uuid.uuid4().hex[:8]}.{suffix}"


def trial_file_names(names: Iterable[str]) -> set[str]:
    """Pick out the names of trials' files. Nothing else in a store may be deleted.

    Args:
        names: The names of the files in a store.

    Returns:
        Those that `new_file_name` made, including any that were left half written.
    """
    return {name for name in names if _TRIAL_FILE_NAME.match(name)}


class DamagedFileError(Exception):
    """A stored file is missing, or does not match its checksum."""


class Transport(Protocol):
    """The part of a store that a worker needs, whether it reaches the store directly or not."""

    def put(self, name: str, data: bytes) -> StoredFile:
        """Write a file to the store.

        Args:
            name: The file's name.
            data: Its content.

        Returns:
            The pointer to the file, for the journal.
        """
        ...

    def get(self, stored: StoredFile) -> bytes:
        """Read a file from the store.

        Args:
            stored: The pointer to the file.

        Returns:
            Its content.

        Raises:
            DamagedFileError: The file is missing, or does not match its checksum.
        """
        ...


class Store:
    """A flat collection of files in a folder or an object store.

    It pickles as its location alone, so each node uses its own credentials.

    Args:
        location: An absolute path, or a URI such as s3://bucket/prefix.

    Raises:
        InputError: The URI cannot be opened.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self._base_path = location
        self._file_system = fs.LocalFileSystem()
        try:
            if "://" in location:
                self._file_system, self._base_path = fs.FileSystem.from_uri(location)
        except (OSError, ValueError) as error:
            raise InputError(
                f"checkpoints.storage: cannot open {location}: {error}. "
                "Give a folder or a URI such as s3://bucket/prefix."
            ) from None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Store, (self.location,)

    def put(self, name: str, data: bytes) -> StoredFile:
        """Write a file, and replace any of that name. In a folder, the write is atomic.

        Args:
            name: The file's name.
            data: Its content.

        Returns:
            The pointer to the file, with its size and its checksum.
        """
        path = f"{self._base_path}/{name}"
        if isinstance(self._file_system, fs.LocalFileSystem):
            with atomic_write(Path(path)) as scratch:
                scratch.write_bytes(data)
        else:
            with self._file_system.open_output_stream(path, compression=None) as stream:
                stream.write(data)
        return StoredFile(name, len(data), sha256_hex(data))

    def get(self, stored: StoredFile) -> bytes:
        """Read a file, and verify its checksum.

        Args:
            stored: The pointer that `put` returned.

        Returns:
            The file's content.

        Raises:
            DamagedFileError: The file is missing, or does not match its checksum.
        """
        path = f"{self._base_path}/{stored.name}"
        try:
            with self._file_system.open_input_stream(path, compression=None) as stream:
                data: bytes = stream.read()
        except FileNotFoundError:
            raise DamagedFileError(f"{path} is missing") from None
        if sha256_hex(data) != stored.sha256:
            raise DamagedFileError(f"{path} is damaged")
        return data

    def is_intact(self, stored: StoredFile) -> bool:
        """Check a file by reading all of it.

        Args:
            stored: The pointer that `put` returned.

        Returns:
            Whether the file exists and matches its checksum.
        """
        try:
            self.get(stored)
        except DamagedFileError:
            return False
        return True

    def delete(self, name: str) -> None:
        """Delete a file, if it exists.

        Args:
            name: The file's name.
        """
        path = f"{self._base_path}/{name}"
        if self._file_system.get_file_info(path).is_file:
            self._file_system.delete_file(path)

    def names(self) -> list[str]:
        """Return the names of the store's files, or none if its location does not exist."""
        selector = fs.FileSelector(self._base_path, allow_not_found=True)
        entries = self._file_system.get_file_info(selector)
        return [entry.base_name for entry in entries if entry.is_file]

    @contextmanager
    def translate_os_errors(self) -> Iterator["Store"]:
        """Turn an `OSError` in the block into an error that tells the user what to check.

        This is for use before a launch, when a failure means that the store was set up wrongly.

        Yields:
            This store.

        Raises:
            InputError: The block raised an `OSError`.
        """
        try:
            yield self
        except OSError as error:
            problem = f"cannot use {self.location}: {error}"
            remedy = "Check the location and this node's credentials, or remove the key."
            raise InputError(redact(f"checkpoints.storage: {problem}. {remedy}")) from None


def launch_marker_name(launch: Launch) -> str:
    """Return the name of the empty file that marks a launch in an external store.

    Copies of a run share such a store. A marker that a copy's journal lacks shows that another copy
    has gone on there.

    Args:
        launch: The launch.

    Returns:
        A file name that holds the time at which the launch started.
    """
    return f"{LAUNCH_MARKER_PREFIX}{launch.started:.6f}"


def open_store(run: Run) -> Store:
    """Open a run's checkpoint store.

    Args:
        run: The run.

    Returns:
        Its folder `checkpoints/` or, if the space sets `checkpoints.storage`, the folder there that
        is named by the run's id.
    """
    storage = run.space.checkpoints.storage
    if storage:
        return Store(join_location(storage, run.id))
    return Store(str(run.folder.absolute() / "checkpoints"))


def join_location(location: str, name: str) -> str:
    """Return the location of a subfolder.

    Args:
        location: A path or a URI.
        name: The subfolder's name.

    Returns:
        The location with that name added to its path. Any query of a URI stays at the end.
    """
    base, question_mark, query = location.partition("?")
    return f"{base.rstrip('/')}/{name}{question_mark}{query}"


def write_launch_marker(run: Run) -> None:
    """Write the marker of the current launch to the run's external store, if it has one.

    Args:
        run: The run. The launch must be in its journal already.

    Raises:
        InputError: The store cannot be written to.
    """
    if run.space.checkpoints.storage:
        with open_store(run).translate_os_errors() as store:
            store.put(launch_marker_name(run.launches[-1]), b"")
