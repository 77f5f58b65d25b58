"""`journal.sqlite`, the source of truth of a run. docs/run-folder.md gives the format."""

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

FORMAT = 4  # `migration` reads the others. Format 1 also lacks checksums and the table `files`.
FILE = "journal.sqlite"
_LOCK = "journal.lock"
_ROWS = "split"  # in the table `files`, beside the last test's
_CHECKSUM = ', "crc32": '  # a record's last key
_DAMAGE = sqlite3.DatabaseError, zlib.error, ValueError, LookupError, TypeError, AttributeError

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
_FILES = "CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, content BLOB NOT NULL)"


def exists(folder: Path) -> bool:
    return (folder / FILE).exists()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes this process the run's only writer. The system frees the lock however it ends."""
    if not all(os.access(path, os.W_OK) for path in (folder, folder / FILE) if path.exists()):
        raise InputError(
            f"{folder}: is read-only, and this command writes to the run. Copy the run to a "
            "folder that you can write to, and give that."
        )
    lock = FileLock(folder / _LOCK)
    try:
        # Long enough to outwait `is_active`, which holds the lock for an instant.
        lock.acquire(timeout=1)
    except Timeout:
        raise InputError(
            f"{folder}: another process is working on this run. Wait for it or stop it, "
            "or pass another --out."
        ) from None
    # What a killed process left half written. It goes last, as a `report`, which takes no lock,
    # may still be writing one.
    leftovers = [*folder.glob(f"{SCRATCH_PATTERN}*"), *folder.glob(f"*/{SCRATCH_PATTERN}")]
    try:
        yield
    finally:
        for leftover in leftovers:
            with suppress(OSError):
                leftover.unlink()
        lock.release()


def is_active(folder: Path) -> bool:
    """Whether a process holds the run's lock. Asking needs no right to write."""
    try:
        with (folder / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_run(folder: Path) -> Run:
    """A consistent snapshot; safe while a search is writing."""
    with _reading(folder) as db:
        rows = {
            table: db.execute(f"SELECT * FROM {table} ORDER BY id").fetchall()
            for table in ("run", "trials", "evaluations", "launches", "tests")
        }
        for table in "run", "trials", "launches", "tests":
            if [row[0] for row in rows[table]] != list(range(len(rows[table]))):
                raise ValueError(f"a row of {table} is missing")
        # A page that has lost rows reads without an error.
        if (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise ValueError(finding.splitlines()[-1])
        version, split = _version(db), _files(db, _ROWS)
        db.rollback()  # a writer need not wait for the decoding
        run = _decode(folder, rows, version)
        run.rows = split.get(_ROWS)
        return run


def read_files(folder: Path) -> dict[str, bytes]:
    """The files of the last test, by their path in the run's folder; none in format 1."""
    with _reading(folder) as db:
        return _files(db, "test/*")


def _files(db: sqlite3.Connection, pattern: str) -> dict[str, bytes]:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'files'").fetchone():
        return {}
    found = db.execute("SELECT * FROM files WHERE name GLOB ?", (pattern,))
    return {name: zlib.decompress(data) for name, data in found}


def _version(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchone()[0]


@contextmanager
def _reading(folder: Path) -> Iterator[sqlite3.Connection]:
    """One transaction. Whatever fails in it is taken for damage."""
    path = folder / FILE
    if not exists(folder):
        raise InputError(f"{folder}: not a run, as it has no {FILE}. Give a search's --out folder.")
    with ExitStack() as stack:
        if not os.access(folder, os.W_OK) and (undo := folder / f"{FILE}-journal").exists():
            # SQLite must undo a killed writer's last transaction, which it cannot do here.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="protoprop-")))
            with suppress(FileNotFoundError):  # the writer was alive, and has committed
                shutil.copyfile(path, copy / FILE)
                shutil.copyfile(undo, copy / undo.name)
                path = copy / FILE
        try:
            db = stack.enter_context(closing(_connect(path)))
            db.execute("BEGIN")
            if (version := _version(db)) <= FORMAT:
                yield db
                return
        except _DAMAGE as error:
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
    """Writes a run's records through to disk, each call in one transaction. Hold `locked`."""

    def __init__(self, folder: Path) -> None:
        self.run = read_run(folder)
        self._db = _connect(folder / FILE)
        self._old = _version(self._db) < FORMAT

    @classmethod
    def create(cls, run: Run) -> "Journal":
        """Stores a new run with the trials that it starts with, whole or not at all."""
        with atomic_write(run.folder / FILE) as scratch, closing(sqlite3.connect(scratch)) as db:
            db.executescript(_SCHEMA)
            _put(db, "run", 0, _encode_run(run))
            for trial in run.trials:
                _put_trial(db, trial, trial.evaluations)
            _put_files(db, {_ROWS: run.rows} if run.rows else {})
            db.commit()
        return cls(run.folder)

    def close(self) -> None:
        self._db.close()

    def save_run(self) -> None:
        with self._writing() as db:
            _put(db, "run", 0, _encode_run(self.run))

    def add_trial(self, trial: Trial) -> None:
        self.save_trial(trial)
        self.run.trials.append(trial)

    def save_trial(self, trial: Trial, new: Evaluation | None = None) -> None:
        """Stores the trial as it is now, with the evaluation just appended to it, if any."""
        with self._writing() as db:
            _put_trial(db, trial, [new] if new else [])

    def restart_trial(self, trial: Trial) -> None:
        fresh = trial.restarted()
        with self._writing() as db:
            db.execute("DELETE FROM evaluations WHERE trial = ?", (trial.number,))
            _put_trial(db, fresh, [])
        vars(trial).update(vars(fresh))

    def add_launch(self, launch: Launch) -> None:
        self.run.launches.append(launch)
        self.touch_launch(launch.seen)

    def touch_launch(self, now: float) -> None:
        self.run.launches[-1].seen = now
        with self._writing() as db:
            _put(db, "launches", len(self.run.launches) - 1, asdict(self.run.launches[-1]))

    def add_test(self, use: TestUse, files: Mapping[str, bytes] | None = None) -> None:
        """files: what else it found, in place of the previous test's; see `read_files`."""
        with self._writing() as db:
            _put(db, "tests", len(self.run.tests), asdict(use))
            _put_files(db, files or {})
        self.run.tests.append(use)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """The first write to a journal of an earlier format stores all of it in today's."""
        with self._db as db:
            if self._old:
                _put(db, "run", 0, _encode_run(self.run))
                for trial in self.run.trials:
                    _put_trial(db, trial, [])
                db.execute(f"PRAGMA user_version = {FORMAT}")
            yield db
        self._old = False


def _connect(path: Path) -> sqlite3.Connection:
    # The default rollback journal, not WAL: it works on NFS, and leaves one file to copy.
    return sqlite3.connect(path, timeout=60)


def _put(db: sqlite3.Connection, table: str, key: int, record: dict[str, Any]) -> None:
    db.execute(f"REPLACE INTO {table} VALUES (?, ?)", (key, _sealed(key, record)))


def _put_files(db: sqlite3.Connection, files: Mapping[str, bytes]) -> None:
    db.execute(_FILES)
    db.execute("DELETE FROM files WHERE name != ?", (_ROWS,))
    packed = [(name, zlib.compress(content)) for name, content in files.items()]
    db.executemany("INSERT INTO files VALUES (?, ?)", packed)


def _sealed(key: int, record: dict[str, Any]) -> str:
    """JSON with a checksum that covers its row's key too. SQLite keeps none of its own."""
    body = json.dumps(record, default=asdict).removesuffix("}")
    return body + _seal(key, body)


def _seal(key: int, body: str) -> str:
    return f"{_CHECKSUM}{zlib.crc32(f'{key}{body}'.encode())}}}"


def _unsealed(table: str, key: int, text: str) -> dict[str, Any]:
    body, sealed, _ = text.rpartition(_CHECKSUM)
    if sealed and text != body + _seal(key, body):
        raise ValueError(f"a record in {table} does not fit its checksum")
    return json.loads(body + "}" if sealed else text)


def _put_trial(db: sqlite3.Connection, trial: Trial, new: list[Evaluation]) -> None:
    record = {f.name: getattr(trial, f.name) for f in fields(trial) if f.name != "evaluations"}
    _put(db, "trials", trial.number, record)
    db.executemany(
        "INSERT INTO evaluations (trial, record) VALUES (?, ?)",
        [(trial.number, _sealed(trial.number, asdict(evaluation))) for evaluation in new],
    )


def _encode_run(run: Run) -> dict[str, Any]:
    apart = "folder", "trials", "launches", "tests", "rows"
    plain = {f.name: getattr(run, f.name) for f in fields(run) if f.name not in apart}
    return plain | {"space": run.space.to_dict()}


def _decode(folder: Path, rows: dict[str, list[Any]], version: int) -> Run:
    records: dict[str, list[Any]]
    records = {table: [_unsealed(table, *row[-2:]) for row in rows[table]] for table in rows}
    (head,) = records["run"]
    if version < FORMAT:
        migrate_records(version, head, records["trials"])
    head["space"] = stored_space(head["space"])
    head |= {name: tuple(head[name]) for name in head.keys() & {"rungs", "data_warnings", "images"}}
    head["final_model"] = head.get("final_model") and FinalModel(**head["final_model"])
    head["decision"] = head.get("decision") and Decision(**head["decision"])
    head["trial_tests"] = [TrialTest(**use) for use in head.get("trial_tests", ())]
    run = Run(folder, **head)
    for record in records["trials"]:
        files = {k: StoredFile(**record[k]) for k in ("checkpoint", "model", "scores") if record[k]}
        run.trials.append(Trial(**record | files | {"role": Role(record["role"])}))
    for (_, number, _), record in zip(rows["evaluations"], records["evaluations"], strict=True):
        run.trials[number].evaluations.append(Evaluation(**record))
    for record in records["launches"]:
        git = record.get("git") and Commit(**record["git"])
        stored = record.get("invocation")
        invocation = Invocation(**stored) if stored else parse_command(record["command"])
        run.launches.append(Launch(**record | {"git": git, "invocation": invocation}))
    run.tests = [TestUse(**record) for record in records["tests"]]
    if version < FORMAT:
        migrate_run(version, run)
    return run
