"""Running a search's driver in a subprocess, and relaying what it prints and raises.

A driver needs a main thread, signal handlers, environment variables and a Ray session to itself. In
a subprocess, it takes none of them from a notebook, a thread or a program that already uses Ray.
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
from typing_extensions import override

from protoprop.support.errors import InputError
from search.api.request import SearchRequest, run_search
from search.errors import Interrupted, SearchError, interruptible, translate_os_errors
from search.privacy import TELEMETRY_OFF, redact
from search.state.records import Run
from search.terminal.live import Terminal
from search.terminal.standings import render_leaderboard

# The subprocess first takes the caller's import path, so that it finds the same packages whether
# or not they are installed.
_BOOTSTRAP_CODE = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve; serve()"
)
# This begins a line of the driver's output that holds a whole leaderboard, as a JSON string.
_BOARD_PREFIX = "\x1eboard "
_NOTEBOOK_WIDTH = 100

Result = TypeVar("Result")


def search_in_subprocess(
    request: SearchRequest,
    progress: bool,
    prefix: str = "",
    on_start: Callable[["subprocess.Popen[bytes]"], None] = lambda _: None,
) -> Path:
    """Run a search in a new process, and wait for it to end.

    In a notebook, its progress is one leaderboard that is redrawn in place.

    Args:
        request: The search.
        progress: Whether to print its output.
        prefix: Text to put before each line of that output.
        on_start: Called with the process once it has started, so that another thread can stop it.

    Returns:
        The absolute path of the run's folder.

    Raises:
        InputError: The space, the data or an argument is wrong.
        SearchError: The search could not go on, was stopped, or its process died.
    """
    terminal = _NotebookTerminal if _is_in_notebook() else Terminal
    search = partial(run_search, request, terminal)
    return run_in_subprocess(search, progress, prefix, on_start).absolute()


def run_in_subprocess(
    work: Callable[[], Result],
    progress: bool = True,
    prefix: str = "",
    on_start: Callable[["subprocess.Popen[bytes]"], None] = lambda _: None,
) -> Result:
    """Call a function in a new process, and wait for its result.

    The process is stopped cleanly if the caller is interrupted or dies.

    Args:
        work: The function. It and its result must be picklable.
        progress: Whether to print the process's standard output and error, on standard output.
        prefix: Text to put before each line of that output.
        on_start: Called with the process once it has started, so that another thread can stop it.

    Returns:
        What `work` returned.

    Raises:
        InputError: `work` raised one.
        SearchError: `work` raised any other error or was interrupted, or the process died.
    """
    with (
        tempfile.TemporaryDirectory(prefix="protoprop-") as scratch,
        subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", _BOOTSTRAP_CODE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | TELEMETRY_OFF | {"PYTHONIOENCODING": "utf-8:backslashreplace"},
            start_new_session=True,  # Ctrl-C then reaches it only once, through this process.
        ) as driver,
    ):
        assert driver.stdin and driver.stdout
        result_file = Path(scratch) / "answer"
        import_path = [str(Path(__file__).parents[2]), *sys.path]
        driver.stdin.write(pickle.dumps(import_path) + pickle.dumps((work, result_file)))
        driver.stdin.flush()
        on_start(driver)
        try:
            # The output is read to its end even when none of it is shown.
            lines = (line.decode(errors="replace") for line in driver.stdout if progress)
            _relay_output(lines, prefix)
        finally:
            # This closes its input, which stops it, and waits until it has released the run's lock.
            driver.communicate()
        if not result_file.exists():
            raise SearchError(
                f"the driver's process ended with status {driver.returncode}. Nothing is lost: "
                "the same call goes on with it."
            )
        result = pickle.loads(result_file.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> None:
    """Call the function that `run_in_subprocess` sends, as the main program of the subprocess.

    The function comes pickled on standard input, with the path of a file to which its result or
    its error is then pickled. Credentials in an error's message are masked.
    """
    work, result_file = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_terminate_when_input_closes, daemon=True).start()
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
    result_file.write_bytes(pickle.dumps(result))


def _terminate_when_input_closes() -> None:
    """Send this process SIGTERM once the caller has closed its standard input, or has died."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _relay_output(lines: Iterable[str], prefix: str) -> None:
    """Print the driver's lines, but show each leaderboard among them in place of the last."""
    display_handle: Any = None
    for line in lines:
        if not line.startswith(_BOARD_PREFIX):
            print(prefix + line, end="", flush=True)
            continue
        from IPython.display import display

        content = {"text/plain": json.loads(line.removeprefix(_BOARD_PREFIX))}
        if display_handle:
            display_handle.update(content, raw=True)
        else:
            display_handle = display(content, raw=True, display_id=True)


class _NotebookTerminal(Terminal):
    """Sends whole leaderboards, which the caller redraws in place, and no line for each trial."""

    always_draws = True
    _last_board = ""

    @override
    def draw(self, run: Run) -> None:
        buffer = io.StringIO()
        board = render_leaderboard(run, active=True, width=_NOTEBOOK_WIDTH)
        Console(file=buffer, width=_NOTEBOOK_WIDTH).print(board)
        if buffer.getvalue() != self._last_board:
            self._last_board = buffer.getvalue()
            print(_BOARD_PREFIX + json.dumps(self._last_board))
