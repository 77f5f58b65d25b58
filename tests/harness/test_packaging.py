import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.harness.commands import ROOT

PROJECT = "protoprop", "search", "spaces", "setup.cfg", "pyproject.toml", "README.md"


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_finds_its_spaces(workspace):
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
    assert {name for name in files if "__pycache__" not in name} <= packed
    shutil.rmtree(source)
    workspace.env["PYTHONPATH"] = str(site)
    assert "aoclevr-demo" in workspace.command("search", "--space", "aoclevr", "--dry-run")
