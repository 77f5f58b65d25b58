import os
from pathlib import Path

import pytest

from search.privacy import silence_telemetry

silence_telemetry()

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read or fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROTOPROP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Third-party data that is not distributed with the project."""
    folder = Path(os.environ.get("PROTOPROP_TEST_DATA", SHARED))
    if not folder.is_dir():
        pytest.skip("set PROTOPROP_TEST_DATA to the folder of third-party test data")
    return folder
