import os
import shutil

import pytest

from tests.search.cluster.lab import Lab

# One lab at a time: its Rays take a node that answers late for lost.
IN_A_LAB = [pytest.mark.cluster, pytest.mark.timeout(1200), pytest.mark.xdist_group("lab")]


def need(*programs):
    """Whoever asked for the cluster tests must not take a skip for a pass."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    if missing := [name for name in programs if not shutil.which(name, path=path)]:
        pytest.fail(f"install {', '.join(missing)}; .ci/run lists what these tests need")


@pytest.fixture
def lab(tmp_path):
    if os.geteuid():
        pytest.skip("namespaces need root")
    need("unshare", "nsenter", "ip", "ss")
    lab = Lab(tmp_path)
    yield lab
    lab.close()
