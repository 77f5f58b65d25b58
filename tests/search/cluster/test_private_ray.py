import errno
import ipaddress
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import ray

from protoprop.data import fingerprint, open_dataset
from protoprop.support.errors import InputError
from search import cluster
from search.cluster.machine import usable_cpus
from search.cluster.remote_context import share_with_nodes
from search.errors import SearchError
from search.state.records import StoredFile
from search.state.store import DamagedFileError, Store
from tests.search.cluster.lab import CHECKOUT, wait_for
from tests.search.cluster.spaces import space


def prepare(store, notify=pytest.fail, **resources):
    small = space(resources=resources)
    dataset = open_dataset(small.data)
    return cluster.prepare(small, dataset, fingerprint(dataset), Store(str(store)), notify)


def running(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.xdist_group("private_ray")
class TestWhileConnected:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def processes(cls, tmp_path_factory):
        """Ray's, started in awkward surroundings: a long TMPDIR, a decoy and a GPU without CUDA."""
        folder = tmp_path_factory.mktemp("ray")
        (long := folder / ("x" * 150)).mkdir()
        (folder / "search.py").write_text("raise SystemExit('the wrong search')")
        (library := folder / "library").mkdir()
        (library / "lab_layers.py").write_text("WIDTH = 16")
        before = {p.pid for p in psutil.Process().children(recursive=True)}
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(sys, "path", ["", "library", *sys.path])
            patch.setenv("TMPDIR", str(long))
            patch.setattr(tempfile, "tempdir", None)
            patch.setenv("CUDA_VISIBLE_DEVICES", "99")
            patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
            handler = signal.getsignal(signal.SIGTERM)
            with cluster.connect("local", folder / "logs"):
                assert signal.getsignal(signal.SIGTERM) is handler
                temporary = Path(ray._private.worker._global_node.get_temp_dir_path())
                ours = [p for p in psutil.Process().children(recursive=True) if p.pid not in before]
                yield ours
        wait_for(lambda: not running(ours), "Ray to end", 30)
        assert not temporary.exists()

    def test_nothing_listens_beyond_loopback(self, processes):
        sockets = [s for p in [psutil.Process(), *running(processes)] for s in p.net_connections()]
        listening = [s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"]
        assert len(listening) > 3
        assert all(ipaddress.ip_address(ip).is_loopback for ip in listening)

    def test_a_trial_a_core_finds_the_data_and_no_gpu(self, tmp_path):
        placement = prepare(tmp_path, gpus_per_trial=0)
        assert placement.resources == {"CPU": placement.threads, "GPU": 0}
        assert placement.concurrency() == usable_cpus() // placement.threads

        def look(context):
            return fingerprint(context.dataset()), os.environ["CUDA_VISIBLE_DEVICES"]

        assert ray.get(ray.remote(look).remote(placement.context)) == (
            placement.context.fingerprint,
            "",
        )

    def test_workers_import_from_the_drivers_path(self):
        assert ray.get(ray.remote(lambda: __import__("lab_layers").WIDTH).remote()) == 16

    def test_a_gpu_without_cuda_is_reported_and_left_alone(self, tmp_path):
        said = []
        assert prepare(tmp_path, said.append).resources["GPU"] == 0
        assert "finds no CUDA" in said[-1]

    def test_a_request_that_no_node_can_meet_is_refused(self, tmp_path):
        with pytest.raises(InputError, match=f"a trial 999 CPUs.*has {usable_cpus()} CPU"):
            prepare(tmp_path, cpus_per_trial=999)

    def test_the_depot_carries_data_checkpoints_and_the_stores_own_errors(self, tmp_path):
        local = prepare(tmp_path, gpus_per_trial=0).context
        bucket = space(resources={"data_storage": str(tmp_path / "bucket")})
        context = share_with_nodes(local, bucket, [], print)
        file_server = context.store
        from_the_head = file_server.shards([local.source.train, local.source.val])
        assert list(context.shards()) == list(from_the_head) and any(tmp_path.rglob("*.zip"))
        stored = file_server.put("a", b"x" * 2**20)
        assert file_server.get(stored) == (tmp_path / "a").read_bytes() == b"x" * 2**20
        with pytest.raises(DamagedFileError, match=r"^\S+ is damaged$"):
            file_server.get(StoredFile("a", 1, "another hash"))
        with pytest.raises(OSError) as failure:
            file_server.put("a" * 300, b"")
        assert failure.value.errno == errno.ENAMETOOLONG


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [("RAY_TMPDIR", "/dev/null/ray", "Set RAY_TMPDIR"), ("RAY_OVERRIDE_RESOURCES", "{", r"RAY_\*")],
)
def test_a_ray_that_cannot_start_is_a_clear_error(name, value, remedy, tmp_path, monkeypatch):
    monkeypatch.setenv(name, value)
    refused = pytest.raises(SearchError, match=f"^Ray could not start: .*{remedy}")
    with refused, cluster.connect("local", tmp_path):
        pass
    assert not ray.is_initialized()


BUSY_DRIVER = """
import pathlib, sys, time, ray
from search import cluster

@ray.remote
class Trial:
    def ready(self): pass
    def train(self):
        print("a worker's chatter")
        while True: pass

with cluster.connect("local", pathlib.Path(sys.argv[1])):
    trial = Trial.remote()
    ray.get(trial.ready.remote())
    trial.train.remote()
    print(ray._private.worker._global_node.get_temp_dir_path(), flush=True)
    time.sleep(600)
"""


def test_a_killed_driver_leaves_no_process_and_no_folder(tmp_path):
    command = [sys.executable, "-c", BUSY_DRIVER, tmp_path]
    with subprocess.Popen(
        command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as driver:
        try:
            folder = Path(driver.stdout.readline().strip())
            processes = psutil.Process(driver.pid).children(recursive=True)
            assert folder.is_dir()
        finally:
            driver.kill()
        wait_for(lambda: not running(processes), "Ray to end", 30)
        assert driver.stdout.read() == ""
    assert not folder.exists()


COLLECTING_DRIVER = """
import pathlib, sys, threading, time, ray
from search import cluster

def leave_to_the_collector(references):
    while ray.is_initialized():
        time.sleep(0.0001)
    while references:
        cycle = [references.pop()]
        cycle.append(cycle)
        del cycle
        [[] for _ in range(1000)]  # enough to start a collection
        time.sleep(0.0001)

with cluster.connect("local", pathlib.Path(sys.argv[1])):
    references = [ray.put(number) for number in range(1000)]
    threading.Thread(target=leave_to_the_collector, args=[references]).start()
print("survived")
"""


def test_the_driver_survives_a_collection_on_another_thread_while_ray_shuts_down(tmp_path):
    command = [sys.executable, "-c", COLLECTING_DRIVER, tmp_path]
    assert subprocess.check_output(command, cwd=CHECKOUT, text=True) == "survived\n"
