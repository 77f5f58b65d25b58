"""The ways in which a launch ends early, other than by bad input."""

import errno
import platform
import signal
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from protoprop.support.errors import InputError
from protoprop.support.files import DISK_FULL

_DENIED = "Check its permissions. If it is a run's, copy the run to a folder of your own."
_REMEDIES: dict[int | None, str] = {
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
    errno.EROFS: "Use a folder that you can write to. If it is a run's, copy the run there.",
    errno.ENAMETOOLONG: "Give a shorter name.",
}


class SearchError(RuntimeError):
    """The search cannot go on. The message says why; commands exit with 1."""


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM. Not an Exception, so that no library mistakes it for a trial's fault."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


def refuse_windows() -> None:
    """Raise `InputError` on Windows, which lacks the locks and signals that a run relies on."""
    if platform.system() == "Windows":
        raise InputError("protoprop-search does not run on Windows itself, so use it inside WSL.")


@contextmanager
def interruptible(at_once: bool = True) -> Iterator[Callable[[], None]]:
    """Turns the signals that ask a process to end into `Interrupted`.

    at_once: false leaves the first signal until the yielded function is called. That is for code
    which waits inside Ray, where an exception from a signal handler is mangled or taken for a
    worker's.
    """
    received: list[int] = []

    def check() -> None:
        if received:
            raise Interrupted(received[0]) from None

    def handle(number: int, _: FrameType | None) -> None:
        received.append(number)
        if at_once or len(received) > 1:
            check()

    # A hang-up that nohup has told us to ignore stays ignored.
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    before = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM, *hangup)}
    try:
        yield check
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
        check()  # whatever a library has made of the first one


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """A full disk or a forbidden file, wherever it strikes, becomes an error with a remedy."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.filename and error.errno in _REMEDIES:
            message = f"{error.filename}: {error.strerror}. {_REMEDIES[error.errno]}"
            raise InputError(message) from None
        if not is_disk_full(error):
            raise
        raise SearchError(
            f"the disk is full ({error}). Make room, then run the same command."
        ) from None


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return isinstance(error, OSError) and error.errno in DISK_FULL
