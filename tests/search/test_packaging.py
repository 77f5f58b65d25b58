import shutil
import subprocess
import sys
import zipfile

import pytest

from protoprop.data import open_dataset
from tests.search.commands import ROOT, sets

PROJECT = "protoprop", "search", "spaces", "setup.cfg", "pyproject.toml", "README.md"


def install_from_wheel(workspace):
    """Returns the project's files, and the wheel's. The workspace then runs the wheel's code."""
    source, site = workspace.folder / "source", workspace.folder / "site"
    source.mkdir()
    for name in PROJECT:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    files = {p.relative_to(source).as_posix() for p in source.glob("*/**/*") if p.is_file()}
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(build, check=True, capture_output=True)

    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        packed = {
            name.removeprefix("search/") if "/spaces/" in name else name
            for name in wheel.namelist()
        }
        wheel.extractall(site)
    shutil.rmtree(source)
    workspace.env["PYTHONPATH"] = str(site)
    return {name for name in files if "__pycache__" not in name}, packed


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_finds_its_spaces(workspace):
    files, packed = install_from_wheel(workspace)
    assert files <= packed
    assert "aoclevr-demo" in workspace.command("search", "--space", "aoclevr", "--dry-run")


@pytest.mark.slow
def test_the_example_method_gets_the_whole_harness_and_never_runs_untrusted(workspace):
    for name in "own_method.py", "own_method.yaml":
        shutil.copy(ROOT / "examples" / name, workspace.folder)
    method, ran = workspace.folder / "own_method.py", workspace.folder / "ran"
    source = method.read_text() + f"\nopen({str(ran)!r}, 'w').close()\n"
    method.write_text(source)
    workspace.run = run = workspace.folder / "runs" / "own_method"
    search = "search", "--space", "own_method.yaml", "--trials", 2, *sets("epochs=3")

    killed = workspace.start(*search)
    workspace.wait_for_evaluations(killed, 1)
    killed.kill()
    killed.communicate()
    method.write_text(source.replace("square()", "abs()"))
    assert "the code of own_method.py:MyMethod: was" in workspace.command(*search, status=2)
    method.write_text(source)
    assert "For a paper: test HM" in workspace.command(*search, "--test")
    assert "loss_overlap" in workspace.read().trials[0].evaluations[0].losses

    method.unlink()
    ran.unlink()
    photo = open_dataset(workspace.read().space.data).val.path(0)
    assert "Winner" in workspace.command("status", run)
    workspace.command("report", run)
    assert "sharpness" in (run / "report.html").read_text(encoding="utf-8")
    running = [
        ("predict", run, photo),
        ("test", run),
        ("train", "--config", run / "best" / "config.yaml", "--set", "epochs=1"),
        ("ablate", "--space", "aoclevr", "--from", run, "--row", "sharpness=5", "--seeds", 1),
    ]
    for command in running:
        assert "--trust-code" in workspace.command(*command, status=2)
    assert not ran.exists()
    for command in running:
        workspace.command(*command, "--trust-code")
    assert ran.exists()
