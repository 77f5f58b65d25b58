"""What happens where the harness cannot run."""

import platform

import pytest

import protoprop
import search
from tests.search.commands import finish

AS_WINDOWS = """
import platform, signal, sys
platform.system = lambda: "Windows"
sys.modules["fcntl"] = None
del signal.SIGHUP
from search.cli import main
main()
"""


def test_on_windows_a_command_ends_in_one_sentence_that_names_wsl(workspace):
    started = workspace.start("status", "runs/tiny", entry=("-c", AS_WINDOWS), cold=True)
    (line,) = finish(started, status=2).splitlines()
    assert "WSL" in line


def test_on_windows_the_python_api_says_the_same(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(protoprop.InputError, match="WSL"):
        search.open_run("runs/tiny")
