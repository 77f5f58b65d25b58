"""The ways in which a launch ends early, other than by bad input."""

import errno
import signal
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class SearchError(RuntimeError):
    """The search cannot go on. The message says why; commands exit with 1."""


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM. Not an Exception, so that no library mistakes it for a trial's fault."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_status = 128 + number


@contextmanager
def interruptible() -> Iterator[None]:
    """Turns the signals that ask a process to end into `Interrupted`."""

    def interrupt(number: int, _: FrameType | None) -> None:
        raise Interrupted(number)

    # A hang-up that nohup has told us to ignore stays ignored.
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    before = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM, *hangup)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
