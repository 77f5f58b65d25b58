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

_DENIED_REMEDY = "Check its permissions. If it is a run's, copy the run to a folder of your own."
_REMEDIES: dict[int | None, str] = {
    errno.EACCES: _DENIED_REMEDY,
    errno.EPERM: _DENIED_REMEDY,
    errno.EROFS: "Use a folder that you can write to. If it is a run's, copy the run there.",
    errno.ENAMETOOLONG: "Give a shorter name.",
}


class SearchError(RuntimeError):
    """The search cannot continue, as when the disk is full or trial after trial fails.

    The message says why, and a command exits with status 1. What the search has recorded is kept,
    so it can be resumed. Bad input raises `protoprop.InputError` instead.

    Example:
        Report a search that had to stop::

            import search

            try:
                run = search.tune("spaces/custom.yaml", data="labels.csv")
            except search.SearchError as error:
                print(f"The search stopped: {error}")
    """


class Interrupted(BaseException):
    """A signal, such as Ctrl-C or SIGTERM, has asked the process to end.

    It is not an `Exception`, so that no library mistakes it for a trial's fault. Its message is the
    signal's name.

    Args:
        number: The signal's number.

    Attributes:
        exit_status: The status for the command to exit with, which is 128 plus that number.
    """

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


def refuse_windows() -> None:
    """Raise `InputError` on Windows, which lacks the locks and signals that a run relies on."""
    if platform.system() == "Windows":
        raise InputError("protoprop-search does not run on Windows itself, so use it inside WSL.")


@contextmanager
def interruptible(at_once: bool = True) -> Iterator[Callable[[], None]]:
    """Turn SIGINT, SIGTERM and SIGHUP into `Interrupted` within the block, on the main thread.

    Args:
        at_once: Whether the signal handler itself raises. If False, the first signal is deferred
            until the yielded function is called or the block ends, and only a second one raises at
            once. That is for code which waits inside Ray, where an exception from a signal handler
            is mangled or taken for a worker's.

    Yields:
        A function that raises `Interrupted` if a signal has come.

    Raises:
        Interrupted: One of those signals has come.
    """
    received: list[int] = []

    def check_signals() -> None:
        if received:
            raise Interrupted(received[0]) from None

    def handle(number: int, _: FrameType | None) -> None:
        received.append(number)
        if at_once or len(received) > 1:
            check_signals()

    signals = [signal.SIGINT, signal.SIGTERM]
    # A hang-up that nohup has told us to ignore stays ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, handle) for number in signals}
    try:
        yield check_signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        check_signals()  # A library may have swallowed or wrapped the first exception.


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Turn a full disk or an unusable path, anywhere in the block, into an error with a remedy.

    Raises:
        InputError: Access to a file is denied, its file system is read-only or its name too long.
        SearchError: The disk is full.
    """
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
    """Return whether an error means that there is no space left to write.

    Args:
        error: Any exception. Its causes are not looked at.

    Returns:
        True for such an error from the operating system or from SQLite.
    """
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return isinstance(error, OSError) and error.errno in DISK_FULL
