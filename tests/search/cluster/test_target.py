import socket
import subprocess
import sys
from pathlib import Path

import pytest

from protoprop.support.errors import InputError
from search import cluster
from tests.search.cluster.lab import CHECKOUT


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    for name in ("RAY_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
        monkeypatch.delenv(name, raising=False)


def test_a_cluster_is_used_only_when_named(monkeypatch):
    assert not cluster.uses_cluster(None)
    assert cluster.uses_cluster("auto")
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert cluster.uses_cluster(None)
    assert not cluster.uses_cluster("local")


def test_a_jobs_runs_outlive_its_working_directory(monkeypatch):
    assert cluster.default_runs_folder() == Path("runs")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert cluster.uses_cluster(None)
    assert cluster.default_runs_folder().is_relative_to(Path.home())


def test_asking_about_the_cluster_needs_only_the_standard_library():
    code = "import search.cluster, search.privacy, search.privacy"
    assert not subprocess.run([sys.executable, "-S", "-c", code], cwd=CHECKOUT).returncode


@pytest.mark.parametrize(
    ("address", "remedy"),
    [
        ("ray://head:10001", "ray job submit"),
        ("http://ann:hunter2@head:8265", "ray job submit"),
        ("head", "HOST:PORT"),
        ("head:port", "HOST:PORT"),
    ],
)
def test_an_address_of_the_wrong_kind_is_refused(address, remedy, tmp_path):
    with pytest.raises(InputError, match=remedy) as refusal, cluster.connect(address, tmp_path):
        pass
    assert "hunter2" not in str(refusal.value)


def test_an_address_where_nothing_answers_is_refused(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(InputError, match="nothing answers"), cluster.connect(address, tmp_path):
            pass
