"""The file `journal.sqlite`, the source of truth of a run. docs/run-folder.md gives the format.

Each row holds one record of `search.state.records`, as JSON with a checksum. Any number of
processes may call `read_run`, while one holds `locked` and writes through a `Journal`. Each write
is one transaction, so a killed process leaves the state of its last whole write. The docstring of
`search.state` explains how a search resumes from there.
"""

import fcntl
import json
import os
import shutil
import sqlite3
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from protoprop.support.errors import InputError
from protoprop.support.files import SCRATCH_PATTERN, atomic_write
from search.state.compat import migrate_records, migrate_run, parse_command, stored_space
from search.state.invocation import Invocation
from search.state.records import (
    Commit,
    Decision,
    Evaluation,
    FinalModel,
    Launch,
    Role,
    Run,
    StoredFile,
    TestUse,
    Trial,
    TrialTest,
)

# `search.state.compat` reads the earlier formats. Format 1 also lacks checksums and `files`.
FORMAT = 4
FILE = "journal.sqlite"
_LOCK_FILE = "journal.lock"
# The table `files` holds the split under this name, beside the files of the last test.
_SPLIT_FILE = "split"
# This text introduces the checksum, which is a record's last key.
_CHECKSUM_KEY = ', "crc32": '
_DAMAGE_ERRORS = (
    sqlite3.DatabaseError,
    zlib.error,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)

_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE run (id INTEGER PRIMARY KEY CHECK (id = 0), record TEXT NOT NULL);
CREATE TABLE trials (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE launches (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE tests (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE evaluations (
    id INTEGER PRIMARY KEY, trial INTEGER NOT NULL REFERENCES trials, record TEXT NOT NULL
);
"""
_CREATE_FILES = "CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, content BLOB NOT NULL)"


def exists(folder: Path) -> bool:
    """Return whether a folder is a run.

    Args:
        folder: The folder, which need not exist.

    Returns:
        True if it has a journal. The journal is not opened.
    """
    return (folder / FILE).exists()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make this process the run's only writer for the duration of the block.

    The operating system releases the lock however the process ends. At the end of the block, the
    files that an earlier, killed process left half written are deleted.

    Args:
        folder: The run's folder.

    Yields:
        Nothing, while the lock is held.

    Raises:
        InputError: The run is read-only, or another process holds its lock.
    """
    if not all(os.access(path, os.W_OK) for path in (folder, folder / FILE) if path.exists()):
        raise InputError(
            f"{folder}: is read-only, and this command writes to the run. Copy the run to a "
            "folder that you can write to, and give that."
        )
    lock = FileLock(folder / _LOCK_FILE)
    try:
        # This is long enough to outwait `is_active`, which holds the lock for an instant.
        lock.acquire(timeout=1)
    except Timeout:
        raise InputError(
            f"{folder}: another process is working on this run. Wait for it or stop it, "
            "or pass another --out."
        ) from None
    # These are deleted last, since `report` takes no lock and may still be writing one of them.
    leftovers = [*folder.glob(f"{SCRATCH_PATTERN}*"), *folder.glob(f"*/{SCRATCH_PATTERN}")]
    try:
        yield
    finally:
        for leftover in leftovers:
            with suppress(OSError):
                leftover.unlink()
        lock.release()


def is_active(folder: Path) -> bool:
    """Return whether a process is working on a run.

    Args:
        folder: The run's folder, which may be read-only.

    Returns:
        True if a process holds the run's lock.
    """
    try:
        with (folder / _LOCK_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_run(folder: Path) -> Run:
    """Read a consistent snapshot of a run. This needs no lock, and is safe during a search.

    Args:
        folder: The run's folder.

    Returns:
        The run. One in an earlier format is migrated in memory, and its file stays as it is.

    Raises:
        InputError: The folder has no journal, or one that is damaged or in a later format.
    """
    with _read_transaction(folder) as db:
        rows = {
            table: db.execute(f"SELECT * FROM {table} ORDER BY id").fetchall()
            for table in ("run", "trials", "evaluations", "launches", "tests")
        }
        for table in "run", "trials", "launches", "tests":
            if [row[0] for row in rows[table]] != list(range(len(rows[table]))):
                raise ValueError(f"a row of {table} is missing")
        # A page that has lost rows reads without an error, so SQLite must check the file.
        integrity = db.execute("PRAGMA quick_check(1)").fetchone()[0]
        if integrity != "ok":
            raise ValueError(integrity.splitlines()[-1])
        version = _format_version(db)
        files = _get_files(db, _SPLIT_FILE)
        db.rollback()  # A writer need not wait for the decoding.
        run = _decode_run(folder, rows, version)
        run.rows = files.get(_SPLIT_FILE)
        return run


def read_files(folder: Path) -> dict[str, bytes]:
    """Read the journal's copies of the last test's files.

    Args:
        folder: The run's folder.

    Returns:
        Each file's content, by its path in the run's folder. Format 1 has none.

    Raises:
        InputError: The folder has no journal, or one that is damaged or in a later format.
    """
    with _read_transaction(folder) as db:
        return _get_files(db, "test/*")


def _get_files(db: sqlite3.Connection, pattern: str) -> dict[str, bytes]:
    """Return the contents of the stored files whose names match a glob pattern."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'files'").fetchone():
        return {}
    rows = db.execute("SELECT * FROM files WHERE name GLOB ?", (pattern,))
    return {name: zlib.decompress(data) for name, data in rows}


def _format_version(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchone()[0]


@contextmanager
def _read_transaction(folder: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection within one transaction, and report any failure in it as damage."""
    path = folder / FILE
    if not exists(folder):
        raise InputError(f"{folder}: not a run, as it has no {FILE}. Give a search's --out folder.")
    with ExitStack() as stack:
        rollback_file = folder / f"{FILE}-journal"
        if not os.access(folder, os.W_OK) and rollback_file.exists():
            # SQLite must undo a killed writer's last transaction, which it can do only in a copy.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="protoprop-")))
            with suppress(FileNotFoundError):  # The writer was alive, and has committed since.
                shutil.copyfile(path, copy / FILE)
                shutil.copyfile(rollback_file, copy / rollback_file.name)
                path = copy / FILE
        try:
            db = stack.enter_context(closing(_connect(path)))
            db.execute("BEGIN")
            version = _format_version(db)
            if version <= FORMAT:
                yield db
                return
        except _DAMAGE_ERRORS as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"{folder / FILE}: cannot be read ({cause}). Restore it from a copy. The model in "
                "best/ does not need it."
            ) from None
    raise InputError(
        f"{folder / FILE}: written in format {version}, and this release reads up to {FORMAT}. "
        "Upgrade protoprop-search."
    )


class Journal:
    """The writer of a run's journal. Each call is one transaction, committed before it returns.

    The caller holds `locked`, changes the records in `run`, and then saves what it has changed.

    Args:
        folder: The folder of an existing run.

    Attributes:
        run: The run as it was read, with the changes made since.

    Raises:
        InputError: The folder has no journal, or one that is damaged or in a later format.
    """

    def __init__(self, folder: Path) -> None:
        self.run = read_run(folder)
        self._db = _connect(folder / FILE)
        self._needs_upgrade = _format_version(self._db) < FORMAT

    @classmethod
    def create(cls, run: Run) -> "Journal":
        """Write the journal of a new run atomically, and replace any that its folder has.

        Args:
            run: The run, with its split and any trials that it starts with.

        Returns:
            The open journal. Its `run` is read back from the file, and is not the given object.
        """
        with atomic_write(run.folder / FILE) as scratch, closing(sqlite3.connect(scratch)) as db:
            db.executescript(_SCHEMA)
            _put_record(db, "run", 0, _encode_run(run))
            for trial in run.trials:
                _put_trial(db, trial, trial.evaluations)
            _put_files(db, {_SPLIT_FILE: run.rows} if run.rows else {})
            db.commit()
        return cls(run.folder)

    def close(self) -> None:
        """Close the connection to the file, without saving anything."""
        self._db.close()

    def save_run(self) -> None:
        """Store the run's own fields, such as its decision: not its trials, launches or tests."""
        with self._write_transaction() as db:
            _put_record(db, "run", 0, _encode_run(self.run))

    def add_trial(self, trial: Trial) -> None:
        """Store a new trial, and append it to the run.

        Args:
            trial: The trial, whose number is the next one. Its evaluations are not stored.
        """
        self.save_trial(trial)
        self.run.trials.append(trial)

    def save_trial(self, trial: Trial, new: Evaluation | None = None) -> None:
        """Store a trial as it is now.

        Args:
            trial: The trial.
            new: The evaluation that has just been appended to it, if any. No other is written.
        """
        with self._write_transaction() as db:
            _put_trial(db, trial, [new] if new else [])

    def restart_trial(self, trial: Trial) -> None:
        """Make a trial pending again, with no evaluations and no pointers to files.

        Args:
            trial: The trial, which is reset both in the journal and in place.
        """
        restarted = trial.restarted()
        with self._write_transaction() as db:
            db.execute("DELETE FROM evaluations WHERE trial = ?", (trial.number,))
            _put_trial(db, restarted, [])
        vars(trial).update(vars(restarted))

    def add_launch(self, launch: Launch) -> None:
        """Append a launch to the run, and store it.

        Args:
            launch: The launch that is beginning.
        """
        self.run.launches.append(launch)
        self.touch_launch(launch.seen)

    def touch_launch(self, now: float) -> None:
        """Store the current launch with a new sign of life, up to which its wall time is counted.

        Args:
            now: The current time, in Unix seconds.
        """
        launches = self.run.launches
        launches[-1].seen = now
        with self._write_transaction() as db:
            _put_record(db, "launches", len(launches) - 1, asdict(launches[-1]))

    def add_test(self, use: TestUse, files: Mapping[str, bytes] | None = None) -> None:
        """Store a use of the test set with its files, and append it to the run.

        Args:
            use: The record of the test.
            files: The content of each of its files, by path in the run's folder. They replace the
                previous test's in the journal, and `read_files` gives them back.
        """
        with self._write_transaction() as db:
            _put_record(db, "tests", len(self.run.tests), asdict(use))
            _put_files(db, files or {})
        self.run.tests.append(use)

    @contextmanager
    def _write_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection within one transaction, which also upgrades an earlier format."""
        with self._db as db:
            if self._needs_upgrade:
                _put_record(db, "run", 0, _encode_run(self.run))
                for trial in self.run.trials:
                    _put_trial(db, trial, [])
                db.execute(f"PRAGMA user_version = {FORMAT}")
            yield db
        self._needs_upgrade = False


def _connect(path: Path) -> sqlite3.Connection:
    # SQLite's default rollback journal, unlike WAL, works on NFS and leaves one file to copy.
    return sqlite3.connect(path, timeout=60)


def _put_record(db: sqlite3.Connection, table: str, key: int, record: dict[str, Any]) -> None:
    db.execute(f"REPLACE INTO {table} VALUES (?, ?)", (key, _dump_record(key, record)))


def _put_files(db: sqlite3.Connection, files: Mapping[str, bytes]) -> None:
    """Store these files in place of all the earlier ones, except for the split."""
    db.execute(_CREATE_FILES)
    db.execute("DELETE FROM files WHERE name != ?", (_SPLIT_FILE,))
    compressed = [(name, zlib.compress(content)) for name, content in files.items()]
    db.executemany("INSERT INTO files VALUES (?, ?)", compressed)


def _dump_record(key: int, record: dict[str, Any]) -> str:
    """Return a record as JSON with a checksum, since SQLite keeps none of its own."""
    body = json.dumps(record, default=asdict).removesuffix("}")
    return body + _checksum_suffix(key, body)


def _checksum_suffix(key: int, body: str) -> str:
    """Return the end of a record's JSON, with a checksum of the rest and of the row's key."""
    crc32 = zlib.crc32(f"{key}{body}".encode())
    return f"{_CHECKSUM_KEY}{crc32}}}"


def _load_record(table: str, key: int, text: str) -> dict[str, Any]:
    """Return the record in a row's JSON, after verifying its checksum if it has one."""
    body, has_checksum, _ = text.rpartition(_CHECKSUM_KEY)
    if not has_checksum:
        return json.loads(text)
    if text != body + _checksum_suffix(key, body):
        raise ValueError(f"a record in {table} does not fit its checksum")
    return json.loads(body + "}")


def _put_trial(db: sqlite3.Connection, trial: Trial, new_evaluations: list[Evaluation]) -> None:
    """Replace a trial's record, and add a row for each of its new evaluations."""
    names = [field.name for field in fields(trial) if field.name != "evaluations"]
    _put_record(db, "trials", trial.number, {name: getattr(trial, name) for name in names})
    rows = [
        (trial.number, _dump_record(trial.number, asdict(evaluation)))
        for evaluation in new_evaluations
    ]
    db.executemany("INSERT INTO evaluations (trial, record) VALUES (?, ?)", rows)


def _encode_run(run: Run) -> dict[str, Any]:
    """Return the record for the table `run`, without the folder and what other tables hold."""
    excluded = "folder", "trials", "launches", "tests", "rows"
    names = [field.name for field in fields(run) if field.name not in excluded]
    return {name: getattr(run, name) for name in names} | {"space": run.space.to_dict()}


def _decode_run(folder: Path, rows: dict[str, list[Any]], version: int) -> Run:
    """Return the run that the tables' rows hold, migrated if it is in an earlier format."""
    # A row ends with the key that its checksum covers, and then its JSON.
    records: dict[str, list[Any]] = {
        table: [_load_record(table, *row[-2:]) for row in rows[table]] for table in rows
    }
    (run_record,) = records["run"]
    if version < FORMAT:
        migrate_records(version, run_record, records["trials"])
    run = Run(folder, **_decode_run_fields(run_record))
    run.trials = [_decode_trial(record) for record in records["trials"]]
    for (_, number, _), record in zip(rows["evaluations"], records["evaluations"], strict=True):
        run.trials[number].evaluations.append(Evaluation(**record))
    run.launches = [_decode_launch(record) for record in records["launches"]]
    run.tests = [TestUse(**record) for record in records["tests"]]
    if version < FORMAT:
        migrate_run(version, run)
    return run


def _decode_run_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record of the table `run`, with each value in the type that `Run` has for it."""
    decoded = record | {"space": stored_space(record["space"])}
    for name in record.keys() & {"rungs", "data_warnings", "images"}:
        decoded[name] = tuple(record[name])
    if record.get("final_model"):
        decoded["final_model"] = FinalModel(**record["final_model"])
    if record.get("decision"):
        decoded["decision"] = Decision(**record["decision"])
    decoded["trial_tests"] = [TrialTest(**use) for use in record.get("trial_tests", ())]
    return decoded


def _decode_trial(record: dict[str, Any]) -> Trial:
    decoded = dict(record)
    decoded["role"] = Role(record["role"])
    for name in "checkpoint", "model", "scores":
        if record[name]:
            decoded[name] = StoredFile(**record[name])
    return Trial(**decoded)


def _decode_launch(record: dict[str, Any]) -> Launch:
    decoded = dict(record)
    if record.get("git"):
        decoded["git"] = Commit(**record["git"])
    stored = record.get("invocation")
    decoded["invocation"] = Invocation(**stored) if stored else parse_command(record["command"])
    return Launch(**decoded)
