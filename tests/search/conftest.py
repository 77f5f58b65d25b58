import shutil
from contextlib import closing

import pytest

from tests.search.commands import Workspace, sets

FINALISTS = sets("finalists.top=1", "finalists.seeds=2")


@pytest.fixture
def workspace(tmp_path):
    with closing(Workspace(tmp_path)) as space:
        yield space


@pytest.fixture
def copy(shop, workspace):
    """A workspace with its own copy of the run that a module's `shop` made."""
    shutil.copytree(shop.run, workspace.run)
    return workspace


@pytest.fixture
def on_ray(tmp_path):
    with closing(Workspace(tmp_path, ray=True)) as space:
        yield space


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """An uninterrupted search with finalists, tested. Copy it before changing it."""
    with closing(Workspace(tmp_path_factory.mktemp("finished"))) as space:
        space.output = space.search(*FINALISTS, "--test")
        yield space


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)
