"""The store for checkpoints and trials' best weights: a folder, or a prefix in an object store.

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

LAUNCH_MARK = "launch-"
_OURS = re.compile(r"\.?trial-\d+-[0-9a-f]{8}\.")  # with the dot, one that was left half written


def new_name(trial: int, suffix: str) -> str:
    """A name of its own, so that a worker presumed dead cannot overwrite its successor's file."""
    return f"trial-{trial}-{uuid.uuid4().hex[:8]}.{suffix}"


def trial_files(names: Iterable[str]) -> set[str]:
    """Whatever else lies in a store is not ours to delete."""
    return set(filter(_OURS.match, names))


class DamagedFileError(Exception):
    """A stored file is gone, or is not what was written."""


class Transport(Protocol):
    """What a worker needs of a store."""

    def put(self, name: str, data: bytes) -> StoredFile: ...

    def get(self, stored: StoredFile) -> bytes: ...


class Store:
    """Files under an absolute path or a URI such as s3://bucket/prefix.

    It pickles as its location alone, so each node uses its own credentials.
    """

    def __init__(self, location: str) -> None:
        self.location = self._base = location
        self._fs = fs.LocalFileSystem()
        try:
            if "://" in location:
                self._fs, self._base = fs.FileSystem.from_uri(location)
        except (OSError, ValueError) as error:
            raise InputError(
                f"checkpoints.storage: cannot open {location}: {error}. "
                "Give a folder or a URI such as s3://bucket/prefix."
            ) from None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Store, (self.location,)

    def put(self, name: str, data: bytes) -> StoredFile:
        path = f"{self._base}/{name}"
        if isinstance(self._fs, fs.LocalFileSystem):
            with atomic_write(Path(path)) as scratch:
                scratch.write_bytes(data)
        else:
            with self._fs.open_output_stream(path, compression=None) as stream:
                stream.write(data)
        return StoredFile(name, len(data), sha256_hex(data))

    def get(self, stored: StoredFile) -> bytes:
        path = f"{self._base}/{stored.name}"
        try:
            with self._fs.open_input_stream(path, compression=None) as stream:
                data: bytes = stream.read()
        except FileNotFoundError:
            raise DamagedFileError(f"{path} is missing") from None
        if sha256_hex(data) != stored.sha256:
            raise DamagedFileError(f"{path} is damaged")
        return data

    def is_intact(self, stored: StoredFile) -> bool:
        try:
            self.get(stored)
        except DamagedFileError:
            return False
        return True

    def delete(self, name: str) -> None:
        if self._fs.get_file_info(path := f"{self._base}/{name}").is_file:
            self._fs.delete_file(path)

    def names(self) -> list[str]:
        found = self._fs.get_file_info(fs.FileSelector(self._base, allow_not_found=True))
        return [info.base_name for info in found if info.is_file]

    @contextmanager
    def checking(self) -> Iterator["Store"]:
        """Before a launch, a failure is the user's to mend."""
        try:
            yield self
        except OSError as error:
            problem = f"cannot use {self.location}: {error}"
            remedy = "Check the location and this node's credentials, or remove the key."
            raise InputError(redact(f"checkpoints.storage: {problem}. {remedy}")) from None


def launch_mark(launch: Launch) -> str:
    """The name of the empty file by which a launch signs a store that copies of its run share."""
    return f"{LAUNCH_MARK}{launch.started:.6f}"


def open_store(run: Run) -> Store:
    """The run's store: its own `checkpoints/` folder unless the space names another place."""
    if storage := run.space.checkpoints.storage:
        return Store(within(storage, run.id))
    return Store(str(run.folder.absolute() / "checkpoints"))


def within(location: str, name: str) -> str:
    base, mark, query = location.partition("?")
    return f"{base.rstrip('/')}/{name}{mark}{query}"


def sign_store(run: Run) -> None:
    """Call it once the launch is in the journal."""
    if run.space.checkpoints.storage:
        with open_store(run).checking() as store:
            store.put(launch_mark(run.launches[-1]), b"")
