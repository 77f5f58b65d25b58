"""Joining and the preflight, between machines that share nothing. No trial is trained here."""

import json
import sysconfig
from pathlib import Path

from tests.search.cluster.conftest import IN_A_LAB
from tests.search.cluster.lab import CHECKOUT, HOME, TOKEN, wait_for

pytestmark = IN_A_LAB

DRIVER = """
import json, os, pathlib, time
from protoprop.data import fingerprint, open_dataset
from protoprop.support.errors import InputError
from search import cluster
from search.state.store import Store
from tests.search.cluster.spaces import space

request = pathlib.Path("request")
while True:
    while not request.exists():
        time.sleep(0.05)
    address, os.environ["RAY_AUTH_TOKEN"], sections = json.loads(request.read_text())
    small = space(**sections)
    dataset = open_dataset(small.data)
    store = Store(small.checkpoints.storage or "/tmp/store")
    try:
        with cluster.connect(address, pathlib.Path("logs")):
            print(cluster.prepare(small, dataset, fingerprint(dataset), store, print).hardware)
    except InputError as error:
        print("Refused:", error)
    request.unlink()
"""


class Driver:
    """One process that prepares search after search, as its imports take most of the time."""

    def __init__(self, machine):
        (machine.home / "driver.py").write_text(DRIVER)
        self.process, self.log = machine.start("python -u driver.py", PYTHONPATH=CHECKOUT)
        self.request = machine.home / "request"

    def begin(self, address="auto", token=TOKEN, **sections):
        self.start = len(self.log.read_text())
        (draft := self.request.with_name("draft")).write_text(
            json.dumps([address, token, sections])
        )
        draft.rename(self.request)

    def said(self):
        assert self.process.poll() is None, self.log.read_text()
        return self.log.read_text()[self.start :]

    def end(self):
        wait_for(lambda: self.said() and not self.request.exists(), "the preflight")
        return self.said()

    def prepare(self, *arguments, **sections):
        self.begin(*arguments, **sections)
        return self.end()


def uninstall(machine, *packages):
    site = machine.make_venv("partial")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(packages):
            (site / entry.name).symlink_to(entry)
    machine.variables["PATH"] = f"{HOME}/partial/bin:{machine.variables['PATH']}"


def test_a_search_waits_for_a_node_and_each_refusal_names_its_cause(lab):
    head, one, two = lab.machine("head", checkout=True), lab.machine("one"), lab.machine("two")
    driver, outsider = Driver(head), Driver(lab.machine("laptop", checkout=True))
    pool = {"max_workers": 2, "resources": {"CPU": 2, "GPU": 1}}
    described = json.dumps({"available_node_types": {"gpu": pool}})
    (head.home / "ray_bootstrap_config.yaml").write_text(described)
    head.start_ray("--num-cpus 1 --include-dashboard false")

    assert "no Ray is running" in outsider.prepare()
    assert "not a node of the cluster" in outsider.prepare(f"{head.address}:6379")
    said = driver.prepare(token="not-the-token")
    assert "token is missing here, or is another" in said and TOKEN not in said
    said = driver.prepare(resources={"cpus_per_trial": 3})
    assert "no node can give a trial 3 CPUs" in said
    assert f"node head ({head.address}) has 1 CPU; node type gpu has 2 CPUs and 1 GPU" in said

    driver.begin()
    wait_for(lambda: "start a node with 1 CPU and 1 GPU" in driver.said(), "the driver to wait")
    one.run("mkdir -p .cache && mount -t tmpfs -o size=8k tmpfs .cache")
    one.start_ray("--num-cpus 2 --num-gpus 1")
    said = driver.end()
    assert f"Refused: node one ({one.address}) cannot find or copy the data" in said
    assert "No space left" in said

    one.run("umount .cache")
    said = driver.prepare(checkpoints={"storage": "/tmp/not-mounted"})
    assert f"Refused: node one ({one.address}) cannot use checkpoints.storage" in said

    uninstall(two, "torch_geometric")
    two.start_ray("--num-cpus 1 --num-gpus 1")
    assert f"Refused: node two ({two.address}) lacks torch_geometric" in driver.prepare()
