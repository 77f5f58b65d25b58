"""Runs a driver in a process of its own, and relays what it prints and raises.

A driver needs a main thread, signal handlers, environment variables and a Ray session to itself.
Apart, it takes none of them from a notebook, a thread or a program that already uses Ray.
"""

import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console

from protoprop.support.errors import InputError
from search.api.request import SearchRequest, run_search
from search.errors import Interrupted, SearchError, interruptible, translate_os_errors
from search.privacy import QUIET, redact
from search.state.records import Run
from search.terminal.live import Terminal
from search.terminal.standings import board

# The caller's import path, so that the driver finds the same packages, installed or not.
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve; serve()"
)
_BOARD = "\x1eboard "  # marks a line of the driver's output that holds a whole board
_WIDTH = 100

Result = TypeVar("Result")


def search_in_subprocess(
    request: SearchRequest,
    progress: bool,
    label: str = "",
    started: Callable[["subprocess.Popen[bytes]"], None] = lambda _: None,
) -> Path:
    """label: begins each line. started: is given the driver, for another thread to terminate."""
    ipython = sys.modules.get("IPython")
    notebook = hasattr(ipython and ipython.get_ipython(), "kernel")
    search = partial(run_search, request, _NotebookTerminal if notebook else Terminal)
    return run_in_subprocess(search, progress, label, started).absolute()


def run_in_subprocess(
    work: Callable[[], Result],
    progress: bool = True,
    label: str = "",
    started: Callable[["subprocess.Popen[bytes]"], None] = lambda _: None,
) -> Result:
    """Call `work` in a new process, and return its result or raise its error."""
    with (
        tempfile.TemporaryDirectory(prefix="protoprop-") as scratch,
        subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | QUIET | {"PYTHONIOENCODING": "utf-8:backslashreplace"},
            start_new_session=True,  # an interrupt reaches it once, through us
        ) as driver,
    ):
        assert driver.stdin and driver.stdout
        answer = Path(scratch) / "answer"
        paths = [str(Path(__file__).parents[2]), *sys.path]
        driver.stdin.write(pickle.dumps(paths) + pickle.dumps((work, answer)))
        driver.stdin.flush()
        started(driver)
        try:
            _relay((line.decode(errors="replace") for line in driver.stdout if progress), label)
        finally:
            driver.communicate()  # closing its input stops it, and then its lock is free
        if not answer.exists():
            raise SearchError(
                f"the driver's process ended with status {driver.returncode}. Nothing is lost: "
                "the same call goes on with it."
            )
        result = pickle.loads(answer.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _relay(lines: Iterable[str], label: str) -> None:
    shown: Any = None
    for line in lines:
        if not line.startswith(_BOARD):
            print(label + line, end="", flush=True)
            continue
        from IPython.display import display

        content = {"text/plain": json.loads(line.removeprefix(_BOARD))}
        if shown:
            shown.update(content, raw=True)
        else:
            shown = display(content, raw=True, display_id=True)


class _NotebookTerminal(Terminal):
    """Sends whole leaderboards, which the caller redraws in place, and no line for each trial."""

    draws_board = True
    _shown = ""

    def draw(self, run: Run) -> None:
        Console(file=(text := io.StringIO()), width=_WIDTH).print(board(run, True, _WIDTH))
        if text.getvalue() != self._shown:
            self._shown = text.getvalue()
            print(_BOARD + json.dumps(self._shown))


def serve() -> None:
    work, answer = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_caller, daemon=True).start()
    result: object
    try:
        with interruptible(), translate_os_errors():
            result = work()
    except InputError as error:
        result = InputError(redact(str(error)))
    except SearchError as error:
        result = SearchError(redact(str(error)))
    except Interrupted as stop:
        result = SearchError(f"stopped by {stop}. The same call goes on with the search.")
    except Exception:
        result = SearchError(redact(traceback.format_exc()))
    answer.write_bytes(pickle.dumps(result))


def _end_with_caller() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
